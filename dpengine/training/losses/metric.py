"""`Metric`: scores from objects with `update`, `compute` and `reset`, such as torchmetrics'."""

from contextlib import ExitStack
from itertools import chain
from typing import Any

from torch import nn

from dpengine.errors import UsageError
from dpengine.parallel.batch.move import cloned, detached, move
from dpengine.parallel.device.resolve import CPU
from dpengine.parallel.world import World
from dpengine.training.losses.deferred import Deferred
from dpengine.training.losses.quantity import Quantity, Term

_Update = tuple[str, tuple[Any, ...], dict[str, Any]]
_IS_DISTRIBUTED = "distributed_available_fn"


class Metric(Quantity):
    """Reports a score from a metric object, such as one from torchmetrics.

    Return it from a step function under a name of its own, in place of calling
    `metric.update(*args, **kwargs)`. The Engine makes that call on its own thread, for one batch
    after another. The score is `metric.compute()` over one training step, or over a whole
    evaluation. A `Metric` cannot be scaled or added to other terms.

    Args:
        metric: An object with the methods `update`, `compute` and `reset`.
        *args: The positional arguments for `update`. They are detached, and moved to the metric's
            `device`, or to the CPU if it has none.
        **kwargs: The keyword arguments for `update`, which are treated in the same way.

    Raises:
        UsageError: If `metric` lacks one of the three methods.
    """

    def __init__(self, metric: Any, /, *args: Any, **kwargs: Any) -> None:
        if not all(
            callable(getattr(metric, name, None)) for name in ("update", "compute", "reset")
        ):
            raise UsageError(
                f"Metric takes an object with update, compute and reset, not {metric!r}."
            )
        super().__init__([Term("Metric", Deferred(metric, *detached((args, kwargs))))])


class Metrics:
    """The metrics of one step or evaluation. The first object under a name gets all its updates."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._objects: dict[str, Any] = {}
        self._fresh: list[_Update] = []
        self._waiting: list[_Update] = []
        """From other processes, for an object that no batch here has named yet."""

    def add(self, name: str, update: Deferred) -> None:
        if name not in self._objects:
            self._objects[name] = update.function
            update.function.reset()  # type: ignore[attr-defined]
        self._fresh.append((name, update.args, update.kwargs))

    def update(self) -> None:
        """Call each metric's `update` with the arguments from every process."""
        updates = chain(self._waiting, *self._world.exchange("updating metrics", self._fresh))
        self._fresh, self._waiting = [], []
        for name, args, kwargs in updates:
            if (metric := self._objects.get(name)) is None:
                self._waiting.append((name, args, kwargs))
            else:
                args, kwargs = move((args, kwargs), getattr(metric, "device", CPU))
                metric.update(*args, **kwargs)

    def results(self) -> dict[str, Any]:
        self.update()
        results = {name: cloned(move(self._compute(x), CPU)) for name, x in self._objects.items()}
        for metric in self._objects.values():
            metric.reset()
        return results

    def _compute(self, metric: Any) -> Any:
        """Turn off torchmetrics' own gathering, because each process already has every update."""
        parts = metric.modules() if self._world.size > 1 and isinstance(metric, nn.Module) else []
        with ExitStack() as stack:
            for part in parts:
                if own := vars(part).get(_IS_DISTRIBUTED):
                    stack.callback(setattr, part, _IS_DISTRIBUTED, own)
                    setattr(part, _IS_DISTRIBUTED, lambda: False)
            return metric.compute()
