"""The autograd function of the sparse convolution, which gathers, multiplies and sums rows."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dpengine.sparse.kernel_map import KernelMap
from dpengine.sparse.kernels.choice import kernels_for
from dpengine.sparse.kernels.memory import empty
from dpengine.sparse.kernels.products import Results, all_at_once, result_width, run_by_run
from dpengine.sparse.kernels.route import BLOCK, Route
from dpengine.sparse.kernels.tables import TableMap

CPU_BYTES, DEVICE_BYTES = 2**24, 2**29
"""The memory that a layer works in, unless a single tile needs more."""
NARROW = 64 * 64
"""Up to matrices this large, a CPU copies them: that costs about as much as a loop over offsets,
and spares the interpreter lock."""


def convolve(features: Tensor, kernel: Tensor, pairs: KernelMap | TableMap) -> Tensor:
    """out[u] = sum over offsets k of features[u + offset k] @ kernel[k]. Follows autocast."""
    kind, dtype = features.device.type, kernel.dtype
    if torch.is_autocast_enabled(kind) and features.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(kind)
        features = features.to(dtype)
    output: Tensor = _Convolution.apply(features, kernel, pairs, dtype)  # type: ignore[no-untyped-call]
    return output


class _Convolution(torch.autograd.Function):
    """Keeps only its input for backward. Autograd would keep a gathered copy for every offset."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, kernel: Tensor, pairs: KernelMap | TableMap, dtype: torch.dtype
    ) -> Tensor | None:
        kernel = kernel.to(dtype)  # in here, so that a gradient summed in fp32 stays in it
        ctx.save_for_backward(features, kernel)
        ctx.set_materialize_grads(False)
        ctx.pairs = pairs
        if isinstance(pairs, TableMap):
            return kernels_for(features.device, dtype).multiply(pairs.forward, features, kernel)
        return _multiply(pairs, features.contiguous(), kernel, None)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:  # zeros would let weight decay move a layer that nothing used
            return None, None, None, None
        features, kernel = ctx.saved_tensors
        wants_features, wants_kernel, *_ = ctx.needs_input_grad
        if isinstance(ctx.pairs, TableMap):
            kernels, (forward, backward) = kernels_for(grad.device, grad.dtype), ctx.pairs
            for_features = kernels.multiply(backward, grad, kernel.mT) if wants_features else None
            for_kernel = kernels.outer(forward, features, grad) if wants_kernel else None
            return for_features, for_kernel, None, None
        grads = _multiply(
            ctx.pairs.reversed(),
            grad.contiguous(),
            kernel.mT if wants_features else None,
            features if wants_kernel else None,
        )
        return *grads, None, None


def _multiply(
    pairs: KernelMap, rows: Tensor, kernel: Tensor | None, partners: Tensor | None
) -> Results:
    """What `products` describes, a part of the targets at a time."""
    route, inner, width = pairs.forward, rows.shape[1], result_width(kernel, partners)
    is_wide = rows.is_cpu and inner * width > NARROW
    slot_size = inner + width + (0 if is_wide else inner * width // BLOCK)
    most_slots = (CPU_BYTES if rows.is_cpu else DEVICE_BYTES) // (slot_size * rows.itemsize)

    def multiply(span: slice, part: Route) -> Results:
        padded = None
        if partners is not None:
            padded = torch.cat([partners.new_zeros(1, width), partners[span]])
        sums, outer = (run_by_run if is_wide else all_at_once)(part, rows, kernel, padded)
        if pairs.centre is not None:
            if sums is not None and kernel is not None:
                sums.addmm_(rows[span], kernel[pairs.centre])
            if outer is not None and padded is not None:
                torch.mm(padded[1:].T, rows[span], out=outer[pairs.centre])
        return sums, outer

    if len(route.sources) <= most_slots:
        return multiply(slice(None), route)
    all_sums = None if kernel is None else empty(rows, len(route.row_starts), width)
    total = None
    for span, part in route.parts(most_slots):
        sums, outer = multiply(span, part)
        if all_sums is not None and sums is not None:
            all_sums[span] = sums
        if outer is not None:  # half precision would lose digits in a long sum
            precise = torch.promote_types(outer.dtype, torch.float32)
            total = outer.to(precise) if total is None else total.add_(outer)
    return all_sums, total
