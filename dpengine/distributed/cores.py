"""The CPU cores that a scheduler or a container has given this process."""

import math
import os
from contextlib import suppress
from pathlib import Path

_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def usable_cores() -> int:
    """`os.cpu_count` gives the whole machine's, however few of them this process may use."""
    has_affinity = hasattr(os, "sched_getaffinity")  # macOS and Windows don't
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    # Docker's --cpus and Kubernetes limit CPU time instead. With no limit, the quota is "max".
    with suppress(OSError, ValueError):
        quota, period = map(int, _QUOTA.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores
