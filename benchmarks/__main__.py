"""The CPU benchmarks, as one table."""

import argparse
import os

import torch

from benchmarks import cpu, exactness, saving
from benchmarks.timing import print_table
from benchmarks.workloads import scans

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("--data", help="a SemanticKITTI folder (default: synthetic scans)")
parser.add_argument("--repeats", type=int, default=5)
args = parser.parse_args()

with scans(args.data) as (data, kind):
    print(f"torch {torch.__version__}, {os.cpu_count()} cores, {kind}: median (range)")
    print_table([*cpu.scaling(data, args.repeats), *cpu.back_ends(data, args.repeats)])
    print_table([*exactness.watching_generators(args.repeats), *exactness.soak()])
    print_table(list(saving.stall(args.repeats)))
