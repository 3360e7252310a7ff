"""The built-in sparse back end, against dense convolutions."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dpengine as dp
from dpengine import sparse
from dpengine.sparse.kernels import convolution, memory, onednn, route
from tests.oracle import (
    assert_close,
    assert_same_weights,
    cloud,
    collated,
    engine_for,
    groups,
    plain_loop,
    twins,
    uneven_clouds,
    unsynced,
)

TINY = sparse.Plan((1,) * 8, (4,) * 8, stem_width=3, stem_size=3)
EXTENT = 6  # of the test clouds; a multiple of every stride that is tested


def cells(x):
    batch, *position = x.C.long().unbind(1)
    return batch, *((axis + EXTENT) // x.tensor_stride for axis in position)


def dense(x):
    side = 2 * EXTENT // x.tensor_stride
    return x.F.new_zeros(2, side, side, side, x.F.shape[1]).index_put(cells(x), x.F).movedim(4, 1)


def dense_kernel(layer, order):
    size = layer.kernel_size
    return layer.kernel.view(size, size, size, *layer.kernel.shape[-2:]).permute(order)


def assert_same_function(actual, expected, inputs):
    assert_close(actual, expected)
    probe = torch.randn_like(actual)
    assert_close(*(torch.autograd.grad(y, inputs, probe, True) for y in (actual, expected)))


def two_clouds(points=400):
    coordinates, features, _ = collated([cloud(points), cloud(points // 2, seed=1)])
    return sparse.SparseTensor(features.requires_grad_(), coordinates)


@pytest.fixture(params=["narrow", "wide", "narrow in parts", "wide in parts"])
def _every_path(request, monkeypatch):
    """Send small layers down the paths of large ones. GPUs take the narrow one."""
    if "wide" in request.param:
        monkeypatch.setattr(convolution, "NARROW", 0)
    if "parts" in request.param:
        monkeypatch.setattr(route, "TILE", 24)
        monkeypatch.setattr(memory, "_MAPPED", 1)
        monkeypatch.setattr(convolution, "CPU_BYTES", 2**18 if "narrow" in request.param else 1)


every_path = pytest.mark.usefixtures("_every_path")


@every_path
@pytest.mark.parametrize("points", [2, 400])
@pytest.mark.parametrize(
    ("size", "stride", "dilation"),
    [
        (1, 1, 1),
        (3, 1, 1),
        (5, 1, 1),
        (2, 1, 1),
        (3, 1, 2),
        (2, 2, 1),
        (3, 2, 1),
        (1, 2, 1),
        (3, 3, 1),
    ],
)
def test_convolution_is_conv3d_on_occupied_cells(points, size, stride, dilation):
    layer, x = (
        sparse.Convolution(2, 3, size, stride, dilation, bias=True).double(),
        two_clouds(points),
    )
    y = layer(x)
    before = size // 2 * (size % 2) * dilation
    padded = F.pad(dense(x), (before, size * dilation) * 3)
    full = F.conv3d(
        padded, dense_kernel(layer, (4, 3, 2, 1, 0)), layer.bias[0], stride, 0, dilation
    )
    floored = {(b, *(n // stride * stride for n in row)) for b, *row in x.C.tolist()}
    assert sorted(map(tuple, y.C.tolist())) == sorted(floored)
    assert_same_function(y.F, full.movedim(1, 4)[cells(y)], [x.F, layer.kernel, layer.bias])


@every_path
def test_transposed_convolution_is_conv_transpose3d_on_the_finer_cells():
    x = two_clouds()
    coarse = sparse.Convolution(2, 4, 2, stride=2).double()(x)
    layer = sparse.ConvolutionTranspose(4, 3, 2, stride=2).double()
    y = layer(coarse)
    full = F.conv_transpose3d(dense(coarse), dense_kernel(layer, (3, 4, 2, 1, 0)), stride=2)
    assert torch.equal(y.C, x.C)
    assert_same_function(y.F, full.movedim(1, 4)[cells(y)], [coarse.F, layer.kernel])


@every_path
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("by_onednn", [False, True])
def test_fp32_agrees_with_float64_on_any_processor(by_onednn, monkeypatch):
    def results(dtype):
        features = x.F.detach().to(dtype).requires_grad_()
        output = layer.to(dtype)(sparse.SparseTensor(features, x.C)).F
        return [output, *torch.autograd.grad(output.square().mean(), [features, layer.kernel])]

    monkeypatch.setattr(onednn, "_is_amd_with_avx512", lambda: by_onednn)
    layer, x = sparse.Convolution(2, 3, 3), two_clouds()
    for actual, expected in zip(results(torch.float32), results(torch.float64), strict=True):
        assert (actual - expected).abs().max() < 1e-5 * expected.abs().max()


@every_path
def test_either_gradient_can_be_had_alone():
    layer, x = sparse.Convolution(2, 3, 3).double(), two_clouds()
    inputs = [x.F, layer.kernel]
    expected = torch.autograd.grad(layer(x).F.square().sum(), inputs)
    for wanted, grad in zip(inputs, expected, strict=True):
        for each in inputs:
            each.requires_grad_(each is wanted)
        assert torch.equal(torch.autograd.grad(layer(x).F.square().sum(), wanted)[0], grad)


@every_path
def test_threads_that_share_a_layer_and_its_maps_repeat_each_others_bits():
    def run(x):
        y = layer(x).F
        return y, *torch.autograd.grad(y.square().sum(), [x.F, layer.kernel])

    layer = sparse.Convolution(2, 3, 3).double()
    expected = [run(two_clouds(points)) for points in (150, 40)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(run, [two_clouds(150), two_clouds(40)] * 4))
    torch.testing.assert_close(results, expected * 4, rtol=0, atol=0)


@every_path
def test_training_can_follow_inference_mode():
    layer, x = sparse.Convolution(2, 3, 3).double(), two_clouds(100)
    with torch.inference_mode():
        expected = layer(x).F
    y = layer(x).F.relu_()
    y.sum().backward()
    assert torch.equal(y, expected.relu())


def test_adding_in_place():
    x = two_clouds()
    y = x.with_features(x.F * 2)
    features = y.F
    y += x
    assert y.F is features
    assert_close(y.F, x.F * 3)
    with pytest.raises(dp.UsageError, match="different coordinates"):
        y += two_clouds(10)


def test_a_layer_that_gets_no_gradient_keeps_none():
    class Blocked(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: None)

    layer = sparse.Convolution(2, 3, 3).double()
    Blocked.apply(layer(two_clouds()).F).sum().backward()
    assert layer.kernel.grad is None


def test_backward_keeps_only_the_input_and_the_kernel():
    layer, x, saved = sparse.Convolution(2, 3, 3).double(), two_clouds(), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.shape) or t, lambda t: t
    ):
        layer(x)
    assert saved == [x.F.shape, layer.kernel.shape]


@every_path
@pytest.mark.parametrize("points", [300, 2700])
def test_autocast_computes_in_bf16_and_keeps_fp32_gradients(points):
    coordinates, features, _ = collated([cloud(points, extent=7)])
    x, results = sparse.SparseTensor(features.float().requires_grad_(), coordinates), []
    layer = sparse.Convolution(2, 3, 3, bias=True)
    for enabled in (True, False):
        with torch.autocast("cpu", torch.bfloat16, enabled):
            y = layer(x).F
        results.append((y, *torch.autograd.grad(y.float().square().sum(), [layer.kernel, x.F])))
    assert [t.dtype for t in results[0]] == [torch.bfloat16, torch.float32, torch.float32]
    for half, full in zip(*results, strict=True):
        assert (half - full).norm() < 0.02 * full.norm()  # bf16 has 8 bits


def test_duplicates_are_merged_and_rows_keep_their_order():
    coordinates = torch.tensor([[0, 5, 0, 0], [0, 1, 0, 0], [0, 5, 0, 0], [1, 5, 0, 0]])
    x = sparse.SparseTensor(torch.arange(4.0)[:, None], coordinates)
    assert x.F.flatten().tolist() == x.unique_index.tolist() == [0, 1, 3]
    assert x.inverse_mapping.tolist() == [0, 1, 0, 2]
    output = sparse.MinkUNet(1, 3, TINY).eval()(torch.ones(4, 1), coordinates)
    assert len(output) == 4
    assert torch.equal(output[0], output[2])


@every_path
def test_an_empty_cloud_passes_through():
    model = sparse.MinkUNet(2, 3, TINY).eval()
    output = model(torch.ones(0, 2), torch.ones(0, 4, dtype=torch.int32))
    output.sum().backward()
    assert output.shape == (0, 3)
    assert not model.conv0p1s1.kernel.grad.any()


@pytest.mark.parametrize(
    ("coordinates", "message"),
    [
        (torch.zeros(2, 4), "integer rows"),
        (torch.zeros(2, 3, dtype=torch.int32), r"\(cloud, x, y, z\)"),
        (torch.zeros(3, 4, dtype=torch.int32), "need features of shape"),
        (torch.tensor([[0, 0, 0, 0], [0, 2**31, 0, 0]]), "32 bits"),
        (torch.tensor([[0, 0, 0, 0], [0, 2**30, 2**30, 2**30]]), "too many to index"),
    ],
)
def test_bad_coordinates(coordinates, message):
    with pytest.raises(dp.UsageError, match=message):
        sparse.SparseTensor(torch.ones(2, 1), coordinates)


def test_a_transposed_layer_needs_finer_coordinates():
    with pytest.raises(dp.UsageError, match="no finer coordinates"):
        sparse.ConvolutionTranspose(2, 2, 2, stride=2).double()(two_clouds())


def test_voxelize():
    points = torch.randn(500, 3)
    voxels = sparse.voxelize(points, 0.5)
    expected = [tuple(row) for row in (points / 0.5).floor().int().tolist()]
    assert [tuple(row) for row in voxels.coordinates[voxels.point_voxel].tolist()] == expected
    assert sorted(voxels.first_point.tolist()) == sorted(map(expected.index, set(expected)))
    with pytest.raises(dp.UsageError, match="NaN"):
        sparse.voxelize(points / 0, 0.5)


@pytest.mark.parametrize(("plan", "count"), [("14A", 8_028_403), ("34C", 37_859_955)])
def test_minkunet_sizes(plan, count):
    assert sum(p.numel() for p in sparse.MinkUNet(4, 19, plan).parameters()) == count


def with_fixed_statistics(model):
    """Per-replica batch statistics are another function than the whole batch's."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d):
            module.eval()
    return model


def loss_on_clouds(model, clouds):
    coordinates, features, labels = collated(clouds)
    return F.cross_entropy(model(features, coordinates), labels)


def plain_step(model, batch):
    return dp.counted(F.cross_entropy, model(batch[1], batch[0]), batch[2])


def tensor_step(model, batch):
    return dp.counted(F.cross_entropy, model(batch[0]).F, batch[1])


def check_training(make, make_tensor, places, form, loss_of=loss_on_clouds, step=plain_step):
    """Train on uneven clouds, given in one of four forms, against one batch of all of them."""
    model, reference = twins(make)
    split = form.startswith("split")
    steps = groups(uneven_clouds(), 3 if split else len(places))
    batches = [collated(clouds) for clouds in (steps if split else groups(uneven_clouds(), 1))]
    if form.endswith("tensors"):
        batches, step = [(make_tensor(f, c), labels) for c, f, labels in batches], tensor_step
    elif split:
        batches = [(dp.Clouds(c), f, labels) for c, f, labels in batches]
    engine_for(model, places, step=step, split=split).fit(batches, epochs=2)
    plain_loop(reference, steps * 2, loss_of)
    assert_same_weights(model, reference)


FORMS = ["plain", "tensors", "split plain", "split tensors"]


@pytest.mark.parametrize("replicas", [1, 2, 3])
def test_minkunet_replicas_give_a_plain_loops_weights(replicas):
    def make():
        return with_fixed_statistics(sparse.MinkUNet(2, 3, TINY))

    check_training(make, sparse.SparseTensor, ["cpu"] * replicas, "plain")


class OneLevel(nn.Sequential):
    """Every kind of layer once, since each operation is slow on simulated devices."""

    def __init__(self):
        down, up = sparse.Convolution(2, 4, 2, 2), sparse.ConvolutionTranspose(4, 3, 2, 2)
        super().__init__(down, sparse.BatchNorm(4), sparse.ReLU(), sparse.Convolution(4, 4, 3), up)

    def forward(self, x, coordinates=None):
        if coordinates is not None:
            return self(sparse.SparseTensor(x, coordinates)).F
        return super().forward(x)


@pytest.mark.parametrize(("replicas", "form"), list(zip([2, 3, 3, 2], FORMS, strict=True)))
def test_replicas_give_a_plain_loops_weights(devices, replicas, form):
    places = devices(replicas)
    check_training(lambda: with_fixed_statistics(OneLevel()), sparse.SparseTensor, places, form)


@unsynced
@pytest.mark.parametrize("replicas", [1, 2, 3])
def test_training_batchnorm_normalises_each_batch_alone(replicas):
    def loss_of(model, clouds):
        total = sum(len(labels) for *_, labels in clouds)
        return sum(loss_on_clouds(model, [each]) * len(each[2]) / total for each in clouds)

    model, reference = twins(lambda: sparse.MinkUNet(2, 3, TINY))
    batches = [collated([each]) for each in uneven_clouds()]
    engine_for(model, ["cpu"] * replicas, step=plain_step).fit(batches)
    plain_loop(reference, groups(uneven_clouds(), replicas), loss_of)
    assert_close(list(model.parameters()), list(reference.parameters()))


def test_sparse_outputs_are_gathered(devices):
    coordinates, features, _ = collated(uneven_clouds())
    x = sparse.SparseTensor(features, coordinates)
    model, reference = twins(lambda: sparse.MinkUNet(2, 3, TINY).eval())
    (output,) = engine_for(model, devices(3), split=True).predict([x])
    assert torch.equal(output.C, coordinates)
    assert_close(output.F, reference(x).F)


def test_with_features_refuses_another_number_of_rows():
    coordinates, features, _ = collated([cloud(4)])
    with pytest.raises(dp.UsageError, match=r"4 coordinates need as many rows.*\(3, 2\)"):
        sparse.SparseTensor(features, coordinates).with_features(features[:3])
