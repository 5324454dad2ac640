import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec

from loopjax.parallel.collectives import read_collectives
from loopjax.parallel.mesh import MeshShape, make_mesh
from loopjax.planning.compiling import weight_collectives_in_loop
from loopjax.recurrence.expected import Expected

# Written by hand in the TPU compiler's forms, for fsdp 4 x tensor 2 and a weight of 64 x 32.
FSDP, TENSOR = "replica_groups=[2,4]<=[4,2]T(1,0)", "replica_groups={{0,1},{2,3},{4,5},{6,7}}"
TPU_PROGRAM = f"""
%all-reduce-scatter.1 (p: f32[68,16]) -> f32[17,16] {{
  %a = f32[68,16]{{1,0:T(8,128)}} all-reduce(%p), {FSDP}, to_apply=%add
  ROOT %s = f32[17,16]{{1,0:T(8,128)S(1)}} dynamic-slice(%a, %i, %j)
}}
%fused.1 (p: bf16[16,16]) -> bf16[64,16] {{
  %g = bf16[64,16]{{1,0:T(8,128)(2,1)}} all-gather(%p), {FSDP}
  ROOT %c = bf16[64,16] custom-call(%g), custom_call_target="AsyncCollectiveStart"
}}
%async_collective_fusion.2 (p: bf16[16,16]) -> bf16[64,16] {{
  %g = bf16[64,16]{{1,0:T(8,128)(2,1)}} all-gather(%p), {FSDP}
}}
%test (p: s32[]) -> pred[] {{
  %n = s32[]{{:T(128)}} constant(6)
}}
%body (p: s32[]) -> s32[] {{
  %scatter = f32[17,16]{{1,0}} fusion(%p), kind=kCustom, calls=%all-reduce-scatter.1
  %start = bf16[64,16] fusion(%p), kind=kCustom, calls=%fused.1
  %overlap = bf16[64,16] fusion(%start), kind=kOutput, calls=%async_collective_fusion.2
  %pass = (bf16[16,16], bf16[16,16], u32[]{{:S(2)}}, u32[]{{:S(2)}}) \
collective-permute-start(%p), source_target_pairs={{{{0,1}},{{1,0}}}}
  %passed = bf16[16,16] collective-permute-done(%pass)
  %activations = bf16[2,10,64] all-reduce(%p), {TENSOR}, to_apply=%add
  %loss = f32[] all-reduce(%p), {FSDP}, to_apply=%add
}}
%newton_schulz (p: s32[]) -> s32[] {{
  %g = f32[64,32] all-gather(%p), {FSDP}
}}
ENTRY %main (p: s32[]) -> s32[] {{
  %w = s32[] while(%p), condition=%test, body=%body, metadata={{op_name="jvp(looped)/while"}}
  %m = s32[] while(%p), condition=%test, body=%newton_schulz, metadata={{op_name="while"}}
}}
"""


def test_weights_are_told_from_activations_losses_and_the_optimizer():
    found = weight_collectives_in_loop(
        read_collectives(TPU_PROGRAM, 8), [(64, 32)], MeshShape(1, 4, 2)
    )
    assert [(each.kind, each.sent_bytes) for each in found] == [
        ("reduce-scatter", 6 * 3 * 17 * 16 * 4),
        ("all-gather", 6 * 3 * 16 * 16 * 2),
        ("collective-permute", 6 * 16 * 16 * 2),
    ]


@pytest.mark.parametrize(
    ("label", "count"),
    [("jvp(looped)/dot", 1), ("jvp(looped)/while/body/dot", 0), ("looped/while", 0), ("dot", 0)],
)
def test_an_unrolled_loop_counts_and_what_was_moved_out_of_a_loop_does_not(label, count):
    line = f'  %g = f32[64,32] all-gather(%p), {FSDP}, metadata={{op_name="{label}"}}'
    found = read_collectives(f"ENTRY %main (p: f32[2]) -> f32[2] {{\n{line}\n}}", 8)
    assert len(weight_collectives_in_loop(found, [(64, 32)], MeshShape(1, 4, 2))) == count


@pytest.mark.parametrize(
    ("printed", "groups"),
    [
        ("{}", [[0, 1, 2, 3]]),
        ("[2,2]<=[4]", [[0, 1], [2, 3]]),
        ("[2,2]<=[2,2]T(1,0)", [[0, 2], [1, 3]]),
        ("mesh['a'=2,'b'=2] {'a'}", [[0, 2], [1, 3]]),
        ("mesh['a'=2,'b'=2], device_ids=([2,2]T(1,0)) {'a'}", [[0, 1], [2, 3]]),
    ],
)
def test_every_notation_for_groups(printed, groups):
    line = f"  %r = f32[2] all-reduce(%p), replica_groups={printed}, to_apply=%add"
    [found] = read_collectives(f"ENTRY %main (p: f32[2]) -> f32[2] {{\n{line}\n}}", 4)
    assert found.groups == groups


@pytest.mark.parametrize(
    ("printed", "arrays"),
    [
        ("f32[8]", 1),
        ("(f32[8], f32[8])", 2),
        ("((f32[8]), f32[8])", 1),
        ("((f32[8], f32[8]), (f32[8], f32[8]))", 2),
    ],
)
def test_an_all_reduce_in_the_background_counts_each_array_once(printed, arrays):
    line = f"  %r = {printed} all-reduce-start(%p), replica_groups={{}}, to_apply=%add"
    [found] = read_collectives(f"ENTRY %main (p: f32[8]) -> f32[8] {{\n{line}\n}}", 4)
    assert found.sent_bytes == arrays * 2 * 32 * 3 / 4


def test_bytes_follow_the_trip_counts_and_branches_of_a_compiled_program():
    def program(x, choices):
        def step(x, choice):
            branches = [lambda x: jax.lax.psum(jnp.sin(x), "fsdp"), lambda x: x]
            return jax.lax.switch(choice, branches, x), None

        return jax.lax.scan(step, x, choices)[0]

    mesh, spec = make_mesh((2, 4, 1)), PartitionSpec()
    sharded = jax.shard_map(program, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    hlo = jax.jit(sharded).lower(jnp.ones(100), jnp.zeros(12, int)).compile().as_text()
    for text in (hlo, hlo.replace("known_trip_count", "unannotated")):
        [found] = read_collectives(text, 8, Expected((0.25, 0.75)))
        assert found.groups == [[0, 1, 2, 3], [4, 5, 6, 7]]
        assert found.sent_bytes == 3 * 2 * 400 * 3 / 4
