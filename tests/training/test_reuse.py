import dataclasses
import json

import jax
import numpy as np
import pytest
from flax import nnx

import loopjax
from loopjax.config.reuse import ReuseConfig
from loopjax.model.spec import RunSpec, objective_batch
from loopjax.training.reuse import draw_stops

pytestmark = pytest.mark.interpreted

LOOPS = 5
CONFIG = loopjax.ModelConfig(
    vocab_size=7, context=16, width=16, heads=2, blocks=1, loops=LOOPS, init_std=0.5, loop_norm=True
)
TOKENS = np.random.default_rng(0).integers(0, 7, (256, 16))


@pytest.fixture(scope="module")
def model():
    return jax.jit(lambda: loopjax.LoopedTransformer(CONFIG, nnx.Rngs(0)))()


def draw(model, **settings):
    batch = {"inputs": TOKENS, "targets": TOKENS, "weights": np.ones(TOKENS.shape)}
    # Spare iterations, as under a random depth.
    spec = RunSpec(loopjax.Plan.fixed(LOOPS, 7), keys=jax.random.split(jax.random.key(0), 256))
    span = jax.jit(draw_stops, static_argnums=0)(ReuseConfig(**settings), model, batch, spec, 10)
    return np.asarray(span.last)


def test_random_stops_take_their_shares_and_every_loop_short_of_the_last(model):
    after = draw(model, share=0.5, sequences=0.75, min_loops=2)
    stopped = after <= LOOPS
    assert stopped.any(1).mean() == pytest.approx(0.75, abs=0.07)
    assert stopped[stopped.any(1)].mean() == pytest.approx(0.5, abs=0.03)
    shares = np.bincount(after[stopped]) / stopped.sum()
    np.testing.assert_allclose(shares, [0, 0, 1 / 3, 1 / 3, 1 / 3], atol=0.04)
    assert np.unique(draw(model, share=1.0, max_loops=2, start_step=10)).tolist() == [1, 2]
    assert draw(model, share=1.0, start_step=11).min() > LOOPS


def test_stops_at_arrival_follow_the_oracle_by_up_to_the_jitter(model):
    arrival = loopjax.arrival_loops(loopjax.answers_by_loop(model, TOKENS, LOOPS))
    assert len(np.unique(arrival)) == LOOPS
    shares = np.bincount((draw(model, share=1.0, at="arrival", jitter=1) - arrival).ravel())
    np.testing.assert_allclose(shares / arrival.size, [0.5, 0.5], atol=0.03)


def test_stops_by_confidence_have_one_threshold_for_each_sequence(model):
    recorded = loopjax.record(model, TOKENS, TOKENS, readouts="top1").scores["top1"]
    so_far = np.maximum.accumulate(recorded).reshape(LOOPS, *TOKENS.shape)
    after, loop = draw(model, share=1.0, at="confidence"), np.arange(1, LOOPS + 1)[:, None, None]
    too_low = np.where(loop < after, so_far, 0).max((0, 2))
    enough = np.where((loop == after) & (after < LOOPS), so_far, 1).min((0, 2))
    assert (too_low < enough + 1e-6).all() and len(np.unique(after)) == LOOPS


@pytest.mark.slow
def test_stopping_every_position_trains_as_a_shallower_model_does(tmp_path, small_run):
    """With two loops, the only random stop is after the first."""
    base = small_run | {"train.steps": 3, "model.loops": 2}
    changes = {"stopped": {"reuse.share": 1.0}, "shallow": {"model.loops": 1}}
    losses = {}
    for name, own in changes.items():
        loopjax.train("lm:smoke", tmp_path / name, base | own)
        losses[name] = [row["loss"] for row in loopjax.read_metrics(tmp_path / name)]
    np.testing.assert_allclose(losses["stopped"], losses["shallow"], atol=1e-5)

    record_file = tmp_path / "shallow" / "config.json"
    record = json.loads(record_file.read_text())
    del record["config"]["reuse"]
    record_file.write_text(json.dumps(record))
    with pytest.raises(loopjax.UserError, match=r"reuse\.share was 0\.0 and is now 0\.5"):
        loopjax.train("lm:smoke", record_file.parent, base | {"model.loops": 1, "reuse.share": 0.5})
    loopjax.train("lm:smoke", record_file.parent, base | changes["shallow"])


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        ("lm:smoke", {"reuse.share": 1.5}, "past the limit of 1"),
        ("maze:smoke", {"reuse.share": 0.5}, "needs loopjax's own transformer"),
        ("loopformer:smoke", {"reuse.share": 0.5}, "whose steps depend on its total"),
        ("memory:smoke", {"reuse.share": 0.5, "reuse.at": "arrival"}, "only at the end"),
    ],
)
def test_settings_without_meaning_are_refused(tmp_path, config, changes, message):
    with pytest.raises(loopjax.UserError, match=message):
        loopjax.train(config, tmp_path, changes)


@pytest.mark.parametrize("name", ["prior", "gate", "shortcut", "progressive"])
def test_every_objective_obeys_the_stops(name):
    from loopjax.registry import shipped_objectives

    config = dataclasses.replace(CONFIG, gate="linear", loops=2)
    model = jax.eval_shape(lambda: loopjax.LoopedTransformer(config, nnx.Rngs(0)))
    rng = np.random.default_rng(0)
    model = jax.tree.map(lambda x: rng.normal(size=x.shape).astype(np.float32), model)
    batch = {"inputs": TOKENS[:2], "targets": TOKENS[2:4], "weights": np.ones((2, 16), np.float32)}
    batch |= {"plan": loopjax.Plan.fixed(2), "keys": jax.random.split(jax.random.key(0), 2)}

    @jax.jit
    def losses(model):
        spec = RunSpec(batch["plan"], keys=batch["keys"])
        span = draw_stops(ReuseConfig(share=1.0), model, batch, spec, 0)
        stopped = objective_batch(batch, spec.but(depth=span))
        terms = shipped_objectives()[name]()(model, stopped, jax.random.key(0))
        first = model.losses(model.run(batch, loopjax.Plan.fixed(1)).state, batch).sum()
        return terms.get("loss_expected", terms.get("loss_full", terms["loss"]))[0], first

    np.testing.assert_allclose(*losses(model), rtol=1e-5)
