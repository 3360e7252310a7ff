"""What only CUDA needs: pinned memory, copies through the host, and hand-overs of streams."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from dpengine import _torch_compat as compat


def pin(tensor: Tensor, destination: torch.device) -> Tensor:
    """Page-lock a host tensor that is bound for a GPU, so that its copy doesn't block."""
    if destination.type != "cuda" or not tensor.is_cpu or tensor.layout != torch.strided:
        return tensor
    with torch.cuda.device(destination):  # pinning opens the current GPU
        # It also keeps strides, and an expanded tensor's can't be written to.
        return (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()


def peer_copy_would_open_a_gpu() -> bool:
    """Whether a GPU is still unused. torch's first peer copy makes a context on every GPU."""
    return not all(map(compat.has_cuda_context, range(torch.cuda.device_count())))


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
        copy = CopyThroughHost.apply(grad, ctx.source)  # type: ignore[no-untyped-call]
        # Autograd makes the next node wait only for this node's stream, which is on `grad`'s GPU.
        torch.cuda.current_stream(grad.device).wait_stream(torch.cuda.current_stream(ctx.source))
        return copy, None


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
