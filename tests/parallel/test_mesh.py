import dataclasses
import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loopjax import ModelConfig, UserError
from loopjax.parallel.collectives import read_collectives
from loopjax.parallel.mesh import MeshConfig, MeshShape, choose_shape, count_slices, device_grid

MODEL = ModelConfig(width=2048, heads=32)


@given(st.sampled_from([1, 4, 6, 8, 64, 256]), st.integers(1, 600))
def test_a_chosen_mesh_uses_every_device_or_the_named_batch_works(devices, batch):
    try:
        data, fsdp, tensor, _ = choose_shape(MeshConfig(), devices, batch, 1, MODEL)
    except UserError as error:
        batch = int(str(error).rstrip(".").split()[-1])
        data, fsdp, tensor, _ = choose_shape(MeshConfig(), devices, batch, 1, MODEL)
    assert math.prod((data, fsdp, tensor)) == devices
    assert batch % (data * fsdp) == MODEL.heads % tensor == MODEL.width % fsdp == 0


@pytest.mark.parametrize(
    ("mesh", "message"),
    [
        ({"data": 3}, "mesh.data=3 does not divide the 8 devices"),
        ({"data": 4, "fsdp": 2, "tensor": 2}, "needs 16 devices"),
        ({"tensor": 8}, "mesh.tensor=8 does not divide model.heads=4"),
        ({"data": 8}, "train.batch_size=12 .* nearest batch that works is 16"),
    ],
)
def test_a_mesh_that_does_not_divide_names_the_key(mesh, message):
    with pytest.raises(UserError, match=message):
        choose_shape(MeshConfig(**mesh), 8, 12, 1, ModelConfig())


@dataclasses.dataclass(frozen=True)
class Device:
    id: int
    slice_index: int
    coords: tuple[int, int, int]
    platform: str
    device_kind: str
    core_on_chip: int = 0


def sliced(slices, platform="tpu", kind="TPU v5 lite"):
    """Slices of 4 x 4 devices, interleaved so that their order cannot be relied on."""
    places = enumerate(itertools.product(range(4), range(4), range(slices)))
    return [Device(id, index, (x, y, 0), platform, kind) for id, (x, y, index) in places]


@pytest.mark.parametrize(
    ("mesh", "batch", "expected"),
    [({}, 64, (4, 16, 1)), ({}, 16, (4, 4, 4)), ({"fsdp": 8}, 64, (8, 8, 1))],
)
def test_only_the_data_axis_crosses_slices(mesh, batch, expected):
    devices = sliced(4)
    shape = choose_shape(MeshConfig(**mesh), 64, batch, 1, MODEL, count_slices(devices))
    grid = device_grid(shape, devices)
    assert grid.shape == expected
    assert {device.id for device in grid.flat} == set(range(64))
    assert all(len({device.slice_index for device in replica.flat}) == 1 for replica in grid)


def test_fsdp_across_slices_is_refused_but_one_slice_of_several_may_be_used():
    with pytest.raises(UserError, match=r"mesh\.fsdp=32 does not suit 2 TPU slices"):
        choose_shape(MeshConfig(fsdp=32), 32, 32, 1, MODEL, 2)
    with pytest.raises(UserError, match=r"mesh\.data a multiple of 2"):
        device_grid(MeshShape(1, 32, 1), sliced(2))
    shape = choose_shape(MeshConfig(1, 16, 1), 32, 32, 1, MODEL, 2)
    assert {device.slice_index for device in device_grid(shape, sliced(2)).flat} == {0}


@pytest.mark.parametrize("count", range(1, 9))
def test_any_number_of_a_hosts_chips_makes_a_mesh(count):
    places = enumerate(itertools.product(range(4), range(2)))
    devices = [Device(id, 0, (x, y, 0), "tpu", "TPU v5 lite") for id, (y, x) in places]
    assert {device.id for device in device_grid(MeshShape(count, 1, 1), devices).flat} == set(
        range(count)
    )


def test_gpu_hosts_are_not_slices():
    devices = sliced(2, "gpu", "NVIDIA A100")
    shape = choose_shape(MeshConfig(), 32, 32, 1, MODEL, count_slices(devices))
    assert device_grid(shape, devices).shape == (1, 32, 1)


def test_collectives_are_found_through_calls_from_a_loop_and_nowhere_else():
    hlo = """
%inner (p: f32[2]) -> f32[4] {
  %a = f32[4]{0} all-gather(%p)
}
%body (p: f32[2]) -> f32[2] {
  %f = f32[4]{0} fusion(%p), calls=%inner
}
ENTRY %main (p: f32[2]) -> f32[2] {
  %w = f32[2]{0} while(%p), condition=%test, body=%body
  %r = f32[2]{0} all-reduce(%w)
}
"""
    assert [each.shapes for each in read_collectives(hlo, 1) if each.loops] == [[(4,)]]
