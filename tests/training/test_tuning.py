"""The trainer's choice of remat and micro-batches."""

import json
import math
import os
import subprocess
import sys

import jax
import pytest

import loopjax
from loopjax.device_memory import allocated_bytes
from loopjax.model.jaxpr_flops import count_flops
from loopjax.model.token_flops import forward_flops
from loopjax.planning.inputs import planned_run
from loopjax.planning.planner import trace_step
from loopjax.training import tuning
from loopjax.training.step import Learner
from loopjax.training.tuning import StepSplit


def learner_and_batch(name, overrides):
    run, batch = planned_run(name, overrides)
    return Learner(run, loopjax.make_mesh((1, 1, 1))), batch


def tuned(folder, step):
    return json.loads((folder / f"checkpoints/{step}/progress/metadata").read_text())["tuned"]


def chosen(folder, step):
    [choice] = tuned(folder, step).values()
    return StepSplit(*choice)


@pytest.mark.slow
def test_a_budget_changes_the_choice_and_not_the_losses(small_run, tmp_path, caplog, monkeypatch):
    run, needs = small_run | {"train.steps": 2, "model.loops": 8}, []
    monkeypatch.setattr(tuning, "require_memory", lambda needed, *_: needs.append(needed))
    loopjax.train("lm:smoke", tmp_path / "roomy", run)
    assert (
        chosen(tmp_path / "roomy", 2) == ("products", 1, "step")
        and "keeps the results" in caplog.text
    )

    tight = run | {"train.memory_budget": 0.6 * needs[0] / 1e9}
    loopjax.train("lm:smoke", tmp_path / "tight", tight)
    assert needs[1] <= 0.6 * needs[0] and (lean := chosen(tmp_path / "tight", 2))[:2] != (
        "products",
        1,
    )
    roomy, small = (loopjax.read_metrics(tmp_path / name) for name in ("roomy", "tight"))
    for name in ("loss", "gradient_norm"):
        assert [row[name] for row in small] == pytest.approx([row[name] for row in roomy], 1e-5)

    # Now anything would fit, and the run still keeps its choice.
    monkeypatch.setattr(tuning, "budget_of", lambda *_: 1e12)
    loopjax.train("lm:smoke", tmp_path / "tight", tight | {"train.steps": 3})
    assert chosen(tmp_path / "tight", 3) == lean


def test_a_budget_that_nothing_fits_is_refused(small_run, tmp_path):
    with pytest.raises(loopjax.UserError, match=r"No step fits train\.memory_budget"):
        loopjax.train("lm:smoke", tmp_path, small_run | {"train.memory_budget": 1e-5})


def test_an_accelerators_budget_is_within_what_jax_allocates():
    runs = (planned_run("lm:smoke", {"train.memory_budget": gb})[0] for gb in (None, 40, 80))
    assert [tuning.budget_of(run, 60e9, on_cpu=False) for run in runs] == [54e9, 40e9, 60e9]


@pytest.mark.parametrize("gives_sizes", [True, False])
def test_four_compilations_find_a_step_that_fits(gives_sizes, monkeypatch):
    learner, batch = learner_and_batch("lm:smoke", {"train.batch_size": 64})
    monkeypatch.setattr(tuning, "FEWEST_TOKENS", 1)
    monkeypatch.setattr(learner, "running", StepSplit)
    choices, compiled = tuning.candidates(learner, batch, False, 1e9), []

    def size(choice):
        return 1e9 + {"products": 64e9, "loop": 16e9, "block": 4e9}[choice.remat] / choice[1]

    def compiler(choice):
        compiled.append(choice)
        return size(choice) if gives_sizes or size(choice) <= budget else math.inf

    for budget in (1e9, *map(size, choices)):
        compiled.clear()
        choice, needed = tuning.search(learner, batch, choices, budget, compiler)
        assert len(set(compiled)) == len(compiled) <= 4 and choice in compiled
        fitting = [each for each in choices if size(each) <= budget]
        assert (needed <= budget) == bool(fitting)
        assert choice == next((each for each in fitting if each in compiled), choices[-1])
        assert (compiled == choices[:1]) == (choices[0] in fitting)
        assert choice != choices[-1] or len(fitting) < len(choices) / 3
        if gives_sizes and fitting and fitting[0].remat == "products":
            assert choice == fitting[0]


def test_a_near_miss_leads_to_more_micro_batches_and_not_to_a_repeated_forward_pass(monkeypatch):
    learner, batch = learner_and_batch("lm:smoke", {"train.batch_size": 60})
    monkeypatch.setattr(tuning, "FEWEST_TOKENS", 1)
    monkeypatch.setattr(learner, "running", StepSplit)
    choices, compiled = tuning.candidates(learner, batch, False, 57e9), []

    def compiler(choice):
        compiled.append(choice.micro_batches)
        return 6e9 + {"products": 159e9, "loop": 20e9, "block": 10e9}[choice.remat] / choice[1]

    choice, _ = tuning.search(learner, batch, choices, 57e9, compiler)
    assert compiled[:2] == [1, 3] and choice == StepSplit("products", 4)


def test_a_truncated_gradient_is_not_ruled_out_by_the_iterations_that_keep_nothing():
    deep = {"model.loops": 64, "depth.gradient_loops": 1, "model.blocks": 1}
    learner, batch = learner_and_batch("lm:smoke", deep)
    choices = [StepSplit("products", 1), StepSplit("block", 1)]

    def measure(running):
        return allocated_bytes(trace_step(running, batch).lower().compile().memory_analysis())

    with jax.set_mesh(learner.mesh):
        needed = measure(learner.running(*choices[0]))
        assert tuning.search(learner, batch, choices, needed, measure) == (choices[0], needed)


@pytest.mark.parametrize(("only", "keeps_loop"), [("*.lora_*", True), ("final_norm.*", False)])
def test_with_frozen_weights_only_a_hopeless_step_is_not_compiled(only, keeps_loop):
    tuned = {"model.loops": 16, "model.blocks": 1, "model.lora_rank": 2, "optimizer.only": only}
    learner, batch = learner_and_batch("lm:smoke", tuned)
    choices, compiled = [StepSplit("products", 1), StepSplit("block", 1)], []

    def measure(running):
        compiled.append(running.config.model.remat)
        return allocated_bytes(trace_step(running, batch).lower().compile().memory_analysis())

    with jax.set_mesh(learner.mesh):
        fast, lean = (measure(learner.running(*choice)) for choice in choices)
        assert tuning.search(learner, batch, choices, fast, measure) == (choices[0], fast)
        compiled.clear()
        tuning.search(learner, batch, choices, lean, measure)
    assert ("products" in compiled) != keeps_loop


def own_objective(model, batch, key):
    raise NotImplementedError


@pytest.mark.parametrize(
    ("overrides", "remats", "counts"),
    [
        ({}, {"products", "loop", "block"}, {1, 2, 4, 8}),
        ({"model.remat": "loop"}, {"loop"}, {1, 2, 4, 8}),
        ({"model.remat": "none", "train.micro_batches": "1"}, {"none"}, {1}),
        ({"train.micro_batches": 2}, {"products", "loop", "block"}, {2}),
        ({"model.remat": "loop", "train.micro_batches": 1}, {"loop"}, {1}),
        ({"objective.kind": own_objective}, {"products", "loop", "block"}, {1}),
    ],
)
def test_what_the_user_set_stays(overrides, remats, counts):
    choices = tuning.candidates(*learner_and_batch("lm:smoke", overrides), True, 1e9)
    assert tuple(map(set, zip(*choices, strict=True))) == (remats, counts, {"step"})


def test_with_room_no_matmul_with_a_weight_is_repeated():
    wide = {"model.prelude": 1, "model.coda": 1, "model.qk_norm": True, "model.width": 512}
    learner, batch = learner_and_batch("lm:smoke", wide | {"model.vocab_size": 2**18})
    own = 3 * batch["inputs"].size * forward_flops(learner.config.model, 2 * 32, 3)
    with jax.set_mesh(learner.mesh):
        kept, repeated = (
            count_flops(trace_step(learner.running(remat, 1), batch).jaxpr) / own
            for remat in ("products", "loop")
        )
    assert 1 <= kept < 1.002 and repeated > 1.3


ON_CORES = """
import jax, loopjax, os, psutil, sys
psutil.cpu_count, os.sched_getaffinity = lambda logical=True: 2, lambda process: {0, 1}
for name, mesh in (("cores", {}), ("one", {"train.memory_budget": 4})):
    keys = {"data.train": sys.argv[1], "train.steps": 2, "eval.tasks": "text=scored.txt"}
    model = loopjax.train("lm:smoke", name, keys | mesh)
    assert {len(x.devices()) for x in jax.tree.leaves(model)} == {1}
assert {len(x.devices()) for x in jax.tree.leaves(loopjax.load("cores"))} == {1}
"""


@pytest.mark.slow
def test_cores_share_a_step_and_the_model_comes_back_on_one_device(corpus, tmp_path):
    quick = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    (tmp_path / "scored.txt").write_text("A line that is scored.")
    command = [sys.executable, "-c", ON_CORES, corpus]
    done = subprocess.run(command, cwd=tmp_path, env=quick, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    shared, alone = (loopjax.read_metrics(tmp_path / name)[-1] for name in ("cores", "one"))
    for metric in ("valid/loss", "eval/text/bits_per_byte"):
        assert shared[metric] == pytest.approx(alone[metric], 1e-5)
    assert "(2, 1, 1)" in next(iter(tuned(tmp_path / "cores", 2)))
    assert "(1, 1, 1)" in next(iter(tuned(tmp_path / "one", 2)))
