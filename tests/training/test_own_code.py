"""A run knows its own code by what that computes: each edit is noticed, and no rewording is."""

import dataclasses
import functools
import json
import logging
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import loopjax
from loopjax.config.run import parse_config
from loopjax.layers.parameters import named_parameters
from loopjax.parallel.mesh import make_mesh
from loopjax.runs import behaviour
from loopjax.runs.code import changed_code
from loopjax.runs.saved import with_own_code
from loopjax.training.own_code import code_record

pytestmark = pytest.mark.interpreted

MODEL = {"vocab_size": 257, "context": 8, "width": 8, "heads": 2, "blocks": 1, "loops": 4}
ONE_STEP = {"train": {"steps": 1, "batch_size": 2}, "mesh": {"data": 1, "fsdp": 1, "tensor": 1}}


def record(**sections):
    """As a folder gives it back."""
    found = code_record(parse_config({"model": MODEL} | sections))
    return json.loads(json.dumps(found, allow_nan=False))


class Fading(loopjax.Cell):
    kept, penalty = 0.9, 1e-4

    def __call__(self, state, step):
        step.report("loss", self.penalty * jnp.square(state).mean(-1))
        return self.run_blocks(self.mixed(state, step), step)

    def mixed(self, state, step):
        return self.kept * state + 0.1 * step.source


class Reworded(loopjax.Cell):
    """Another layout of the state, another order of the arithmetic, and a figure for the log."""

    def start(self, source, keys):
        return {"h": source}

    def __call__(self, carried, step):
        h = carried["h"]
        step.report("loss", (h * h).sum(-1) / (1e4 * h.shape[-1]))
        step.report("size", abs(h).mean())
        return {"h": self.run_blocks(h + (step.source - h) / 10, step)}

    def read(self, carried):
        return carried["h"]


def edited(**parts):
    return type("Fading", (Fading,), parts)


def mixed(self, state, step):
    return Fading.mixed(self, state, step)


@functools.cache
def fading():
    return record(model=MODEL | {"cell": Fading})


EDITS = {
    "a constant": {"kept": 0.91},
    "a small loss": {"penalty": 1.01e-4},
    "the start": {"start": lambda self, source, keys: 0.99 * source},
    "what is read": {"read": lambda self, state: 1.01 * state},
    "the gradient": {"mixed": lambda c, x, step: mixed(c, jax.lax.stop_gradient(x), step)},
    "a late branch": {"mixed": lambda c, x, step: mixed(c, x, step) + 0.01 * (step.number > 6)},
    "a cap": {"mixed": lambda c, x, step: jnp.clip(mixed(c, x, step), -6, 6)},
    "training alone": {"start": lambda self, source, keys: source * (1 if keys is None else 0.9)},
}


QUICK = ("a constant", "the gradient")


@pytest.mark.parametrize(
    "edit",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in EDITS],
)
def test_an_edited_cell_is_noticed(edit):
    now = record(model=MODEL | {"cell": edited(**EDITS[edit])})
    assert "measures" in now["model.cell"]
    assert changed_code(fading(), now) == ["model.cell"]


def test_rewording_and_the_way_of_running_do_not_count():
    model = MODEL | {"cell": Reworded, "dtype": "bfloat16", "remat": "block"}
    with jax.set_mesh(make_mesh((2, 2, 2))), jax.default_prng_impl("rbg"):
        now = record(model=model, seed=5, train={"steps": 7}, optimizer={"learning_rate": 0.5})
    assert changed_code(fading(), now) == []


def test_a_run_with_no_own_code_runs_nothing(monkeypatch):
    monkeypatch.setattr(behaviour, "isolated", None)
    assert record() == record(task={"kind": "parity"}) == {}


def test_a_model_of_billions_is_measured_small():
    huge = {"vocab_size": 128_000, "context": 8192, "width": 8192, "heads": 64, "prelude": 40}
    entry = record(model=MODEL | huge | {"cell": Fading})["model.cell"]
    assert entry["size"] == "narrow"


@pytest.mark.slow
def test_a_block_is_not_blamed_for_its_cell_nor_a_cell_for_its_block():
    def block(scale):
        class Scaled(nnx.Module):
            def __init__(self, config, rngs):
                self.gain = nnx.Param(jnp.ones(config.width))

            def __call__(self, x, context, cache):
                return x + scale * jnp.tanh(self.gain[...] * x), cache

        return Scaled

    first, other_cell, other_block = (
        record(model=MODEL | {"cell": edited(kept=kept), "block": block(scale)})
        for kept, scale in ((0.9, 1), (0.8, 1), (0.9, 2))
    )
    assert changed_code(first, other_cell) == ["model.cell"]
    assert changed_code(first, other_block) == ["model.block"]


# A network, a task, an objective and an optimizer, all small enough to compile at once.


class Net(loopjax.Network):
    def __init__(self, rngs, activation=jnp.tanh, width=4, dtype="float32"):
        self.loops, self.activation, self.dtype = 3, activation, dtype
        self.into, self.mix = (nnx.Linear(n, width, rngs=rngs) for n in (3, width))
        self.out = nnx.Linear(width, 3, rngs=rngs)

    def run(self, batch, plan, edit=None, observe=None):
        def step(state, tick):
            return self.activation(self.mix(state).astype(self.dtype)).astype(jnp.float32)

        return loopjax.loop(step, self.into(batch["inputs"]), plan, edit, observe)

    def read(self, state, batch):
        return self.out(state)


@dataclasses.dataclass
class Points(loopjax.Task):
    batch_size: int
    seed: int
    label: object = np.argmax

    def batch(self, step):
        inputs = self.generator(step).normal(size=(self.batch_size, 5, 3)).astype(np.float32)
        weights = np.ones(inputs.shape[:2], np.float32)
        return {"inputs": inputs, "targets": self.label(inputs, -1), "weights": weights}

    def generator(self, step):
        return np.random.default_rng([self.seed, step])


def squared(model, batch, key, power=2.0, watch=lambda batch: 0.0):
    logits = model.read(model.run(batch, batch["plan"]).state, batch)
    return {"loss": ((abs(logits) ** power).sum() + watch(batch), batch["weights"].sum())}


class Carrying:
    kept = 0.5

    def initial_carry(self, model, batch):
        return jnp.zeros_like(batch["inputs"])

    def __call__(self, model, batch, key, carry, teacher):
        batch = {**batch, "inputs": batch["inputs"] + carry}
        gap = squared(model, batch, key)["loss"][0] - squared(teacher, batch, key)["loss"][0]
        return {"loss": (gap**2, 1.0)}, self.kept * batch["inputs"]


OWN = {"model": {"kind": Net}, "task": {"kind": Points}}
ALL_OWN = OWN | {"objective": {"kind": squared}, "optimizer": {"kind": optax.adam}}


@functools.cache
def all_own():
    return record(**ALL_OWN)


@pytest.mark.parametrize(
    ("section", "code"),
    [
        ("model", functools.partial(Net, activation=jnp.sin)),
        ("task", functools.partial(Points, label=np.argmin)),
        ("objective", functools.partial(squared, power=2.02)),
        ("optimizer", functools.partial(optax.adam, b2=0.99)),
        ("optimizer", functools.partial(optax.adam, eps=1e-6)),
    ],
)
def test_an_edit_is_laid_at_its_own_key(section, code):
    now = record(**ALL_OWN | {section: {"kind": code}})
    assert all("measures" in entry for entry in now.values())
    assert changed_code(all_own(), now) == [f"{section}.kind"]


@pytest.mark.parametrize(
    ("key", "name", "stored"),
    [
        ("model.cell", "logits at depth 16", [49.7684, 35.5611, 12.1505]),
        ("model.cell", "gradient at progress 0.4129", [9.41464, -0.793591, 8.07276]),
        ("model.kind", "logits at depth 2", [4.25944, -5.13721, -5.20469]),
        ("objective.kind", "gradient at progress 0.4129", [0.417203, 0.154744, 0.557102]),
        ("optimizer.kind", "update 5 of the weights", [0.27123, 0.249161, 0.212757]),
    ],
)
def test_the_numbers_are_those_that_folders_hold(key, name, stored):
    """Taken with Python 3.11 and JAX 0.10. Numbers that move would lock users out of their runs."""
    entry = (fading() | all_own())[key]
    *now, tolerance = entry["measures"][name]
    assert entry["version"] == 1
    np.testing.assert_allclose(now, stored, rtol=0, atol=tolerance)


def test_another_seed_type_and_name_give_the_same_record():
    renamed = {"objective": {"kind": lambda *given: squared(*given)}}
    now = record(**ALL_OWN | renamed | {"seed": 3, "model": {"kind": Net, "dtype": "bfloat16"}})
    assert len(now) == 4
    assert changed_code(all_own(), now) == []


def test_a_function_among_the_options_counts():
    saved, now = (
        record(**OWN | {"model": {"kind": Net, "activation": lambda x, leak=leak: x * leak}})
        for leak in (0.9, 0.91)
    )
    assert changed_code(saved, now) == ["model.kind", "model.activation"]


@pytest.mark.slow
def test_the_rule_of_a_carry_counts():
    saved, now = (
        record(**OWN, objective={"kind": kind}, train={"teacher": "never/opened"})
        for kind in (Carrying, type("Carrying", (Carrying,), {"kept": 0.51}))
    )
    assert changed_code(saved, now) == ["objective.kind"]


@pytest.mark.slow
def test_a_large_network_is_measured_with_its_sizes_halved():
    entry = record(**OWN | {"model": {"kind": Net, "width": 2**16}})["model.kind"]
    assert entry["size"] == "1/64"


def test_a_network_may_hold_keys_and_whole_numbers():
    class Dropping(Net):
        def __init__(self, rngs, rate=0.5):
            super().__init__(rngs)
            self.drop, self.order = nnx.Dropout(rate, rngs=rngs), np.arange(3)

        def read(self, state, batch):
            return self.out(nnx.clone(self.drop)(state))[..., self.order]

    saved, now = (record(**OWN | {"model": {"kind": Dropping, "rate": x}}) for x in (0.5, 0.4))
    assert changed_code(saved, now) == ["model.kind"]


def test_no_callback_is_shown_a_made_up_batch(capfd):
    seen, number = [], jax.ShapeDtypeStruct((), jnp.float32)

    def note(x):
        seen.append(x)
        return np.float32(0)

    @jax.jit
    def watch(batch):
        jax.debug.print("{}", batch["targets"])
        jax.lax.map(lambda row: jax.debug.callback(note, row, ordered=True), batch["inputs"])
        jax.experimental.io_callback(note, number, batch["inputs"])
        return 0 * jax.pure_callback(note, number, batch["inputs"])

    now = record(**OWN, objective={"kind": functools.partial(squared, watch=watch)})
    jax.effects_barrier()
    assert (seen, capfd.readouterr().out) == ([], "")
    assert "measures" in now["objective.kind"]
    assert changed_code(all_own(), now) == []
    watch(Points(2, 0).batch(0)).block_until_ready()
    jax.effects_barrier()
    assert len(seen) == 4


def test_a_task_is_asked_for_its_first_batch_alone_and_global_generators_are_kept():
    steps = []

    class Global(Points):
        def generator(self, step):
            steps.append(step)
            random.seed(step)
            return np.random

    before = random.getstate(), np.random.get_state()[1].tolist()
    assert "measures" in record(task={"kind": Global})["task.kind"]
    assert set(steps) == {0}
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


class Unseeded(Points):
    def generator(self, step):
        return np.random.default_rng()


def noisy(x):
    return jnp.tanh(x) + np.random.default_rng().normal(size=4).astype(np.float32)


@pytest.mark.parametrize(
    ("key", "sections"),
    [
        ("task.kind", {"task": {"kind": Unseeded}}),
        ("model.kind", {"model": {"kind": Net, "activation": noisy}}),
        ("objective.kind", {"objective": {"kind": lambda m, b, k: jax.lax.psum(1.0, "data")}}),
    ],
)
def test_code_that_cannot_be_measured_is_known_by_its_name(key, sections):
    saved, now = (record(**OWN | sections) for _ in range(2))
    assert "measures" not in saved[key]
    assert changed_code(saved, now) == []
    assert changed_code(saved, {key: now[key] | {"name": "Another"}}) == [key]


@pytest.mark.slow
def test_rounding_that_grows_with_depth_is_not_taken_for_an_edit():
    saved, same, other = (
        record(**OWN | {"model": {"kind": functools.partial(Net, activation=activation)}})
        for activation in (
            lambda x: jnp.sin(10 * x),
            lambda x: jnp.sin(3 * x + 7 * x + 1e-7),
            lambda x: jnp.sin(10.1 * x),
        )
    )
    deep = [each["model.kind"]["measures"]["logits at depth 16"][1] for each in (saved, same)]
    assert abs(deep[0] - deep[1]) > 1e-2
    assert (changed_code(saved, same), changed_code(saved, other)) == ([], ["model.kind"])


def test_functions_in_a_list_of_options_come_from_the_config():
    saved = {"kind": {"python": "Net"}, "steps": [{"python": "sin"}, 2]}
    config = {"model": {"kind": Net, "steps": (jnp.sin, 3)}}
    assert with_own_code(saved, config, "run") == {"kind": Net, "steps": [jnp.sin, 2]}


# Loading


def with_cell(cell):
    return {"model": MODEL | {"cell": cell}, "task": {"kind": "parity"}, **ONE_STEP}


def without_record(folder):
    fields = json.loads((folder / "config.json").read_text())
    del fields["code"]
    (folder / "config.json").write_text(json.dumps(fields))


def test_an_export_loads_only_under_the_rule_that_it_was_made_with(tmp_path):
    settings = loopjax.ModelConfig(**MODEL, cell=Fading)
    loopjax.export(loopjax.LoopedTransformer(settings, nnx.Rngs(0)), tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["version"] == 1
    assert loopjax.load(tmp_path, config=with_cell(Reworded)).config.cell is Reworded
    with pytest.raises(loopjax.UserError, match=r"model\.cell now computes .* init\.source="):
        loopjax.load(tmp_path, config=with_cell(edited(kept=0.91)))

    without_record(tmp_path)
    assert loopjax.load(tmp_path, config=with_cell(Fading)).config.cell is Fading
    with pytest.raises(loopjax.UserError, match=r"model\.cell has another name"):
        loopjax.load(tmp_path, config=with_cell(Reworded))


def test_only_a_new_run_takes_a_runs_weights_under_an_edited_network(tmp_path, caplog):
    old, new = tmp_path / "old", tmp_path / "new"
    trained = loopjax.train(OWN | ONE_STEP, old)

    # Loading needs no task, and takes no notice of one.
    assert loopjax.load(old, config={"model": {"kind": Net}, "task": {"kind": Unseeded}})
    config = OWN | ONE_STEP | {"model": {"kind": functools.partial(Net, activation=jnp.sin)}}
    with pytest.raises(loopjax.UserError, match=r"model\.kind now computes"):
        loopjax.load(old, config=config)
    with pytest.raises(loopjax.UserError, match=r"model\.kind now computes"):
        loopjax.train(config, new, {"objective.kind": Carrying, "train.teacher": os.fspath(old)})

    with caplog.at_level(logging.INFO, "loopjax"):
        start = {"init.source": os.fspath(old), "optimizer.learning_rate": 0.0}
        went_on = loopjax.train(config, new, start)
    assert "were trained with other code in model.kind" in caplog.text
    jax.tree.map(np.testing.assert_array_equal, *map(named_parameters, (trained, went_on)))
