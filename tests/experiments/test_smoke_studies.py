import csv

import pytest

import loopjax
from loopjax.cli import main

pytestmark = pytest.mark.slow

ONE_DEVICE = ["--config.mesh.data=1", "--config.mesh.fsdp=1", "--config.mesh.tensor=1"]


def test_a_smoke_study_reports_that_it_did_not_learn(tmp_path):
    main(["study", "maze:smoke", "--workdir", str(tmp_path), *ONE_DEVICE])
    rows = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    assert {"maze_accuracy", "frozen_accuracy", "cached_accuracy"} <= {r["metric"] for r in rows}
    assert "seed 0: did not learn" in (tmp_path / "report.html").read_text()
    assert len(list((tmp_path / "figures").glob("*.png"))) >= 3


@pytest.mark.parametrize("learned", [False, True])
def test_the_halting_study_plots_readouts_only_for_runs_that_learned(tmp_path, learned):
    bar = ["--config.measure.learned_accuracy=0.0"] * learned
    main(["study", "halting:smoke", "--workdir", str(tmp_path), *ONE_DEVICE, *bar])
    rows = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    assert {"accuracy_by_depth", "depth_at_95", "latency"} <= {row["metric"] for row in rows}
    assert {float(row["value"]) for row in rows if row["metric"] == "exits_as_recorded"} == {1}
    assert ("seed 0: did not learn" in (tmp_path / "report.html").read_text()) != learned
    figures = {path.stem for path in (tmp_path / "figures").glob("*.png")}
    assert {"mano_by_loop", "latency"} <= figures
    assert ("mano_accuracy_by_depth" in figures) == learned


def test_pretraining_compares_equal_weights_and_equal_work(tmp_path, small_run):
    results = loopjax.study("pretrain:smoke", tmp_path, small_run)
    by_depth = results.where(metric="bits_per_byte_by_depth")
    passes = {
        c: by_depth.where(condition=c).distinct("block_passes")
        for c in by_depth.distinct("condition")
    }
    assert passes == {"looped": [1, 2, 3], "one_loop": [1], "unshared": [3]}
    assert (tmp_path / "figures" / "loss_by_depth.png").exists()
