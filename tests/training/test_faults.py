import json
import re
import shutil
import signal

import jax
import numpy as np
import pytest

import loopjax
from loopjax import UserError
from loopjax.layers.parameters import named_parameters
from loopjax.training import trainer


def untimed(run):
    return [row | {"tokens_per_second": 0} for row in loopjax.read_metrics(run)]


def saved(run):
    return sorted(int(p.name) for p in (run / "checkpoints").iterdir() if p.name.isdecimal())


def assert_as_unbroken(run, overrides, unbroken):
    ours = named_parameters(loopjax.train("lm:smoke", run, overrides))
    for name, value in named_parameters(unbroken[1]).items():
        np.testing.assert_array_equal(ours[name], value, err_msg=name)
    assert untimed(run) == untimed(unbroken[0])


@pytest.fixture
def troubled(tmp_path, start, random_depth):
    """Starts `loopjax train` in tmp_path/run, in a process that meets a fault."""

    def troubled(*fault, wait=True, keep=1):
        flags = [f"--config.{key}={value}" for key, value in random_depth.items()]
        flags.append(f"--config.train.keep_checkpoints={keep}")
        command = ["train", "lm:smoke", f"--workdir={tmp_path / 'run'}", *flags]
        child = start("with_fault", command, tmp_path / "errors", *fault)
        child.join(300 if wait else 0)
        return child

    return troubled


def test_a_run_stopped_and_killed_again_and_again_ends_with_the_same_bits(
    tmp_path, troubled, random_depth, unbroken
):
    run = tmp_path / "run"
    assert troubled("signal_as_logged", 1, signal.SIGTERM, signal.SIGTERM).exitcode == 0
    assert saved(run) == [2]
    for fault, whole in [
        (("kill_at_event", "open", "3.orbax-checkpoint-tmp/progress"), [[2]]),  # as it is written
        (("kill_at_event", "os.rename", "3.orbax-checkpoint-tmp"), [[2]]),  # before its commit
        (("kill_at_event", "os.rmdir", "/2.orbax-checkpoint-tmp"), [[3]]),  # as the last one goes
        (("signal_as_logged", 8, signal.SIGKILL), [[3], [3, 6], [6]]),  # with rows past the save
    ]:
        assert troubled(*fault).exitcode == -signal.SIGKILL, fault
        assert saved(run) in whole, fault
    assert_as_unbroken(run, random_depth, unbroken)
    assert not list(run.glob("checkpoints/*tmp*"))
    assert len({row["loops"] for row in untimed(run)}) > 1


def test_a_failed_save_exits_with_an_error_and_keeps_the_older_checkpoint(
    tmp_path, troubled, random_depth, unbroken
):
    run = shutil.copytree(unbroken[0], tmp_path / "run")
    for step in ("9", "10"):
        shutil.rmtree(run / "checkpoints" / step)
    assert troubled("limit_file_size", 12_000).exitcode == 1
    message = "error: The checkpoint of step 9 was not saved .*File too large"
    assert re.search(message, (tmp_path / "errors").read_text())
    assert saved(run) == [6]
    assert_as_unbroken(run, random_depth, unbroken)


def test_a_second_run_on_a_live_folder_is_refused(tmp_path, troubled, random_depth):
    child = troubled("signal_as_logged", 1, signal.SIGSTOP, wait=False)
    while child.is_alive() and not (tmp_path / "run" / "metrics.jsonl").exists():
        child.join(0.05)
    with pytest.raises(UserError, match="Another process is using"):
        loopjax.train("lm:smoke", tmp_path / "run", random_depth)
    child.kill()


def largest_file(folder):
    return max((p for p in folder.rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)


def flip_bits(checkpoint):
    path = largest_file(checkpoint / "parameters")
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def change_progress(checkpoint):
    path = checkpoint / "progress" / "metadata"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"step": 8}))


DAMAGE = {
    "a flipped bit": flip_bits,
    "a file cut short": lambda path: largest_file(path / "optimizer").write_bytes(b"ab"),
    "a missing part": lambda path: shutil.rmtree(path / "optimizer"),
    "another step": change_progress,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_named(tmp_path, random_depth, unbroken, damage):
    run = shutil.copytree(unbroken[0], tmp_path / "run")
    DAMAGE[damage](run / "checkpoints" / "10")
    with pytest.raises(UserError, match=r"checkpoints/10 cannot be read .* move it away"):
        loopjax.train("lm:smoke", run, random_depth)
    assert saved(run) == [6, 9, 10]
    if damage == "a flipped bit":
        with pytest.raises(UserError, match="checkpoints/10 cannot be read"):
            loopjax.load(run)
        (run / "checkpoints" / "10").rename(run / "checkpoints" / "10.damaged")
        assert_as_unbroken(run, random_depth, unbroken)
        assert (run / "checkpoints" / "10.damaged").exists()


def test_a_checkpoint_without_checksums_resumes_in_one_copy_of_the_state(
    tmp_path, random_depth, unbroken, monkeypatch
):
    run = shutil.copytree(unbroken[0], tmp_path / "run")
    shutil.rmtree(run / "checkpoints" / "10")
    path = run / "checkpoints" / "9" / "progress" / "metadata"
    progress = json.loads(path.read_text())
    del progress["checksums"]
    path.write_text(json.dumps(progress))

    def held(before):
        buffers = (shard.data for x in jax.live_arrays() for shard in x.addressable_shards)
        return {x.unsafe_buffer_pointer(): x.nbytes for x in buffers if x.ndim}.items() - before

    def watched(*arguments):
        restored = restore(*arguments)
        copies.append(sum(size for _, size in held(before)) / state_bytes)
        return restored

    state_bytes = 3 * sum(x.nbytes for x in named_parameters(unbroken[1]).values())
    restore, copies, alive, before = trainer.restore_state, [], jax.live_arrays(), held(set())
    monkeypatch.setattr(trainer, "restore_state", watched)
    assert_as_unbroken(run, random_depth, unbroken)
    assert copies == [pytest.approx(1, abs=0.05)]
    del alive  # held until now, so that no old address was used again
