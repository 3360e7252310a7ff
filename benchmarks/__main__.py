"""dpengine and its peers, in turn within one run."""

import argparse
import platform
from functools import partial
from types import SimpleNamespace

import torch

from benchmarks import (
    against_ddp,
    gpu,
    importing,
    loading,
    overhead,
    saving,
    scaling,
    soak,
    sparse,
    workloads,
)
from benchmarks.scans import scans
from benchmarks.timing import print_table
from dpengine.distributed.cores import usable_cores
from dpengine.errors import UsageError
from dpengine.parallel.device.resolve import resolve_devices
from dpengine.parallel.threads import interpreter

BENCHMARKS = {
    "soak": soak.soak,  # first, while memory holds nothing else
    "compute-bound": partial(against_ddp.compare, workloads.COMPUTE_BOUND),
    "parameter-heavy": partial(against_ddp.compare, workloads.PARAMETER_HEAVY),
    "launch-bound": partial(against_ddp.compare, workloads.LAUNCH_BOUND),
    "minkunet": against_ddp.sparse,
    "processes": against_ddp.processes,
    "scaling": scaling.scaling,
    "overhead": overhead.one_layer,
    "growth": overhead.growth,
    "sparse": lambda setup: sparse.back_ends(setup.data, setup.repeats),
    "loading": lambda setup: loading.loading(setup.data, setup.repeats),
    "saving": lambda setup: saving.stall(setup.repeats),
    "import": importing.importing,
    "gpu": gpu.gpu,
}


def main(argv=None):
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--data", help="a SemanticKITTI folder (default: synthetic scans)")
    parser.add_argument("--devices", help="such as 0,1,2,3 (default: every GPU, else cpu,cpu)")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS)
    args = parser.parse_args(argv)
    try:
        devices = resolve_devices(
            args.devices or (None if torch.cuda.is_available() else "cpu,cpu")
        )
    except UsageError as error:
        parser.error(str(error))

    with scans(args.data) as (data, kind):
        print(f"{_hardware(devices)}, {kind}: median (range) of {args.repeats}")
        print("Higher is better for speeds. Lower is better for times and memory.")
        setup = SimpleNamespace(devices=list(devices), data=data, repeats=args.repeats)
        for name in args.only:
            print_table(list(BENCHMARKS[name](setup)))


def _hardware(devices):
    names = [torch.cuda.get_device_name(x) if x.type == "cuda" else str(x) for x in devices]
    python = f"Python {platform.python_version()}{'' if interpreter.is_locked() else ' (no lock)'}"
    return f"{', '.join(names)}; {usable_cores()} cores, {python}, torch {torch.__version__}"


if __name__ == "__main__":
    main()
