"""The GPU tests and benchmarks, on this machine's own Python and torch, as one table."""

import argparse
import subprocess
import sys
from importlib.util import find_spec

NEEDED = ["torch", "numpy", "tqdm", "tensorboardX", "pytest"]


def run_tests():
    """Whether they passed, and pytest's closing line."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "gpu"]
    # Another torch may warn of other things, and pytest-timeout may be missing.
    result = subprocess.run(
        [*command, "-o", "filterwarnings="], capture_output=True, text=True, timeout=900
    )
    if result.returncode:
        print(result.stdout, result.stderr, sep="\n")
    return result.returncode == 0, result.stdout.strip().rpartition("\n")[2]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--data", help="a SemanticKITTI folder (default: synthetic scans)")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if missing := [name for name in NEEDED if not find_spec(name)]:
        return f"{sys.executable} lacks {', '.join(missing)}. Install or add to PYTHONPATH."

    import torch

    from benchmarks import gpu
    from benchmarks.timing import print_table
    from benchmarks.workloads import scans

    count = torch.cuda.device_count()
    if not count:
        return f"Nothing was checked: torch {torch.__version__} sees no GPU on this machine."
    devices = list(range(count)) if count > 1 else [0, 0]
    passed, outcome = run_tests()
    with scans(args.data) as (data, kind):
        print_table(
            [
                ("hardware", f"{count} x {torch.cuda.get_device_name(0)}"),
                ("software and data", f"torch {torch.__version__}, {kind}"),
                ("tests", outcome),
                *gpu.dense(devices, args.repeats),
                *gpu.sparse(devices, data, args.repeats),
            ]
        )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
