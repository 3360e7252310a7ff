"""Moving tensors between devices: one copy, one to many, many to one, and back to the host."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce as fold
from typing import Any

import torch
from torch import Tensor

from dpengine.parallel.device import cuda, peers

_Columns = dict[tuple[torch.device, ...], list[Sequence[Tensor]]]
"""Counterparts of one tensor, grouped by the GPUs that they are on."""


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A differentiable copy, queued on the current stream; the tensor itself if already there."""
    if tensor.device == device:
        return tensor
    if not peers.can_copy(tensor.device, device):
        if tensor.is_cuda and tensor.layout == torch.strided:
            return cuda.CopyThroughHost.apply(tensor, device)  # type: ignore[no-any-return,no-untyped-call]
        tensor = tensor.cpu()
    return cuda.pin(tensor, device).to(device, non_blocking=_may_skip_wait(device))


@torch.no_grad()
def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy tensors within their devices, in as few kernels as their dtypes allow."""
    alike: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for target, source in zip(targets, sources, strict=True):
        alike[target.dtype].append((target, source))
    for dtype, pairs in alike.items():
        if dtype.to_real() in cuda.COMMON_DTYPES:
            torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])
        else:
            for target, source in pairs:
                target.copy_(source)


def _may_skip_wait(destination: torch.device) -> bool:
    """Only on CUDA does torch keep a copy's source alive, and its readers in order, until it ends.

    On Apple's MPS the source could be freed first, and the host would read its own copy too early.
    """
    return destination.type == "cuda"


class Broadcast:
    """Copies each source into its targets, crossing to any one device once.

    The routes are worked out here, so that repeating the copy every step costs little.
    """

    def __init__(self, sources: Sequence[Tensor], targets: Sequence[Sequence[Tensor]]) -> None:
        self._coalesced: _Columns = defaultdict(list)
        self._copies: list[tuple[Tensor, Tensor]] = []
        for source, its_targets in zip(sources, targets, strict=True):
            first_on = {source.device: source}
            for target in its_targets:
                first_on.setdefault(target.device, target)
            column = list(first_on.values())
            if len(column) > 1 and _can_coalesce(column):
                self._coalesced[tuple(first_on)].append(column)
            else:
                self._copies += [(target, source) for target in column[1:]]
            self._copies += [
                (target, first_on[target.device])
                for target in its_targets
                if target is not first_on[target.device]
            ]

    def run(self) -> None:
        if not self._coalesced and not self._copies:
            return
        with torch.no_grad():
            for columns in self._coalesced.values():
                cuda.broadcast(list(zip(*columns, strict=True)))
            for target, source in self._copies:
                if source.device != target.device and not peers.can_copy(
                    source.device, target.device
                ):
                    source = to_device(source, target.device)
                target.copy_(source, _may_skip_wait(target.device))


def reduce(
    addends: Sequence[Sequence[Tensor | None]], destinations: Sequence[torch.device]
) -> list[Tensor | None]:
    """Sum each list of addends on its destination, overwriting them.

    None adds nothing, and a list of only None sums to None: an optimizer leaves such a parameter
    alone, whereas a zero gradient would let weight decay move it.
    """
    alike: dict[object, list[list[Tensor]]] = defaultdict(list)
    sums: list[Tensor | None] = []
    with torch.no_grad():
        for its_addends, destination in zip(addends, destinations, strict=True):
            column = [addend for addend in its_addends if addend is not None]
            if not column:
                sums.append(None)
            elif any(addend.is_sparse for addend in column):
                sums.append(fold(_add, (to_device(addend, destination) for addend in column)))
            else:
                column.sort(key=lambda addend: addend.device != destination)
                column[0] = to_device(column[0], destination)
                alike[tuple(addend.device for addend in column)].append(column)
                sums.append(column[0])
    for columns in alike.values():
        add_rows(list(zip(*columns, strict=True)))
    return sums


@torch.no_grad()
def add_rows(rows: cuda.Rows) -> None:
    """Sum matching lists of dense tensors, each on one device, into the first. Overwrites them."""
    on_device: dict[torch.device, list[Tensor]] = {}
    for row in rows:
        if (device := row[0].device) in on_device:
            torch._foreach_add_(on_device[device], list(row))
        else:
            on_device[device] = list(row)
    coalesced = []
    for column in zip(*on_device.values(), strict=True) if len(on_device) > 1 else []:
        if _can_coalesce(column):
            coalesced.append(column)
        else:
            for addend in column[1:]:
                column[0].add_(to_device(addend, column[0].device))
    if coalesced:
        cuda.reduce(list(zip(*coalesced, strict=True)))


def _can_coalesce(column: Sequence[Tensor]) -> bool:
    return cuda.can_coalesce(column) and peers.can_use_nccl(tuple(x.device for x in column))


def _add(total: Tensor, addend: Tensor) -> Tensor:
    if total.is_sparse and not addend.is_sparse:
        return addend.add_(total)
    return total.add_(addend)


def read(values: Sequence[Any], via: torch.device) -> list[Any]:
    """Bring values to the host with at most one wait, by joining them on `via` first.

    0-d tensors become Python numbers, other tensors CPU tensors; anything else passes through.
    """
    if all(not isinstance(value, Tensor) or value.is_cpu for value in values):
        return _as_numbers(values)
    results = list(values)
    remote = {
        index: value.detach()
        for index, value in enumerate(values)
        if isinstance(value, Tensor) and not value.is_cpu
    }
    # As bytes, tensors of any dtypes join without losing a digit.
    parts = [to_device(as_bytes(value), via) for value in remote.values()]
    chunks = torch.cat(parts).cpu().split([len(part) for part in parts])
    for (index, value), chunk in zip(remote.items(), chunks, strict=True):
        results[index] = chunk.clone().view(value.dtype).view(value.shape)
    return _as_numbers(results)


def _as_numbers(values: Sequence[Any]) -> list[Any]:
    return [x.item() if isinstance(x, Tensor) and x.ndim == 0 else x for x in values]


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
