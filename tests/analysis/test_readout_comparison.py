"""`loopjax readouts`, and the readout flags of the other commands."""

import csv
import json

import pytest

import loopjax
from loopjax.analysis.task_trajectories import halves
from loopjax.cli import main
from loopjax.evaluation.scoring import Scorer
from loopjax.evaluation.tasks import read_tasks

pytestmark = pytest.mark.interpreted


@pytest.fixture(scope="module")
def folder(random_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("gated")
    loopjax.export(random_model("ouro"), path)
    return str(path)


def copa(path, numbers):
    rows = (
        {"premise": f"It was {n}.", "choice1": "Up", "choice2": f"{n * n}", "question": "effect"}
        | {"label": n % 3 % 2}
        for n in numbers
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.slow
def test_figures_are_those_of_evaluating_the_test_half(folder, tmp_path):
    whole, half = (
        copa(tmp_path / "all.jsonl", range(24)),
        copa(tmp_path / "odd.jsonl", range(1, 24, 2)),
    )
    command = ["readouts", folder, "--task", f"copa={whole}", "--workdir", str(tmp_path / "out")]
    main([*command, "--readouts", "gate,fixed", "--depth", "2"])
    rows = list(csv.DictReader((tmp_path / "out" / "results.csv").read_text().splitlines()))
    found = {(row["condition"], row["form"], row["metric"]): float(row["value"]) for row in rows}
    assert {row["condition"] for row in rows} == {"no exit", "gate", "fixed", "oracle"}

    def evaluated(**options):
        return {
            r["metric"]: r["value"] for r in loopjax.evaluate(folder, {"copa": half}, **options)
        }

    assert found["no exit", "exit", "acc"] == evaluated()["acc"]
    depth = int(found["fixed", "recorded", "threshold"])
    assert depth <= 2
    expected = evaluated(loops=depth)["acc"]
    assert found["fixed", "recorded", "acc"] == found["fixed", "exit", "acc"] == expected
    gated = evaluated(readout="gate", threshold=found["gate", "recorded", "threshold"])
    assert found["gate", "exit", "acc"] == gated["acc"]

    with pytest.raises(loopjax.UserError, match="would be lost"):
        loopjax.compare_readouts(folder, {"copa": whole}, tmp_path / "out")


def test_each_problem_is_in_one_half_and_cut_ones_are_counted(random_model, tmp_path):
    problems = ["1?", "2?", "3?", "4?" * 20]
    rows = ({"problem": problem, "solution": "x", "type": "Algebra"} for problem in problems)
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    [task] = read_tasks({"math": path}, None, None, (), None, None)
    parts = halves(Scorer(random_model("ouro"), None), task, None)
    assert [(len(part.groups), part.cut_prompts) for part in parts] == [(2, 0), (2, 1)]


def test_text_has_no_accuracy_to_calibrate_for(folder, corpus, tmp_path):
    with pytest.raises(loopjax.UserError, match="target depth"):
        loopjax.compare_readouts(folder, {"text": corpus}, tmp_path, accuracy=0.5, limit=4)


def test_commands_report_the_mean_depth(folder, corpus, capsys):
    rule = ["--readout", "fixed", "--threshold", "2"]
    main(["generate", folder, "--prompt", "ab", "--max-new-tokens", "4", "--show-depth", *rule])
    printed = capsys.readouterr()
    assert "Mean depth: 2.00 of 3 loops" in printed.err and printed.out.startswith("ab\x1b[")
    main(["eval", folder, "--task", f"text={corpus}", "--limit", "2", "--json", *rule])
    assert {r["metric"]: r["value"] for r in json.loads(capsys.readouterr().out)}["mean_depth"] == 2
