"""Whether accelerators can send to each other directly, or must go through the host.

With an IOMMU or on some consumer cards, direct copies deliver zeros or never finish, and raise no
error. So each route is tried once, with a known pattern, before it is used.
"""

import os
import threading
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from itertools import combinations

import torch
from torch import Tensor
from torch.cuda import nccl

from dpengine.errors import UsageError
from dpengine.parallel.device import cuda
from dpengine.parallel.device.current import current_device

SWITCH = "DPENGINE_PEER_COPIES"
TIMEOUT_SECONDS = 30.0

_lock = threading.RLock()


def nccl_group(devices: Sequence[torch.device]) -> tuple[torch.device, ...]:
    """The GPUs among these that use NCCL, which may be none. It tries every route now.

    Where a plain copy is corrupted, NCCL is likely to hang. So one GPU of such a pair stays out.
    """
    accelerators = [device for device in dict.fromkeys(devices) if device.type != "cpu"]
    are_gpus = all(device.type == "cuda" for device in accelerators)
    is_untried = are_gpus and len(accelerators) > 1 and cuda.peer_copy_would_open_a_gpu()
    faulty = [] if is_untried else [x for x in combinations(accelerators, 2) if not can_copy(*x)]
    group: list[torch.device] = []
    for gpu in accelerators if are_gpus else ():
        if not any((member, gpu) in faulty for member in group):
            group.append(gpu)
    return tuple(group) if len(group) > 1 and can_use_nccl(tuple(group)) else ()


def can_copy(source: torch.device, destination: torch.device) -> bool:
    if "cpu" in (source.type, destination.type):
        return True
    if source.type == "cuda" and cuda.peer_copy_would_open_a_gpu():
        return False
    with _lock:
        return _try_copy(*sorted([source, destination], key=str))


@cache
def can_use_nccl(gpus: tuple[torch.device, ...]) -> bool:
    known = _pattern()[:128]
    sent = [(known * (place == 0)).to(gpu) for place, gpu in enumerate(gpus)]
    if not (torch.distributed.is_nccl_available() and nccl.is_available(sent)):
        return False

    def round_trip() -> bool:
        stacks = [x.new_empty(len(gpus), len(x)) for x in sent]
        nccl.broadcast(sent)
        nccl.all_gather(sent, stacks)
        nccl.reduce(sent)
        # Reading them all also waits for every GPU, before the caller's streams reuse the memory.
        total, *copies = [tensor.cpu() for tensor in sent]
        copies += [row for stack in stacks for row in stack.cpu()]
        return torch.equal(total, known * len(gpus)) and all(map(known.equal, copies))

    with _lock:
        return _passes(round_trip, gpus, "NCCL's messages", "plain copies will be used")


@cache
def _try_copy(first: torch.device, second: torch.device) -> bool:
    # Different each way, or memory that one copy left behind could pass for the other.
    known = _pattern()
    trips = [(known, known.to(first), second), (-known, (-known).to(second), first)]

    def round_trip() -> bool:
        return all(torch.equal(sent.to(to).cpu(), expected) for expected, sent, to in trips)

    return _passes(round_trip, (first, second), "Copies", "they will go through the host")


def _pattern() -> Tensor:
    return torch.arange(1, 2**16, device="cpu")


def _passes(
    trial: Callable[[], bool], devices: Sequence[torch.device], what: str, remedy: str
) -> bool:
    if os.environ.get(SWITCH) == "0":
        return False
    outcome: list[bool | Exception] = []

    def run() -> None:
        try:
            with current_device(*devices):
                outcome.append(trial())
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=run, name="dpengine-peer-check", daemon=True)
    thread.start()
    thread.join(TIMEOUT_SECONDS)
    names = " and ".join(map(str, devices))
    if not outcome:  # the devices are stuck now, so there is no falling back
        raise UsageError(
            f"A copy between {names} hangs, as happens with an IOMMU or PCI access control. Start "
            f"again with {SWITCH}=0 in the environment, to copy through the host."
        )
    if isinstance(outcome[0], torch.OutOfMemoryError):  # it says nothing of the route
        raise outcome[0]
    if outcome[0] is not True:
        fault = f"fail ({outcome[0]})" if outcome[0] else "arrive corrupted"
        warnings.warn(
            f"{what} between {names} {fault}, so {remedy}, which is slower. An IOMMU or PCI "
            "access control is the usual cause.",
            stacklevel=2,
        )
    return outcome[0] is True
