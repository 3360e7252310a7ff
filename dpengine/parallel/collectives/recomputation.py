"""Giving activation checkpointing's second forward what the collectives gave the first.

It can't ask again, because the other replicas recompute at other times, or not at all.
"""

import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from dpengine import _torch_compat as compat
from dpengine.errors import UsageError
from dpengine.parallel.batch.containers import map_leaves
from dpengine.parallel.forward_override import forwards_replaced
from dpengine.parallel.threads.rendezvous import current_member

T = TypeVar("T")

_this_thread = threading.local()


def only_once(collective: Callable[[], T]) -> T:
    """Call it, unless a checkpoint is being recomputed: then repeat what it returned."""
    if (results := _results_to_repeat()) is not None:
        if (first := next(results, None)) is None:
            raise UsageError(
                "A checkpointed function calls more collectives when it is recomputed "
                "than it did in forward. It must do the same both times."
            )
        return cast(T, map_leaves(_copied, first))
    result = collective()
    if recomputations := _enclosing():
        kept = map_leaves(_kept, result)
        for each in recomputations:
            each.results.append(kept)
    return result


def is_recomputing() -> bool:
    return _results_to_repeat() is not None


def keep_for_recomputation(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Let the enclosing checkpoints recompute the module with this forward."""
    for each in _enclosing():
        each.forwards[module] = forward


class _Recomputation:
    """Stands in for the function by which a checkpoint recomputes its activations."""

    def __init__(self, recompute: Callable[..., None]) -> None:
        self._recompute = recompute
        self.results: list[Any] = []
        self.forwards: dict[nn.Module, Callable[..., Any]] = {}

    def __call__(self, *args: Any) -> None:
        outer = getattr(_this_thread, "repeating", None)
        _this_thread.repeating = current_member(), iter(self.results)
        try:
            with forwards_replaced(self.forwards.items()):
                self._recompute(*args)
        finally:
            _this_thread.repeating = outer


def _results_to_repeat() -> Iterator[Any] | None:
    member, results = getattr(_this_thread, "repeating", None) or (None, None)
    return results if member is current_member() else None  # or it repeats a whole parallel call


def _enclosing() -> list[_Recomputation]:
    return compat.wrap_checkpoint_recomputations(_Recomputation)


def _kept(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    return leaf.detach().clone().requires_grad_(leaf.requires_grad)


def _copied(leaf: Any) -> Any:
    """Copy a result. It keeps `requires_grad`, so that the same activations are saved."""
    return torch.clone(leaf) if isinstance(leaf, Tensor) else leaf
