"""Every entry point lowers for a TPU and for CUDA, on the mesh that holds the weights."""

import dataclasses
import math
import re
import sys

import jax
import jax.extend
import numpy as np
import pytest
from flax import nnx
from jax.interpreters.partial_eval import dce_jaxpr

import loopjax
from loopjax.data.tokenizer import Tokenizer
from loopjax.layers.parameters import skeleton_of
from loopjax.studies.definition import find_study

LENGTH = 129
# The mesh, the rows, and the heads: Ouro's size, or SmolLM2's numbers, which 2 does not divide.
CASES = {
    "one_chip": ((1, 1, 1), 2, {"heads": 2, "head_size": 128}),
    "dividing": ((2, 2, 2), 4, {"heads": 4, "kv_heads": 2, "head_size": 128}),
    "not_dividing": ((3, 1, 2), 1, {"heads": 9, "kv_heads": 3, "head_size": 64}),
}
SIZES = {"width": 16, "ffn_width": 16, "blocks": 1, "loops": 2, "context": 256, "gate": "linear"}


def callers_mesh():
    """Of other devices than any case's, with an Explicit axis of another name."""
    return jax.set_mesh(jax.make_mesh((2,), ("x",), devices=jax.devices()[-2:]))


def assert_sound(programs, devices, fused, unfused=()):
    """`fused` and `unfused` name the functions that must be among the programs."""
    for target in ("tpu", "cuda"):
        own = [program for program in programs if program.target == target]
        assert {program.name for program in own if program.is_fused} >= set(fused), target
        assert {program.name for program in own} >= set(unfused), target
        assert {program.devices for program in own} == {devices}
        assert not [line for program in own for line in program.rounded_matmuls]


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    (shape, rows, heads), folder = CASES[request.param], tmp_path_factory.mktemp("model")
    shapes = skeleton_of(loopjax.LoopedTransformer, loopjax.ModelConfig(257, **SIZES, **heads))
    model = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), shapes)
    model.tokenizer = Tokenizer.load("bytes")
    loopjax.export(model, folder)
    with callers_mesh():
        model = loopjax.load(folder, mesh=loopjax.make_mesh(shape))
    return model, np.ones((rows, LENGTH), np.int32), math.prod(shape)


def test_calls_of_a_model(case, lowered):
    model, tokens, devices = case
    with lowered() as programs:
        model(tokens, segments=tokens)
        with callers_mesh():
            freeze = loopjax.Freeze(jax.numpy.asarray(tokens))
            model(jax.numpy.asarray(tokens), edit=freeze, observe=loopjax.Trace())
    assert len(programs) == 4 and all(program.is_fused for program in programs)
    with lowered() as later, callers_mesh():
        model(tokens, readout="entropy", threshold=1.0)
        loopjax.answers_by_loop(model, tokens, 3)
        loopjax.record(model, tokens, tokens, readouts=["kl"])
        assert_sound(later, devices, ["_answers", "_record"], ["_compiled_output"])


@pytest.mark.parametrize("case", ["dividing", "not_dividing"], indirect=True)
def test_a_gradient_under_the_users_own_jit(case, lower):
    """tests/families/test_contract.py lowers it for one chip."""
    model, tokens, _ = case

    def loss(model):
        return model.run({"inputs": tokens}, loopjax.Plan.fixed(2)).state.sum()

    for program in lower(jax.jit(jax.grad(loss)), model):
        assert re.search("splash_mha_dq|fmhaSoftmaxBackward|CustomSPMDPartitioning", program.text)


def test_generation(case, lowered):
    model, tokens, devices = case
    with lowered() as programs, callers_mesh():
        more = np.tile(tokens, (8, 1))  # Rows are then refilled.
        loopjax.generate(model, more, 4, top_p=0.9, speculate=1, batch_size=2 * len(tokens))
        loopjax.generate(model, tokens, 4, readout="gate", threshold=0.5, param_dtype="bfloat16")
    unfused = ["empty_state", "decode_in_lockstep", "decode_at_own_depths", "nothing_in_loop"]
    assert {program.name for program in programs} == {"prefill", *unfused}
    assert_sound(programs, devices, ["prefill"], unfused)


@pytest.mark.slow
def test_scoring_and_diagnosis(case, lowered, corpus, tmp_path):
    model, _, devices = case
    questions = tmp_path / "piqa.jsonl"
    questions.write_text(f'{{"goal": "{"a" * LENGTH}", "sol1": "b", "sol2": "cd", "label": 0}}\n')
    with lowered() as programs, callers_mesh():
        loopjax.evaluate(model, {"text": corpus, "piqa": questions}, limit=2)
        loopjax.evaluate(model, {"text": corpus}, limit=2, readout="top1", threshold=0.5)
        loopjax.diagnose(model, corpus, tmp_path / "diagnosis", limit=2)
    assert_sound(programs, devices, ["score_depths", "_survey", "_stopped", "_scores", "_under"])


LONG_TEXT = {"model.context": 128, "model.head_size": 64, "data.valid_tokens": 384}
# A condition of each study, at 128 tokens or more, and what its measurements run.
STUDIES = {
    "mealy": (
        {"task.states": (8,), "task.inputs": (4,), "task.length": 96, "task.stages": (96,)}
        | {"model.loops": 96, "model.head_size": 64, "measure.machines": 1, "measure.traces": 3},
        "sampled_prefix",
        ["_answers", "_compiled_output"],
    ),
    "halting": (
        {"task.difficulty": 64, "model.head_size": 64, "measure.examples": 3}
        | {"model.visibility": "causal", "task.labels": "answer"},  # as at the paper's size
        "mano_joint_linear",
        ["_record", "_compiled_output"],
    ),
    "elastic": (LONG_TEXT, "loopformer", ["summed_loss", "_compiled_output"]),
    "memory": (LONG_TEXT, "open", []),
    "reuse": (LONG_TEXT, "lm_random", ["_under"]),
    "pretrain": (LONG_TEXT | {"optimizer.kind": "muon"}, "looped", []),
    "maze": ({"measure.mazes": 3}, "progressive", ["_answers", "_compiled_output"]),
    "puzzles": ({}, "hrm", ["score", "_at_depths", "_stopped"]),
}


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 2, 2)], ids=["one_chip", "mesh"])
@pytest.mark.parametrize("name", STUDIES)
@pytest.mark.longest
def test_a_study_trains_validates_and_measures(name, shape, lowered, corpus, tmp_path, monkeypatch):
    overrides, condition, measured = STUDIES[name]
    shape = (*shape[:2], 1) if name == "maze" else shape
    mesh = dict(zip(("mesh.data", "mesh.fsdp", "mesh.tensor"), shape, strict=True))
    text = {"data.train": str(corpus)} if "data.valid_tokens" in overrides else {}
    study = find_study(f"{name}:smoke")
    # In so long a trace an early swap changes no answer, and would not be measured.
    mealy = sys.modules["loopjax_experiments.mealy.measure"]
    monkeypatch.setattr(mealy, "swap_position", lambda length: length - 1)

    # The maze's own code is measured on one CPU device, whatever the mesh.
    monkeypatch.setattr("loopjax.training.setup.code_record", lambda *given: {})

    def measure(model, run):
        yield {"metric": "rows", "value": len(list(study.measure(model, run)))}

    counting = dataclasses.replace(study, measure=measure, report=lambda results, page: None)
    with lowered() as programs, callers_mesh():
        asked = overrides | mesh | text | {"conditions": (condition,), "train.steps": 2}
        [row] = loopjax.study(counting, tmp_path, asked).rows
    assert row["value"] > 1
    if name in ("maze", "puzzles"):  # These networks have no attention.
        assert_sound(programs, math.prod(shape), [], ["_step", *measured])
    else:
        validation = [] if name == "mealy" else ["score"]  # Its task holds nothing out.
        assert_sound(programs, math.prod(shape), ["_step", *measured], validation)


@pytest.mark.parametrize(
    ("platform", "kernel"),
    [("tpu", "pallas_call splash_mha_fwd"), ("gpu", "attention_fwd_wrapper")],
)
def test_keeping_products_runs_a_fused_kernels_forward_pass_once(pretending, platform, kernel):
    def forward_passes(remat):
        config = loopjax.ModelConfig(257, **SIZES, heads=2, head_size=128, remat=remat)
        model = jax.eval_shape(lambda: loopjax.LoopedTransformer(config, nnx.Rngs(0)))
        batch, plan = {"inputs": np.ones((2, LENGTH), np.int32)}, loopjax.Plan.fixed(2)
        gradient = jax.jit(jax.grad(lambda model: model.run(batch, plan).state.sum()))
        with pretending(platform):
            traced = gradient.trace(model).jaxpr.jaxpr
        return count(dce_jaxpr(traced, [True] * len(traced.outvars))[0])  # as lowering does

    def count(jaxpr):
        inner = (j for eqn in jaxpr.eqns for j in jax.extend.core.jaxprs_in_params(eqn.params))
        names = (f"{eqn.primitive.name} {eqn.params.get('name')}" for eqn in jaxpr.eqns)
        return sum(bool(re.search(kernel, name)) for name in names) + sum(map(count, inner))

    assert (forward_passes("products"), forward_passes("loop")) == (1, 2)
