"""Mixture-of-Recursions: the work that it skips, and routing that a decoder can follow."""

import jax
import numpy as np
import pytest

import loopjax
from loopjax.analysis.checks.findings import causality
from loopjax.analysis.checks.subject import subject_of
from loopjax.model.jaxpr_flops import count_flops
from loopjax.model.output import MOTION
from loopjax.model.spec import RunSpec, Training, objective_batch
from loopjax.model.token_flops import forward_flops

pytestmark = pytest.mark.interpreted

FORMS = [("mor_expert", "none"), ("mor_token", "none"), ("mor_expert", "first")]
PLAN = loopjax.Plan.fixed(3)


@jax.jit
def causal(model, tokens):
    output = model.output({"inputs": tokens}, PLAN, None, None)
    return output.logits, output.side["active"][0].sum(-1)


@pytest.mark.parametrize(("cell", "sharing"), FORMS)
def test_decoding_follows_the_causal_pass_token_by_token(cell, sharing, make_model):
    model, prompts = make_model(cell=cell, cache_sharing=sharing), [[1, 5, 2], [7, 3, 3, 9, 4]]
    sampled = loopjax.generate(model, prompts, 11, stop_tokens=(), return_depths=True)
    rows = np.array(
        [(p + out.output + [0, 0])[:16] for p, out in zip(prompts, sampled, strict=True)]
    )
    logits, depths = causal(model, rows)
    assert len(np.unique(depths)) > 1
    for row, (prompt, out) in enumerate(zip(prompts, sampled, strict=True)):
        own = slice(len(prompt) - 1, len(prompt) + 10)
        assert out.output == logits[row, own].argmax(-1).tolist()
        np.testing.assert_array_equal(out.depths, depths[row, own])
    exited = model(rows, readout="gate", threshold=0.5)
    np.testing.assert_allclose(exited.logits, logits, atol=1e-4)


def test_a_call_sees_later_tokens_only_when_it_asks_for_the_authors_routing(make_model):
    model, rng = make_model(cell="mor_expert"), np.random.default_rng(0)
    rows = rng.integers(0, 11, (2, 16))
    rows[1, :8] = rows[0, :8]
    np.testing.assert_allclose(*model(rows).logits[:, :8], atol=1e-5)
    output = model(rows, causal_routing=False)
    assert output.side["active"][0].sum(1).tolist() == [[16, 10, 5]] * 2
    assert not np.allclose(*output.logits[:, :8], atol=1e-4)
    subject = subject_of(model, {}, ())
    assert causality(subject).passed
    assert not causality(subject._replace(batch=trained(subject.batch))).passed
    with pytest.raises(loopjax.UserError, match="routers for only 3 loops"):
        model(rows, loops=4)


def test_the_authors_routing_is_refused_where_it_cannot_apply(make_model, tokens):
    with pytest.raises(loopjax.UserError, match="has no router"):
        make_model()(tokens, causal_routing=False)
    with pytest.raises(loopjax.UserError, match="Routing is always causal"):
        make_model(cell="mor_expert")(tokens, readout="gate", threshold=0.5, causal_routing=False)


def trained(batch, progress=None, running_text=False):
    training = None if progress is None else Training(progress, running_text=running_text)
    return objective_batch(batch, RunSpec(PLAN, training=training, causal_routing=False))


@jax.jit(static_argnums=2)
def as_in_training(model, batch, running_text=False):
    output = model.output(trained(batch, 0.5, running_text), PLAN, None, None)
    loss = (model.losses(output.state, batch) * batch["weights"]).sum()
    terms = output.side_terms(batch["weights"])
    del terms[MOTION]  # It is read at a few places of each row, whatever they hold.
    return loss, terms, output.side["active"][0]


def answers(rows, length):
    """Each example has a prompt of two tokens, and ends in one that is not scored."""
    batch = {name: np.zeros((len(rows), length), int) for name in ("inputs", "segments")}
    batch |= {"positions": batch["inputs"].copy(), "weights": np.zeros((len(rows), length))}
    for index, row in enumerate(rows):
        end = 0
        for number, ids in enumerate(row, 1):
            own = index, slice(end, end := end + len(ids))
            batch["inputs"][own], batch["segments"][own] = ids, number
            batch["positions"][own] = range(len(ids))
            batch["weights"][own][2:-1] = 1
    return batch | {"targets": (batch["inputs"] + 1) % 11}


@pytest.mark.parametrize(("cell", "sharing"), FORMS)
def test_padding_and_packing_change_no_route_loss_or_statistic(cell, sharing, make_model):
    model = make_model(cell=cell, cache_sharing=sharing)
    long, short = [3, 1, 4, 10, 5, 9, 2], [2, 7, 1, 8]
    *packed, active = as_in_training(model, answers([[long, short]], 11))
    *padded, _ = as_in_training(model, answers([[long], [short]], 16))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), packed, padded)
    if cell == "mor_expert":
        assert active[0, :7].sum(0).tolist() == [6, 4, 2]
        assert active[0, 7:].sum(0).tolist() == [3, 2, 1]


def test_the_documents_in_a_row_of_text_compete_for_one_capacity(make_model):
    model, segments = make_model(cell="mor_expert"), np.arange(16)[None] // 2
    batch = {"inputs": segments, "targets": segments, "weights": np.ones((1, 16))}
    batch["segments"] = segments
    for running_text, kept in ((True, [16, 10, 5]), (False, [16, 8, 8])):
        active = as_in_training(model, batch, running_text)[2]
        assert active[0].sum(0).tolist() == kept


def loss_of(tokens, **controls):
    batch = trained({"inputs": tokens, "targets": tokens[::-1]}, **controls)

    def loss(model):
        output = model.output(batch, PLAN, None, None)
        return model.losses(output.state, batch).mean() + output.side["loss"].mean()

    return loss


@pytest.mark.parametrize(("cell", "sharing"), FORMS)
def test_training_on_the_chosen_tokens_alone_has_the_gradient_of_masking_the_others(
    cell, sharing, make_model, monkeypatch
):
    model = make_model(cell=cell, cache_sharing=sharing)
    tokens = np.random.default_rng(0).integers(0, 11, (11, 16))
    if cell == "mor_token":  # Some of these rows go past the length that it expects.
        tokens[:, :14] = np.arange(11)[:, None]
    moved = jax.jit(jax.grad(loss_of(tokens, progress=0.5)))(model)

    def masking(step, chosen, run, x, *counts, **at_most):
        if sharing == "none":
            step.context = type(step.context)(**vars(step.context) | {"mask": chosen[:, None]})
        return jax.numpy.where(chosen[..., None], run(x, step), x)

    monkeypatch.setattr("loopjax.families.mor.cell.run_on_selected", masking)
    masked = jax.jit(jax.grad(loss_of(tokens)))(model)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), moved, masked)


def test_tokens_that_leave_cost_no_flops_in_training(make_model):
    sizes, tokens = {"width": 64, "remat": "none"}, np.zeros((1, 16), int)
    routed = make_model(cell="mor_expert", options={"capacities": (1, 0.5, 0.25)}, **sizes)
    dense = make_model(**sizes)

    def flops(model):
        def loss(model):
            batch = trained({"inputs": tokens}, 0.5)
            return model.output(batch, PLAN, None, None).logits.sum()

        return count_flops(jax.make_jaxpr(jax.grad(loss))(model))

    counted = forward_flops(routed.config, 16, 3) / forward_flops(dense.config, 16, 3)
    assert flops(routed) / flops(dense) == pytest.approx(1.75 / 3, abs=0.015) == counted


@pytest.mark.parametrize("capacities", [(1, 0.5), (0.9, 0.5, 0.2), (1, 0.2, 0.5), (1, 0.5, "a")])
def test_capacities_fall_from_one_with_a_share_for_each_loop(capacities, make_model):
    with pytest.raises(loopjax.UserError, match="capacities needs a share"):
        make_model(cell="mor_expert", options={"capacities": capacities})
