"""Weights that are held in 8 bits, against float32 weights that NumPy has rounded."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import loopjax
from loopjax.cli import main
from loopjax.layers.parameters import (
    count_parameters,
    named_parameters,
    skeleton_of,
    with_parameters,
)
from loopjax.model.dtypes import with_dtypes

pytestmark = pytest.mark.interpreted

STORED = Path(__file__).parents[1] / "released" / "703d8b1"
RUN, EXPORT, TEXT = (str(STORED / name) for name in ("adamw", "export", "text.txt"))
TOKENS = [[49, 50, 32, 116, 105, 109, 101, 115]]


def rounded(model, like):
    """Each output of a kernel, and each row of a table, to 255 evenly spaced values."""
    weights = jax.device_get(named_parameters(model))
    for name, x in weights.items():
        if f"{name}.codes" in named_parameters(like):
            step = abs(x).max(-2 if name.endswith("kernel") else -1, keepdims=True) / 127
            weights[name] = np.round(x / np.maximum(step, 1e-30)) * step
    return with_parameters(model, jax.device_put(weights))


def size(model):
    return sum(x.nbytes for x in jax.tree.leaves(model))


@pytest.mark.parametrize("source", [RUN, EXPORT], ids=["run", "export"])
def test_a_loaded_model_computes_and_writes_what_rounded_weights_do(source):
    whole, held = loopjax.load(source), loopjax.load(source, param_dtype="int8")
    expected = rounded(whole, held)
    np.testing.assert_allclose(held(TOKENS).logits, expected(TOKENS).logits, atol=1e-5)
    assert 1e-4 < abs(held(TOKENS).logits - whole(TOKENS).logits).max() < 0.1
    [written], [wanted] = (loopjax.generate(model, TOKENS, 5) for model in (held, expected))
    assert written == wanted
    assert count_parameters(held) == count_parameters(whole)
    assert size(held) < 0.5 * size(whole)  # At a width of 8, the scales weigh much.


def test_it_is_widened_again_and_is_not_rounded_twice():
    whole, held = loopjax.load(EXPORT), loopjax.load(EXPORT, param_dtype="int8")
    widened = named_parameters(with_dtypes(held, param_dtype="float32"))
    expected = named_parameters(rounded(whole, held))
    jax.tree.map(lambda *x: np.testing.assert_allclose(*x, atol=1e-6), widened, expected)
    again = named_parameters(with_dtypes(held, param_dtype="int8"))
    jax.tree.map(np.testing.assert_array_equal, again, named_parameters(held))


def test_it_is_sharded_as_the_matrices_are():
    mesh = loopjax.make_mesh((1, 2, 2))
    whole = named_parameters(loopjax.load(EXPORT, mesh=mesh))
    held = loopjax.load(EXPORT, mesh=mesh, param_dtype="int8")
    codes = {k.removesuffix(".codes"): x for k, x in named_parameters(held).items() if "codes" in k}
    assert codes and all(x.sharding == whole[name].sharding for name, x in codes.items())
    alone = loopjax.load(EXPORT, param_dtype="int8")
    np.testing.assert_allclose(held(TOKENS).logits, alone(TOKENS).logits, atol=1e-5)


class OwnBlock(loopjax.Block):
    def __init__(self, config, rngs):
        super().__init__(config, rngs)
        self.layer = nnx.Linear(config.width, config.width, rngs=rngs)
        self.own = nnx.Param(np.eye(config.width, dtype=np.float32))

    def __call__(self, x, *rest):
        return super().__call__(self.layer(x) @ self.own, *rest)


@pytest.mark.parametrize("rank", [0, 2])
def test_a_users_block_runs_and_keeps_its_own_parameters_and_its_adapters(rank):
    sizes = {"vocab_size": 256, "width": 16, "blocks": 1, "loops": 2, "lora_rank": rank}
    whole = loopjax.LoopedTransformer(loopjax.ModelConfig(block=OwnBlock, **sizes), nnx.Rngs(0))
    held = with_dtypes(whole, param_dtype="int8")
    block = held.groups[0].blocks[0]
    assert (block.own.dtype, block.layer.kernel.dtype) == ("float32", "float32" if rank else "int8")
    np.testing.assert_allclose(held(TOKENS).logits, rounded(whole, held)(TOKENS).logits, atol=1e-5)


def test_eval_shows_what_it_costs_at_each_depth(capsys):
    flags = ["--task", f"text={TEXT}", "--limit", "2", "--loops", "1,3", "--mesh", "1,1,1"]
    main(["eval", RUN, *flags, "--param-dtype", "float32,int8", "--json"])
    printed = json.loads(capsys.readouterr().out)
    whole, held = (
        loopjax.evaluate(RUN, {"text": TEXT}, limit=2, loops=[1, 3], param_dtype=kind)
        for kind in ("float32", "int8")
    )
    assert {row["param_dtype"] for row in held} == {"int8"}
    changes = [after["value"] - before["value"] for before, after in zip(whole, held, strict=True)]
    assert [row["change"] for row in printed[len(whole) :]] == pytest.approx(changes, abs=1e-4)
    assert all(changes) and not any("change" in row for row in printed[: len(whole)])


@pytest.mark.parametrize("types", [[], ["float32", "int4"]])
def test_eval_refuses_a_bad_list_of_types_before_it_reads_anything(types):
    with pytest.raises(loopjax.UserError, match="param_dtype"):
        loopjax.evaluate("nowhere", {"text": "nowhere"}, param_dtype=types)


@pytest.mark.compiled
@pytest.mark.parametrize("param_dtype", ["bfloat16", "int8"])
def test_a_loop_widens_only_a_few_matrices_at_a_time(param_dtype):
    config = loopjax.ModelConfig(16, width=256, blocks=6, loops=2)
    shapes = skeleton_of(loopjax.LoopedTransformer, config)
    whole, model = 4 * count_parameters(shapes), with_dtypes(shapes, param_dtype=param_dtype)
    batch, plan = {"inputs": np.zeros((1, 1), np.int32)}, loopjax.Plan.fixed(2)
    compiled = jax.jit(lambda model: model.run(batch, plan).state).lower(model).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < whole / 4
