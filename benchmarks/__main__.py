"""The CPU benchmarks."""

import argparse
import os

import torch

from benchmarks import cpu, exactness, saving
from benchmarks.timing import print_table
from benchmarks.workloads import scans

BENCHMARKS = {
    "soak": lambda data, repeats: exactness.soak(),  # first, while memory holds nothing else
    "scaling": cpu.scaling,
    "small-scaling": cpu.small_scaling,
    "sparse": cpu.back_ends,
    "randomness": lambda data, repeats: exactness.watching_generators(repeats),
    "saving": lambda data, repeats: saving.stall(repeats),
}

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("--data", help="a SemanticKITTI folder (default: synthetic scans)")
parser.add_argument("--repeats", type=int, default=5)
parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS)
args = parser.parse_args()

with scans(args.data) as (data, kind):
    print(f"torch {torch.__version__}, {os.cpu_count()} cores, {kind}: median (range)")
    for name in args.only:
        print_table(list(BENCHMARKS[name](data, args.repeats)))
