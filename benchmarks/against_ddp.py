"""One process against DistributedDataParallel's one for each device."""

from contextlib import ExitStack
from functools import partial

from benchmarks import contenders, workloads
from benchmarks.processes import ddp, team
from benchmarks.timing import readings, speedup, summary


def sparse(setup):
    """Every step waits for its largest scan, on both sides."""
    return compare(workloads.minkunet_for(setup.devices[0], setup.data), setup, synced=True)


def processes(setup):
    """The Engine as torchrun would start it, with one process for each device."""
    if not _are_several(devices := setup.devices):
        yield "a process for each device", "not measured: needs two distinct devices"
        return
    for workload in (workloads.COMPUTE_BOUND, workloads.PARAMETER_HEAVY, workloads.LAUNCH_BOUND):
        with ExitStack() as stack:
            makes = [partial(make, workload, devices) for make in (ddp, _engine_in_group)]
            teams = [stack.enter_context(team(make, devices)) for make in makes]
            theirs, ours = readings(teams, setup.repeats)
        yield f"{workload.name}, a process for each device: speed over DDP's", speedup(ours, theirs)


def compare(workload, setup, synced=False):
    devices, name = setup.devices, workload.name
    if not _are_several(devices):
        yield f"{name}: speed over DDP's", "not measured: needs two distinct devices"
        return
    makes = [
        partial(_engine, workload, devices, sync_bn) for sync_bn in (False, True)[: 1 + synced]
    ]
    with ExitStack() as stack:
        theirs = stack.enter_context(team(partial(ddp, workload, devices), devices))
        ours = [stack.enter_context(team(make, devices[:1])) for make in makes]
        ddp_times, times, *synced_times = readings([theirs, *ours], setup.repeats)
        memory = ours[0].peak_megabytes(), theirs.peak_megabytes()
    yield f"{name}: ms a step, DDP", summary([1000 * t for t in ddp_times], 1)
    yield f"{name}: ms a step, dpengine", summary([1000 * t for t in times], 1)
    yield f"{name}: speed over DDP's", speedup(times, ddp_times)
    for each in synced_times:
        yield f"{name}: speed with synced BatchNorm over without", speedup(each, times)
    megabytes = f"({memory[0]:.0f} MB over {memory[1]:.0f})"
    yield f"{name}: peak host memory over DDP's", f"{memory[0] / memory[1]:.2f} {megabytes}"


def _engine(workload, devices, sync_bn, rank):
    return contenders.engine(workload, devices, sync_bn=sync_bn)


def _engine_in_group(workload, devices, rank):
    return contenders.engine(workload, [devices[rank]], processes=len(devices))


def _are_several(devices):
    return len(devices) > 1 and (devices[0].type == "cpu" or len(set(devices)) == len(devices))
