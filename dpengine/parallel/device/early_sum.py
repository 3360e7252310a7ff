"""Summing CPU replicas' large gradients during backward, each as soon as all have it.

Their memory then serves the next layer. Freed all at once, it would go back to the system, and
getting it again page by page takes as long as computing the gradients.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

LEAST_BYTES = 2**20


def is_worth_summing_early(counterparts: Sequence[Tensor]) -> bool:
    first = counterparts[0]
    is_large = first.layout == torch.strided and first.nbytes >= LEAST_BYTES
    return is_large and first.requires_grad and all(x.is_cpu for x in counterparts)


class EarlySum:
    def __init__(self, columns: Sequence[Sequence[Tensor]]) -> None:
        self._columns = columns
        self._lock = threading.Lock()
        self._memory: dict[int, Tensor] = {}
        """Where each weight's sum was last written."""

    def __bool__(self) -> bool:
        return bool(self._columns)

    @contextmanager
    def during_backward(self, replicas: int) -> Iterator[None]:
        """Around a step's last backward, on the first so many `replicas`."""
        arrived: list[dict[int, Tensor | None]] = [{} for _ in self._columns]
        handles = [
            weight.register_post_accumulate_grad_hook(
                partial(self._arrive, arrived[place], replicas, place, replica)
            )
            for place, column in enumerate(self._columns)
            for replica, weight in enumerate(column[:replicas])
            if weight.requires_grad
        ]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()
        # The sums, and the gradients of weights that some replica didn't use.
        for column, grads in zip(self._columns, arrived, strict=True):
            for replica, grad in grads.items():
                if grad is not None:
                    # Until it is summed, it may share its storage with another weight's.
                    grad = grad if len(grads) == replicas else grad.clone()
                    later = column[replica].grad
                    column[replica].grad = grad if later is None else grad.add_(later)
            grads.clear()

    def _arrive(
        self, grads: dict[int, Tensor | None], replicas: int, place: int, replica: int, x: Tensor
    ) -> None:
        # Reentrant checkpointing may bring more for the same weight, which then stays in `.grad`.
        if replica in grads or x.grad is None or x.grad.is_sparse:
            return
        with self._lock:
            grads[replica], x.grad = x.grad, None
            if len(grads) < replicas:
                return
        # In the replicas' order, whoever came last: the rounding must be repeatable.
        first, second, *rest = (grad for _, grad in sorted(grads.items()) if grad is not None)
        total = torch.add(first, second, out=self._room(place, first))
        for grad in rest:
            total.add_(grad)
        grads.update(dict.fromkeys(grads) | {0: total})

    def _room(self, place: int, like: Tensor) -> Tensor:
        """The last step's memory, unless someone has kept that step's gradient."""
        old = self._memory.get(place)
        if old is None or old.stride() != like.stride() or _is_shared(old):
            self._memory[place] = torch.empty_like(like)
        return self._memory[place].detach()


def _is_shared(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)  # these two hold it
