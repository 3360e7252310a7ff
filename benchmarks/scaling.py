"""More devices against one."""

from benchmarks import contenders, workloads
from benchmarks.timing import readings, summary


def scaling(setup):
    """Each device has a batch of its own, on the first 1, 2, 4 and so on of the list."""
    devices = setup.devices
    counts = sorted({min(2**power, len(devices)) for power in range(len(devices))})
    dense = workloads.COMPUTE_BOUND if devices[0].type == "cpu" else workloads.RESNET50
    for workload in (dense, workloads.minkunet_for(devices[0], setup.data)):
        engines = [contenders.engine(workload, devices[:count]) for count in counts]
        times = readings(engines, setup.repeats)
        for count, own in zip(counts, times, strict=True):
            name = f"{workload.name} on {count} of the devices"
            yield f"{name}: batches per second", summary([count / t for t in own])
            if count > 1:
                gains = [count * one / t for one, t in zip(times[0], own, strict=True)]
                yield f"{name}: speed divided by the speed on one", summary(gains)
