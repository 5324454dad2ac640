import json
import re
import sys
from pathlib import Path

import pytest

import loopjax
from loopjax.studies import one_run
from loopjax.studies.definition import find_study
from loopjax_experiments.manual import PLACE, RESULTS, main, remake
from loopjax_experiments.manual.kept import read_kept

ROOT = Path(__file__).parents[2]
STUDY = """
import loopjax
from loopjax.report.claims import compare

def measure(model, run):
    score = run.config.model.loops + run.seed / 8
    yield {"metric": "score", "value": score}
    yield {"metric": "missing", "value": None, "label": "12", "other": "-x", "share": 0.5}
    yield from ({"metric": "curve", "value": score / n, "loop": n} for n in (1, 2))

def report(results, page):
    deep, flat = (results.where(metric="score", condition=name) for name in ("deep", "flat"))
    page.claims([compare("Deep | wins", "yes", deep, flat, style=".2f")])
    page.curves("curve", {"Curve": results.where(metric="curve")}, "loop")

def get_study():
    conditions = {"deep": {"model.loops": 3}, "flat": {"model.loops": 1}}
    return loopjax.Study("lm:smoke", conditions, seeds=2, measure=measure, report=report)
"""


def test_the_manual_follows_from_the_kept_results():
    assert remake(ROOT, write=False) == [], "Run: python -m loopjax_experiments.manual"
    pages = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
    used = {place["kept"] for place in PLACE.finditer(pages)}
    assert {folder.name for folder in (ROOT / RESULTS).glob("*/")} == used


def test_the_reference_names_every_metric_and_each_report_explains_its_conditions():
    pages = (ROOT / "docs/reference" / name for name in ("metrics.md", "formats.md"))
    named = set(re.findall(r"`([\w/]+)`", "".join(page.read_text() for page in pages)))
    for folder in (ROOT / RESULTS).glob("*/"):
        source, results = read_kept(folder)
        for metric in results.distinct("metric"):
            forms = (
                metric.removeprefix("appearance_"),
                re.sub(r"/.*", "/METRIC", metric),
                re.sub(r"^[a-z]+_", "FORM_", metric),
            )
            assert "guess" in metric or named & {metric, *forms}, f"{metric} of {source}"
        study = find_study(source)
        if len(study.conditions) > 1:
            meanings = sys.modules[study.report.__module__].MEANINGS
            tasks = "mano|parity|lookups|permutations|facts"
            pattern = f"(({tasks})_)?({'|'.join(meanings)})(_flops|_untied)?"
            unexplained = {name for name in study.conditions if not re.fullmatch(pattern, name)}
            # These are shown as one line, `base`.
            assert all(name.endswith(("base_half", "base_quarter")) for name in unexplained)


def test_the_gpu_page_gives_the_kept_measurements():
    lines = (ROOT / RESULTS / "h100_measured.jsonl").read_text().splitlines()
    rows, page = list(map(json.loads, lines)), (ROOT / "docs/results/gpu.md").read_text()
    assert all(row.get("passed", True) for row in rows)
    steps = [row for row in rows if "theirs" in row]
    for row in steps:
        ours, theirs = (f"{row[x] * 1e3:.0f} ms" for x in ("seconds", "torch_compile_seconds"))
        cells = f"`{row['work']}` | {row['rows']} | {ours} | {theirs} | {row['ratio']:.2f} "
        assert f"{cells}| {row['utilisation']:.0%} |" in page
    assert len(steps) == 4


def test_kept_results_remake_a_page(tmp_path, monkeypatch):
    monkeypatch.setattr(one_run, "train", lambda config, folder: None)
    monkeypatch.setattr(one_run, "read_metrics", lambda folder: [])
    monkeypatch.chdir(tmp_path)
    Path("toy.py").write_text(STUDY)
    Path("docs").mkdir()
    page, image = Path("docs/toy.md"), "<!-- toy: curve -->\n![A curve](curve.png)\n"
    page.write_text(f"Before.\n\n<!-- toy: claims -->\n| old |\n\n{image}After.\n")
    text = tmp_path / "corpus.txt"
    results = loopjax.study("toy.py", "out", {"data.train": str(text)})
    main(["--keep", "toy.py", "--workdir", "out", "--name", "toy", f"--config.data.train={text}"])

    assert page.read_text() == (
        "Before.\n\n<!-- toy: claims -->\n"
        "| Claim | Published | Ours | Floor | Seeds | Verdict |\n|---|---|---|---|---|---|\n"
        "| Deep \\| wins | yes | 3.06 against 1.06 (difference +2.00 to +2.00) |  | 2 | held |\n"
        f"\n{image}After.\n"
    )
    kept = read_kept(RESULTS / "toy")[1]
    assert json.dumps(kept.rows, sort_keys=True) == json.dumps(results.rows, sort_keys=True)
    assert (kept.runs, kept.config.data.train) == (results.runs, "corpus.txt")
    assert str(tmp_path) not in (RESULTS / "toy/settings.json").read_text()

    main(["--report", "toy", "--workdir", "whole"])
    assert "3.06 against 1.06" in Path("whole/report.html").read_text()
    for name, message in (("toy", "whole is not empty"), ("toys", "Did you mean 'toy'")):
        with pytest.raises(SystemExit, match=message):
            main(["--report", name, "--workdir", "whole"])

    adding = ["--keep", "toy.py", "--name", "parts", "--workdir"]
    for name in ("deep", "flat"):
        loopjax.study("toy.py", name, {"conditions": name})
        main([*adding, name, *["--add"] * (name == "flat")])
    joined = read_kept(RESULTS / "parts")[1]
    assert set(joined.runs) == set(kept.runs) and len(joined.rows) == len(kept.rows)
    with pytest.raises(SystemExit, match="already keeps flat"):
        main([*adding, "flat", "--add"])

    assert remake(tmp_path, write=False) == []
    rows = RESULTS / "toy/results.csv"
    rows.write_text(rows.read_text().replace("score,3.125", "score,9"))
    assert remake(tmp_path, write=False) == [f"{page}: {n} of toy" for n in ("claims", "curve")]
    page.write_text("<!-- toy: claim -->\n")
    with pytest.raises(SystemExit, match="Did you mean 'claims'"):
        main([])
