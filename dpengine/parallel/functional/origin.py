"""What `parallel_apply` remembers of a model, whose replicas are new at every step."""

import weakref
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import nn

from dpengine.parallel.collectives.schedule import Precedence
from dpengine.parallel.replica.divergence import Divergence
from dpengine.parallel.replica.introspection import REFERENCES, parts
from dpengine.parallel.threads.serial import ObservedBehavior


class Origin:
    def __init__(self) -> None:
        self.behavior: dict[object, ObservedBehavior] = defaultdict(ObservedBehavior)
        self.hazard: str | None = None
        self.precedence: Precedence = set()
        self.calls = 0
        """Of `DataParallel`."""
        self.divergence = Divergence()
        self.reported: set[str] = set()
        self.writes_weights = False
        """Whether forward has been seen to write any, so that replicas must not share them."""


_origins: weakref.WeakKeyDictionary[nn.Module, Origin] = weakref.WeakKeyDictionary()


def origin_of(module: nn.Module) -> Origin:
    """The `Origin` that a module and all its replicas share."""
    return _origins.get(module) or _origins.setdefault(module, Origin())


def set_origin(modules: Iterable[nn.Module], origin: Origin) -> None:
    _origins.update(dict.fromkeys(modules, origin))


def module_of(job: "partial[Any]") -> nn.Module | None:
    """The module that a call runs: its function, that function's own, or an argument."""
    pending, seen = [job], set()
    for value in pending:
        if isinstance(value, nn.Module):
            return value
        if isinstance(value, REFERENCES) and id(value) not in seen:
            seen.add(id(value))
            pending += parts(value)
    return None
