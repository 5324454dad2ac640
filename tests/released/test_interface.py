"""A program written against a release keeps working. Nothing here may be changed to suit new code.

It uses only what that release's manual taught.
"""

import functools
import importlib
import json
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import loopjax
from loopjax.cli import main
from loopjax.model.loop import Outcome

HERE = Path(__file__).parent
RECIPE = runpy.run_path(str(HERE / "record.py"))
RELEASED = json.loads((HERE / "703d8b1" / "interface.json").read_text())
EXPORT, TEXT = (str(HERE / "703d8b1" / name) for name in ("export", "text.txt"))
# Defaults that now follow the device. They change how work is batched, and not its result.
FOLLOW_THE_DEVICE = {("loopjax.generate", "*batch_size=16")}


def find(name):
    module = max((m for m in ("loopjax", *RECIPE["MODULES"]) if name.startswith(f"{m}.")), key=len)
    path = name.removeprefix(f"{module}.").split(".")
    return functools.reduce(getattr, path, importlib.import_module(module))


def test_every_argument_keeps_its_name_its_place_and_its_default():
    for name, old in RELEASED["signatures"].items():
        new = RECIPE["arguments"](find(name))
        by_position = [argument for argument in old if argument[0] != "*"]
        assert new[: len(by_position)] == by_position, name
        assert {(name, lost) for lost in set(old) - set(new)} <= FOLLOW_THE_DEVICE
        assert all("=" in added for added in set(new) - set(old)), name


def test_every_command_keeps_its_flags():
    today = RECIPE["flags"]()
    for command, flags in RELEASED["flags"].items():
        assert set(flags) <= set(today[command]), command


def test_every_config_and_key_is_kept_with_its_default():
    today = json.loads(json.dumps(loopjax.default_config().to_dict()))
    for name, old in RELEASED["defaults"].items():
        assert ({key: today[name][key] for key in old} if name != "seed" else today[name]) == old
    for name, task_keys in RELEASED["configs"].items():
        assert set(task_keys) <= set(loopjax.load_config(name).task.keys()), name


def test_a_call_and_its_output():
    model = loopjax.load(EXPORT)
    tokens = [model.tokenizer.encode("12 times")]
    traced = model(tokens, observe=loopjax.Trace())
    assert traced.observed.shape == (3, 1, 8, 8) and traced.gate_logits.shape == (1, 1, 8, 3)
    two = model(tokens, loops=2)
    np.testing.assert_allclose(two.state, traced.observed[1], atol=1e-5)
    np.testing.assert_allclose(model(tokens, edit=loopjax.Freeze(2)).logits, two.logits, atol=1e-5)
    exited = model(tokens, readout="fixed", threshold=2)
    assert (exited.exit_loops == 2).all()
    answers = loopjax.answers_by_loop(model, tokens, loops=3)
    np.testing.assert_array_equal(answers[1], two.logits.argmax(-1))

    gradient = jax.jit(jax.grad(lambda model: model(tokens).logits.var()))(model)
    assert abs(gradient.groups[0].blocks[0].attention.query.kernel[...]).max() > 0
    by_vmap = jax.vmap(lambda row: model(row[None]).logits[0])(jnp.array(tokens))
    np.testing.assert_allclose(by_vmap, traced.logits, atol=1e-5)


def test_the_commands_and_their_json(capsys):
    main(["eval", EXPORT, "--task", f"text={TEXT}", "--limit", "8", "--loops", "1,3", "--json"])
    rows = json.loads(capsys.readouterr().out)
    columns = {"task", "format", "shots", "loops", "metric", "value", "stderr", "items"}
    assert all(columns <= row.keys() for row in rows)
    pairs = {(row["metric"], row["loops"]) for row in rows}
    assert pairs >= {(metric, n) for metric in ("perplexity", "bits_per_byte") for n in (1, 3)}
    main(["generate", EXPORT, "--prompt", "12 times", "--max-new-tokens", "2", "--loops", "2"])
    assert capsys.readouterr().out.startswith("12 times")


class OwnBlock(nnx.Module):
    def __init__(self, config, rngs):
        self.attention = loopjax.Attention(config, rngs)
        self.mix = nnx.Linear(config.width, config.width, rngs=rngs)

    def __call__(self, x, context, cache):
        update, cache = self.attention(x, context, cache)
        return x + update + self.mix(jnp.tanh(x)), cache


class OwnNetwork(loopjax.Network):
    def __init__(self, rngs, loops):
        self.loops, self.layer = loops, nnx.Linear(2, 2, rngs=rngs)

    def run(self, batch, plan, edit=None, observe=None) -> Outcome:
        def step(state, tick):
            return jnp.tanh(self.layer(state)) + batch["inputs"]

        return loopjax.loop(step, batch["inputs"], plan, edit, observe)

    def read(self, state, batch):
        return state


class OwnTask(loopjax.Task):
    def __init__(self, batch_size, seed, length):
        self.shape = (batch_size, length)

    def batch(self, step):
        inputs = np.random.default_rng(step).normal(size=(*self.shape, 2)).astype(np.float32)
        weights = np.ones(self.shape, np.float32)
        return {"inputs": inputs, "targets": inputs.argmin(-1), "weights": weights}


def every_loop(model, batch, key):
    plan, weights = batch["plan"], batch["weights"]
    summed = loopjax.Trace(lambda state: (model.losses(state, batch) * weights).sum())
    sums = model.run(batch, plan, observe=summed).observed
    return {"loss": (sums.sum() / plan.loops, weights.sum())}


def test_a_block_and_an_objective_of_ones_own(tmp_path):
    own = {"data.train": TEXT, "model.block": OwnBlock, "objective.kind": every_loop}
    config = loopjax.load_config(RECIPE["RUN"], own | {"optimizer.frozen": ("embedding",)})
    loopjax.train(config, tmp_path)
    rows, model = loopjax.read_metrics(tmp_path), loopjax.load(tmp_path, config=config)
    assert rows[-1]["loss"] < rows[0]["loss"]
    assert {"valid/loss_at_1", "valid/bits_per_byte", "gradient_norm", "loops"} <= rows[-1].keys()
    [[first]] = loopjax.generate(model, [[49, 50]], 1, batch_size=16)
    assert first == model([[49, 50]]).logits[0, -1].argmax()


def test_a_study_of_ones_own_network_and_task(tmp_path):
    def measure(model, run):
        batch = OwnTask(4, run.seed, 3).batch(0)
        assert model(batch["inputs"], loops=5).logits.shape == (4, 3, 2)
        yield {"metric": "depth", "value": model.loops, "rows": run.options.rows}

    config = loopjax.load_config({key: RECIPE["RUN"][key] for key in ("train", "mesh")})
    config.model = {"kind": OwnNetwork, "loops": 2}
    config.task = {"kind": OwnTask, "length": 3}
    study = loopjax.Study(
        config, {"deep": {"model.loops": 3}}, options={"rows": 4}, measure=measure
    )
    [row] = loopjax.study(study, tmp_path).where(metric="depth").rows
    assert row == {"condition": "deep", "seed": 0, "metric": "depth", "value": 3, "rows": 4}
    with pytest.raises(loopjax.UserError, match="your own code"):
        loopjax.load(tmp_path / "runs" / "deep" / "seed_0")
