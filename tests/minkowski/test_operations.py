"""The operations against dense oracles, on each kind of device."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dpengine.minkowski as ME
from dpengine import sparse
from tests.minkowski.programs import NETWORKS, clouds, input_of, points, row_losses
from tests.oracle import assert_close
from tests.sparse.test_sparse import TINY

START, SIDE = -12, 24


@pytest.fixture
def device(devices):
    return devices(1)[0]


def tensor(device, seed=0, stride=1, **options):
    features, coordinates = clouds(seed, stride=stride, **options)
    return ME.SparseTensor(features.to(device).requires_grad_(), coordinates, stride)


def dense(x):
    shape = torch.Size([2, x.shape[1], *[SIDE] * x.D])
    return x.dense(shape, START, contract_stride=False)[0]


def at(array, x):
    return array.movedim(1, -1)[x.C[:, 0].long(), *(x.C[:, 1:].long() - START).unbind(1)]


def assert_same_function(actual, expected, *inputs):
    weights = torch.randn_like(expected)
    grads = [torch.autograd.grad(y, inputs, weights, retain_graph=True) for y in (actual, expected)]
    assert_close((actual, grads[0]), (expected, grads[1]))


def shifted(x, size, dilation, sign=1):
    """For each offset of a kernel, the dense array that an output reads through it."""
    axes = [(torch.arange(n) - n // 2 * (n % 2)) * d for n, d in zip(size, dilation, strict=True)]
    array, dims = dense(x), tuple(range(2, 2 + x.D))
    offsets = torch.cartesian_prod(*axes[::-1]).flip(1).tolist()
    return [array.roll([-sign * step for step in offset], dims) for offset in offsets]


KERNELS = [
    ((3, 2, 1), (2, 1, 3), (1, 2, 1)),
    ((2, 2, 2), (1, 1, 1), (1, 1, 1)),
    ((3, 3), (2, 2), (2, 2)),
]


@pytest.mark.parametrize(("size", "stride", "dilation"), KERNELS)
def test_convolutions_and_pools(device, size, stride, dilation):
    x, shape = tensor(device, dimension=len(size)), (size, stride, dilation)
    full = ME.MinkowskiConvolution(2, 3, *shape, dimension=x.D).double().to(device)
    y = full(x)
    assert y.tensor_stride == list(stride)
    steps = torch.tensor([1, *stride], device=device)
    assert sorted(y.C.tolist()) == (x.C // steps * steps).unique(dim=0).tolist()
    windows = torch.stack([at(array, y) for array in shifted(x, size, dilation)])
    assert_same_function(y.F, (windows @ full.kernel).sum(0), x.F, full.kernel)

    each = ME.MinkowskiChannelwiseConvolution(2, *shape, dimension=x.D).double().to(device)
    assert_same_function(each(x).F, (windows * each.kernel[:, None]).sum(0), x.F, each.kernel)

    is_there = windows != 0
    for kind, expected in [
        (ME.MinkowskiSumPooling, windows.sum(0)),
        (ME.MinkowskiAvgPooling, windows.sum(0) / is_there.sum(0).clamp(min=1)),
        (ME.MinkowskiMaxPooling, windows.where(is_there, -torch.inf).amax(0).nan_to_num(neginf=0)),
    ]:
        assert_same_function(kind(*shape, dimension=x.D)(x).F, expected, x.F)


@pytest.mark.parametrize("size", [2, 3])
def test_transposed_layers_generate_what_they_reach(device, size):
    x = tensor(device, stride=2)
    layer = ME.MinkowskiGenerativeConvolutionTranspose(2, 3, size, 2, dimension=3)
    y, arrays = layer.double().to(device)(x), shifted(x, [size] * 3, [1] * 3, sign=-1)
    assert len(y) == sum(array[:, 0].abs() for array in arrays).count_nonzero()
    windows = torch.stack([at(array, y) for array in arrays])
    assert_same_function(y.F, (windows @ layer.kernel).sum(0), x.F, layer.kernel)
    unpooled = ME.MinkowskiPoolingTranspose(size, 2, dimension=3)(x)
    assert unpooled.coordinate_map_key == y.coordinate_map_key
    assert_same_function(unpooled.F, windows.sum(0), x.F)


def test_expanding_keeps_the_multiples_of_the_stride(device):
    """MinkowskiEngine is wrong for negative coordinates at stride 3."""
    x = ME.SparseTensor(torch.ones(2, 1), torch.tensor([[0, -4], [0, 4]]), device=device)
    layer = ME.MinkowskiConvolution(1, 1, 3, 3, expand_coordinates=True, dimension=1).to(device)
    assert layer(x).C.tolist() == [[0, -3], [0, 3]]
    assert_close(layer(x).F, layer.kernel[[0, 2], 0])


def test_a_cross_in_four_dimensions_is_a_cube_without_its_corners(device):
    x = tensor(device, dimension=4, extent=2, rows=100)
    shape = ME.KernelGenerator(3, region_type=ME.RegionType.HYPER_CROSS, dimension=4)
    cross = ME.MinkowskiConvolution(2, 2, kernel_generator=shape, dimension=4).double().to(device)
    cube = ME.MinkowskiConvolution(2, 2, 3, dimension=4).double().to(device)
    with torch.no_grad():
        cube.kernel.zero_()[[13, 31, 37, 39, 40, 41, 43, 49, 67]] = cross.kernel
    assert_same_function(cross(x).F, cube(x).F, x.F)


@pytest.mark.parametrize("count", [1, 3, 5])
def test_global_pooling_and_instance_norm(device, count):
    """MinkowskiEngine is wrong for some of these numbers of clouds."""
    x = tensor(device, count=count)
    parts = [x.F[x.C[:, 0] == number] for number in range(count)]
    assert_close(x.decomposed_features, parts)
    for kind, reduce in [
        (ME.MinkowskiGlobalSumPooling, torch.sum),
        (ME.MinkowskiGlobalAvgPooling, torch.mean),
        (ME.MinkowskiGlobalMaxPooling, torch.amax),
    ]:
        expected = torch.stack([reduce(part, 0) for part in parts])
        assert_same_function(kind()(x).F, expected, x.F)
        added = ME.MinkowskiBroadcastAddition()(x, kind()(x))
        assert_same_function(added.F, x.F + expected[x.C[:, 0].long()], x.F)
    expected = torch.cat([F.instance_norm(part.T[None], eps=1e-8)[0].T for part in parts])
    assert_same_function(ME.MinkowskiInstanceNorm(2).double().to(device)(x).F, expected, x.F)


def test_tensors_on_different_coordinates_and_managers(device):
    x, y = tensor(device), tensor(device, seed=1)
    for result, expected in [
        (x - y, dense(x) - dense(y)),
        (ME.MinkowskiUnion()(x, y), dense(x) + dense(y)),
    ]:
        assert_same_function(dense(result), expected, x.F, y.F)
    pool = ME.MinkowskiSumPooling(3, dimension=3)
    expected = at(sum(shifted(x, [3] * 3, [1] * 3)), y)
    for target in (y, y.C.cpu()):
        assert_same_function(pool(x, target).F, expected, x.F)


def test_coordinates_need_not_be_multiples_of_the_stride(device):
    features, coordinates = clouds(0)
    x = ME.SparseTensor(features.requires_grad_(), coordinates, tensor_stride=2, device=device)
    layer = ME.MinkowskiConvolution(2, 2, 3, dimension=3).double().to(device)
    windows = torch.stack([at(array, x) for array in shifted(x, [3] * 3, [2] * 3)])
    assert_same_function(layer(x).F, (windows @ layer.kernel).sum(0), features)


def test_interpolation_is_grid_sample(device):
    x, queries = tensor(device, extent=2, stride=2), points(0, count=1)[1].double().to(device) * 3
    array = x.dense(torch.Size([2, 2, 12, 12, 12]), START)[0][:1]
    places = ((queries[:, 1:] - START) / 11 - 1).flip(1).view(1, 1, 1, -1, 3)
    expected = F.grid_sample(array, places, align_corners=True).view(2, -1).T
    assert_same_function(x.features_at_coordinates(queries), expected, x.F)


@pytest.mark.parametrize(
    ("mode", "reduce"),
    [
        ("RANDOM_SUBSAMPLE", lambda rows, dim: rows[0]),
        ("UNWEIGHTED_AVERAGE", torch.mean),
        ("UNWEIGHTED_SUM", torch.sum),
        ("MAX_POOL", torch.amax),
    ],
)
def test_quantization(device, mode, reduce):
    features, coordinates = (x.to(device) for x in points(0, sizes=(1, 3, 5), rows=12))
    features.requires_grad_()
    options = {"quantization_mode": ME.SparseTensorQuantizationMode[mode]}
    field = ME.TensorField(features, coordinates, **options)
    for x in (field.sparse(), ME.SparseTensor(features, coordinates, **options)):
        is_inside = (x.C[:, None] == coordinates.floor()).all(dim=2)
        expected = torch.stack([reduce(features[mask], 0) for mask in is_inside])
        assert_same_function(x.F, expected, features)
        assert_same_function(x.slice(field).F, is_inside.T.double() @ expected, features)


def test_slicing_a_coarser_or_pruned_tensor(device):
    """MinkowskiEngine mixes up the rows of the first, and crashes on the second."""
    features, coordinates = points(0)
    field = ME.TensorField(features.requires_grad_(), coordinates, device=device)
    coarse = ME.MinkowskiSumPooling(2, 2, dimension=3)(field.sparse())
    cells = torch.cat([field.C[:, :1], (field.C[:, 1:] / 2).floor() * 2], dim=1)
    for x in (coarse, ME.MinkowskiPruning()(coarse, coarse.F[:, 0] > 0)):
        expected = (cells[:, None] == x.C).all(dim=2).double() @ x.F
        assert_same_function(x.slice(field).F, expected, features)


@pytest.mark.parametrize("kept", [0, 1])
def test_pruning_away_whole_clouds(device, kept):
    x = tensor(device, stride=2)
    y = ME.MinkowskiPruning()(x, x.C[:, 0] < kept)
    layers = (
        nn.Sequential(
            ME.MinkowskiConvolution(2, 2, 3, dimension=3),
            ME.MinkowskiGenerativeConvolutionTranspose(2, 2, 2, 2, dimension=3),
            ME.MinkowskiInstanceNorm(2),
            ME.MinkowskiMaxPooling(2, 2, dimension=3),
            ME.MinkowskiConvolutionTranspose(2, 2, 2, 2, dimension=3),
            ME.MinkowskiGlobalMaxPooling(),
        )
        .double()
        .to(device)
    )
    assert [len(rows) > 0 for rows in y.decomposed_features] == [kept == 1, False]
    assert not layers[0](y, x).features_at(1).any()
    pooled = layers(y)
    assert pooled.F.any(dim=1).tolist() == [kept == 1, False]
    pooled.F.sum().backward()
    assert all(weight.grad.isfinite().all() for weight in layers.parameters())


@pytest.mark.parametrize("network", NETWORKS)
def test_autocast_follows_fp32_and_repeats_bit_for_bit(device, network):
    model, runs = network(ME).to(device), []
    for is_on in (False, True, True):
        x = input_of(ME, network, 0, device=device, dtype=torch.float32)
        with torch.autocast(device.type, torch.bfloat16, enabled=is_on):
            loss = row_losses(model, x).float().mean()
        runs.append((loss, *torch.autograd.grad(loss, list(model.parameters()))))
    torch.testing.assert_close(runs[1], runs[2], rtol=0, atol=0)
    assert 0 < abs(runs[1][0] - runs[0][0]) < 0.05


def pickled(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_layers_and_tensors_can_be_copied(duplicate):
    model = nn.Sequential(
        ME.MinkowskiConvolution(2, 2, [3, 3, 3, 1], [2, 2, 2, 1], dimension=4),
        ME.modules.resnet_block.BasicBlock(2, 2, dimension=4),
        ME.MinkowskiPoolingTranspose([2, 2, 2, 1], [2, 2, 2, 1], dimension=4),
    ).double()
    field = ME.TensorField(*points(0, dimension=4))
    assert_close(duplicate(field).C, field.C)
    x = field.sparse()
    expected = model(x).slice(field).F
    other, y, points_again = duplicate((model, x, field))
    assert y.coordinate_manager == points_again.coordinate_manager != x.coordinate_manager
    assert_close(other(y).slice(points_again).F, expected)


def test_the_built_in_network_takes_these_tensors():
    features, coordinates = clouds(0)
    model = sparse.MinkUNet(2, 3, TINY).double().eval()
    y = model(ME.SparseTensor(features, coordinates))
    assert isinstance(y, ME.SparseTensor)
    assert_close(y.F, model(features, coordinates))


@pytest.mark.parametrize(("shift", "stride"), [(10**8, 1), (0, 2)])
def test_slicing_finds_far_voxels_and_those_between_strides(device, shift, stride):
    features, coordinates = clouds(0)
    coordinates[:, 1] += shift
    x = ME.SparseTensor(features.repeat(2, 1), coordinates.repeat(2, 1), stride, device=device)
    expected = x.F[x.inverse_mapping]
    assert_close(x.slice(x).F, expected)
    assert_close(x.cat_slice(x).F, expected.repeat(1, 2))


def test_a_field_keeps_far_integer_points_apart(device):
    features, coordinates = clouds(0)
    coordinates[:, 1] += 10**8
    x = ME.TensorField(features, coordinates, device=device).sparse()
    assert_close((x.F.cpu(), x.C.cpu()), (features, coordinates))


def test_the_rows_of_each_cloud_have_both_names(device):
    x = tensor(device)
    assert_close(x._batchwise_row_indices, x.decomposition_permutations)


def test_a_tensor_trains_after_it_was_used_in_inference_mode(device):
    x, pool = tensor(device), ME.MinkowskiGlobalAvgPooling()
    with torch.inference_mode():
        pool(x)
    pool(x).F.sum().backward()
    assert x.F.grad is not None
