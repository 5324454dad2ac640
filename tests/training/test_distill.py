import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import loopjax
from loopjax.model import chunks
from loopjax.training.objectives.distill import Distill

TOKENS = np.random.default_rng(0).integers(0, 257, (2, 11))
WEIGHTS = np.float32(np.arange(10) > [[2], [5]])
BATCH = {"inputs": TOKENS[:, :-1], "targets": TOKENS[:, 1:], "weights": WEIGHTS}


@pytest.mark.parametrize("teacher_family", ["llama", None])
def test_the_loss_in_chunks_is_that_of_whole_logits(random_model, monkeypatch, teacher_family):
    monkeypatch.setattr(chunks, "LOGITS_PER_CHUNK", 4 * 257)
    model, teacher = random_model("ouro"), teacher_family and random_model(teacher_family)
    objective = Distill(alpha=0.3, temperature=2, teacher_loops=None if teacher else 5)
    taught = np.asarray((teacher or model)(BATCH["inputs"], loops=objective.teacher_loops).logits)
    theirs = log_softmax(taught / 2, -1)

    def expected(model):
        logits = model(BATCH["inputs"], loops=2).logits
        divergence = 4 * (np.exp(theirs) * (theirs - jax.nn.log_softmax(logits / 2))).sum(-1)
        chosen = (jax.nn.log_softmax(logits) * jax.nn.one_hot(BATCH["targets"], 257)).sum(-1)
        return ((0.3 * divergence - 0.7 * chosen) * WEIGHTS).sum()

    def found(model):
        return objective(model, BATCH | {"plan": loopjax.Plan.fixed(2)}, None, teacher)["loss"][0]

    # The teacher is a constant on one side, so it can have no gradient on the other.
    sides = (jax.tree.leaves(jax.jit(jax.value_and_grad(f))(model)) for f in (found, expected))
    for a, b in zip(*sides, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4)


def test_a_run_learns_from_a_saved_teacher(random_model, small_run, tmp_path):
    overrides = small_run | {"objective.kind": "distill", "objective.alpha": 1, "train.steps": 6}
    with pytest.raises(loopjax.UserError, match=r"needs a model in train\.teacher"):
        loopjax.train("lm:smoke", tmp_path / "alone", overrides)
    loopjax.export(random_model("llama"), tmp_path / "teacher")
    loopjax.train("lm:smoke", tmp_path / "run", overrides | {"train.teacher": tmp_path / "teacher"})
    first, *_, last = loopjax.read_metrics(tmp_path / "run")
    assert last["loss"] == pytest.approx(last["loss_teacher"]) and last["loss"] < first["loss"]
