"""The Engine on GPUs, against a plain loop and torch's DataParallel."""

import warnings
from functools import partial

import torch

from benchmarks import contenders, workloads
from benchmarks.timing import readings, speedup, summary


def gpu(setup):
    """A single card is listed twice."""
    if setup.devices[0].type != "cuda":
        yield "GPU rows", "not measured: no GPU"
        return
    first = setup.devices[0]
    for workload in (workloads.RESNET50, workloads.minkunet_for(first, setup.data)):
        yield from _one_card(workload, first, setup.repeats)
    graphed = partial(contenders.engine, cuda_graphs=True)
    both = [contenders.plain(workloads.RESNET50, first), graphed(workloads.RESNET50, [first])]
    plain, ours = readings(both, setup.repeats)
    yield "ResNet-50, graphed: speed over a plain loop's", speedup(ours, plain)
    devices = setup.devices * (2 if len(setup.devices) == 1 else 1)
    peers = [contenders.data_parallel, contenders.engine, graphed]
    theirs, *ours = readings([peer(workloads.RESNET50, devices) for peer in peers], setup.repeats)
    for how, times in zip(("eager", "graphed"), ours, strict=True):
        name = f"ResNet-50 on {len(devices)}, {how}: speed over torch's DataParallel"
        yield name, speedup(times, theirs)


def _one_card(workload, device, repeats):
    engine = contenders.engine(workload, [device])
    plain, ours = readings([contenders.plain(workload, device), engine], repeats)
    yield f"{workload.name}: batches a second", summary([1 / t for t in ours])
    yield f"{workload.name}: speed over a plain loop's", speedup(ours, plain)
    yield f"{workload.name}: host waits a step", f"{_waits(engine) / workload.steps:.1f}"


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
