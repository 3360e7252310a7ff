"""The sparse convolution itself: gather, multiply and add up, with its own backward."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dpengine.sparse.kernel_map import KernelMap


def convolve(features: Tensor, kernel: Tensor, pairs: KernelMap) -> Tensor:
    """out[u] = sum over offsets k of features[u + offset k] @ kernel[k]. Follows autocast."""
    kind = features.device.type
    if torch.is_autocast_enabled(kind) and features.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(kind)
        features, kernel = features.to(dtype), kernel.to(dtype)
    output: Tensor = _Convolution.apply(features, kernel, pairs)
    return output


class _Convolution(torch.autograd.Function):
    """Keeps only its input for backward. Autograd would keep a gathered copy for every offset."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, kernel: Tensor, pairs: KernelMap) -> Tensor:
        ctx.save_for_backward(features, kernel)
        ctx.pairs = pairs
        return _spread(features, kernel, pairs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        features, kernel = ctx.saved_tensors
        pairs: KernelMap = ctx.pairs
        grad = grad.contiguous()
        grad_features = grad_kernel = None
        if ctx.needs_input_grad[0]:
            grad_features = _spread(grad, kernel.transpose(1, 2), pairs.reversed())
        if ctx.needs_input_grad[1]:
            grad_kernel = kernel.new_zeros(kernel.shape)
            rows = zip(pairs.inputs.by_offset, pairs.outputs.by_offset, grad_kernel, strict=True)
            for sources, targets, out in rows:
                if len(sources):
                    gathered = features.index_select(0, sources)
                    torch.mm(gathered.T, grad.index_select(0, targets), out=out)
            if pairs.centre is not None:
                torch.mm(features.T, grad, out=grad_kernel[pairs.centre])
        return grad_features, grad_kernel, None


def _spread(features: Tensor, kernel: Tensor, pairs: KernelMap) -> Tensor:
    products = features.new_empty(sum(pairs.counts), kernel.shape[2])
    rows = zip(pairs.inputs.by_offset, kernel, products.split(pairs.counts), strict=True)
    for sources, weight, out in rows:
        if len(sources):
            torch.mm(features.index_select(0, sources), weight, out=out)
    output = pairs.outputs.add_up(products)
    if pairs.centre is not None:
        output.addmm_(features, kernel[pairs.centre])
    return output
