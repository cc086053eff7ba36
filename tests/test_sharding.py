import itertools

import pytest

from omni_jax.sharding import MeshShape, make_mesh


class Device:
    """Stands in for hardware, as far as arranging a mesh looks at it."""

    def __init__(self, **facts):
        vars(self).update(facts, client=None, core_on_chip=0)


def test_gpu_nodes_make_one_mesh_with_tensor_inside_a_node():
    gpus = [Device(id=n, platform="gpu", device_kind="H100", process_index=n, slice_index=n // 8) for n in range(16)]
    mesh = make_mesh(MeshShape(tensor=4, context=4), gpus)
    assert [{gpu.slice_index for gpu in group} for group in mesh.devices[0].T] == [{0}, {0}, {1}, {1}]


@pytest.mark.parametrize(("kind", "torus"), [("TPU v6 lite", (16, 16, 1)), ("TPU v5", (4, 4, 4))])
@pytest.mark.parametrize("shape", [MeshShape(context=4), MeshShape(tensor=2, context=8)])
def test_any_mesh_fits_a_tpu_pod(kind, torus, shape):
    places = enumerate(itertools.product(*map(range, torus)))
    chips = [Device(id=n, platform="tpu", device_kind=kind, process_index=n // 4, coords=place) for n, place in places]
    assert set(make_mesh(shape, chips).devices.flat) == set(chips)
