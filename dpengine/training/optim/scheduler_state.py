"""Saving and loading a scheduler that holds other schedulers, as a warm-up often does.

Its own state dict would hold those whole, and once loaded they would step a copy of the optimizer.
"""

from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from dpengine.parallel.batch.containers import entries, map_leaves, rebuild

_INNER = "inner scheduler"


def state_of(scheduler: LRScheduler) -> Any:
    def packed(value: Any) -> Any:
        if isinstance(value, LRScheduler):
            return {_INNER: state_of(value)}
        return {_INNER: None} if isinstance(value, Optimizer) else value

    return map_leaves(packed, scheduler.state_dict())


def load(scheduler: LRScheduler, state: Any) -> None:
    scheduler.load_state_dict(_unpacked(state, scheduler.state_dict()))


def _unpacked(saved: Any, own: Any) -> Any:
    """`own` is what the scheduler now has in that place. Older files hold the objects whole."""
    if isinstance(own, LRScheduler):
        load(own, saved.state_dict() if isinstance(saved, LRScheduler) else saved[_INNER])
    if isinstance(own, LRScheduler | Optimizer):
        return own
    if (contents := entries(saved)) is None or (ours := entries(own)) is None:
        return saved
    return rebuild(saved, {key: _unpacked(x, ours.get(key)) for key, x in contents.items()})
