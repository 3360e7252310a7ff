"""Optimizers that wrap others, as SAM does, and whose state dict may lack the inner state."""

from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer


def inner_optimizers(optimizer: object) -> dict[str, Optimizer]:
    """The optimizers that this optimizer wraps, by the name of their attribute."""
    attributes = getattr(optimizer, "__dict__", {}).items()
    return {name: x for name, x in attributes if isinstance(x, Optimizer) and x is not optimizer}


def with_inner(optimizers: Sequence[Optimizer]) -> list[Optimizer]:
    """Each optimizer, followed by those that it wraps."""
    return [x for each in optimizers for x in (each, *inner_optimizers(each).values())]


def inner_state_of(optimizer: object) -> dict[str, Any]:
    return {name: x.state_dict() for name, x in inner_optimizers(optimizer).items()}


def load(optimizer: Optimizer, state: dict[str, Any], inner_state: dict[str, Any]) -> None:
    """Loading gives an optimizer new parameter groups. Those that were shared stay shared."""
    inner = inner_optimizers(optimizer)
    sharing = [x for x in inner.values() if x.param_groups[0] is optimizer.param_groups[0]]
    for name in inner.keys() & inner_state.keys():
        inner[name].load_state_dict(inner_state[name])
    optimizer.load_state_dict(state)
    for each in sharing:
        each.param_groups = optimizer.param_groups
