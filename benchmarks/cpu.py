"""CPU replicas against one, and the built-in sparse layers against MinkowskiEngine."""

import torch

import dpengine as dp
from benchmarks.timing import in_turn, speedup, summary
from benchmarks.workloads import engine_epoch, loader
from dpengine.kitti.recipe import PRESETS

QUICK = PRESETS["quick"]


def scaling(data, repeats):
    """MinkUNet14A on scans of like size: with unequal ones, a replica waits for the other."""
    torch.manual_seed(0)
    by_size = sorted(loader(data, 0.2, 20), key=lambda batch: len(batch["labels"]))
    middle = by_size[len(by_size) // 2 - 2 :][:4]
    return _two_over_one("MinkUNet14A", lambda: dp.sparse.MinkUNet(4, 19, "14A"), middle, repeats)


def small_scaling(data, repeats):
    """The quick preset's model on shuffled whole scans, with their loading."""
    batches = loader(data, QUICK.voxel_size, 20, QUICK.features)
    return _two_over_one("the quick model", QUICK.model, batches, repeats)


def _two_over_one(name, make_model, batches, repeats):
    contenders = [engine_epoch(make_model(), ["cpu"] * n, batches, threads=n) for n in (1, 2)]
    one, two = in_turn(contenders, repeats)
    for replicas, times in [("one replica", one), ("two replicas", two)]:
        yield f"{name}: scans a second, {replicas}", summary([len(batches) / t for t in times])
    yield f"{name}: two replicas over one", speedup(two, one)


def back_ends(data, repeats):
    name = "MinkUNet14A at 5 cm, one thread: built-in over MinkowskiEngine"
    try:
        dp.sparse.import_minkowski()
    except dp.UsageError:
        yield name, "not measured: run `make minkowski`"
        return
    batches = list(loader(data, 0.05, 1))
    models = [dp.sparse.MinkUNet(4, 19, "14A", backend) for backend in ("builtin", "minkowski")]
    ours, theirs = in_turn([engine_epoch(m, ["cpu"], batches, threads=1) for m in models], repeats)
    yield name, speedup(ours, theirs)
