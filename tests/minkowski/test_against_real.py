"""Every operation gives real MinkowskiEngine's values and gradients, on seeded random input."""

import inspect

import numpy as np
import pytest
import torch
from torch import nn

import dpengine.minkowski as ours
from tests.minkowski.programs import (
    NETWORKS,
    by_coordinates,
    clouds,
    input_of,
    points,
    random_kernel,
    row_losses,
)
from tests.oracle import assert_close, assert_same_weights, plain_loop, twins

pytestmark = [
    pytest.mark.minkowski,
    pytest.mark.filterwarnings("ignore:<class 'sparse_matrix_functions.* should not be instant"),
    pytest.mark.filterwarnings("ignore:torch.sparse.SparseTensor.* is deprecated"),
    pytest.mark.filterwarnings("ignore:Sparse invariant checks"),
    pytest.mark.filterwarnings("ignore:__array_wrap__ must accept context"),
]

few_seeds = pytest.mark.parametrize("seed", range(4))
many_seeds = pytest.mark.parametrize("seed", range(24))


def compare(me, run, data, make=lambda api: nn.Identity(), kind="SparseTensor", **options):
    """`run(api, layer, x)` gives a result or a list. The layers start from the same seed."""
    features, coordinates = data
    layers, results = [twins(lambda api=api: make(api))[0] for api in (ours, me)], []
    assert_same_weights(*layers)
    layers[0].load_state_dict(layers[1].state_dict(), strict=True)
    for api, layer in zip((ours, me), layers, strict=True):
        torch.manual_seed(0)
        leaf = features.clone().requires_grad_()
        outputs = run(api, layer, getattr(api, kind)(leaf * 1, coordinates, **options))
        outputs = outputs if isinstance(outputs, list) else [outputs]
        values = [(y,) if isinstance(y, torch.Tensor) else by_coordinates(y) for y in outputs]
        strides = [y.tensor_stride for y in outputs if isinstance(y, api.SparseTensor)]
        loss = sum((y * torch.randn(y.shape, dtype=y.dtype)).sum() for *_, y in values)
        results.append((values, strides, torch.autograd.grad(loss, [leaf, *layer.parameters()])))
    assert_close(*results)


def apply(api, layer, x):
    return layer(x)


def like(api, x, features):
    return api.SparseTensor(
        features, coordinate_map_key=x.coordinate_map_key, coordinate_manager=x.coordinate_manager
    )


def another(api, x, seed, stride=1):
    """A tensor on other coordinates of the same manager, whose features depend on those of x."""
    features, coordinates = clouds(seed + 100, dimension=x.D, stride=stride)
    options = {"tensor_stride": stride, "coordinate_manager": x.coordinate_manager}
    return api.SparseTensor(features + x.F.mean(), coordinates, **options)


def data_for(kernel, seed, stride=1):
    return clouds(seed, dimension=kernel["dimension"], extent=3, stride=stride, rows=36)


@many_seeds
@pytest.mark.parametrize("expand", [False, True])
def test_convolution(me, seed, expand):
    kernel, stride = random_kernel(seed), 1 + seed % 2

    def make(api):
        return api.MinkowskiConvolution(2, 3, bias=True, expand_coordinates=expand, **kernel)

    features, coordinates = data_for(kernel, seed, stride)
    if expand and 3 in kernel["stride"]:  # ME then keeps the wrong ones of the negative cells
        coordinates[:, 1:] += 24
    compare(me, apply, (features, coordinates), make, tensor_stride=stride)


@many_seeds
@pytest.mark.parametrize("name", ["ConvolutionTranspose", "GenerativeConvolutionTranspose"])
@pytest.mark.parametrize("has_finer", [False, True])
def test_transposed_convolution(me, seed, name, has_finer):
    kernel = random_kernel(seed)

    def make(api):
        up = getattr(api, f"Minkowski{name}")(2, 3, bias=True, **kernel)
        return nn.Sequential(api.MinkowskiConvolution(2, 2, **kernel), up) if has_finer else up

    stride = 1 if has_finer else 6
    compare(me, apply, data_for(kernel, seed, stride), make, tensor_stride=stride)


@many_seeds
def test_channelwise_convolution(me, seed):
    kernel = random_kernel(seed)

    def make(api):
        return api.MinkowskiChannelwiseConvolution(2, bias=True, **kernel)

    compare(me, apply, data_for(kernel, seed), make)


@many_seeds
@pytest.mark.parametrize("name", ["Sum", "Avg", "Max"])
def test_pooling(me, seed, name):
    def run(api, layer, x):
        y = layer(x)
        return like(api, y, y.F.where(y.F > -1e30, 0))  # ME's maximum of nothing is -inf, nearly

    kernel = random_kernel(seed)
    make = lambda api: getattr(api, f"Minkowski{name}Pooling")(**kernel)  # noqa: E731
    compare(me, run, data_for(kernel, seed), make)


@many_seeds
def test_transposed_pooling(me, seed):
    kernel = random_kernel(seed)

    def make(api):
        pools = api.MinkowskiSumPooling, api.MinkowskiPoolingTranspose
        return nn.Sequential(*(pool(**kernel) for pool in pools))

    compare(me, apply, data_for(kernel, seed), make)


@few_seeds
@pytest.mark.parametrize("name", ["Convolution", "ConvolutionTranspose"])
def test_convolution_onto_given_coordinates(me, seed, name):
    def run(api, layer, x):
        target = another(api, x, seed, stride=4 if name == "Convolution" else 1)
        outputs = [layer(x, target), layer(x, target.coordinate_map_key)]
        if name == "Convolution":  # ME loses the stride here, which spoils a transposed layer
            outputs.append(by_coordinates(layer(x, clouds(seed + 1)[1]))[1])
        return outputs

    make = lambda api: getattr(api, f"Minkowski{name}")(2, 3, 3, 2, dimension=3)  # noqa: E731
    compare(me, run, clouds(seed, stride=2, extent=3), make, tensor_stride=2)


@few_seeds
@pytest.mark.parametrize("name", ["Sum", "Avg", "Max", ""])
def test_global_pooling_and_broadcast(me, seed, name):
    def run(api, layer, x):
        pooled, kinds = layer(x), ["", "Addition", "Multiplication", "Concatenation"]
        return [pooled, *(getattr(api, f"MinkowskiBroadcast{kind}")()(x, pooled) for kind in kinds)]

    compare(me, run, clouds(seed), lambda api: getattr(api, f"MinkowskiGlobal{name}Pooling")())


ARGUMENTS = {
    "BatchNorm": (2,),
    "SyncBatchNorm": (2,),
    "InstanceNorm": (2,),
    "Linear": (2, 3),
    "Sinusoidal": (2, 3),
    "Threshold": (0.1, 2),
    "Softmax": (1,),
    "Softmin": (1,),
    "LogSoftmax": (1,),
}
ACTIVATIONS = [
    kind.__name__.removeprefix("Minkowski")
    for kind in ours.MinkowskiNonlinearityBase.__subclasses__()
]


@pytest.mark.parametrize("name", sorted({*ARGUMENTS, *ACTIVATIONS}))
def test_norms_and_activations(me, name):
    make = lambda api: getattr(api, f"Minkowski{name}")(*ARGUMENTS.get(name, ()))  # noqa: E731
    compare(me, apply, clouds(0), make)


def test_functional(me):
    theirs = {name for name, x in vars(me.MinkowskiFunctional).items() if inspect.isfunction(x)}
    assert {name for name in theirs if name[0] != "_"} <= set(vars(ours.MinkowskiFunctional))

    def run(api, layer, x):
        functions = api.MinkowskiFunctional
        rowwise = [functions.leaky_relu(x, 0.2), functions.normalize(x), functions.glu(x)]
        return [*rowwise, functions.cross_entropy(x, x.C[:, 0].long())]

    compare(me, run, clouds(0))


@few_seeds
def test_arithmetic_and_union(me, seed):
    def run(api, layer, x):
        y, z = like(api, x, x.F.exp()), another(api, x, seed)
        total = like(api, x, x.F.clone())
        total += y
        total -= x
        stacked = [combine(x, y) for combine in (api.cat, api.sum, api.mean, api.var)]
        mixed = [w for other in (y, z, y.F) for w in (x + other, x - other, x * other, x / other)]
        return [total, *stacked, *mixed, api.MinkowskiUnion()(x, z), layer(x + z)]

    compare(me, run, clouds(seed), lambda api: api.MinkowskiConvolution(2, 2, 3, 2, dimension=3))


@few_seeds
def test_layers_after_pruning(me, seed):
    def make(api):
        kinds = api.MinkowskiConvolution, api.MinkowskiConvolutionTranspose
        return nn.ModuleList(kind(2, 2, 3, 2, dimension=3) for kind in kinds)

    def run(api, layers, x):
        pruned = api.MinkowskiPruning()(x, x.F[:, 0] > 0)
        return [pruned, layers[0](pruned), layers[1](layers[0](pruned)), layers[0](x)]

    compare(me, run, clouds(seed), make)


@few_seeds
@pytest.mark.parametrize("mode", ["RANDOM_SUBSAMPLE", "UNWEIGHTED_AVERAGE", "UNWEIGHTED_SUM"])
def test_duplicates(me, seed, mode):
    features, coordinates = points(seed)

    def run(api, layer, x):
        chosen = getattr(api.SparseTensorQuantizationMode, mode)
        y = api.SparseTensor(x.F, coordinates.floor().int(), quantization_mode=chosen)
        sliced = [] if mode == "UNWEIGHTED_SUM" else [y.slice(y).F]  # ME refuses that
        return [y, y.F, y.unique_index.double(), y.inverse_mapping.double(), *sliced]

    compare(me, run, (features, coordinates), kind="TensorField")


@few_seeds
@pytest.mark.parametrize(
    "mode", ["RANDOM_SUBSAMPLE", "UNWEIGHTED_AVERAGE", "UNWEIGHTED_SUM", "MAX_POOL"]
)
def test_fields(me, seed, mode):
    def run(api, layer, field):
        x = field.sparse(1 + seed % 2, None, getattr(api.SparseTensorQuantizationMode, mode))
        # At a coarser stride than the field's voxels, ME's slice mixes up the rows.
        return [x, x.slice(field), x.cat_slice(field), layer(x)]

    make = lambda api: api.MinkowskiConvolution(2, 2, 2, 2, dimension=3)  # noqa: E731
    features, coordinates = points(seed, stride=1 + seed % 2)
    features = features.abs() if mode == "MAX_POOL" else features  # ME's maximum is at least 0
    compare(me, run, (features, coordinates), make, kind="TensorField")


@few_seeds
def test_global_max_pooling_of_a_field(me, seed):
    make = lambda api: api.MinkowskiGlobalMaxPooling()  # noqa: E731
    compare(me, apply, points(seed), make, kind="TensorField")


@few_seeds
def test_interpolation(me, seed):
    stride, queries = 1 + seed % 2, points(seed)[1].double()

    def run(api, layer, x):
        return [x.features_at_coordinates(queries), api.MinkowskiInterpolation()(x, queries)]

    compare(me, run, clouds(seed, extent=2, stride=stride), tensor_stride=stride)


@few_seeds
def test_splat(me, seed):
    def run(api, layer, field):
        x = field.splat()
        return [x, x.interpolate(field)]

    # ME splats only float32. With these values and weights, that is exact in any order.
    features, coordinates = points(seed)
    coordinates = (coordinates * 4).floor() / 4
    results = [
        list(map(by_coordinates, run(api, None, api.TensorField(rounded, coordinates))))
        for api in (ours, me)
        for rounded in [features.round().float()]
    ]
    assert_close(*results)


@few_seeds
def test_dense_and_per_cloud_views(me, seed):
    def run(api, layer, x):
        start = torch.tensor([-8, -10, -8]).int()
        array, *rest = x.dense(min_coordinate=start)
        wide = x.dense(torch.Size([3, 2, 16, 18, 16]), start, contract_stride=False)[0]
        views = [*x.decomposed_features, *x.decomposed_coordinates, x.features_at(1)]
        views += [rows[:, None] for rows in x.decomposition_permutations]
        views = [view.double().sort(dim=0).values for view in views]
        shifted = api.to_sparse(array)
        converted = [shifted, api.to_sparse_all(array), *shifted.dense()[:1]]
        return [array, wide, *(x.double() for x in rest), *views, *converted]

    compare(me, run, clouds(seed, stride=2), tensor_stride=2)


@few_seeds
def test_the_managers_maps(me, seed):
    def maps(api):
        x = api.SparseTensor(*clouds(seed))
        manager, fine = x.coordinate_manager, x.coordinate_map_key
        coarse = manager.stride(fine, 2)

        def cells(pairs, *keys):
            ends = [
                manager.get_coordinates(key)[x.long()] for key, x in zip(keys, pairs, strict=True)
            ]
            return sorted(torch.cat(ends, dim=1).tolist())

        found = [coarse.get_key(), manager.size(coarse), manager.number_of_unique_batch_indices()]
        for keys, options in [
            ((fine, fine), {"dilation": 2}),
            ((fine, coarse), {"stride": 2}),
            ((fine, coarse), {"stride": 2, "kernel_size": 2, "is_pool": True}),
            ((coarse, fine), {"stride": 2, "is_transpose": True}),
        ]:
            pairs = manager.kernel_map(*keys, **options)
            found.append({offset: cells(each, *keys) for offset, each in pairs.items()})
        keys = fine, another(api, x, seed).coordinate_map_key
        merged = api.CoordinateMapKey(4)
        for key, pairs in zip(keys, manager.union_map(list(keys), merged), strict=True):
            found.append(cells(pairs, key, merged))
        return [*found, cells(manager.stride_map(fine, coarse), fine, coarse)]

    assert maps(ours) == maps(me)


@few_seeds
@pytest.mark.parametrize("convert", [torch.as_tensor, np.asarray])
def test_utils(me, seed, convert):
    features, coordinates = points(seed)
    cloud, features = convert(coordinates[:, 1:].contiguous()), convert(features)
    labels = convert(coordinates[:, 1].floor().int())
    samples = [(cloud[:size], features[:size], labels[:size]) for size in (5, 30, 9)]

    def results(utils):
        torch.manual_seed(0)
        maps = {"return_index": True, "return_inverse": True}
        return [
            utils.sparse_quantize(cloud),
            utils.sparse_quantize(cloud, features, labels, **maps),
            utils.sparse_quantize(cloud, features, quantization_size=0.7),
            utils.sparse_quantize(cloud, quantization_size=[1, 2, 0.5], return_maps_only=True),
            utils.batched_coordinates([cloud, cloud[:3]]),
            utils.batched_coordinates([cloud, cloud[:3]], dtype=torch.float32),
            utils.batch_sparse_collate(samples),
            utils.SparseCollation(40)(samples),
            utils.sparse_collate([cloud], [features]),
            *(
                utils.kaiming_normal_(torch.empty(shape), mode=mode, nonlinearity="relu")
                for shape in ((8, 2, 3), (2, 3))
                for mode in ("fan_in", "fan_out")
            ),
        ]

    assert_close(results(ours.utils), results(me.utils))


def test_arguments_have_the_same_names_and_order(me):
    for mine, theirs in [(ours, me), (ours.utils, me.utils)]:
        for name in set(mine.__all__) & set(dir(theirs)) - {"CoordinateMapKey"}:
            value = getattr(mine, name)
            if callable(value) and not hasattr(value, "__members__"):
                names = [
                    list(inspect.signature(x).parameters) for x in (value, getattr(theirs, name))
                ]
                assert names[0] == names[1] or names[1] == [], name


@pytest.mark.parametrize("network", NETWORKS)
def test_networks_train_alike(me, network):
    models, losses = [twins(lambda api=api: network(api))[0] for api in (ours, me)], []
    models[0].load_state_dict(models[1].state_dict(), strict=True)
    for api, model in zip((ours, me), models, strict=True):
        steps = [input_of(api, network, seed) for seed in range(6)]
        losses.append(plain_loop(model, steps, lambda model, x: row_losses(model, x).mean()))
    assert_close(*losses)
    assert_same_weights(*models)


@pytest.mark.parametrize("name", ["Convolution", "ConvolutionTranspose"])
@pytest.mark.parametrize("expand", [False, True])
def test_a_convolutions_expand_coordinates_overrides_its_generators(me, name, expand):
    def make(api):
        kernel = api.KernelGenerator(3, expand_coordinates=not expand, dimension=3)
        layer = getattr(api, f"Minkowski{name}")
        return layer(2, 3, kernel_generator=kernel, expand_coordinates=expand, dimension=3)

    compare(me, apply, clouds(0), make)
