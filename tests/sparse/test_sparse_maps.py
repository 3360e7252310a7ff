"""Coordinate maps built ahead, and what the sparse layers ask of a device."""

import io
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

import dpengine as dp
from dpengine import sparse
from dpengine.sparse import MapBuilder, grid
from dpengine.sparse.kernels import convolution, route
from tests.oracle import assert_close, cloud, collated, engine_for, groups, twins, uneven_clouds
from tests.pretend import cuda_rehearsal
from tests.sparse.test_sparse import TINY, OneLevel, tensor_step, two_clouds, with_fixed_statistics


class Operations(TorchDispatchMode):
    """The operations that would launch a kernel, and the bytes of the largest result."""

    def __init__(self):
        super().__init__()
        self.names, self.largest = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view and "empty" not in func.__name__:
            self.names.append(func.overloadpacket.__name__)
            sizes = [x.nbytes for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
            self.largest = max([self.largest, *sizes])
        return result


def collate(clouds, build=lambda x: x):
    coordinates, features, labels = collated(clouds)
    return build(sparse.SparseTensor(features, coordinates)), labels


def forbid_building(monkeypatch):
    monkeypatch.delattr(grid, "map_between")
    monkeypatch.delattr(grid, "distinct_rows")


def output_and_gradients(model, x):
    y = model(x).F
    return y, *torch.autograd.grad(y, list(model.parameters()), y.detach())


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*(use of fork|worker processes in total)")
def test_maps_from_loader_workers_give_the_same_bits(monkeypatch):
    model = sparse.MinkUNet(2, 3, TINY).double()
    build = pickle.loads(pickle.dumps(MapBuilder(model, 2)))
    loader = DataLoader(
        uneven_clouds(), 3, num_workers=2, collate_fn=partial(collate, build=build), timeout=60
    )
    prebuilt = [x for x, _ in loader]
    expected = [output_and_gradients(model, collate(each)[0]) for each in groups(loader.dataset, 3)]
    forbid_building(monkeypatch)
    assert_same_bits([output_and_gradients(model, x) for x in prebuilt], expected)


@pytest.mark.parametrize("points", [0, 300])
def test_a_tensor_with_its_maps_pickles_as_two_tensors(points, monkeypatch):
    class Counting(pickle.Pickler):
        def reducer_override(self, value):
            if isinstance(value, torch.Tensor):
                tensors.append(value)
            return NotImplemented

    model, tensors, file = sparse.MinkUNet(2, 3, TINY).double().eval(), [], io.BytesIO()
    x, _ = collate([cloud(points)], MapBuilder(model, 2))
    Counting(file).dump(x)
    assert len(tensors) == 2
    forbid_building(monkeypatch)
    assert_same_bits(model(pickle.loads(file.getvalue())).F, model(x).F)


def test_maps_are_built_for_the_stride_of_the_input(monkeypatch):
    model, x = OneLevel().double(), two_clouds()
    coordinates = x.C * torch.tensor([1, 3, 3, 3])
    coarse = MapBuilder(model, 2)(sparse.SparseTensor(x.F, coordinates, tensor_stride=3))
    expected = model(x).F
    forbid_building(monkeypatch)
    assert_same_bits(model(coarse).F, expected)


def test_learning_the_maps_leaves_the_model_alone():
    model, reference = twins(lambda: nn.Sequential(OneLevel(), sparse.BatchNorm(3).eval()))
    MapBuilder(model, 2)
    assert_same_bits(model.state_dict(), reference.state_dict())
    assert [x.training for x in model.modules()] == [x.training for x in reference.modules()]
    with pytest.raises(dp.UsageError, match="no built-in sparse convolution"):
        MapBuilder(nn.Linear(2, 2), 2)


def test_the_engine_moves_prebuilt_maps_and_adds_none_to_a_batch(devices, monkeypatch):
    model, reference = twins(lambda: with_fixed_statistics(OneLevel()))
    build, clouds = MapBuilder(model, 2), uneven_clouds()[:2]
    plain, prebuilt = [collate([x]) for x in clouds], [collate([x], build) for x in clouds]
    engine_for(reference, devices(2), step=tensor_step).fit(plain)
    assert not any(x.grid.pyramid.maps for x, _ in plain)
    forbid_building(monkeypatch)
    engine_for(model, devices(2), step=tensor_step).fit(prebuilt)
    assert_same_bits(*([x.cpu() for x in each.parameters()] for each in (model, reference)))


@pytest.mark.parametrize("size", [3, 5])
def test_a_narrow_layer_takes_a_few_operations(devices, size):
    (device,) = devices(1)
    with torch.no_grad():
        layer = sparse.Convolution(2, 3, size).double().to(device)
    x = MapBuilder(layer, 2)(two_clouds()).to(device)
    x = x.with_features(x.F.detach().requires_grad_())
    with Operations() as forward:
        y = layer(x).F
    with Operations() as backward:
        torch.autograd.grad(y, [x.F, layer.kernel], y.detach())
    assert len(forward.names) <= 10
    assert len(backward.names) <= 24
    assert not {"index_add_", "scatter_add_", "index_put_"} & {*forward.names, *backward.names}


def test_a_wide_layer_on_a_device_works_in_bounded_memory(sim, monkeypatch):
    monkeypatch.setattr(route, "TILE", 256)
    monkeypatch.setattr(convolution, "DEVICE_BYTES", limit := 2**23)
    layer, reference = twins(lambda: sparse.Convolution(72, 72, 3))
    x, _ = collate([cloud(1700, channels=72)], MapBuilder(layer, 72))
    with torch.no_grad():
        layer.to("sim:0")
    moved = x.to("sim:0")
    with Operations() as operations:
        results = output_and_gradients(layer, moved)
    assert operations.largest <= limit < 20 * x.F.nbytes  # a row has over 20 neighbours
    assert_close([each.cpu() for each in results], list(output_and_gradients(reference, x)))


@pytest.mark.pretend
def test_only_building_maps_waits_for_the_device():
    model, _ = twins(OneLevel)
    build = MapBuilder(model, 2)
    model.cuda()
    for prepare, waits in [(build, 0), (lambda x: x, 3)]:  # one level and two maps
        x, _ = collate([cloud(100)], prepare)
        output_and_gradients(model, collate([cloud(100)], prepare)[0].to("cuda:0"))  # warms up
        with cuda_rehearsal.counting() as used:
            output_and_gradients(model, x.to("cuda:0"))
        assert used[0]["syncs"] == waits
