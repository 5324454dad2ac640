"""The shortcut's samplers against exact chances, and its objective against separate plain runs."""

import collections
import functools
import math

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from scipy.stats import chisquare

import loopjax
from loopjax.config.run import parse_config
from loopjax.families.loopformer.objective import Shortcut, draw_shortcut
from loopjax.layers.parameters import named_parameters, with_parameters
from loopjax.model import chunks
from loopjax.model.spec import RunSpec, Training, objective_batch
from loopjax.training.objectives import LastLoop, make_objective
from loopjax_experiments.elastic.schedules import every_schedule, sequential_chance

pytestmark = pytest.mark.interpreted

TOKENS, TARGETS = np.random.default_rng(0).integers(0, 11, (2, 3, 5))
WEIGHTS = np.random.default_rng(1).integers(0, 2, (3, 5)).astype(np.float32)
LOOPS = 4
BATCH = {"inputs": TOKENS, "targets": TARGETS, "weights": WEIGHTS}
BATCH["plan"] = loopjax.Plan.fixed(LOOPS)


def tiny(**options):
    sizes = {"vocab_size": 11, "width": 8, "heads": 2, "blocks": 1, "loops": LOOPS}
    config = loopjax.ModelConfig(**sizes | options, embedding_std=1.0)
    return loopjax.LoopedTransformer(config, nnx.Rngs(0))


def draws(sampler, loops, max_loops, count):
    keys = jax.random.split(jax.random.key(0), count)
    draw = jax.vmap(lambda key, loops: draw_shortcut(key, loops, max_loops, sampler), (0, None))
    plans = jax.device_get(jax.jit(draw)(keys, loops))
    np.testing.assert_allclose(plans.time, plans.step_size.cumsum(1) - plans.step_size, atol=1e-6)
    np.testing.assert_array_equal(plans.active, plans.step_size > 0)
    units = np.rint(plans.step_size * loops).astype(int)
    return collections.Counter(tuple(row[row > 0].tolist()) for row in units)


@pytest.mark.parametrize("sampler", ["sequential", "uniform"])
@pytest.mark.parametrize(("loops", "max_loops"), [(8, 8), (5, 8)])
def test_every_schedule_is_drawn_at_its_chance(sampler, loops, max_loops):
    chances = {
        schedule: sequential_chance(schedule)
        if sampler == "sequential"
        else 1 / math.comb(loops - 1, count - 1)
        for count in range(1, loops)
        for schedule in every_schedule(loops, count)
    }
    found = draws(sampler, loops, max_loops, 40_000)
    assert found.keys() == chances.keys()
    assert len(found) == 2 ** (loops - 1) - 1
    expected = [40_000 * chance / (loops - 1) for chance in chances.values()]
    assert chisquare([found[schedule] for schedule in chances], expected).pvalue > 1e-3


def test_the_sequential_sampler_favours_large_early_steps():
    assert sequential_chance((5, 1, 1, 1)) == 1 / 5
    assert sequential_chance((1, 1, 1, 5)) == 1 / 125


@pytest.mark.parametrize("sampler", ["sequential", "uniform"])
@pytest.mark.parametrize("loops", [1, 2])
def test_the_shallowest_depths_have_a_shortcut_of_one_step(sampler, loops):
    assert draws(sampler, loops, 2, 20).keys() == {(loops,)}


@pytest.mark.parametrize(
    ("options", "consistency"),
    [
        ({"modulation": "time_and_step"}, "logits"),
        ({"modulation": "iteration"}, "hidden"),
        ({"coda": 1, "tie_head": False}, "logits"),
    ],
)
def test_loss_and_gradient_equal_those_of_two_plain_runs(options, consistency, monkeypatch):
    monkeypatch.setattr(chunks, "LOGITS_PER_CHUNK", 22)
    model, key = tiny(**options), jax.random.key(3)
    plan = draw_shortcut(key, LOOPS, LOOPS, "sequential")
    schedule = np.asarray(plan.step_size)[np.asarray(plan.active)]
    assert len(schedule) > 1

    def ours(model):
        total, weight = Shortcut(0.3, 0.7, consistency, group_rows=0)(model, BATCH, key)["loss"]
        return total / weight

    def plain(model):
        plans = (BATCH["plan"], loopjax.Plan.from_schedule(schedule))
        runs = [model(TOKENS, plan=plan) for plan in plans]
        full, short = (
            optax.softmax_cross_entropy_with_integer_labels(run.logits, TARGETS) for run in runs
        )
        a, b = (r.logits if consistency == "logits" else model.final_norm(r.state) for r in runs)
        each = full + 0.3 * short + 0.7 * ((jax.lax.stop_gradient(a) - b) ** 2).mean(-1)
        return (each * WEIGHTS).sum() / WEIGHTS.sum()

    found, expected = (jax.jit(jax.value_and_grad(loss))(model) for loss in (ours, plain))
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5)


@pytest.mark.parametrize(
    "options", [{"modulation": "time_and_step", "groups": 2}, {"modulation": "iteration"}]
)
def test_each_group_of_rows_takes_its_own_shortcut(options):
    model, key = tiny(**options), jax.random.key(2)
    keys = jax.random.split(key, 2)
    assert len({int(draw_shortcut(each, LOOPS, LOOPS, "sequential").loops) for each in keys}) == 2

    @functools.partial(jax.jit, static_argnums=0)
    @functools.partial(jax.value_and_grad, argnums=1)
    def loss(group_rows, model, weights, key):
        return Shortcut(1, 1, group_rows=group_rows)(model, BATCH | {"weights": weights}, key)[
            "loss"
        ][0]

    first = np.array([[1], [0], [1]], np.float32)
    apart = [
        loss(0, model, WEIGHTS * own, k) for own, k in zip((first, 1 - first), keys, strict=True)
    ]
    found, expected = loss(2, model, WEIGHTS, key), jax.tree.map(np.add, *apart)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-4)


def test_a_router_takes_one_shortcut_and_refuses_a_users_groups():
    model, key = tiny(gate="router"), jax.random.key(0)
    asked, shared = (Shortcut(group_rows=n)(model, BATCH, key)["loss"][0] for n in (1, 0))
    assert asked == shared
    asking = {"model.gate": "router", "objective.group_rows": 2}
    with pytest.raises(loopjax.UserError, match="group_rows has no effect"):
        parse_config(loopjax.load_config("loopformer:smoke", asking))


@pytest.mark.parametrize(("modulation", "again"), [("time_and_step", True), ("iteration", False)])
def test_the_short_pass_runs_only_its_own_loops(modulation, again):
    calls = []

    class Counted(loopjax.Block):
        def __call__(self, x, context, cache):
            jax.debug.callback(calls.append, x)
            return super().__call__(x, context, cache)

    model, lengths = tiny(modulation=modulation, block=Counted), set()
    run = jax.jit(lambda key: Shortcut(group_rows=0)(model, BATCH, key)["shortcut_loops"])
    for seed in range(12):
        calls.clear()
        total, weight = run(jax.random.key(seed))
        jax.effects_barrier()
        lengths.add(loops := round(float(total / weight)))
        assert len(calls) == LOOPS + again * loops
    assert lengths == {1, 2, 3}
    assert run._cache_size() == 1


def test_tmlt_is_told_the_loop_index_from_zero_and_no_step_size():
    """It is a LoopFormer whose times are 0, 1, 2 and whose step embedding is zero."""
    tmlt, elastic = tiny(modulation="iteration"), tiny(modulation="time_and_step")
    own = named_parameters(tmlt)
    values = {name: own.get(name, 0 * x) for name, x in named_parameters(elastic).items()}
    elastic = with_parameters(elastic, values)
    expected = elastic(TOKENS, plan=loopjax.Plan(np.arange(3.0), np.ones(3))).logits
    np.testing.assert_allclose(tmlt(TOKENS, loops=3).logits, expected, atol=1e-5)
    exited = tmlt(TOKENS, readout="fixed", threshold=3).logits
    np.testing.assert_allclose(exited, expected, atol=1e-5)


def test_the_scale_multiplies_times_and_step_sizes():
    plain, scaled = (tiny(modulation="time_and_step", modulation_scale=n) for n in (1.0, 4.0))
    whole = loopjax.Plan(np.arange(4.0), np.ones(4))
    np.testing.assert_allclose(scaled(TOKENS).state, plain(TOKENS, plan=whole).state, atol=1e-5)


def test_zero_modulation_starts_as_the_identity_and_can_leave_it():
    model = tiny(modulation="time_and_step", modulation_init="zero")
    np.testing.assert_array_equal(model(TOKENS).state, model.embedding[...][TOKENS])
    loss = jax.grad(lambda model: Shortcut()(model, BATCH, jax.random.key(0))["loss"][0])
    assert named_parameters(jax.jit(loss)(model))["groups.0.blocks.0.modulation.kernel"].any()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.loops": 1}, "at least 2 loops"),
        ({"objective.sampler": "coarse"}, "one of 'sequential', 'uniform'"),
        ({"objective.consistency_weight": -1}, "at least 0"),
    ],
)
def test_mistakes_are_named(overrides, message, small_run, tmp_path):
    with pytest.raises(loopjax.UserError, match=message):
        loopjax.train("loopformer:smoke", tmp_path, small_run | overrides)


@pytest.mark.slow
def test_a_folder_that_was_begun_without_groups_goes_on_without(small_run, tmp_path):
    loopjax.train("loopformer:smoke", tmp_path, small_run | {"objective.group_rows": 0})
    with pytest.raises(loopjax.UserError, match="group_rows was 0 and is now 2"):
        loopjax.train("loopformer:smoke", tmp_path, small_run | {"objective.group_rows": 2})
    loopjax.train("loopformer:smoke", tmp_path, small_run | {"train.steps": 6})
    assert not any(row["shortcut_loops"] % 1 for row in loopjax.read_metrics(tmp_path))


def test_a_program_that_replaces_the_objective_need_not_know_of_groups():
    config = loopjax.load_config("loopformer:paper")
    config.objective.kind = "last_loop"
    assert make_objective(parse_config(config).objective) == LastLoop()


def test_micro_batches_of_the_papers_batch_run_few_spare_loops():
    objective, rows = Shortcut(group_rows=12), np.arange(60)  # One GPU's of eight.
    batch = objective_batch({}, RunSpec(loopjax.Plan.fixed(8), training=Training(0.0, rows, 480)))
    model, keys = tiny(modulation="time_and_step"), jax.random.split(jax.random.key(0), 200)
    loops = np.asarray(jax.vmap(lambda key: objective.loops_by_row(model, batch, key))(keys))
    run = np.sort(loops).reshape(len(keys), 3, -1).max(-1).mean()
    assert loops.mean() == pytest.approx(4, abs=0.1)
    assert (8 + 4) / (8 + run) > 0.9 > (8 + 4) / (8 + loops.max(1).mean())


@pytest.mark.slow
def test_shortcuts_do_not_depend_on_devices_or_micro_batches(small_run, tmp_path):
    small_run = small_run | {"objective.group_rows": 3}  # which neither of them divides
    spread = {"mesh.fsdp": 2, "mesh.tensor": 2, "train.micro_batches": 2}
    for name, overrides in (("one", {}), ("spread", spread)):
        loopjax.train("loopformer:smoke", tmp_path / name, small_run | overrides)
    one, many = (loopjax.read_metrics(tmp_path / name) for name in ("one", "spread"))
    assert any(row["shortcut_loops"] % 1 for row in one)
    for key in ("shortcut_loops", "loss", "loss_shortcut", "loss_consistency"):
        assert [row[key] for row in many] == pytest.approx([row[key] for row in one], abs=1e-4)
