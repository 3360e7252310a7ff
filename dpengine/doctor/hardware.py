"""The GPUs, and the links between them."""

import platform
import re
import subprocess
import time
from collections.abc import Iterator, Sequence

import torch

from dpengine.distributed.cores import usable_cores
from dpengine.parallel.device import cuda, peers
from dpengine.parallel.device.transfer import copy_into
from dpengine.version import __version__

_COPY_BYTES = 2**25


def versions() -> str:
    return (
        f"dpengine {__version__}, torch {torch.__version__}, CUDA {torch.version.cuda}, "
        f"Python {platform.python_version()}, {platform.platform()}, {usable_cores()} cores"
    )


def describe(gpu: torch.device) -> list[str]:
    free, total = (size / 2**30 for size in torch.cuda.mem_get_info(gpu))
    capability = ".".join(map(str, torch.cuda.get_device_capability(gpu)))
    return [str(gpu), torch.cuda.get_device_name(gpu), f"{free:.1f} / {total:.1f}", capability]


def links(gpus: Sequence[torch.device]) -> Iterator[list[str]]:
    """A row for each GPU, with the speed and the route of its copies to each other one."""
    buffers = [torch.zeros(_COPY_BYTES, dtype=torch.uint8, device=gpu) for gpu in gpus]
    for source in buffers:
        cells = ("" if x is source else _link(source, x) for x in buffers)
        yield [str(source.device), *cells]


def nccl(gpus: Sequence[torch.device]) -> str:
    group = peers.nccl_group(gpus)
    text = f"NCCL works among {', '.join(map(str, group))}." if group else "NCCL is not used."
    if cuda.peer_copy_would_open_a_gpu():
        text += " Direct copies were not tried. Hide the unlisted GPUs with CUDA_VISIBLE_DEVICES."
    return text


def topology() -> str:
    """The driver's own table of the links, if its tool is there."""
    try:
        command = ["nvidia-smi", "topo", "-m"]
        table = subprocess.run(command, capture_output=True, text=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
    without_underlining = re.sub(r"\x1b\[\d*m", "", table.partition("\n\n")[0])
    return f"\n```\n{without_underlining}\n```\n"


def _link(source: torch.Tensor, target: torch.Tensor) -> str:
    ends = (source.device, target.device)
    is_direct = peers.can_copy(*ends) and torch.cuda.can_device_access_peer(*ends)
    seconds = min(_seconds_to_copy(source, target) for _ in range(3))
    return f"{source.nbytes / seconds / 1e9:.1f} {'direct' if is_direct else 'via host'}"


def _seconds_to_copy(source: torch.Tensor, target: torch.Tensor) -> float:
    start = time.perf_counter()
    copy_into(target, source)
    torch.cuda.synchronize(target.device)
    return time.perf_counter() - start
