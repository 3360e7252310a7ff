"""Stepping an optimizer that computes the loss again by itself, as LBFGS and SAM do."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dpengine.parallel.batch.move import cloned
from dpengine.parallel.device.flat import can_flatten
from dpengine.parallel.replica.rollback import Rollback
from dpengine.parallel.replica.writes import fingerprint


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


class Closure:
    """Each call leaves the whole step's gradient on the weights, and returns its loss.

    The gradient at the present weights exists already, because SAM expects it. LBFGS starts by
    asking for that same gradient, so it is handed over, and not computed twice. Forward then runs
    exactly as often as in a plain loop, which matters for state such as BatchNorm's.
    """

    def __init__(
        self, weights: Sequence[Tensor], loss: float, compute: Callable[[], float]
    ) -> None:
        self._weights, self._loss, self._compute = weights, loss, compute
        self._grads = [weight.grad for weight in weights]
        tensors = self._tensors()
        is_plain = all(can_flatten(x) and x.device == tensors[0].device for x in tensors)
        self._fingerprint = fingerprint(tensors) if is_plain else None

    def __call__(self) -> Tensor:
        is_known = self._is_unchanged()
        grads, self._grads, self._fingerprint = self._grads, [], None
        if is_known:
            for weight, grad in zip(self._weights, grads, strict=True):
                weight.grad = grad
        else:
            del grads
            with torch.enable_grad():
                self._loss = self._compute()
        return torch.tensor(self._loss, dtype=torch.float64, device="cpu")

    def _is_unchanged(self) -> bool:
        before = self._fingerprint
        return before is not None and torch.equal(before, fingerprint(self._tensors()))

    def _tensors(self) -> list[Tensor]:
        return [*self._weights, *(grad for grad in self._grads if grad is not None)]


@contextmanager
def undone_on_error(optimizer: Optimizer, weights: Sequence[Tensor]) -> Iterator[None]:
    """When a closure fails, the optimizer has already moved the weights and changed its state."""
    rollback, state = Rollback(weights), getattr(optimizer, "state", {})
    saved: dict[Any, Any] = {key: cloned(value) for key, value in state.items()}
    try:
        yield
    except BaseException:
        rollback.restore()
        state.clear()
        state.update(saved)
        raise
