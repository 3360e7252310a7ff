"""Merging reported values over replicas and batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpengine.errors import UsageError
from dpengine.parallel.device.transfer import read
from dpengine.parallel.world import World
from dpengine.training.losses.metric import Metrics
from dpengine.training.losses.quantity import checked_count, require_same_terms
from dpengine.training.losses.report import Report


@dataclass
class _Total:
    """One term of one reported value, summed so far."""

    name: str
    kind: str
    weighted: Any = 0
    count: float = 0

    def add(self, value: Any, count: float) -> None:
        if not checked_count(count):
            return
        if isinstance(value, Tensor):  # a long sum outgrows the precision of its parts
            value = value.double() if value.is_floating_point() else value.long()
        self.add_weighted(value if self.kind == "Sum" else value * count, count)

    def add_weighted(self, value: Any, count: float) -> None:
        if not count:
            return
        if self.count and np.shape(value) != np.shape(self.weighted):
            raise UsageError(
                f"{self.name!r} has shape {tuple(np.shape(self.weighted))} for one batch and "
                f"{tuple(np.shape(value))} for another. Give it the same shape every time."
            )
        self.weighted = self.weighted + value
        self.count += count

    def result(self) -> Any:
        return self.weighted if self.kind == "Sum" else self.weighted / self.count


class Meters:
    """Running totals by name. Values stay on their devices until `flush` or `receive`."""

    def __init__(self, device: torch.device, world: World) -> None:
        self._device, self._world = device, world
        self._totals: dict[str, list[_Total]] = {}
        self._finishes: dict[str, Callable[[Any], Any] | None] = {}
        self._unread_totals: list[_Total] = []
        self._unread: list[Any] = []
        self.metrics = Metrics(world)
        self._has_metrics = False
        self._everyones: Callable[[], list[Any]] | None = None

    def add(self, report: Report) -> None:
        for name, quantity in report.items():
            if quantity.terms[0].kind == "Metric":
                self._has_metrics = True
                self.metrics.add(name, quantity.terms[0].value)
                continue
            if name not in self._totals:
                self._totals[name] = [_Total(name, term.kind) for term in quantity.terms]
                self._finishes[name] = quantity.finish
            totals = self._totals[name]
            require_same_terms(name, [total.kind for total in totals], quantity.terms)
            self._unread_totals += totals
            for _, value, count in quantity.terms:
                self._unread += [value.detach() if isinstance(value, Tensor) else value, count]

    def unread(self) -> list[Any]:
        """The values and counts that have been added, and may still be on their devices."""
        return self._unread

    def receive(self, numbers: Sequence[Any]) -> None:
        """Add up `unread()`, now that it is on the host."""
        for total, value, count in zip(
            self._unread_totals, numbers[::2], numbers[1::2], strict=True
        ):
            total.add(value, count)
        self._unread_totals, self._unread = [], []

    def flush(self) -> None:
        self.receive(read(self._unread, self._device))

    def share(self) -> None:
        """Post the totals to other processes with the next message. Call it after all `add`s."""
        if self._world.size > 1 and not self._everyones:
            self.flush()
            finished = [name for name, finish in self._finishes.items() if finish]
            own = (self._totals, finished, self._has_metrics)
            self._everyones = self._world.post("merging values", own)

    def results(self) -> dict[str, Any]:
        """Python numbers, or CPU tensors where not scalar. What counted nothing is left out."""
        merged, finished = self._totals, set[str]()
        self.share()
        if self._everyones:
            merged, finished = self._merge_processes(self._everyones())
        results: dict[str, Any] = {}
        for name, totals in merged.items():
            finish = self._finishes.get(name)
            parts = [total.result() for total in totals if total.count]
            if parts and (finish or name not in finished):
                results.update(_flatten(name, finish(sum(parts)) if finish else sum(parts)))
        return self._completed(results) if finished else results

    def scores(self) -> dict[str, Any]:
        """What the metrics make of their updates."""
        if not self._has_metrics:
            return {}
        named = self.metrics.results().items()
        return self._completed(dict(x for name, score in named for x in _flatten(name, score)))

    def _merge_processes(self, everyones: list[Any]) -> tuple[dict[str, list[_Total]], set[str]]:
        """The totals of all, and the names that have a `finish`."""
        merged: dict[str, list[_Total]] = {}
        finished: set[str] = set()
        for theirs, names, has_metrics in everyones:
            finished.update(names)
            self._has_metrics |= has_metrics
            for name, totals in theirs.items():
                sums = merged.setdefault(name, [_Total(name, total.kind) for total in totals])
                require_same_terms(name, [total.kind for total in sums], totals)
                for into, total in zip(sums, totals, strict=True):
                    into.add_weighted(total.weighted, total.count)
        return merged, finished

    def _completed(self, results: dict[str, Any]) -> dict[str, Any]:
        """A process that had no batch lacks the functions and metrics that make scores."""
        everyones = self._world.exchange("sharing scores", results)
        return {name: value for theirs in reversed(everyones) for name, value in theirs.items()}


def _flatten(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, float):
        yield name, float(value)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flatten(f"{name}/{key}", item)
    elif isinstance(value, Tensor | np.ndarray | np.generic) and value.ndim == 0:
        yield name, value.item()
    else:
        yield name, value
