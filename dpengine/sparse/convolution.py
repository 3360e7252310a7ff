"""The sparse convolution itself: gather, multiply and add up, with its own backward."""

import threading
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dpengine.sparse.kernel_map import KernelMap

_this_thread = threading.local()


def convolve(features: Tensor, kernel: Tensor, pairs: KernelMap) -> Tensor:
    """out[u] = sum over offsets k of features[u + offset k] @ kernel[k]. Follows autocast."""
    kind = features.device.type
    if torch.is_autocast_enabled(kind) and features.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(kind)
        features, kernel = features.to(dtype), kernel.to(dtype)
    output: Tensor = _Convolution.apply(features, kernel, pairs)  # type: ignore[no-untyped-call]
    return output


def _scratch(like: Tensor, rows: int, columns: int) -> Tensor:
    """Room for products, until the next call. On the CPU, each thread keeps its own.

    Blocks this large come fresh from the system, page by page, under a lock that threads share.
    """
    if not like.is_cpu:
        return like.new_empty(rows, columns)
    size = rows * columns * like.itemsize
    if len(getattr(_this_thread, "memory", ())) <= size:
        with torch.inference_mode(False):
            _this_thread.memory = like.new_empty(size + size // 4 + 1, dtype=torch.uint8)
    memory: Tensor = _this_thread.memory
    return memory[:size].view(like.dtype).view(rows, columns)


class _Convolution(torch.autograd.Function):
    """Keeps only its input for backward. Autograd would keep a gathered copy for every offset."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, kernel: Tensor, pairs: KernelMap) -> Tensor:
        ctx.save_for_backward(features, kernel)
        ctx.set_materialize_grads(False)
        ctx.pairs = pairs
        products = _scratch(features, sum(pairs.counts), kernel.shape[2])
        for offset, sources, _, span in pairs.by_offset():
            torch.mm(features.index_select(0, sources), kernel[offset], out=products[span])
        output = pairs.outputs.add_up(products)
        return output if pairs.centre is None else output.addmm_(features, kernel[pairs.centre])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, Tensor | None, None]:
        if grad is None:  # zeros would let weight decay move a layer that nothing used
            return None, None, None
        features, kernel = ctx.saved_tensors
        pairs: KernelMap = ctx.pairs
        grad = grad.contiguous()
        wants_features, wants_kernel, _ = ctx.needs_input_grad
        products = _scratch(grad, sum(pairs.counts), kernel.shape[1]) if wants_features else None
        grad_kernel = kernel.new_zeros(kernel.shape) if wants_kernel else None
        for offset, sources, targets, span in pairs.by_offset():
            gathered = grad.index_select(0, targets)
            if products is not None:
                torch.mm(gathered, kernel[offset].T, out=products[span])
            if grad_kernel is not None:
                torch.mm(features.index_select(0, sources).T, gathered, out=grad_kernel[offset])
        grad_features = None if products is None else pairs.inputs.add_up(products)
        if pairs.centre is not None:
            if grad_features is not None:
                grad_features.addmm_(grad, kernel[pairs.centre].T)
            if grad_kernel is not None:
                torch.mm(features.T, grad, out=grad_kernel[pairs.centre])
        return grad_features, grad_kernel, None
