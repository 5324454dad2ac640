"""CPU devices stand in for a slice here. `.ci/run` tries the TPU compiler itself."""

import importlib.util
import json
import math
import os
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from flax import nnx

import loopjax
from loopjax import UserError
from loopjax.cli import main
from loopjax.config.depth import DepthConfig
from loopjax.model.jaxpr_flops import count_flops
from loopjax.model.token_flops import forward_flops
from loopjax.parallel.chips import TPUS, peak_flops
from loopjax.parallel.mesh import make_mesh
from loopjax.parallel.topology import find_topology
from loopjax.planning.compiling import Job, costs
from loopjax.planning.expected_depth import expected_depth, expected_of
from loopjax.planning.inference import plan_inference
from loopjax.planning.inputs import planned_model, planned_run
from loopjax.planning.isolation import call_offline
from loopjax.planning.memory_advice import allocatable, allocator_advice, bytes_wanted
from loopjax.planning.planner import plan_on
from loopjax.planning.waste import compiled_flops, copies, float32_matmuls_in_loop
from loopjax.tasks.text import TextData
from loopjax.training import progress
from loopjax_experiments.speed.abstract import lower_for_tpu, make_learner

V5E = TPUS["v5e"]
PLAIN = {"model.remat": "none", "model.positions": "none", "model.context": 12, "mesh.tensor": 2}
REFUSAL = "RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm. Used 20.50G of 15.75G hbm."


def planned(overrides):
    return plan_on(*planned_run("lm:smoke", PLAIN | overrides), jax.devices()[:4], V5E)


@pytest.fixture(scope="module")
def plain_plan():
    return planned({})


def test_weights_move_inside_the_loop_only_without_gather_once(plain_plan):
    once, every = plain_plan, planned({"mesh.gather_once": False})
    assert once["weight_collectives_in_loop"] == 0 < every["weight_collectives_in_loop"]
    assert once["mesh"] == {"data": 1, "fsdp": 2, "tensor": 2}
    assert once["fits"] and not once["advice"] and not once["fused_attention"]
    assert json.loads(json.dumps(once)) == once

    model = planned_run("lm:smoke", PLAIN)[0].model
    # The formula takes causal attention at half, and so short a sequence is computed whole.
    by_formula = 3 * 8 * 12 * forward_flops(model, 2 * 12, model.loops)
    assert once["flops_per_step"] == every["flops_per_step"] == by_formula
    shares = once["modelled_step_shares"]
    assert shares["matmuls"] * once["modelled_step_seconds"] >= by_formula / (4 * 197e12)
    assert sum(shares.values()) == pytest.approx(1) and shares["collectives"] > 0


def test_the_time_is_printed_as_a_model(plain_plan, monkeypatch, capsys):
    monkeypatch.setattr(loopjax, "plan", lambda *_: {"topology": "v5e-4"} | plain_plan)
    main(["plan", "lm:smoke", "--topology", "v5e-4"])
    printed, matmuls = capsys.readouterr().out, plain_plan["modelled_step_shares"]["matmuls"]
    assert "not a measurement" in printed and f"matmuls {matmuls:.0%}, attention 0%" in printed


def test_a_task_is_planned_at_its_longest_and_a_source_by_its_own_sizes(random_model, tmp_path):
    shapes = planned_run("mealy:demo", {})[1]
    assert shapes["inputs"].shape[1] == 4 * 2 + 1 + 8  # the table, the start and H actions
    loopjax.export(random_model("llama"), tmp_path / "source")
    run = planned_run("finetune", {"init.source": str(tmp_path / "source"), "init.fold": 2})[0]
    assert (run.model.width, run.model.blocks, run.model.loops) == (16, 1, 2)


def test_the_logged_utilisation_counts_the_flops_of_the_truncated_step(monkeypatch):
    monkeypatch.setattr(progress, "peak_flops", lambda kind: 1.0)
    changes = {"model.loops": 8, "depth.gradient_loops": 1}
    run, mesh = planned_run("lm:smoke", PLAIN | changes)[0], make_mesh((1, 1, 1))
    counter = progress.ProgressBar(run, mesh, 0)
    counter.count({"inputs": np.zeros((8, 12))})
    speeds = counter.speeds({"loops": 8})
    each_step = 8 * 12 * speeds["utilisation"] / speeds["tokens_per_second"]
    assert each_step == pytest.approx(planned(changes)["flops_per_step"], rel=0.05)


def test_a_job_fits_only_in_what_jax_allocates_of_a_gpu(monkeypatch):
    monkeypatch.delenv("XLA_CLIENT_MEM_FRACTION", raising=False)
    monkeypatch.delenv("XLA_PYTHON_CLIENT_MEM_FRACTION", raising=False)
    monkeypatch.setattr("loopjax.planning.compiling.compiler_options", lambda _: {})
    monkeypatch.setattr("loopjax.planning.memory_advice.peak_bytes", lambda *_: 80)
    gpu, chip = SimpleNamespace(platform="gpu"), V5E._replace(memory_bytes=100)
    mesh = SimpleNamespace(devices=np.array([gpu]), size=1, shape=make_mesh((1, 1, 1)).shape)
    job = Job(mesh, {}, [jax.jit(abs).lower(1.0)], flops=1)

    found = costs(job, chip)
    assert not found["fits"] and found["allocatable_bytes_per_chip"] == 75
    assert "XLA_PYTHON_CLIENT_MEM_FRACTION=0.82:" in found["advice"][0]
    assert allocatable(chip, "tpu") == 100 and not allocator_advice(101, chip, "gpu")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.82")
    found = costs(job, chip)
    assert found["fits"] and not found["advice"]
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "most")
    with pytest.raises(UserError, match="must be a share"):
        costs(job, chip)


def test_a_step_over_the_users_budget_does_not_fit(monkeypatch):
    answer = {"fits": True, "peak_bytes_per_chip": 2e9, "advice": []}
    monkeypatch.setattr("loopjax.planning.planner.costs", lambda *_: answer)
    found = planned({"train.micro_batches": 1, "train.memory_budget": 1})
    assert not found["fits"] and "Raise train.memory_budget" in found["advice"][0]


def test_the_compilers_refusal_is_an_answer_with_advice(monkeypatch, capsys):
    def refuse(self):
        raise jax.errors.JaxRuntimeError(f"{REFUSAL}\n\nLargest program allocations")

    monkeypatch.setattr(jax.stages.Lowered, "compile", refuse)
    found = planned({})
    assert not found["fits"] and found["peak_bytes_per_chip"] == 20.5 * 2**30
    assert bytes_wanted("HLO temporaries (21.00G) exceeds available HBM (15.75G)") == 21 * 2**30

    monkeypatch.setattr(loopjax, "plan", lambda _, topology, __: {"topology": topology} | found)
    main(["plan", "lm:smoke", "--topology", "v5e-4"])
    printed = capsys.readouterr().out
    assert "does not fit on v5e-4" in printed and "model.remat=block" in printed
    assert found["modelled_step_seconds"] is None and "the program was refused" in printed
    assert found["micro_batches"] == 4  # The leanest step was tried.
    assert "micro_batches to 2 or 4" in planned({"train.micro_batches": 1})["advice"][0]


def test_flops_of_a_convolution_in_a_scan_are_those_of_the_unrolled_program():
    def step(x, kernel):
        return jax.lax.conv(x, kernel, (1, 1), "VALID")

    def scanned(x, kernels):
        return jax.lax.map(lambda kernel: step(x, kernel), kernels)

    x, kernels = (
        jax.ShapeDtypeStruct((2, 3, 9, 9), "f4"),
        jax.ShapeDtypeStruct((5, 4, 3, 3, 3), "f4"),
    )
    unrolled = jax.jit(lambda x, kernels: [step(x, kernel) for kernel in kernels]).lower(x, kernels)
    assert count_flops(jax.make_jaxpr(scanned)(x, kernels)) == unrolled.cost_analysis()["flops"]


def test_drawn_depth_counts_at_its_mean():
    # Depths 1 to 4 are equally likely: of 16 iterations, 7 have gradient, 3 none and 6 are skipped.
    shares, *depths = expected_depth(DepthConfig("uniform", gradient_loops=2), 4, None)
    assert shares == pytest.approx([7 / 16, 3 / 16, 6 / 16], abs=0.02)
    assert depths == pytest.approx([10 / 4, 7 / 4], abs=0.08)


@pytest.mark.parametrize(("micro_batches", "mean"), [(1, 22 / 9), (2, 2)])
def test_a_shortcut_counts_at_the_deepest_row_of_each_micro_batch(micro_batches, mean):
    # Two rows each draw 1, 2 or 3 loops.
    sizes = {"train.batch_size": 2, "train.micro_batches": micro_batches}
    expected = expected_of(make_learner("loopformer:smoke", sizes, jax.devices()[:1]), {})
    assert [expected.loops, 3 * expected.shares[0]] == pytest.approx([mean, mean], abs=0.05)


@pytest.mark.parametrize(
    ("name", "chips"), [("v5e-256", 256), ("v5p-128", 64), ("v4-8", 4), ("3xv5litepod-16", 48)]
)
def test_topologies_have_clouds_names(name, chips):
    assert find_topology(name).chips == chips


@pytest.mark.parametrize(
    ("topology", "message"),
    [("v5p-4", "8, 16, 32"), ("0xv5e-4", "such as v5e-256"), ("v5e-4", r"jax\[tpu\]")],
)
def test_a_bad_topology_or_no_compiler_gets_one_message(topology, message, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=message):
        loopjax.plan("lm:smoke", topology)


def test_text_has_the_shapes_of_real_batches_and_needs_no_data(corpus, tmp_path):
    overrides = {"data.mask_documents": True, "train.length": 20, "data.train": str(corpus)}
    run, shapes = planned_run("lm:smoke", overrides)
    text = TextData(run.data, length=20, batch_size=8, seed=0, cache=tmp_path)
    assert shapes == jax.eval_shape(lambda batch: batch, text.batch(0))
    assert run.model.vocab_size == text.tokenizer.vocab_size

    absent = {"data.train": str(tmp_path / "absent")}
    assert (
        planned_run("lm:smoke", absent | {"data.tokenizer": "bpe:300"})[0].model.vocab_size == 300
    )
    for unknown in (absent, {"data.tokenizer": str(tmp_path / "absent")}):
        with pytest.raises(UserError, match=r"Set model\.vocab_size"):
            planned_run("lm:smoke", unknown)


def test_the_ouro_config_has_the_released_number_of_parameters():
    run, _ = planned_run("ouro:paper", {"model.blocks": 1})
    network = jax.eval_shape(lambda: run.make_network(nnx.Rngs(0)))
    whole, block = (
        sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(part))
        for part in (network, network.groups[0].blocks)
    )
    assert whole + (loopjax.load_config("ouro:paper").model.blocks - 1) * block == 1_434_652_673


def test_the_work_is_done_offline_in_another_process(capsys):
    def look(*names):
        print("progress")
        raise UserError(" ".join(os.environ[name] for name in names))

    before = dict(os.environ)
    with pytest.raises(UserError, match=r"^cpu 1 1$"):
        call_offline(look, "JAX_PLATFORMS", "TPU_SKIP_MDS_QUERY", "HF_HUB_OFFLINE")
    assert dict(os.environ) == before
    assert capsys.readouterr() == ("", "progress\n")


def test_the_step_lowers_for_a_tpu_with_splash_attention():
    overrides = {"model.context": 128, "model.loops": 2, "mesh.tensor": 2}
    found = lower_for_tpu("loopformer:smoke", "2xv5e-4", overrides | {"optimizer.kind": "adamw"})
    assert found["fused_attention"]
    assert found["mesh"] == {"data": 2, "fsdp": 2, "tensor": 2}


@pytest.mark.parametrize(
    ("name", "grid"), [("h100-1", "1x1"), ("H200-8", "1x8"), ("a100-64", "8x8"), ("3xl4-4", "3x4")]
)
def test_gpus_come_in_hosts_of_eight_unless_told(name, grid):
    assert find_topology(name).grid == grid


def test_a_chips_peak_is_not_given_to_its_relatives():
    kinds = ("NVIDIA L4", "NVIDIA H200", "NVIDIA A100-SXM4-40GB", "TPU7x", "TPU v5 lite", "TPU v5")
    assert [peak_flops(kind) / 1e12 for kind in kinds] == [121, 989, 312, 1153.5, 197, 459]
    assert [peak_flops(f"TPU{name}") / 1e12 for name in ("7", "8i", "8t")] == [1155, 550.5, 996.1]
    assert [peak_flops(kind) for kind in ("NVIDIA L40S", "NVIDIA H100 PCIe", "cpu")] == [None] * 3
    assert find_topology("tpu7x-8")[1:] == ("2x2x1", 1) and find_topology("tpu7x-8").chips == 8


@pytest.mark.parametrize(
    ("topology", "options", "message"),
    [
        ("h100-12", {}, "3xh100-4"),
        ("h100-8", {}, "CUDA plugin"),
        ("h100-8", {"job": "decode"}, "generate, score, train"),
        ("h100-8", {"memory": -1}, "in GB"),
        ("h100-8", {"batch_size": 4}, r"train\.batch_size"),
        ("h100-800000", {}, "more than 65,536"),
    ],
)
def test_a_plan_that_makes_no_sense_is_refused_at_once(topology, options, message, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=message):
        loopjax.plan("lm:smoke", topology, **options)


@pytest.mark.parametrize("job", ["generate", "score"])
def test_an_inference_job_needs_only_a_models_config_and_counts_its_cache(
    job, tmp_path, plain_plan
):
    fields = {"model_type": "ouro", "vocab_size": 64, "max_position_embeddings": 512}
    fields |= {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
    fields |= {"num_hidden_layers": 1, "rope_theta": 1e4, "rms_norm_eps": 1e-6, "total_ut_steps": 4}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    model, small = planned_model(str(tmp_path), {}), V5E._replace(memory_bytes=10**6)
    asked = {"batch_size": 8, "loops": 64, "mesh": (2, 1, 2)}
    found = plan_inference(job, model, jax.devices()[:4], small, **asked)
    assert (
        found.keys() >= plain_plan.keys() - {"remat", "exchange", "micro_batches"}
        and json.loads(json.dumps(found)) == found
    )
    assert (found["batch_size"], found["length"], found["dtype"]) == (8, 512, "float32")
    cache = 2 * 64 * 8 * 512 * 32 * 4 / 4
    assert (found["peak_bytes_per_chip"] > cache) == (job == "generate")
    assert not found["fits"] and "--batch-size to 2" in found["advice"][0]


def test_copies_of_the_cache_and_float32_matmuls_are_found_in_a_program():
    hlo = """
%write (p: bf16[4,2,8,64,16]) -> bf16[4,2,8,64,16] {
  ROOT %s = bf16[4,2,8,64,16]{4,3,2,1,0} scatter(%p, %i, %u), to_apply=%set
}
%take (p: bf16[4,2,8,64,16]) -> bf16[1,2,8,64,16] {
  ROOT %d = bf16[1,2,8,64,16]{4,3,2,1,0} dynamic-slice(%p, %i)
}
%body (p: s32[]) -> s32[] {
  %cache = bf16[4,2,8,64,16]{4,3,2,1,0} get-tuple-element(%p), index=0
  %written = bf16[4,2,8,64,16]{4,3,2,1,0} fusion(%cache), kind=kInput, calls=%write
  %slot = bf16[1,2,8,64,16]{4,3,2,1,0} fusion(%written), kind=kLoop, calls=%take
  %narrow = bf16[128,128]{1,0} get-tuple-element(%p), index=1
  %wide = f32[128,128]{1,0} dot(%narrow, %narrow)
  %slow = f32[128,128]{1,0} custom-call(%wide, %narrow), custom_call_target="__cublas$gemm"
}
ENTRY %main (p: s32[]) -> s32[] {
  %x = f32[128,128]{1,0} parameter(0)
  %outside = f32[128,128]{1,0} dot(%x, %x)
  %turned = bf16[2,8,64,4,16]{4,3,2,1,0} transpose(%p)
  %w = s32[] while(%p), condition=%test, body=%body, metadata={op_name="jit(f)/looped/while"}
}
"""
    assert copies(hlo, (2, 8, 64, 16)) == 2
    assert float32_matmuls_in_loop(hlo) == 1


def test_compiled_flops_count_each_trip_and_every_kind_of_matmul():
    hlo = """
%body (p: s32[]) -> s32[] {
  %a = bf16[4,6]{1,0} get-tuple-element(%p), index=0
  %q = bf16[1,10,2,8]{3,2,1,0} get-tuple-element(%p), index=1
  %plain = bf16[4,5]{1,0} dot(%a, %b), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  %library = (bf16[6,7]{1,0}, s8[9]{0}) custom-call(%a, %c), GEMM
  %back = (bf16[1,2,10,8]{3,1,2,0}, u8[0]{0}) custom-call(%q, %q), FMHA
}
ENTRY %main (p: s32[]) -> s32[] {
  %w = s32[] while(%p), condition=%test, body=%body, backend_config={"known_trip_count":{"n":"3"}}
}
"""
    gemm = 'custom_call_target="__cublas$gemm", {"lhs_contracting_dimensions":["0"]}'
    fmha = 'custom_call_target="__cudnn$fmhaSoftmaxBackward", {"intermediate_tensor_shape": '
    hlo = hlo.replace("GEMM", gemm).replace(
        "FMHA", fmha + '{"dimensions": ["1", "2", "10", "10"]}}'
    )
    one_trip = 2 * 4 * 6 * 5 + 2 * 6 * 4 * 7 + 5 * 2 * (2 * 10 * 10 * 8)
    assert compiled_flops(hlo, devices=2) == 2 * 3 * one_trip
    assert compiled_flops(hlo.replace("intermediate", "other"), devices=2) is None
