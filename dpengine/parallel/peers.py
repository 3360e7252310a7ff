"""Whether one accelerator can copy straight to another.

With an IOMMU or on some consumer cards, such copies deliver zeros or never finish, and no error.
"""

import os
import threading
import warnings
from functools import cache
from itertools import combinations

import torch

from dpengine.errors import UsageError
from dpengine.parallel.thread_state import current_device

SWITCH = "DPENGINE_PEER_COPIES"
TIMEOUT_SECONDS = 30.0

_lock = threading.Lock()


@cache
def are_direct(devices: tuple[torch.device, ...]) -> bool:
    """Whether copies among these need not go through the host. Each pair is tried once."""
    accelerators = sorted({device for device in devices if device.type != "cpu"}, key=str)
    with _lock:
        verdicts = [_try(*pair) for pair in combinations(accelerators, 2)]
    return all(verdicts)


@cache
def _try(first: torch.device, second: torch.device) -> bool:
    if os.environ.get(SWITCH) == "0":
        return False
    # Different each way, or memory that one copy left behind could pass for the other.
    pattern = torch.arange(1, 2**16, device="cpu")
    trips = [(pattern, pattern.to(first), second), (-pattern, (-pattern).to(second), first)]
    outcome: list[bool] = []

    def copy() -> None:
        try:
            with current_device(first):
                arrived = [torch.equal(sent.to(to).cpu(), known) for known, sent, to in trips]
            outcome.append(all(arrived))
        except RuntimeError:
            outcome.append(False)

    thread = threading.Thread(target=copy, name="dpengine-peer-check", daemon=True)
    thread.start()
    thread.join(TIMEOUT_SECONDS)
    if not outcome:  # the devices are stuck now, so there is no falling back
        raise UsageError(
            f"A copy between {first} and {second} hangs, as happens with an IOMMU or PCI access "
            f"control. Start again with {SWITCH}=0 in the environment, to copy through the host."
        )
    if not outcome[0]:
        warnings.warn(
            f"Copies between {first} and {second} arrive corrupted, so they will go through the "
            "host, which is slower. An IOMMU or PCI access control is the usual cause.",
            stacklevel=2,
        )
    return outcome[0]
