"""What the Engine itself costs a step, and how that grows."""

from importlib.util import find_spec

import torch

from benchmarks import contenders, workloads
from benchmarks.timing import readings, speedup, summary


def one_layer(setup):
    workload, device = workloads.ONE_LAYER, setup.devices[0]
    peers = {
        "a plain loop": contenders.plain(workload, device),
        "dpengine": contenders.engine(workload, [device]),
    }
    if find_spec("lightning"):
        peers["Lightning"] = contenders.lightning(workload, device)
    else:
        yield "one layer: Lightning", "not measured: pip install lightning"
    times = dict(zip(peers, readings(list(peers.values()), 3 * setup.repeats), strict=True))
    for name, own in times.items():
        yield f"one layer: µs per step, {name}", summary([1e6 * t for t in own], 0)
    plain = times.pop("a plain loop")
    for name, own in times.items():
        yield f"one layer: step time of {name} divided by a plain loop's", speedup(plain, own)


def growth(setup):
    """On CPU replicas whose step touches every weight, and does next to nothing else."""
    cpu = torch.device("cpu")

    def compare(name, sizes):
        measures = [
            contenders.engine(workloads.small_layers(layers, 20), [cpu] * replicas)
            for layers, replicas in sizes
        ]
        first, *others = readings(measures, setup.repeats)
        for size, times in zip(sizes[1:], others, strict=True):
            yield name.format(*size), speedup(first, times)

    yield from compare("step time with {} blocks divided by step time with 30", [(30, 2), (300, 2)])
    yield from compare(
        "step time on {1} replicas divided by step time on 2", [(30, 2), (30, 8), (30, 16)]
    )
