"""All that is specific to CUDA: pinned memory, and torch's coalesced collectives.

The collectives use NCCL where torch can. They need distinct GPUs and can deadlock when several
threads issue them, so only the controlling thread calls them.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.cuda import comm

DEVICE_TYPE = "cuda"

# The collectives return new tensors. Working in buckets bounds that extra memory.
BUCKET_BYTES = 32 * 2**20

Rows = Sequence[Sequence[Tensor]]
"""Matching lists of dense tensors, one list per GPU."""


def pin(tensor: Tensor, destination: torch.device) -> Tensor:
    """Page-lock a host tensor that is bound for a GPU, so that its copy doesn't block."""
    if destination.type == DEVICE_TYPE and tensor.is_cpu and tensor.layout == torch.strided:
        # Pinning keeps strides, and an expanded tensor's can't be written to.
        return (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()
    return tensor


def can_coalesce(tensors: Sequence[Tensor]) -> bool:
    """Whether the collectives take these counterparts of one tensor."""
    return all(
        tensor.device.type == DEVICE_TYPE and tensor.layout == torch.strided and tensor.numel()
        for tensor in tensors
    )


def broadcast(rows: Rows) -> None:
    """Copy the first row into the others."""
    indices = [row[0].device.index for row in rows]
    for bucket in _buckets(rows):
        received = comm.broadcast_coalesced(bucket[0], indices, BUCKET_BYTES)
        for targets, values in zip(bucket[1:], received[1:], strict=True):
            torch._foreach_copy_(targets, values)


def reduce(rows: Rows) -> None:
    """Sum the rows into the first."""
    destination = rows[0][0].device.index
    for bucket in _buckets(rows):
        sums = comm.reduce_add_coalesced(bucket, destination, BUCKET_BYTES)
        # The sums are contiguous; copying keeps each target's own layout, such as channels_last.
        torch._foreach_copy_(bucket[0], sums)


def _buckets(rows: Rows) -> Iterator[list[list[Tensor]]]:
    start = size = 0
    for stop, tensor in enumerate(rows[0], start=1):
        size += tensor.nbytes
        if size >= BUCKET_BYTES or stop == len(rows[0]):
            yield [[_as_real(tensor) for tensor in row[start:stop]] for row in rows]
            start, size = stop, 0


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
