"""Copying and summing single tensors between devices, and reading values on the host."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from dpengine import _torch_compat as compat
from dpengine.parallel.device import cuda, peers

COMMON_DTYPES = {torch.float64, torch.float32, torch.float16, torch.bfloat16}
"""Those that both NCCL and torch's kernels for lists of tensors take."""
COMMON_DTYPES |= {torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool}


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A differentiable copy, queued on the current stream; the tensor itself if already there."""
    if tensor.device == device:
        return tensor
    if not peers.can_copy(tensor.device, device):
        if tensor.is_cuda and tensor.layout == torch.strided:
            return cuda.CopyThroughHost.apply(tensor, device)  # type: ignore[no-any-return,no-untyped-call]
        tensor = tensor.cpu()
    return cuda.pin(tensor, device).to(device, non_blocking=_may_skip_wait(device))


def copy_into(target: Tensor, source: Tensor) -> None:
    if source.device != target.device and not peers.can_copy(source.device, target.device):
        source = to_device(source, target.device)
    target.copy_(source, _may_skip_wait(target.device))


@torch.no_grad()
def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy tensors within their devices, in as few kernels as their dtypes allow."""
    alike: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for target, source in zip(targets, sources, strict=True):
        own_targets, own_sources = alike[target.dtype]
        own_targets.append(target)
        own_sources.append(source)
    for dtype, (own_targets, own_sources) in alike.items():
        if dtype.to_real() in COMMON_DTYPES:
            compat.foreach_copy_(own_targets, own_sources)
        else:
            for target, source in zip(own_targets, own_sources, strict=True):
                target.copy_(source)


def sum_on(device: torch.device, addends: Sequence[Tensor]) -> Tensor | None:
    """A differentiable sum, which is sparse if all addends are. No addends give None."""
    dense_first = sorted(addends, key=lambda addend: addend.layout != torch.strided)
    return reduce(torch.add, (to_device(x, device) for x in dense_first)) if addends else None


def read(values: Sequence[Any], via: torch.device) -> list[Any]:
    """Bring values to the host with at most one wait, by joining them on `via` first.

    0-d tensors become Python numbers, and other tensors CPU tensors. Anything else passes through.
    """
    results = list(values)
    by_device: dict[torch.device, list[int]] = {}
    for index, value in enumerate(values):
        if isinstance(value, Tensor) and not value.is_cpu:
            by_device.setdefault(value.device, []).append(index)
    if by_device:
        # As bytes, tensors of any dtypes join without losing a digit.
        parts = [[as_bytes(values[index]) for index in own] for own in by_device.values()]
        sent = [own if own[0].device == via else [to_device(torch.cat(own), via)] for own in parts]
        joined = torch.cat([part for own in sent for part in own]).cpu()
        order = [index for own in by_device.values() for index in own]
        chunks = joined.split([len(part) for own in parts for part in own])
        for index, chunk in zip(order, chunks, strict=True):
            results[index] = chunk.clone().view(values[index].dtype).view(values[index].shape)
    return [x.item() if isinstance(x, Tensor) and x.ndim == 0 else x for x in results]


def read_lists(lists: Sequence[Sequence[Any]], via: torch.device) -> list[list[Any]]:
    """As `read`, for several lists at once."""
    values = iter(read(list(chain.from_iterable(lists)), via))
    return [list(islice(values, len(each))) for each in lists]


def as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().resolve_conj().resolve_neg().flatten()
    if flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)


def _may_skip_wait(destination: torch.device) -> bool:
    """Only on CUDA does torch keep a copy's source alive, and its readers in order, until it ends.

    On Apple's MPS the source could be freed first, and the host would read its own copy too early.
    """
    return destination.type == "cuda"
