"""Layers that loop on their own: the objective, what it logs, and the paper's configs."""

import math

import jax
import numpy as np
import optax
import pyarrow
import pyarrow.parquet
import pytest
from flax import nnx
from scipy.special import expit

import loopjax
from loopjax.config.run import parse_config
from loopjax.families.memory.objective import Ponder
from loopjax.layers.parameters import named_parameters

pytestmark = pytest.mark.interpreted

TOKENS, TARGETS = np.random.default_rng(0).integers(0, 11, (2, 3, 5))
WEIGHTS = np.random.default_rng(1).integers(0, 2, (3, 5)).astype(np.float32)
BATCH = {"inputs": TOKENS, "targets": TARGETS, "weights": WEIGHTS}


def fresh(variant, **options):
    overrides = {f"model.{key}": value for key, value in {"vocab_size": 11, **options}.items()}
    run = parse_config(loopjax.load_config(f"memory:{variant}", overrides))
    return jax.jit(lambda: run.make_network(nnx.Rngs(0)))()


def mean(values):
    return (np.asarray(values) * WEIGHTS).sum() / WEIGHTS.sum()


@pytest.mark.parametrize(("variant", "plan"), [("smoke", (3,)), ("smoke_scalar", (2, 3))])
def test_the_loss_and_every_logged_figure_follow_from_a_plain_run(variant, plan):
    rng, loops = np.random.default_rng(0), plan[0]
    model = fresh(variant, step_scale=0.0, memory_gate_bias=0.0)
    model = jax.tree.map(lambda x: x + 0.3 * rng.standard_normal(x.shape, np.float32), model)
    batch = BATCH | {"plan": loopjax.Plan.fixed(*plan)}
    terms = jax.jit(Ponder(0.4))(model, batch, None)
    found = {name: total / weight for name, (total, weight) in terms.items()}

    run = model(TOKENS, loops=loops, observe=loopjax.Trace(loop=0))
    stop = expit(np.asarray(run.gate_logits))
    a, b = stop[..., 0], stop[..., 1]
    chances = np.stack([a, 1 - a] if loops == 2 else [a, (1 - a) * b, (1 - a) * (1 - b)], -1)
    np.testing.assert_allclose(loopjax.exit_distribution(run.gate_logits), chances, atol=1e-6)
    np.testing.assert_allclose(loopjax.exit_distribution(run.gate_logits).sum(-1), 1, atol=1e-6)
    steps = chances @ np.arange(1, loops + 1)
    loss = mean(optax.softmax_cross_entropy_with_integer_labels(run.logits, TARGETS))
    values = named_parameters(model)
    entering = np.stack([values["embedding"][TOKENS], *run.observed[:-1]])
    kernel, bias = (values[f"groups.0.memory.global_read.gate.{n}"] for n in ("kernel", "bias"))
    assert kernel.shape == (16, 1 if "scalar" in variant else 16)
    expected = {
        "loss": loss + 0.4 * (mean(steps.mean(0)) - 1) / (loops - 1),
        "loss_prediction": loss,
        "expected_loops/layer_1": mean(steps[1]),
        "step_scale/layer_1_loop_3": math.log1p(math.exp(values["groups.1.step_scales"][2])),
        "global_gate/layer_0": mean(expit(entering @ kernel + bias).mean((0, -1))),
    }
    assert {name: float(found[name]) for name in expected} == pytest.approx(expected, abs=1e-5)


def test_the_penalty_pushes_every_router_to_stop_sooner():
    model, batch = fresh("smoke_loop3"), BATCH | {"plan": loopjax.Plan.fixed(3)}
    gradient = jax.jit(jax.grad(lambda model: Ponder(10.0)(model, batch, None)["loss"][0]))(model)
    assert all(group.gate.bias[0] < -1 for group in gradient.groups)


def test_a_new_looped_layer_is_close_to_the_identity():
    def change(model):
        start = model.embedding[...][TOKENS]
        return np.linalg.norm(model(TOKENS).state - start) / np.linalg.norm(start)

    options = {"groups": 1, "width": 768, "heads": 12, "ffn_width": 2048}
    assert (
        change(fresh("paper_loop3", **options))
        < 0.02
        < 1
        < change(fresh("paper_loop3", **options, step_scale=0.0))
    )


@pytest.mark.parametrize(("variant", "bias"), [("smoke", 3), ("smoke_closed", -3)])
def test_gates_start_where_the_config_says(variant, bias):
    gates = fresh(variant)(TOKENS).memory_gates
    np.testing.assert_allclose([gates["local"], gates["global"]], expit(bias), atol=1e-6)


@pytest.mark.slow
def test_training_logs_each_layer_and_can_move_its_scales_faster(small_run, tmp_path):
    overrides = small_run | {"train.steps": 1, "optimizer.step_scale_boost": 100}
    overrides |= {"optimizer.eps": 1e-15}
    model = loopjax.train("memory:smoke", tmp_path, overrides)
    [row] = loopjax.read_metrics(tmp_path)
    for layer in (0, 1):
        assert 1 < row[f"expected_loops/layer_{layer}"] < 3
        assert row[f"local_gate/layer_{layer}"] == pytest.approx(expit(3), abs=1e-5)
        assert row[f"step_scale/layer_{layer}_loop_2"] == pytest.approx(math.log1p(math.exp(-7)))
    # Adam's first step moves each value by the rate.
    moved = abs(model.groups[1].step_scales[...] + 7), abs(model.final_norm.gain[...] - 1)
    np.testing.assert_allclose(moved[0], 100 * row["learning_rate"], rtol=1e-2)
    np.testing.assert_allclose(moved[1], row["learning_rate"], rtol=1e-2)


def test_a_model_without_routers_is_refused(small_run, tmp_path):
    with pytest.raises(loopjax.UserError, match="needs routers"):
        loopjax.train("lm:smoke", tmp_path, small_run | {"objective.kind": "ponder"})


@pytest.mark.parametrize(
    ("name", "millions"),
    [("", 210), ("_loop7", 162), ("_base", 162), ("_deep", 332), ("_wide", 210)],
)
def test_the_paper_configs_have_the_published_size_and_recipe(name, millions):
    run = parse_config(loopjax.load_config(f"memory:paper{name}"))
    shapes = jax.eval_shape(lambda: run.make_network(nnx.Rngs(0)))
    assert round(sum(math.prod(x.shape) for x in jax.tree.leaves(shapes)) / 1e6) == millions
    tokens, adam = run.train.batch_size * run.model.context, run.optimizer
    assert (tokens, round(tokens * run.train.steps / 1e9, 1)) == (360_448, 13.9)
    assert (adam.kind, adam.b1, adam.b2, adam.weight_decay) == ("adamw", 0.9, 0.95, 0.1)
    assert (adam.learning_rate, adam.schedule) == (3e-3, "cosine")
    assert adam.warmup_steps == round(run.train.steps / 100)


@pytest.mark.slow
def test_the_paper_config_reads_fineweb_shards(small_run, tmp_path):
    (shards := tmp_path / "sample" / "10BT").mkdir(parents=True)
    for name in ("000_00000.parquet", "001_00000.parquet"):
        pages = [f"Page {number} of {name} teaches. " * 10 for number in (1, 2)]
        table = pyarrow.table({"text": pages, "score": [3.1, 4.0]})
        pyarrow.parquet.write_table(table, shards / name)
    shrunk = {"model.groups": 1, "model.ffn_width": 16, "train.batch_size": 2, "train.steps": 1}
    loopjax.train(
        "memory:paper", tmp_path / "run", small_run | shrunk | {"data.train": str(shards)}
    )
    [row] = loopjax.read_metrics(tmp_path / "run")
    assert row["valid/loss"] == pytest.approx(math.log(50304), abs=0.1)
