"""The norms that are logged, the steps that are skipped, and the causes that are named."""

import jax.numpy as jnp
import numpy as np
import pytest

import loopjax
from loopjax.layers.parameters import named_parameters
from loopjax.runs.folder import RunFolder
from loopjax.training.guard import Guard
from loopjax.training.health import group_of
from loopjax.training.trainer import Diverged

pytestmark = pytest.mark.interpreted

TINY = {"model.width": 8, "model.heads": 2, "model.vocab_size": 5, "model.context": 4}
TINY |= {"mesh.data": 1, "mesh.fsdp": 1, "mesh.tensor": 1, "train.batch_size": 2}


class Counting(loopjax.Task):
    """Each target is one more than its input. The batch `bad` has weights that are not finite."""

    def __init__(self, batch_size, seed, bad=-1):
        self.size, self.bad = batch_size, bad

    def batch(self, step):
        inputs = np.random.default_rng(step).integers(4, size=(self.size, 4), dtype=np.int32)
        weights = np.full(inputs.shape, np.inf if step == self.bad else 1, np.float32)
        return {"inputs": inputs, "targets": inputs + 1, "weights": weights}


def config(**keys):
    return loopjax.load_config("lm:smoke", TINY | {"task.kind": Counting, **keys})


def skipped(norms, skip_above=10.0):
    guard, found = Guard.first(), []
    for step, norm in enumerate(norms):
        guard, skips = guard.after(jnp.int32(step), jnp.float32(1), jnp.float32(norm), skip_above)
        found += [step] * bool(skips)
    assert guard.total == len(found)
    return found


def test_a_spike_is_skipped_but_a_lasting_rise_is_soon_accepted():
    calm = [1.0] * 32
    assert skipped([*calm, 9, 1, 1000, 1, np.nan, 1]) == [34, 36]
    assert skipped([*calm, 100, 100, 100, 100]) == [32, 33]
    assert skipped([1, 1, 1000, np.inf]) == [3]  # Too few steps are known to call it a spike.
    assert skipped([*calm, 1e9, np.nan], skip_above=None) == [33]


def test_parameters_are_grouped_by_their_place_and_their_layer():
    names = ("groups.0.blocks.1.ffn.up.kernel", "coda.0.attention_norm.gain", "head.kernel")
    assert list(map(group_of, names)) == ["loop.ffn", "coda.norms", "head"]


def test_the_logged_norms_are_those_of_the_states_and_of_the_change_in_the_weights(tmp_path):
    keys = {"train.log_every": 1, "train.steps": 1, "model.loop_norm": False}
    first = loopjax.train(config(**keys), tmp_path)
    second = loopjax.train(config(**keys), tmp_path, {"train.steps": 2})
    row = loopjax.read_metrics(tmp_path)[-1]
    states = first(Counting(2, 0).batch(1)["inputs"], observe=loopjax.Trace()).observed
    states = np.asarray(states)
    for loop, (before, after) in enumerate(zip([0, *states], states, strict=False), 1):
        for name, x in (("state_norm", after), ("state_update", after - before)):
            assert row[f"{name}/loop_{loop}"] == pytest.approx(np.mean(x**2) ** 0.5, rel=1e-4)
    change = named_parameters(second)["head.kernel"] - named_parameters(first)["head.kernel"]
    assert row["update_norm/head"] == pytest.approx(np.linalg.norm(np.asarray(change)), rel=1e-3)
    groups = [x for name, x in row.items() if name.startswith("gradient_norm/")]
    assert np.linalg.norm(groups) == pytest.approx(row["gradient_norm"], rel=1e-5)


def test_a_run_survives_a_bad_batch_and_resumes_exactly(tmp_path):
    bad = config(**{"task.bad": 2, "train.steps": 6, "train.log_every": 1})
    bad.train.checkpoint_every, bad.train.keep_checkpoints = 1, None
    whole = named_parameters(loopjax.train(bad, tmp_path / "whole"))
    rows = loopjax.read_metrics(tmp_path / "whole")
    assert [row.get("skipped_steps", 0) for row in rows] == [0, 0, 1, 1, 1, 1]
    assert "loss" not in rows[2] and rows[2]["parameter_norm"] == rows[1]["parameter_norm"]

    resumed = loopjax.branch(tmp_path / "whole", tmp_path / "resumed", step=3, config=bad)
    for name, value in named_parameters(resumed).items():
        assert np.isfinite(value).all()
        np.testing.assert_array_equal(value, whole[name], err_msg=name)
    assert loopjax.read_metrics(tmp_path / "resumed")[-1]["skipped_steps"] == 1


class Exploding(loopjax.Cell):
    """From half way through training, its second iteration overflows."""

    def __call__(self, state, step):
        is_late = _progress(step) >= 0.5
        factor = jnp.where(is_late & (step.number == 2), jnp.inf, 1)
        return self.run_blocks(state + step.source, step) * factor


def _progress(step):
    return 0 if step.context.progress is None else step.context.progress


def test_a_run_that_diverges_names_the_loop_and_keeps_its_rows_and_a_good_checkpoint(tmp_path):
    keys = {"model.cell": Exploding, "train.steps": 8, "train.log_every": 100}
    keys |= {"train.checkpoint_every": 2, "train.keep_checkpoints": 1}
    with pytest.raises(Diverged) as raised:
        loopjax.train(config(**keys), tmp_path)
    message = str(raised.value)
    assert (
        "loss is not finite (nan) at step 5 (the state is first not finite after loop 2" in message
    )
    assert "the weights that grew most are " in message and "3 steps had to be skipped" in message
    rows = loopjax.read_metrics(tmp_path)
    assert [(row["step"], "loss" in row) for row in rows] == [(n, n < 5) for n in range(1, 8)]
    assert RunFolder(tmp_path).checkpoint(4).exists()
    assert "newest checkpoint has the weights that failed" in message
    article = loopjax.report_runs(tmp_path, tmp_path / "report").article
    assert "diverged: no loss after step 4 is finite" in article
