"""A checksum that a device computes of its own memory."""

from functools import cache

import torch
from torch import Tensor

from dpengine.parallel.device.transfer import as_bytes, to_device

# A prime, so that the rows and channels of a weight don't line up with the columns.
_COLUMNS = 1021


def checksum(flat: Tensor) -> Tensor:
    """The sums of the rows and of the columns of a table of the tensor's 64-bit words.

    Unlike a single sum, it changes when values only swap places. Integer sums wrap around, so
    they don't depend on the order in which a GPU adds.
    """
    data = as_bytes(flat)
    if data.storage_offset() % 8:
        data = data.clone()
    whole_rows = len(data) - len(data) % (8 * _COLUMNS)
    table = data[:whole_rows].view(torch.int64).view(-1, _COLUMNS)
    sums = [table.sum(0).view(torch.uint8), table.sum(1).view(torch.uint8)]
    return torch.cat([*sums, data[whole_rows:]])


@cache
def works_on(device: torch.device) -> bool:
    """Whether the device gives the CPU's result."""
    known = torch.arange(5 * _COLUMNS + 1, device="cpu") * 0x1234_5678_9ABC_DEF1
    return torch.equal(checksum(to_device(known, device)).cpu(), checksum(known))
