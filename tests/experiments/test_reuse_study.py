import pytest

import loopjax
from loopjax.analysis.diagnosis import passes
from loopjax_experiments.mealy.measure import Bench

ONE_DEVICE = {"mesh.data": 1, "mesh.fsdp": 1, "mesh.tensor": 1}


@pytest.fixture(scope="module")
def studied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reuse")
    changes = {"measure.flops_share": 0.8, "measure.learned_accuracy": 0.0, "measure.delays": 0}
    return folder, loopjax.study("reuse:smoke", folder, ONE_DEVICE | changes)


@pytest.mark.slow
def test_exits_keep_within_the_share_of_flops_and_a_delay_only_adds_depth(studied):
    folder, results = studied
    [whole], [spent] = (results.where(metric=f"{m}_flops").values() for m in ("full", "exit"))
    assert 0.6 < spent / whole < 0.85
    depths = results.where(metric="frozen_depth").values()
    assert depths[0] < depths[1] < 3
    figures = {path.stem for path in (folder / "figures").glob("*.png")}
    assert figures == {"reuse_delay", "reuse_retention", "reuse_depth", "validation_curves"}


@pytest.mark.slow
def test_the_diagnosis_of_a_mealy_run_has_the_mealy_studys_figures(studied, tmp_path, monkeypatch):
    monkeypatch.setattr(passes, "READOUTS", {})
    folder = studied[0] / "runs" / "mealy_arrival" / "seed_0"
    found = loopjax.diagnose(folder, None, tmp_path)
    options = loopjax.config.as_config({"machines": 16, "traces": 32})
    run = loopjax.Run("", 0, loopjax.load_config("mealy:smoke"), options, folder)
    bench = Bench(loopjax.load(folder), run)
    answers = loopjax.answers_by_loop(bench.model, bench.tokens, 12)
    right = (answers[:, :, -1] == bench.truth[:, -1]).all(-1)
    assert found.where(condition="plain", metric="accuracy").values() == right.mean(1).tolist()
    assert right[2].any()
    lost = [1 - right[loop][right[2]].mean() for loop in range(2, 12)]
    assert found.where(metric="lost_share").values() == pytest.approx(lost)
    arrival = loopjax.arrival_loops(answers[:3]).max(-1)
    frozen = bench.right(loopjax.Freeze(arrival, bench.position > 0))[:, -1].mean()
    assert found.where(condition="frozen", metric="accuracy", delay=0).values() == [frozen]
