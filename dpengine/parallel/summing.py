"""Adding up the gradients that replicas have each computed alone."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from dpengine.parallel.transfer import reduce

Gradients = list[list[Tensor]]


@contextmanager
def summing(trainable: Sequence[Sequence[Tensor]], scale: float = 1) -> Iterator[Gradients]:
    """Given each replica's counterparts of the same tensors: on leaving, the first has the sums.

    They are divided by the loss's `scale` before any hook sees them.
    What it yields is then filled with the other replicas' own gradients.
    """
    shares: Gradients = []
    try:
        with _hooks_suspended(trainable[0]) as hooked:
            yield shares
        shares += map(gradients_of, trainable[1:])
        _reduce(trainable, hooked, scale)
    finally:
        for row in trainable[1:]:
            for tensor in row:
                tensor.grad = None


def gradients_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]


def separate(tensors: Sequence[Tensor]) -> None:
    """Autograd may give two weights views of one gradient, which would be added to twice."""
    seen = set()
    for tensor in tensors:
        if tensor.is_leaf and (grad := tensor.grad) is not None and not grad.is_sparse:
            if (storage := grad.untyped_storage()._cdata) in seen:
                tensor.grad = grad.clone()
            seen.add(storage)


def _reduce(trainable: Sequence[Sequence[Tensor]], hooked: set[int], scale: float) -> None:
    originals = trainable[0]
    addends = [
        [tensor.grad for tensor in counterparts if tensor.is_leaf]
        for counterparts in zip(*trainable, strict=True)
    ]
    sums = reduce(addends, [tensor.device for tensor in originals])
    if scale != 1 and (present := [total for total in sums if total is not None]):
        torch._foreach_div_(present, scale)
    through_autograd = []
    for tensor, total in zip(originals, sums, strict=True):
        if tensor.is_leaf and id(tensor) not in hooked:
            tensor.grad = total
        elif total is not None:
            through_autograd.append((tensor, total))
            if tensor.is_leaf:
                tensor.grad = None
    # Hooks run once, on the sum, and a stored view of a weight passes its gradient on.
    if through_autograd:
        tensors, grads = zip(*through_autograd, strict=True)
        torch.autograd.backward(tensors, grads, retain_graph=True)


@contextmanager
def _hooks_suspended(tensors: Sequence[Tensor]) -> Iterator[set[int]]:
    """Keep the tensors' gradient hooks from seeing one shard's gradient; yield whose they are."""
    suspended = [
        (id(tensor), table, dict(table))
        for tensor in tensors
        for table in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)
        if table and tensor.is_leaf
    ]
    for _, table, _ in suspended:
        table.clear()
    try:
        yield {key for key, _, _ in suspended}
    finally:
        for _, table, hooks in suspended:
            table.update(hooks)
