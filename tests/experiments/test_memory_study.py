import json
import math
from pathlib import Path

import numpy as np
import pytest

import loopjax
from loopjax.config.run import parse_config
from loopjax.evaluation.scoring import Scorer, Scores
from loopjax.studies.baselines import _parameters
from loopjax.studies.definition import Design
from loopjax_experiments.common.benchmarks import benchmark_rows
from loopjax_experiments.memory import get_study
from loopjax_experiments.memory.measure import benchmark_means, onset_loss
from loopjax_experiments.memory.report import _onsets

ONE_DEVICE = {"mesh.data": 1, "mesh.fsdp": 1, "mesh.tensor": 1}


def history(*loops):
    return [{"step": n, "valid/loss": 9 - n, "expected_loops": x} for n, x in enumerate(loops)]


def test_the_onset_is_where_the_greatest_rise_begins():
    assert onset_loss(history(1.7, 1.5, 1.2, 1.25, 1.6, 2.2, 2.1)) == 5
    assert math.isnan(onset_loss(history(1.7, 1.5, 1.2, 1.21)))


def test_a_run_that_ends_with_fewer_loops_than_it_began_with_has_no_onset():
    rows = [
        {"seed": seed, "metric": metric, "value": value}
        for seed, pair in enumerate([(1.59, -0.3), (2.5, 0.4)])
        for metric, value in zip(("onset_loss", "loops_gained"), pair, strict=True)
    ]
    assert _onsets(loopjax.Results(rows, [], None)) == [2.5]


def test_the_paper_size_takes_each_tasks_own_olmes_metric(tmp_path, monkeypatch, random_model):
    """The right choice loses on raw likelihood, and wins by its own task's rule alone."""
    options, choices = Design(get_study("paper"), {}).options, (" a", " long")
    monkeypatch.chdir(tmp_path)
    for entry in options.tasks:
        (folder := Path(entry.partition("=")[2])).mkdir(parents=True)
        task = folder.parent.name
        rows = [
            {"task_name": task, "doc_id": document, "idx": index, "label": label}
            | {"request": {"context": context, "continuation": choice}}
            for label in [int(task != "winogrande")]
            for document, context in [(0, task), (10**6, "Answer:")][
                : 1 + (task == "arc_challenge")
            ]
            for index, choice in enumerate(choices[: 1 + ("math" not in task)])
        ]
        (folder / "requests.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def requests(self, asked, name):
        long = {"arc_challenge": -9.0, "Answer:": -20.0}
        scores = np.array(
            [[long.get(r.context, -3.0) if "l" in r.continuation else -2.0 for r in asked]]
        )
        return Scores(log_probability=scores, is_greedy=scores > 0)

    monkeypatch.setattr(Scorer, "requests", requests)
    run = loopjax.Run("open", 0, loopjax.load_config("memory:paper"), options, tmp_path)
    assert benchmark_means(list(benchmark_rows(random_model("gpt2"), run))) == pytest.approx(
        {
            "maths_bits_per_byte": 1 / math.log(2),
            "commonsense_accuracy": 1 / 6,
            "olmes_accuracy": 1.0,
            # With one question in a task, a rule that reads only the choices' lengths is right.
            "commonsense_guess": 1.0,
            "olmes_guess": 1.0,
        }
    )


def test_maths_and_commonsense_are_means_over_their_own_tasks():
    scores = {
        "gsm8k": {"bits_per_byte": 1.0},
        "math": {"bits_per_byte": 2.0},
        "math/algebra": {"bits_per_byte": 9.0},
        "copa": {"bits_per_byte": 9.0, "acc": 0.5},
        "piqa": {"acc": 0.7},
    }
    rows = [
        {"task": task, "metric": f"benchmark/{metric}", "value": value}
        for task, own in scores.items()
        for metric, value in own.items()
    ]
    expected = {"maths_bits_per_byte": 1.5, "commonsense_accuracy": 0.6}
    assert benchmark_means(rows) == pytest.approx(expected)
    assert benchmark_means([]) == {}


def test_the_pair_has_baselines_matched_to_its_own_models():
    design = Design(get_study("small"), {})
    for task in ("lookups", "facts", "permutations"):
        base, loop3, memory, wide = (
            _parameters(parse_config(design.run_config(f"{task}_{name}", 0)).model)
            for name in ("base", "loop3", "open", "wide")
        )
        assert (base, wide) == pytest.approx((loop3, memory), rel=0.02)
        assert memory > 1.5 * loop3


@pytest.mark.slow
def test_the_smoke_study_says_what_was_not_run_and_what_did_not_move(tmp_path, corpus):
    results = loopjax.study("memory:smoke", tmp_path, ONE_DEVICE | {"data.train": str(corpus)})
    page, last = (tmp_path / "report.html").read_text(), tmp_path / "runs" / "open" / "seed_0"
    assert "Maths bits per byte: not run" in page
    assert "moved in 0 of 1" in page and "open, seed 0: did not learn" in page
    logged = loopjax.read_metrics(last)[-1]
    by_layer = results.where(condition="open", metric="expected_loops_by_layer")
    assert {row["layer"]: row["value"] for row in by_layer.rows} == {
        layer: logged[f"expected_loops/layer_{layer}"] for layer in (0, 1)
    }
    values = {(row["condition"], row["metric"]): row["value"] for row in results.rows}
    assert values["facts_base", "facts_recalled"] == 64 * values["facts_base", "accuracy"]
    assert values["permutations_base", "steps_solved"] <= 1  # The first answer is its own input.
    # Repeating the shuffle is right at the first of eight positions, and else one time in six.
    guess = values["permutations_base", "guess_accuracy"]
    assert guess == pytest.approx((1 + 7 / 6) / 8, abs=0.015)
    assert (tmp_path / "figures" / "by_layer.png").exists()
