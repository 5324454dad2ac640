"""Rows at different depths share a pass, and finished rows take new prompts."""

import jax
import numpy as np
import pytest

import loopjax
from loopjax.generation import depth_batching
from loopjax.layers import cached_attention

pytestmark = pytest.mark.interpreted

RNG = np.random.default_rng(0)
PROMPTS = [RNG.integers(0, 256, length).tolist() for length in RNG.integers(1, 15, 11)]
# A fifth of all tokens, so that outputs end at very different lengths.
SAMPLED = {"loops": 4, "temperature": 1.5, "stop_tokens": range(50), "return_depths": True}


def halfway(model, readout):
    tokens = RNG.integers(0, 256, (4, 12))
    scores = loopjax.record(model, tokens, tokens, loops=4, readouts=[readout]).scores[readout]
    return {"readout": readout, "threshold": float(np.median(scores[1]))}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "readout", "mesh"),
    [
        ("ouro", None, (1, 1, 1)),
        ("ouro", "gate", (2, 1, 2)),
        ("huginn", "kl", (1, 1, 1)),
        ("tmlt", "hidden_l2", (1, 1, 1)),
    ],
)
def test_no_output_depends_on_its_companions(random_model, name, readout, mesh):
    options = SAMPLED | (halfway(random_model(name), readout) if readout else {})
    alone = loopjax.generate(random_model(name), PROMPTS, 12, batch_size=1, **options)
    assert loopjax.generate(random_model(name, mesh), PROMPTS, 12, batch_size=4, **options) == alone
    assert len({len(new.output) for new in alone}) > 3
    assert not readout or len({depth for new in alone for depth in new.depths}) > 1


def test_each_row_reads_its_own_blocks_of_keys(random_model, monkeypatch):
    options = SAMPLED | halfway(random_model("ouro"), "gate") | {"temperature": 1.25}
    whole = loopjax.generate(random_model("ouro"), PROMPTS, 12, batch_size=1, **options)
    monkeypatch.setattr(cached_attention, "KEY_BLOCK", 6)
    assert loopjax.generate(random_model("ouro"), PROMPTS, 12, batch_size=3, **options) == whole


def test_a_batch_costs_its_mean_depth_and_not_its_deepest_tokens(random_model, monkeypatch):
    model, rows, iterate = random_model("ouro"), [], depth_batching._iterate_row

    def counted(settings, carry, *rest):
        jax.debug.callback(rows.append, carry[0].depth)
        return iterate(settings, carry, *rest)

    def spread(now, before):
        return now.state[..., 0]

    monkeypatch.setattr(depth_batching, "_iterate_row", counted)
    monkeypatch.setattr(depth_batching, "_passes_in_a_round", lambda *_: 1)
    options = SAMPLED | {"loops": 8, "readout": spread, "threshold": 0.0, "batch_size": 4}
    written = loopjax.generate(model, PROMPTS * 6, 12, **options)
    jax.effects_barrier()
    depths = [depth for new in written for depth in new.depths]
    assert max(depths) == 8 and np.mean(depths) < 5
    assert sum(depths) <= len(rows) < 1.15 * sum(depths)
