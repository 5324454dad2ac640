"""Delayed exits, stops at given depths, and the policy file."""

import json

import jax
import numpy as np
import pytest

import loopjax
from loopjax.generation.policy import Policy, read_policy, write_policy
from loopjax.halting.readouts import READOUTS
from loopjax.model.spec import RunSpec, Span, objective_batch
from loopjax.model.token_flops import exit_flops

pytestmark = pytest.mark.interpreted

TOKENS = np.random.default_rng(0).integers(0, 256, (5, 11)).astype(np.int32)
RECORD = {"format": "loopjax.policy", "version": 1, "loops": 3}


@jax.jit
def stopped_logits(model, stops):
    return model.output(
        objective_batch({"inputs": TOKENS}, RunSpec(None, stops)), loopjax.Plan.fixed(3), None, None
    ).logits


def test_stops_equal_real_exits_or_else_the_freeze_edit(random_model):
    model = random_model("ouro")
    real = model(TOKENS, readout="gate", threshold=0.5)
    after = real.exit_loops[0]
    assert len(np.unique(after)) == 3
    frozen = model(TOKENS, edit=loopjax.Freeze(after)).logits
    np.testing.assert_allclose(
        stopped_logits(model, Span(last=after, keeps_keys=True)), real.logits, atol=1e-4
    )
    np.testing.assert_allclose(
        stopped_logits(model, Span(last=after, keeps_keys=False)), frozen, atol=1e-4
    )
    assert np.abs(frozen - real.logits).max() > 0.01


def test_a_policy_file_acts_as_its_settings_in_generate_and_evaluate(tmp_path, random_model):
    model, file, text = random_model("ouro"), tmp_path / "policy.json", tmp_path / "text.txt"
    text.write_text("A loop, and then another.")
    policy = Policy(3, "gate", 0.0, 1)
    write_policy(file, policy)
    [written] = loopjax.generate(model, ["A"], 4, stop_tokens=(), policy=file, return_depths=True)
    assert written.depths == [2] * 4
    rows = loopjax.evaluate(model, {"text": text}, policy=file)
    assert rows == loopjax.evaluate(model, {"text": text}, **policy._asdict())
    assert {(r["value"], r["delay"]) for r in rows if r["metric"] == "mean_depth"} == {(2, 1)}
    with pytest.raises(loopjax.UserError, match="Leave out loops and delay"):
        loopjax.generate(model, ["A"], policy=file, loops=2, delay=1)
    with pytest.raises(loopjax.UserError, match="A delay needs a readout"):
        loopjax.generate(model, ["A"], delay=1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": "loopjax.run"}, "is not a policy"),
        ({"version": 2}, "Upgrade loopjax"),
        ({"loops": 0}, "loops must be a whole number"),
        ({"treshold": 1}, "'treshold' is none of"),
        ({"readout": ["kl"]}, "readout must be a name"),
        ({"readout": "kl"}, "needs a threshold"),
        ({"readout": "kl", "threshold": 1, "delay": -1}, "delay must be"),
    ],
)
def test_a_bad_policy_file_is_named(tmp_path, changes, message):
    (tmp_path / "mine.json").write_text(json.dumps(RECORD | changes))
    with pytest.raises(loopjax.UserError, match=rf"mine\.json.*{message}"):
        read_policy(tmp_path / "mine.json")


def test_a_readouts_flops_count_the_coda_and_the_head_after_every_loop():
    sizes = {"width": 8, "heads": 2, "ffn_width": 16, "vocab_size": 100, "blocks": 1, "coda": 1}
    config = loopjax.ModelConfig(**sizes, ffn="relu")
    block, head = 2 * (4 * 8 * 8 + 2 * 8 * 16 + 8 * 10), 2 * 8 * 100
    plain = 3.5 * block + head
    flops = {n: exit_flops(config, 10, 2.5, READOUTS[n]) for n in ("hidden_l2", "top1", "kl")}
    assert flops == {
        "hidden_l2": plain,
        "top1": plain + 2.5 * (block + head),
        "kl": plain + 2.5 * (block + 2 * head),
    }
