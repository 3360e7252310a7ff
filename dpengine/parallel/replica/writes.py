"""Cheap ways to notice that tensors have been written."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import compress
from operator import ne

import torch
from torch import Tensor

from dpengine import _torch_compat as compat
from dpengine.parallel.device.checksum import checksum
from dpengine.parallel.device.transfer import as_bytes

_LARGE = 2**18  # bytes; a smaller tensor is cheaper to copy than to sum


class VersionWatch:
    """Sees in-place operations without touching a device. It misses those through `.data`."""

    def __init__(self, values: Iterable[object]) -> None:
        self._tensors = [x for x in values if isinstance(x, Tensor) and not x.is_inference()]
        self.restart()

    def restart(self) -> None:
        self._versions = list(map(compat.version, self._tensors))

    def written(self) -> list[Tensor]:
        now = map(compat.version, self._tensors)
        return list(compress(self._tensors, map(ne, self._versions, now)))


@torch.no_grad()
def fingerprint(tensors: Sequence[Tensor]) -> Tensor:
    """Bytes that change with any write to these dense tensors, which are on one device."""
    small: dict[torch.dtype, list[Tensor]] = defaultdict(list)
    parts = []
    for tensor in tensors:
        if tensor.nbytes < _LARGE:
            small[tensor.dtype].append(tensor)
        else:
            parts.append(checksum(tensor))
    parts += [as_bytes(compat.flatten_dense_tensors(each)) for each in small.values()]
    return torch.cat(parts)


def is_periodic_check_due(number: int) -> bool:
    """Steps 1, 2, 4, 8 and so on, then every 256th: for checks that are too slow for each step."""
    return number.bit_count() == 1 or number % 256 == 0
