"""`Metric`: scores from objects with `update`, `compute` and `reset`, such as torchmetrics'."""

from typing import Any

from dpengine.errors import UsageError
from dpengine.parallel.devices import CPU
from dpengine.parallel.move import cloned, detached, move
from dpengine.training.deferred import Deferred
from dpengine.training.quantity import Quantity, Term


class Metric(Quantity):
    """Report this from a step in place of calling `metric.update(*args, **kwargs)`.

    The Engine makes that call on its own thread, batch by batch, with the arguments on the metric's
    device. The score is `compute()` over a training step, or over a whole evaluation.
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
    """The metrics of one tally. The first object reported under a name gets all of its updates."""

    def __init__(self) -> None:
        self._objects: dict[str, Any] = {}
        self._waiting: list[tuple[str, Deferred]] = []

    def __bool__(self) -> bool:
        return bool(self._objects or self._waiting)

    def add(self, name: str, update: Deferred) -> None:
        self._waiting.append((name, update))

    def update(self) -> None:
        waiting, self._waiting = self._waiting, []
        for name, update in waiting:
            if name not in self._objects:
                self._objects[name] = update.function
                self._objects[name].reset()
            metric = self._objects[name]
            args, kwargs = move((update.args, update.kwargs), getattr(metric, "device", CPU))
            metric.update(*args, **kwargs)

    def results(self) -> dict[str, Any]:
        self.update()
        results = {name: cloned(move(x.compute(), CPU)) for name, x in self._objects.items()}
        for metric in self._objects.values():
            metric.reset()
        return results
