"""The built-in sparse layers against MinkowskiEngine: MinkUNet34C at 5 cm, on one thread."""

import re
import subprocess
import sys
from pathlib import Path

import torch

import dpengine as dp
from benchmarks.timing import in_turn, speedup, summary
from dpengine import kitti

NAME = "MinkUNet34C"
STATUS = Path("/proc/self/status")


def back_ends(data, repeats):
    """Forward and backward, maps included. Each round has a scan that no contender has seen."""
    try:
        dp.sparse.import_minkowski()
    except dp.UsageError:
        yield (
            f"{NAME}: built-in speed divided by MinkowskiEngine's",
            "not measured: run `make minkowski`",
        )
        return
    batches = _scans(data, repeats + 1)
    contenders = {
        "MinkowskiEngine": _passes("minkowski", batches),
        "built-in fp32": _passes("builtin", batches),
    }
    if torch.cpu._is_avx512_bf16_supported():
        contenders["built-in bf16"] = _passes("builtin", batches, bf16=True)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        times = dict(zip(contenders, in_turn(contenders.values(), repeats), strict=True))
    finally:
        torch.set_num_threads(threads)

    theirs = times.pop("MinkowskiEngine")
    yield f"{NAME}: seconds per scan on MinkowskiEngine", summary(theirs)
    for kind in ("built-in fp32", "built-in bf16"):
        ratio = speedup(times[kind], theirs) if kind in times else "not measured: no AVX512-bf16"
        yield f"{NAME}: {kind} speed divided by MinkowskiEngine's", ratio
    yield f"{NAME}: built-in fp32 peak memory divided by MinkowskiEngine's", _peak_memory(data)


def _scans(data, count):
    """Augmented, so that they differ in size even if the data has few."""
    torch.manual_seed(0)
    dataset = kitti.SemanticKitti(data, "train", 0.05)
    return [kitti.collate([dataset[index % len(dataset)]]) for index in range(count)]


def _passes(backend, batches, bf16=False):
    """A function that runs the next batch forward and backward."""
    model, remaining = dp.sparse.MinkUNet(4, 19, "34C", backend), iter(batches)

    def run():
        batch = next(remaining)
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            logits = model(batch["features"], batch["coordinates"])
            loss = torch.nn.functional.cross_entropy(logits, batch["labels"])
        loss.backward()
        model.zero_grad()

    return run


def _peak_memory(data):
    """Of whole processes. `ru_maxrss` won't do: a child inherits its parent's."""
    if not STATUS.exists():
        return "not measured: needs Linux"
    command = [sys.executable, "-m", "benchmarks.sparse", Path(data).resolve()]
    ours, theirs = (
        int(subprocess.check_output([*command, backend], cwd=Path(__file__).parents[1]).split()[-1])
        for backend in ("builtin", "minkowski")
    )
    return f"{ours / theirs:.2f} ({ours // 1024} against {theirs // 1024} MiB)"


def _print_peak_kib(data, backend):
    torch.set_num_threads(1)
    _passes(backend, _scans(data, 1))()
    print(re.search(r"VmHWM:\s*(\d+)", STATUS.read_text())[1])


if __name__ == "__main__":
    _print_peak_kib(*sys.argv[1:])
