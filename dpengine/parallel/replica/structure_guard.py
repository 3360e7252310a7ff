"""Noticing cheaply that a module tree has been changed."""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import chain, islice, starmap
from operator import attrgetter, is_
from typing import Any

from torch import Tensor
from torch.jit import ScriptModule

from dpengine.parallel.replica import scripted
from dpengine.parallel.replica.introspection import COLLECTIONS, is_record, slot_value, slots

_describe = attrgetter("requires_grad", "shape", "dtype", "device")


class StructureGuard:
    """Which objects some containers and instances hold, and what kind each tensor is.

    Tensor values are not watched: version counters miss `.data` edits and fused optimizers, so
    values are copied every step regardless.
    """

    def __init__(self, objects: Iterable[Any]) -> None:
        self._tensors: list[Tensor] = []
        self._containers: list[Any] = []
        self._slots: list[tuple[Any, Any]] = []
        self._scripts: list[ScriptModule] = []
        for value in objects:
            cls: type = type(value)
            if isinstance(value, Tensor):
                self._tensors.append(value)
            elif isinstance(value, ScriptModule):
                self._scripts.append(value)
            elif isinstance(value, COLLECTIONS):
                self._containers.append(value)
            elif is_record(cls):
                self._containers.append(getattr(value, "__dict__", {}))
                self._slots += [(slot, value) for slot in slots(cls)]
        # Most are empty hook tables, for which the length says it all.
        self._filled = [container for container in self._containers if container]
        self._empty = [container for container in self._containers if not container]
        self._values = [_values(each) for each in self._filled if isinstance(each, dict)]
        self._lengths = list(map(len, self._filled))
        self._descriptions = list(map(_describe, self._tensors))
        self._contents = list(self._read_contents())
        self._script_contents = self._read_scripts()

    def is_current(self) -> bool:
        return (
            not any(self._empty)
            and self._lengths == list(map(len, self._filled))
            and all(map(is_, self._contents, self._read_contents()))
            and self._descriptions == list(map(_describe, self._tensors))
            and (not self._scripts or self._script_contents == self._read_scripts())
        )

    def restore(self, tensors_only: bool) -> None:
        """Put back into the containers what they held, or just the tensors that dicts held."""
        contents = iter(self._contents)
        for container in [] if tensors_only else self._empty:
            container.clear()
        lengths = zip(self._filled, self._lengths, strict=True)
        held = [(container, list(islice(contents, length))) for container, length in lengths]
        for container, items in held:
            if isinstance(container, dict):
                entries = dict(zip(items, islice(contents, len(items)), strict=True))
                if tensors_only:
                    entries = {key: x for key, x in entries.items() if isinstance(x, Tensor)}
                else:
                    container.clear()
                container.update(entries)
            elif not tensors_only:
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(items)

    def _read_scripts(self) -> list[Any]:
        # Their settings are new Python objects at every reading.
        values = chain.from_iterable(map(scripted.contents, self._scripts))
        return [(id(x), _describe(x)) if isinstance(x, Tensor) else x for x in values]

    def _read_contents(self) -> Iterable[Any]:
        return chain(
            chain.from_iterable(self._filled),
            chain.from_iterable(self._values),
            starmap(slot_value, self._slots),
        )


def _values(table: dict[Any, Any]) -> Iterable[Any]:
    """A live view, in the order of the keys, whatever a subclass makes of `values`."""
    return OrderedDict.values(table) if isinstance(table, OrderedDict) else dict.values(table)
