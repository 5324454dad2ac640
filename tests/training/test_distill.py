from contextlib import nullcontext
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import loopjax
from loopjax.config.run import parse_config
from loopjax.layers.parameters import skeleton_of
from loopjax.model import chunks
from loopjax.model.spec import RunSpec, Span, objective_batch
from loopjax.runs.folder import RunFolder
from loopjax.training.objectives.distill import Distill
from loopjax.training.refusals import require_fitting_visibility
from loopjax.training.tasks import make_task

pytestmark = pytest.mark.interpreted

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


def tiny(**options):
    sizes = {"vocab_size": 257, "context": 16, "width": 16, "heads": 2, "blocks": 1, "loops": 3}
    config = loopjax.ModelConfig(**sizes, init_std=0.3, **options)
    return skeleton_of(loopjax.LoopedTransformer, config)


def filled(skeleton):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: np.float32(0.3 * rng.standard_normal(x.shape)), skeleton)


@pytest.mark.parametrize(
    ("options", "controls", "given", "call"),
    [
        ({"cell": "mor_expert"}, {"causal_routing": False}, {}, {}),
        ({}, {"depth": Span(first=np.array([[1], [3]]))}, {}, {}),
        ({}, {}, {"loops": np.int32(2)}, {"loops": 2}),
        ({"visibility": "prefix"}, {}, {"prefix": np.array([3, 6])}, {"prefix": [3, 6]}),
    ],
    ids=["router", "depths by row", "the task's depth", "prefix"],
)
def test_a_teacher_runs_as_it_does_alone(options, controls, given, call):
    teacher = jax.device_put(filled(tiny(**options)))
    student = jax.tree.map(np.zeros_like, filled(tiny()))  # It finds all tokens equally likely.
    batch = objective_batch(BATCH | given, RunSpec(loopjax.Plan.fixed(3), **controls))
    found = jax.jit(Distill())(student, batch, None, teacher)["loss_teacher"][0]
    theirs = log_softmax(teacher(BATCH["inputs"], **call).logits, -1)
    expected = ((np.exp(theirs) * (theirs + np.log(257))).sum(-1) * WEIGHTS).sum()
    assert found == pytest.approx(expected, rel=1e-4)


def test_a_causal_students_answers_tell_its_teacher_where_each_prompt_ends(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "1+1=", "answer": "2"}')
    keys = {"task.kind": "answers", "data.train": str(tmp_path / "a.jsonl"), "train.teacher": "t"}
    config = parse_config(loopjax.load_config("lm:smoke", keys))
    batch = make_task(config, RunFolder(tmp_path / "run"), None)[1].batch(0)
    assert batch["prefix"][0, 0] == 4


class Own(loopjax.Task):
    pass


@pytest.mark.parametrize(
    ("kind", "student", "teacher", "batch", "refusal"),
    [
        ("text", "causal", "bidirectional", BATCH, "teacher=t has .* would see the next tokens"),
        ("text", "causal", "prefix", BATCH, "teacher=t has .* needs task.kind='answers'"),
        ("arithmetic", "bidirectional", "causal", BATCH, "The model has .* would see the next"),
        (Own, "causal", "bidirectional", BATCH, "would see the next tokens"),
        (Own, "causal", "bidirectional", BATCH | {"targets": TOKENS[:, :-1]}, None),
        ("mano", "causal", "bidirectional", BATCH, None),
        ("answers", "causal", "prefix", BATCH | {"prefix": np.array([3, 6])}, None),
    ],
)
def test_a_model_that_would_see_its_targets_or_miss_its_prompt_is_refused(
    kind, student, teacher, batch, refusal
):
    learner = SimpleNamespace(
        config=SimpleNamespace(task=SimpleNamespace(kind=kind), train=SimpleNamespace(teacher="t")),
        skeleton=tiny(visibility=student),
        teacher=SimpleNamespace(skeleton=tiny(visibility=teacher)),
    )
    with pytest.raises(loopjax.UserError, match=refusal) if refusal else nullcontext():
        require_fitting_visibility(learner, batch)
