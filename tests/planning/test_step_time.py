"""The model of a step's time, on programs that are small enough to work out by hand."""

import jax
import jax.numpy as jnp
import pytest

from loopjax.model.jaxpr_flops import count_flops
from loopjax.parallel.chips import Chip
from loopjax.parallel.collectives import read_collectives
from loopjax.parallel.hlo import Program
from loopjax.planning.step_time import kernels, modelled_time
from loopjax.recurrence.expected import UNDRAWN, Expected

# Its kernels do 100 FLOPs or move 10 bytes in a second, and it sends 4 bytes in a second.
CHIP = Chip("test", 100 / 0.8, 2**30, 10 / 0.9, 8, 1)


def entry(*lines: str) -> str:
    return "\n".join(["ENTRY %main () -> f32[] {", *lines, "}"])


def seconds_by_kind(hlo, expected=UNDRAWN, chip=CHIP, on_gpu=True, traced_flops=0):
    work, sent = list(kernels(Program(hlo), expected)), read_collectives(hlo, 4, expected)
    total, shares = modelled_time(work, sent, chip, on_gpu, traced_flops).values()
    return total and {kind: share and share * total for kind, share in shares.items()}


STEP = """
%product (a: bf16[100,100], b: bf16[100,100]) -> bf16[100,100] {
  %a = bf16[100,100]{1,0} parameter(0)
  %b = bf16[100,100]{1,0} parameter(1)
  ROOT %dot = bf16[100,100]{1,0} dot(%a, %b), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}
""" + entry(
    "%x = bf16[100,100]{1,0} parameter(0)",
    "%row = bf16[1,100]{1,0} parameter(1)",
    "%q = bf16[1,200,1,10]{3,2,1,0} parameter(2)",
    "%square = bf16[100,100]{1,0} fusion(%x, %x), kind=kCustom, calls=%product",
    "%thin = (bf16[1,100]{1,0}, s8[9999]{0}) custom-call(%row, %x), "
    'custom_call_target="__cublas$gemm", {"lhs_contracting_dimensions":["1"]}',
    "%mixed = (bf16[1,1,200,10]{3,1,2,0}, u8[0]{0}) custom-call(%q, %q, %q), "
    'custom_call_target="__cudnn$fmhaSoftmax", {"intermediate_tensor_shape":'
    '{"dimensions":["1","1","200","200"]},"mask_type":"CAUSAL"}',
    "%wide = f32[100,100]{1,0} convert(%square)",
    "%start = f32[100,100]{1,0} all-reduce-start(%wide), replica_groups={{0,1,2,3}}, to_apply=%add",
    "ROOT %sum = f32[100,100]{1,0} all-reduce-done(%start)",
)
SECONDS = {
    # The square product waits for its FLOPs, and the thin one for its bytes.
    "matmuls": 2 * 100**3 / 100 + 2 * (100 + 100 * 100 + 100) / 10,
    "attention": 2 * (2 * 200 * 200 * 10) / 2 / 100,
    "other": (2 + 4) * 100 * 100 / 10,
    "collectives": 2 * (3 / 4) * 4 * 100 * 100 / 4,
}


def test_each_kernel_takes_the_longer_of_computing_and_moving_bytes():
    assert seconds_by_kind(STEP) == pytest.approx(SECONDS)
    in_float32 = seconds_by_kind(STEP.replace("bf16", "f32"))
    assert in_float32["matmuls"] == pytest.approx(2 * SECONDS["matmuls"])
    instant = Chip("test", 1e30, 2**30, 1e30, 1e30, 1)
    assert sum(seconds_by_kind(STEP, chip=instant).values()) == pytest.approx(5 * 2e-6)


def test_there_is_no_figure_for_what_is_not_known():
    assert seconds_by_kind(STEP.replace("intermediate", "other")) is None
    unlinked = seconds_by_kind(STEP, chip=CHIP._replace(link_bandwidth=None))
    assert unlinked == pytest.approx(SECONDS | {"collectives": None})


STACK, ROW = "f32[8,100]{1,0}", "f32[1,100]{1,0}"
FUSIONS = {
    "a slice, even of a cast": (
        "%cast = bf16[8,100] convert(%stack)\n%out = bf16[1,100] dynamic-slice(%cast, %at, %at)",
        400 + 4 + 200,
    ),
    "an update in place": (
        f"%out = {STACK} dynamic-update-slice(%stack, %row, %at, %at)",
        400 + 4 + 400,
    ),
    "an update of a new array": (
        f"%new = {STACK} broadcast(%at)\n%out = {STACK} dynamic-update-slice(%new, %row, %at, %at)",
        400 + 4 + 3200,
    ),
    "two uses and two results": (
        f"%square = {STACK} multiply(%stack, %stack)\n%sum = f32[8] reduce(%square, %at)\n"
        f"%out = ({STACK}, f32[8]) tuple(%square, %sum)",
        3200 + 4 + 3200 + 32,
    ),
}


@pytest.mark.parametrize("case", FUSIONS)
@pytest.mark.parametrize("operation", ["fusion", "fusion-start"])
def test_a_fusion_moves_only_what_it_needs(case, operation):
    body, moved = FUSIONS[case]
    given = f"%row = {ROW} parameter(1)\n%stack = {STACK} parameter(0)\n%at = s32[] parameter(2)"
    lines = [given, f"%f = f32[] {operation}(%stack, %row, %at), kind=kLoop, calls=%fused"]
    lines += ["%done = f32[8,100] fusion-done(%f)"] * (operation == "fusion-start")
    hlo = f"%fused () -> f32[] {{\n{given}\n{body}\n}}\n{entry(*lines)}"
    assert [kernel.bytes for kernel in kernels(Program(hlo), UNDRAWN)] == [moved]


@pytest.mark.parametrize(
    ("attributes", "trips"),
    [
        ('metadata={op_name="jvp(looped)/while"}, {"known_trip_count":{"n":"7"}}', 7),
        ('metadata={op_name="looped/while"}', 5),
        ('metadata={op_name="jvp(looped)/without_gradient/while"}', 3),
        ('metadata={op_name="jvp(looped)/while"}', 2),
        ('metadata={op_name="while/body/transpose(jvp(looped))/while"}', 2),
        ('metadata={op_name="looped/while/body/while"}', 1),
        ('metadata={op_name="while"}', 1),
    ],
)
def test_loops_and_branches_count_as_often_as_they_are_expected_to_run(attributes, trips):
    hlo = """
%run (p: f32[5]) -> f32[5] {
  %p = f32[5] parameter(0)
  ROOT %n = f32[5] negate(%p)
}
%skip (p: f32[5]) -> f32[5] {
  ROOT %p = f32[5] parameter(0)
}
%test (p: s32[]) -> pred[] {
  %zero = s32[] constant(0)
}
%body (p: f32[5]) -> f32[5] {
  ROOT %c = f32[5] conditional(%i, %p, %p), branch_computations={%run, %skip}
}
""" + entry(f"%w = f32[5] while(%p), condition=%test, body=%body, {attributes}")
    found = seconds_by_kind(hlo, Expected((0.25, 0.75), loops=5, gradient_loops=2))
    assert found["other"] == pytest.approx(trips * 0.25 * 40 / 10)


def test_flops_and_kernels_agree_on_a_depth_that_is_known_only_as_the_program_runs():
    def program(x, depth):
        with jax.named_scope("looped"):
            return jax.lax.fori_loop(0, depth, lambda _, x: jnp.tanh(x @ x), x)

    traced, expected = jax.jit(program).trace(jnp.ones((8, 8)), 3), Expected(loops=2.5)
    compiled = kernels(Program(traced.lower().compile().as_text()), expected)
    assert sum(kernel.runs * kernel.flops for kernel in compiled) == 2.5 * 2 * 8**3
    assert count_flops(traced.jaxpr, expected) == 2.5 * 2 * 8**3


def test_a_tpus_matmuls_are_convolutions_and_splash_has_the_flops_that_are_left():
    hlo = entry(
        "%x = bf16[4,50,60]{2,1,0:T(8,128)(2,1)} parameter(0)",
        "%y = bf16[4,60,70]{2,1,0:T(8,128)(2,1)} parameter(1)",
        "%z = f32[4,50,70]{2,1,0:T(8,128)S(1)} convolution(%x, %y), "
        "window={size=4 stride=3 lhs_dilate=4}, dim_labels=0bf_0io->0bf",
        "%n = f32[4,50,70]{2,1,0:T(8,128)} negate(%z)",
        '%s = f32[4]{0:T(128)} custom-call(%z), custom_call_target="tpu_custom_call", '
        'metadata={op_name="splash_mha_fwd/pallas_call"}',
    )
    product = 2 * 4 * 50 * 60 * 70
    found = seconds_by_kind(hlo, on_gpu=False, traced_flops=product + 900)
    times = {"matmuls": product / 100, "attention": 9, "other": 4 * 4 * 50 * 70 / 10}
    assert found == pytest.approx(times | {"collectives": 0})


@pytest.mark.parametrize(
    ("way", "operands", "result"),
    [
        ("Forward", "%image, %kernel", "2,7,7,5"),
        ("BackwardInput", "%output, %kernel", "2,9,9,4"),
        ("BackwardFilter", "%image, %output", "5,3,3,4"),
    ],
)
def test_a_convolution_and_its_gradients_have_the_same_flops(way, operands, result):
    hlo = entry(
        "%image = bf16[2,9,9,4] parameter(0)",
        "%kernel = bf16[5,3,3,4] parameter(1)",
        "%output = bf16[2,7,7,5] parameter(2)",
        f"%c = (bf16[{result}], u8[0]) custom-call({operands}), window={{size=3x3}}, "
        f'dim_labels=b01f_o01i->b01f, custom_call_target="__cudnn$conv{way}"',
    )
    [kernel] = kernels(Program(hlo), UNDRAWN)
    assert kernel.flops == 2 * (2 * 7 * 7 * 5) * (3 * 3 * 4)
