"""The Engine on GPUs, against a plain loop and torch's DataParallel, and the sparse kernels."""

import os
import warnings
from functools import partial
from importlib.util import find_spec
from unittest.mock import patch

import torch

from benchmarks import contenders, workloads
from benchmarks.scans import batches_of_one
from benchmarks.timing import in_turn, readings, speedup, summary
from dpengine import sparse
from dpengine.sparse.kernels.choice import SWITCH, is_fused


def gpu(setup):
    """A single card is listed twice."""
    if setup.devices[0].type != "cuda":
        yield "GPU rows", "not measured: no GPU"
        return
    first = setup.devices[0]
    for workload in (workloads.RESNET50, workloads.minkunet_for(first, setup.data)):
        yield from _one_card(workload, first, setup.repeats)
    yield from _fused_kernels(workloads.minkunet_for(first, setup.data), first, setup.repeats)
    graphed = partial(contenders.engine, cuda_graphs=True)
    both = [contenders.plain(workloads.RESNET50, first), graphed(workloads.RESNET50, [first])]
    plain, ours = readings(both, setup.repeats)
    yield "ResNet-50, with CUDA graphs: speed divided by a plain loop's", speedup(ours, plain)
    devices = setup.devices * (2 if len(setup.devices) == 1 else 1)
    peers = [contenders.data_parallel, contenders.engine, graphed]
    theirs, *ours = readings([peer(workloads.RESNET50, devices) for peer in peers], setup.repeats)
    for how, times in zip(("eager", "with CUDA graphs"), ours, strict=True):
        name = f"ResNet-50 on {len(devices)} replicas, {how}: speed divided by nn.DataParallel's"
        yield name, speedup(times, theirs)
    yield _beside_spconv(setup.data, first, setup.repeats)


def _one_card(workload, device, repeats):
    engine = contenders.engine(workload, [device])
    plain, ours = readings([contenders.plain(workload, device), engine], repeats)
    yield f"{workload.name}: batches per second", summary([1 / t for t in ours])
    yield f"{workload.name}: speed divided by a plain loop's", speedup(ours, plain)
    yield f"{workload.name}: host waits per step", f"{_waits(engine) / workload.steps:.1f}"


def _fused_kernels(workload, device, repeats):
    name = f"{workload.name}: fused kernels' speed divided by the plain layers'"
    if not is_fused(device, torch.bfloat16):
        yield name, "not measured: the fused kernels are not in use"
        return
    both = [patch.dict(os.environ, {SWITCH: x})(contenders.plain(workload, device)) for x in "01"]
    plain, fused = readings(both, repeats)
    yield name, speedup(fused, plain)


def _beside_spconv(data, device, repeats, channels=96, dtype=torch.float16):
    """Forward and backward on one scan at 5 cm. Each library keeps its map between calls."""
    name = f"A sparse layer of {channels} channels: speed divided by spconv's"
    if not find_spec("spconv"):
        return name, "not measured: spconv is not installed"
    import spconv.pytorch as spconv

    cells = batches_of_one(data, 0.05, 1)[0][1].to(device)
    cells = (cells - cells.amin(0)).int()
    features = torch.randn(len(cells), channels, device=device, dtype=dtype, requires_grad=True)

    def repeated(layer, x):
        layer.to(device, dtype)
        return lambda: [layer(x).features.backward(features.detach()) for _ in range(20)]

    their_layer = spconv.SubMConv3d(channels, channels, 3, bias=False, indice_key="kept")
    their_input = spconv.SparseConvTensor(features, cells, (cells.amax(0)[1:] + 1).tolist(), 1)
    with_map = their_layer.to(device, dtype)(their_input).replace_feature(features)
    our_layer = sparse.Convolution(channels, channels, 3)
    both = [
        repeated(their_layer, with_map),
        repeated(our_layer, sparse.SparseTensor(features, cells)),
    ]
    theirs, ours = in_turn(both, repeats)
    return name, speedup(ours, theirs)


def _waits(measure):
    """As torch's own detector counts them."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            measure()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(each.message) for each in caught)
