"""The optimizer's state, a weight average, a carry and a teacher, against NumPy."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from ml_collections import FrozenConfigDict

import loopjax
from loopjax import UserError
from loopjax.cli import main
from loopjax.config.run import parse_config
from loopjax.layers.parameters import named_parameters
from loopjax.runs.checkpoints import saved_steps
from loopjax.runs.folder import as_json
from loopjax.training.step import Learner

RELEASED = Path(__file__).parents[1] / "released" / "703d8b1"
ROWS, WIDTH, STEPS, RATE, DECAY = 8, 4, 6, 0.1, 0.75
ONE_DEVICE = {"mesh.data": 1, "mesh.fsdp": 1, "mesh.tensor": 1}
SPLIT = {"mesh.data": 2, "mesh.fsdp": 2, "train.micro_batches": 2}


class Linear(loopjax.Network):
    def __init__(self, rngs):
        first = jax.random.normal(rngs(), (WIDTH, WIDTH))
        self.loops, self.embedding = 1, nnx.Param(first, axes=("vocab", "embed"))

    def run(self, batch, plan, edit=None, observe=None):
        step = lambda state, tick: state @ self.embedding[...]  # noqa: E731
        return loopjax.loop(step, batch["inputs"], plan, edit, observe)

    def read(self, state, batch):
        return state


class Points(loopjax.Task):
    def __init__(self, batch_size, seed):
        pass

    def batch(self, step):
        inputs = np.random.default_rng(step).normal(size=(ROWS, 1, WIDTH)).astype(np.float32)
        return {"inputs": inputs, "targets": inputs.argmax(-1), "weights": np.ones((ROWS, 1), "f")}

    def validation_batches(self, batch_size):
        return [self.batch(99)]


class Imitate:
    """Each row's input is mixed with its earlier ones."""

    def initial_carry(self, model, batch):
        return {"mix": jnp.ones(batch["inputs"].shape), "keys": batch["keys"]}

    def __call__(self, model, batch, key, carry, teacher):
        mix = (carry["mix"] + batch["inputs"]) / 2
        error = mix @ model.embedding[...] - mix @ teacher.embedding[...]
        return {"loss": ((error**2).sum() / 2, len(mix))}, carry | {"mix": mix}


def momentum(schedule):
    return optax.sgd(schedule, momentum=0.5)


def linear(overrides):
    steady = {"learning_rate": RATE, "warmup_steps": 0, "final_share": 1, "weight_decay": 0}
    config = {
        "model": {"kind": Linear},
        "task": {"kind": Points},
        "optimizer": {"kind": momentum, "clip": None, **steady},
        "train": {"steps": STEPS, "batch_size": ROWS, "log_every": 1},
    }
    return loopjax.load_config(config, ONE_DEVICE | overrides)


def weights(run, **which):
    return np.asarray(loopjax.load(run, config=linear({}), **which).embedding[...])


def untimed(run):
    return [row | {"tokens_per_second": 0} for row in loopjax.read_metrics(run)]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    loopjax.train(linear({"seed": 1, "train.steps": 1}), folder)
    return folder


def distilling(teacher):
    kept = {"train.checkpoint_every": 3, "optimizer.average_decay": DECAY}
    return {"objective.kind": Imitate, "train.teacher": str(teacher), **kept}


@pytest.mark.parametrize("mesh", [ONE_DEVICE, SPLIT, SPLIT | {"mesh.gather_once": False}])
def test_the_whole_state_follows_its_equations_and_resumes_exactly(tmp_path, teacher, mesh):
    source, run = shutil.copytree(teacher, tmp_path / "teacher"), tmp_path / "run"
    config, rows = linear(distilling(source) | mesh), []
    loopjax.train(config, run, callbacks=[rows.append])
    assert rows == loopjax.read_metrics(run)

    key = jax.random.fold_in(jax.random.key(0), 0)
    w, target = np.asarray(Linear(nnx.Rngs(key)).embedding[...]), weights(teacher)
    mix, trace, history = np.ones((ROWS, WIDTH)), 0, []
    for step, row in enumerate(rows):
        mix = (mix + Points(ROWS, 0).batch(step)["inputs"][:, 0]) / 2
        error = mix @ (w - target)
        assert row["loss"] == pytest.approx((error**2).sum() / 2 / ROWS, 1e-4)
        trace = mix.T @ error / ROWS + 0.5 * trace
        history.append(w := w - RATE * trace)
    average = np.average(history, 0, DECAY ** np.arange(STEPS)[::-1])
    np.testing.assert_allclose(weights(run, step=3), history[2], atol=1e-5)
    np.testing.assert_allclose(averaged := weights(run, averaged=True), average, atol=1e-5)
    valid = Points(ROWS, 0).batch(99)
    losses = optax.softmax_cross_entropy_with_integer_labels(
        valid["inputs"] @ averaged, valid["targets"]
    )
    assert rows[-1]["valid/averaged/loss"] == pytest.approx(float(losses.mean()), 1e-4)

    before = untimed(run)
    shutil.rmtree(run / "checkpoints" / str(STEPS))
    shutil.rmtree(source / "checkpoints" / "1" / "parameters")  # The run has its own copy.
    loopjax.train(config, run)
    assert untimed(run) == before
    np.testing.assert_array_equal(weights(run, averaged=True), averaged)


def test_every_part_is_sharded_like_its_parameter(teacher):
    run = parse_config(linear(distilling(teacher) | {"optimizer.kind": "adamw"}))
    state = Learner(run, loopjax.make_mesh((2, 2, 2))).abstract_state
    matrices = [x for x in jax.tree.leaves(state) if x.ndim == 2]
    assert len(matrices) == 5  # the weights, Adam's two, the average and the teacher
    assert {x.sharding.spec for x in matrices} == {jax.P("tensor", "fsdp")}


class Counting(Imitate):
    def initial_carry(self, model, batch):
        return 0


class Growing(Imitate):
    def __call__(self, model, batch, key, carry, teacher):
        return super().__call__(model, batch, key, carry, teacher)[0], carry["mix"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"objective.kind": "last_loop"}, "must take `teacher` when train.teacher is set"),
        ({"train.teacher": ""}, "missing a required argument: 'teacher'"),
        ({"objective.kind": Counting}, "a row for each of the 8 examples"),
        ({"objective.kind": Growing}, "a carry like the one it got"),
        ({"train.keep_best": "valid/loss"}, "without train.validate_every"),
        ({"train.keep_best": "valid/los", "train.validate_every": 1}, "mean 'valid/loss'"),
        ({"train.validate_loops": (0,)}, "at least 1"),
    ],
)
def test_a_mistake_is_named(tmp_path, teacher, change, message):
    with pytest.raises(UserError, match=message):
        loopjax.train(linear(distilling(teacher) | change), tmp_path)


def test_a_teacher_with_another_tokenizer_is_refused(tmp_path, small_run):
    with pytest.raises(UserError, match="has another tokenizer"):
        loopjax.train("lm:smoke", tmp_path, small_run | distilling(RELEASED / "muon"))


def backwards(model, batch, key):
    return {"loss": (-model.losses(model.run(batch, batch["plan"]).state, batch).sum(), ROWS)}


def test_the_best_checkpoint_outlives_newer_ones_and_all_can_be_kept(tmp_path):
    best = {"train.keep_best": "valid/loss", "train.validate_every": 2, "objective.kind": backwards}
    loopjax.train(linear(best | {"train.keep_checkpoints": 1}), tmp_path)
    scores = [row["valid/loss"] for row in loopjax.read_metrics(tmp_path)[1::2]]
    assert scores == sorted(scores) and saved_steps(tmp_path / "checkpoints") == [2, 6]
    np.testing.assert_array_equal(weights(tmp_path, step="best"), weights(tmp_path, step=2))
    for which, message in [({"step": 4}, "kept these steps: 2, 6"), ({"averaged": True}, "decay")]:
        with pytest.raises(UserError, match=message):
            weights(tmp_path, **which)
    more = {"train.keep_checkpoints": None, "train.steps": 12, "train.validate_loops": (2,)}
    loopjax.train(linear(best | more), tmp_path)
    assert saved_steps(tmp_path / "checkpoints") == [2, 6, 8, 10, 12]


def test_more_steps_are_said_to_move_the_rate(tmp_path, capsys):
    for steps in (2, 4):
        loopjax.train(linear({"optimizer.final_share": 0, "train.steps": steps}), tmp_path)
    _, last, following, end = (row["learning_rate"] for row in loopjax.read_metrics(tmp_path))
    said = f"from {last:.3g} at step 2 to {following:.3g} at the next, and ends at {end:.3g}"
    assert f"now spans 4 steps, not 2: the learning rate goes {said}" in capsys.readouterr().err


def test_an_old_run_takes_defaults_for_new_keys_and_keeps_its_old_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy"))
    record = json.loads(Path("muon/config.json").read_text())
    config, old = record["config"], named_parameters(loopjax.load("muon"))
    del config["model"]["qk_norm"]
    Path("muon/config.json").write_text(json.dumps(record))
    for key, value in {"model.qk_norm": True, "optimizer.average_decay": 0.9}.items():
        with pytest.raises(UserError, match=f"different run: {key} was (False|None)"):
            loopjax.train(config, "muon", {key: value})
    loopjax.train(config, "muon")
    assert json.loads(Path("muon/config.json").read_text())["version"] == 3

    main(["export", "muon", "--step", "3", "--out", "early"])
    for name, value in named_parameters(loopjax.load("early")).items():
        np.testing.assert_array_equal(value, old[name])
    with pytest.raises(UserError, match="one set of weights"):
        loopjax.load("early", step=3)


@pytest.mark.parametrize(
    "command",
    [
        ["eval", "--task", "text=unread.txt"],
        ["readouts", "--task", "text=unread.txt", "--workdir", "unused"],
        ["diagnose", "--workdir", "unused"],
        ["generate", "--prompt", "a"],
    ],
)
def test_each_command_asks_for_the_chosen_weights(command, capsys):
    for flag, message in [("--step=2", "kept these steps: 3."), ("--averaged", "no averaged")]:
        with pytest.raises(SystemExit):
            main([command[0], str(RELEASED / "muon"), flag, *command[1:]])
        assert message in capsys.readouterr().err


def test_a_record_holds_frozen_options_and_rates_may_be_a_dict():
    options = FrozenConfigDict({"rank": 2, "inner": {"sizes": (1, 2), "rule": momentum}})
    inner = {"sizes": [1, 2], "rule": {"python": "momentum"}}
    assert as_json({"options": options}) == {"options": {"rank": 2, "inner": inner}}
    for rates in ({"*.gain": 0.5, "embedding": 3}, "*.gain=0.5,embedding=3"):
        found = parse_config(linear({"optimizer.rates": rates})).optimizer.multipliers
        assert found == [("*.gain", 0.5), ("embedding", 3)]


class Tallying(Linear):
    def __init__(self, rngs):
        super().__init__(rngs)
        self.rows, self.idle = loopjax.Buffer(jnp.int32(2**30)), loopjax.Buffer(jnp.int32(0))

    def run(self, batch, plan, edit=None, observe=None):
        self.rows[...] += len(batch["inputs"])
        self.idle[...] += 1
        return super().run(batch, plan, edit, observe)


def test_a_networks_own_buffers_change_unless_they_are_frozen(tmp_path):
    settings = {"model.kind": Tallying, "train.micro_batches": 2, "optimizer.frozen": ("idle",)}
    loopjax.train(config := linear(settings), tmp_path)
    model = loopjax.load(tmp_path, config=config)
    assert (model.rows[...] - 2**30, model.idle[...]) == (STEPS * ROWS // 2, 0)
