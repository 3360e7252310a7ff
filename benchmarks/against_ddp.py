"""One process against DistributedDataParallel's one for each device."""

from contextlib import ExitStack
from functools import partial
from itertools import chain
from statistics import median

from benchmarks import contenders, workloads
from benchmarks.processes import ddp, team
from benchmarks.timing import readings, speedup, summary

LAUNCHES = 3


def sparse(setup):
    """Every step waits for its largest scan, on both sides."""
    return compare(workloads.minkunet_for(setup.devices[0], setup.data), setup, synced=True)


def processes(setup):
    """The Engine as torchrun would start it, with one process for each device."""
    if not _are_several(devices := setup.devices):
        yield "a process for each device", "not measured: needs two distinct devices"
        return
    for workload in (workloads.COMPUTE_BOUND, workloads.PARAMETER_HEAVY, workloads.LAUNCH_BOUND):
        peers = [(partial(make, workload, devices), devices) for make in (ddp, _engine_in_group)]
        (theirs, ours), _ = _in_turn(peers, setup.repeats)
        name = f"{workload.name}, one process for each device"
        yield f"{name}: speed divided by DDP's", speedup(ours, theirs)


def compare(workload, setup, synced=False):
    devices, name = setup.devices, workload.name
    if not _are_several(devices):
        yield f"{name}: speed divided by DDP's", "not measured: needs two distinct devices"
        return
    peers = [(partial(ddp, workload, devices), devices)]
    for sync_bn in (False, True)[: 1 + synced]:
        peers.append((partial(_engine, workload, devices, sync_bn), devices[:1]))
    (ddp_times, times, *synced_times), (ddp_peak, peak, *_) = _in_turn(peers, setup.repeats)
    yield f"{name}: ms per step, DDP", summary([1000 * t for t in ddp_times], 1)
    yield f"{name}: ms per step, dpengine", summary([1000 * t for t in times], 1)
    yield f"{name}: speed divided by DDP's", speedup(times, ddp_times)
    for each in synced_times:
        yield f"{name}: speed with synced BatchNorm divided by speed without", speedup(each, times)
    megabytes = f"({peak:.0f} MB against {ddp_peak:.0f} MB)"
    yield f"{name}: peak host memory divided by DDP's", f"{peak / ddp_peak:.2f} {megabytes}"


def _in_turn(peers, repeats):
    """Each team's times and peak memory, over several launches.

    How often a process faults on fresh pages differs from one launch to the next, and then lasts.
    """
    times, peaks = [], []
    for _ in range(LAUNCHES):
        with ExitStack() as stack:
            teams = [stack.enter_context(team(*peer)) for peer in peers]
            times.append(readings(teams, repeats))
            peaks.append([each.peak_megabytes() for each in teams])
    pooled = [list(chain(*own)) for own in zip(*times, strict=True)]
    return pooled, list(map(median, zip(*peaks, strict=True)))


def _engine(workload, devices, sync_bn, rank):
    return contenders.engine(workload, devices, sync_bn=sync_bn)


def _engine_in_group(workload, devices, rank):
    return contenders.engine(workload, [devices[rank]], processes=len(devices))


def _are_several(devices):
    return len(devices) > 1 and (devices[0].type == "cpu" or len(set(devices)) == len(devices))
