import os
import signal
import threading

import pytest

import loopjax
from loopjax import UserError
from loopjax.parallel.jobs import shares
from loopjax.studies import locks, one_run


def test_jobs_share_out_the_cores_or_the_devices(monkeypatch):
    assert [each.cores for each in shares(2, "cpu", 1, [0, 2, 4, 6, 8])] == [[0, 2], [4, 6]]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    found = [each.environment["CUDA_VISIBLE_DEVICES"] for each in shares(2, "gpu", 4, [0])]
    assert found == ["4,5", "6,7"]
    assert [each.environment["TPU_VISIBLE_CHIPS"] for each in shares(2, "tpu", 4, [0])] == [
        "0",
        "1",
    ]
    with pytest.raises(UserError, match="3 jobs need as many devices, and there are 2"):
        shares(3, "gpu", 2, range(8))


def test_a_run_that_another_process_has_is_left_until_last_and_then_taken_up(tmp_path, monkeypatch):
    trained, is_claimed, may_end = [], threading.Event(), threading.Event()

    def other():
        with locks.claiming(tmp_path / "runs/a/seed_0", waits=False):
            is_claimed.set()
            may_end.wait(60)

    def train(config, folder):
        trained.append(config.seed)
        if config.seed == 2:
            may_end.set()

    monkeypatch.setattr(one_run, "train", train)
    monkeypatch.setattr(one_run, "read_metrics", lambda folder: [])
    threading.Thread(target=other).start()
    is_claimed.wait(60)
    study = loopjax.Study("lm:smoke", {"a": {}}, seeds=3, measure=lambda model, run: [])
    loopjax.study(study, tmp_path)
    assert trained == [1, 2, 0]


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="two jobs need two cores")
def test_two_jobs_give_the_rows_of_one_even_if_one_is_killed(small_run, tmp_path):
    parent, killed = os.getpid(), tmp_path / "killed"

    def measure(model, run):
        if os.getpid() != parent and run.seed == 0 and not killed.exists():
            killed.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        yield {"metric": "loss", "value": loopjax.read_metrics(run.folder)[-1]["valid/loss"]}
        with (run.folder / "measured").open("a") as file:
            file.write(f"{os.getpid()}\n")

    study = loopjax.Study("lm:smoke", {"a": {}}, seeds=4, measure=measure)
    two = loopjax.study(study, tmp_path / "two", small_run, jobs=2)
    one = loopjax.study(study, tmp_path / "one", small_run)
    assert killed.exists() and two.values() == pytest.approx(one.values(), rel=1e-4)
    workers = [path.read_text().split() for path in tmp_path.glob("two/runs/a/*/measured")]
    assert list(map(len, workers)) == [1] * 4 and [str(parent)] not in workers
