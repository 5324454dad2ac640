"""Only what loopjax wrote is replaced, a run's record stays true, and a study mixes no data."""

import io
import json
import runpy
import shutil
from pathlib import Path

import pytest
from matplotlib.figure import Figure

import loopjax
from loopjax import UserError
from loopjax.cli import main

pytestmark = pytest.mark.interpreted

RELEASED = Path(__file__).parent / "released"
RECIPE = runpy.run_path(str(RELEASED / "record_703d8b1.py"))
RUN, STUDY = RECIPE["RUN"], loopjax.Study(RECIPE["RUN"], RECIPE["STUDY"])
ONE_MORE = RECIPE["STUDY_STEPS"] | {"conditions": "two", "seeds": 2}

COMMANDS = {
    "train": lambda out: loopjax.train(RUN, out),
    "study": lambda out: loopjax.study(STUDY, out, RECIPE["STUDY_STEPS"]),
    "diagnose": lambda out: loopjax.diagnose("export", "text.txt", out),
    "readouts": lambda out: loopjax.compare_readouts("export", "text=text.txt", out),
    "prepare": lambda out: loopjax.prepare("text.txt", out),
    "export": lambda out: loopjax.export("export", out),
}


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED / "703d8b1", tmp_path / "copy"))


def put(path, content=b"mine"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)


def files(folder):
    found = (path for path in Path(folder).rglob("*") if path.is_file() and path.name[0] != ".")
    return {path: path.read_bytes() for path in found}


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("train", ["config.json"]),
        ("train", ["tokenizer_config.json"]),
        ("train", ["chat_template.jinja"]),
        ("train", ["checkpoints/5.orbax-checkpoint-tmp/weights"]),
        ("study", ["runs/notes.txt", "results.csv"]),
        ("study", ["figures/metrics.png"]),
        ("study", ["runs/two/seed_0/tokenizer.json"]),
        ("diagnose", ["figures/compute.png"]),
        ("diagnose", ["policy.json"]),
        ("readouts", ["figures/readouts.png"]),
        ("prepare", ["tokenizer.json"]),
        ("export", ["config.json"]),
    ],
)
def test_someone_elses_files_are_refused_and_kept(command, names):
    for name in names:
        put(f"out/{name}")
    before = files("out")
    with pytest.raises(UserError):
        COMMANDS[command]("out")
    assert files("out") == before


@pytest.mark.parametrize("name", ["results.csv", "report.html"])
def test_our_record_does_not_vouch_for_a_file_that_we_did_not_write(name):
    put(f"study/{name}")
    put("out/policy.json", Path("policy.json").read_bytes())
    put(f"out/{name}")
    for command, out in (("study", "study"), ("diagnose", "out")):
        with pytest.raises(UserError, match=f"did not write {out}/{name}"):
            COMMANDS[command](out)
        assert Path(out, name).read_text() == "mine"


def test_our_figures_are_replaced_an_earlier_releases_too_and_a_users_never():
    COMMANDS["study"]("study")
    COMMANDS["study"]("study")
    [figure, *_] = sorted(Path("study/figures").iterdir())
    Figure().savefig(unsigned := io.BytesIO(), format="png")
    figure.write_bytes(unsigned.getvalue())  # as 703d8b1 wrote it, and named it in its report
    COMMANDS["study"]("study")
    assert figure.read_bytes() != unsigned.getvalue()
    put(figure)
    with pytest.raises(UserError, match="did not write"):
        COMMANDS["study"]("study")
    assert figure.read_text() == "mine"


def test_the_record_keeps_what_trained_each_step():
    def record():
        return json.loads(Path("adamw/config.json").read_text())

    own = RECIPE["RUNS"]["adamw"]
    loopjax.train(RUN, "adamw", own | {"optimizer.learning_rate": 0.01})
    finished = record()
    assert finished["config"]["optimizer"]["learning_rate"] == 0.01
    change = {"key": "optimizer.learning_rate", "value": 0.02, "until_step": 3}
    assert finished["earlier_settings"] == [change]

    with pytest.raises(
        loopjax.UserError, match=r"would have no effect: optimizer\.learning_rate was 0\.01"
    ):
        loopjax.train(RUN, "adamw", own | {"optimizer.learning_rate": 0.5})
    assert record() == finished


@pytest.mark.parametrize("line", [b"{broken", b"[1]", b'{"loss": 1}', b"\xff", b"[" * 10**5])
def test_a_broken_line_of_metrics_is_named_and_nothing_is_lost(line):
    first, *rest = Path("adamw/metrics.jsonl").read_bytes().splitlines(keepends=True)
    put("adamw/metrics.jsonl", content := b"".join([first, line + b"\n", *rest]))
    with pytest.raises(UserError, match=r"metrics\.jsonl, line 2 is not a row"):
        loopjax.train(RUN, "adamw", RECIPE["RUNS"]["adamw"])
    assert Path("adamw/metrics.jsonl").read_bytes() == content


def test_metrics_that_an_editor_saved_keep_their_last_row_and_a_cut_one_goes():
    rows, saved = loopjax.read_metrics("adamw"), Path("adamw/metrics.jsonl").read_bytes()
    put("adamw/metrics.jsonl", b"\xef\xbb\xbf" + saved.replace(b"\n", b"\r\n").rstrip())
    assert loopjax.read_metrics("adamw") == rows
    put("adamw/metrics.jsonl", saved[:-2])
    assert loopjax.read_metrics("adamw") == rows[:-1]


def test_an_earlier_releases_study_takes_no_seed_on_changed_text():
    put("text.txt", RECIPE["TEXT"].replace("is", "IS").encode())
    with pytest.raises(UserError, match="different data"):
        loopjax.study(STUDY, "study", ONE_MORE)
    assert not Path("study/runs/two/seed_1").exists()
    put("text.txt", RECIPE["TEXT"].encode())
    assert loopjax.study(STUDY, "study", ONE_MORE).distinct("seed") == [0, 1]


@pytest.mark.slow
def test_a_study_goes_on_once_its_runs_are_deleted_and_beside_other_figures():
    put("out/figures/paper.pdf")
    COMMANDS["study"]("out")
    shutil.rmtree("out/runs")
    assert COMMANDS["study"]("out").rows
    assert Path("out/figures/paper.pdf").read_text() == "mine"


def test_a_condition_needs_no_other_conditions_data():
    study = loopjax.Study(RUN, {name: {"data.train": f"{name}.txt"} for name in "ab"}, seeds=1)
    for name in "ab":
        shutil.copy("text.txt", f"{name}.txt")
        results = loopjax.study(study, "out", RECIPE["STUDY_STEPS"] | {"conditions": name})
        Path(f"{name}.txt").unlink()
    assert results.distinct("condition") == ["a", "b"]


def test_validation_text_counts_too_and_so_do_results_from_other_machines():
    asked = ONE_MORE | {"data.valid": "valid.txt", "seeds": 1}
    put("valid.txt", b"1 times 1 is 1.")
    loopjax.study(STUDY, "here", asked)
    put("valid.txt", b"Quite another text.")
    with pytest.raises(UserError, match="different data"):
        loopjax.study(STUDY, "here", asked | {"seeds": 2})
    loopjax.study(STUDY, "there", asked | {"seed": 1})
    result = "runs/two/seed_1/result.json"
    put(f"here/{result}", Path("there", result).read_bytes())
    with pytest.raises(UserError, match=r"seed_0 and .*seed_1 were made on different data"):
        loopjax.study(STUDY, "here", asked, report_only=True)


def test_escape_codes_in_a_files_name_reach_no_terminal(capsys):
    put("\x1b[2J.txt", b"text")
    main(["prepare", "\x1b[2J.txt", "--out", "\x1b[2J"])
    with pytest.raises(SystemExit):
        main(["prepare", "\x1b[2J.absent", "--out", "other"])
    errors = capsys.readouterr().err
    assert "\x1b[2J" not in errors and errors.count(r"\x1b[2J") >= 2
