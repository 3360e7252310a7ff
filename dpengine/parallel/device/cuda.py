"""All that is specific to CUDA: pinned memory, and torch's coalesced collectives.

The collectives use NCCL where torch can. They need distinct GPUs and can deadlock when several
threads issue them, so only the controlling thread calls them.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.cuda import comm, nccl

# Those that both NCCL and torch's `_foreach` kernels take.
COMMON_DTYPES = {torch.float64, torch.float32, torch.float16, torch.bfloat16}
COMMON_DTYPES |= {torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool}

# The collectives return new tensors. Working in buckets bounds that extra memory.
BUCKET_BYTES = 32 * 2**20

Rows = Sequence[Sequence[Tensor]]
"""Matching lists of dense tensors, one list per GPU."""


def pin(tensor: Tensor, destination: torch.device) -> Tensor:
    """Page-lock a host tensor that is bound for a GPU, so that its copy doesn't block."""
    if destination.type != "cuda" or not tensor.is_cpu or tensor.layout != torch.strided:
        return tensor
    with torch.cuda.device(destination):  # pinning opens the current GPU
        # It also keeps strides, and an expanded tensor's can't be written to.
        return (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()


def peer_copy_would_open_a_gpu() -> bool:
    """At its first copy from one GPU to another, torch makes events on every GPU that it sees."""
    is_open = torch._C._cuda_hasPrimaryContext  # type: ignore[attr-defined]
    return not all(map(is_open, range(torch.cuda.device_count())))


class CopyThroughHost(torch.autograd.Function):
    """A copy from one GPU to another by way of pinned memory, for which the host doesn't wait."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, destination: torch.device) -> Tensor:
        ctx.source = tensor.device
        with torch.cuda.device(tensor.device):
            staged = tensor.resolve_conj().resolve_neg().to("cpu", non_blocking=True)
            torch.cuda.current_stream(destination).wait_stream(torch.cuda.current_stream())
            return staged.to(destination, non_blocking=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return CopyThroughHost.apply(grad, ctx.source), None  # type: ignore[no-untyped-call]


def has_nccl(tensors: Sequence[Tensor]) -> bool:
    return torch.distributed.is_nccl_available() and bool(nccl.is_available(tensors))


@contextmanager
def handed_over(tensors: Sequence[Tensor], streams: AbstractContextManager[None]) -> Iterator[None]:
    """Enter other `streams`, and let them use tensors that are ready on the current one."""
    on_gpus = [x for x in tensors if x.is_cuda]
    ready = torch.cuda.current_stream() if on_gpus else None
    with streams:
        current = {x.device: torch.cuda.current_stream(x.device) for x in on_gpus}
        for stream in current.values():
            if ready is not None and stream != ready:
                stream.wait_stream(ready)
        for tensor in on_gpus:
            tensor.record_stream(current[tensor.device])
        yield


def can_coalesce(tensors: Sequence[Tensor]) -> bool:
    """Whether the collectives take these counterparts of one tensor."""
    return all(
        x.is_cuda
        and x.layout == torch.strided
        and x.numel()
        and (x.dtype.to_real() in COMMON_DTYPES and not x.is_conj())
        for x in tensors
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
