"""The GPU tests and benchmarks, on this machine's own Python and torch, in one go."""

import argparse
import subprocess
import sys
from importlib.util import find_spec

NEEDED = ["torch", "numpy", "tqdm", "tensorboardX", "yaml", "PIL", "pytest"]


def run_tests():
    """Whether they passed, and pytest's closing line."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "gpu", "--as-installed"]
    # Another torch may warn of other things, and pytest-timeout may be missing.
    result = subprocess.run(
        [*command, "-o", "filterwarnings="], capture_output=True, text=True, timeout=1800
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

    from benchmarks.__main__ import main as benchmark

    if not torch.cuda.device_count():
        return f"Nothing was checked: torch {torch.__version__} sees no GPU on this machine."
    passed, outcome = run_tests()
    print(f"Tests: {outcome}", flush=True)
    data = ["--data", args.data] if args.data else []
    benchmark(["--only", "gpu", "overhead", "--repeats", str(args.repeats), *data])
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
