"""A cheap check that a model's modules, attributes and tensor shapes are still the same."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from enum import Enum
from itertools import chain, filterfalse, islice, starmap
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor
from torch.jit import ScriptModule

from dpengine.parallel.replica import scripted
from dpengine.parallel.replica.introspection import (
    ATOMS,
    COLLECTIONS,
    is_record,
    slot_value,
    slots,
)

_describe = attrgetter("requires_grad", "shape", "dtype", "device")


class StructureGuard:
    """Remembers what some containers and instances hold, and what kind each tensor is.

    It doesn't watch the values of tensors. Version counters miss `.data` edits and fused
    optimizers, so values are copied at every step anyway.
    """

    def __init__(self, objects: Iterable[Any]) -> None:
        self._tensors: list[Tensor] = []
        self._containers: list[Any] = []
        self._owners: dict[int, Any] = {}  # by a container's id: itself, or whose `__dict__` it is
        self._slots: list[tuple[Any, Any]] = []
        self._scripts: list[ScriptModule] = []
        for value in objects:
            cls: type = type(value)
            if isinstance(value, Tensor):
                self._tensors.append(value)
            elif isinstance(value, ScriptModule):
                self._scripts.append(value)
            elif isinstance(value, COLLECTIONS):
                self._watch(value, value)
            elif is_record(cls):
                self._watch(getattr(value, "__dict__", {}), value)
                self._slots += [(slot, value) for slot in slots(cls)]
        self.save()

    def save(self) -> None:
        """Take the present state as the one to compare with."""
        # Most are empty hook tables, for which the length says it all.
        self._filled = list(filter(None, self._containers))
        self._empty = list(filterfalse(None, self._containers))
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

    def matches(self, other: "StructureGuard") -> bool:
        """Whether the two have saved the same state of the same objects."""
        return (
            (self._lengths, self._descriptions) == (other._lengths, other._descriptions)
            and _are_same(self._filled, other._filled)
            and _are_same(self._contents, other._contents)
        )

    def changed_objects(self, settings_only: bool) -> list[Any] | None:
        """The containers and instances whose contents have changed.

        The result is None if more has changed, such as a tensor's shape. With `settings_only`, it
        is also None if what came or went is not a constant, such as a number or a string.
        """
        now = map(_describe, self._tensors)
        if any(old[1:] != new[1:] for old, new in zip(self._descriptions, now, strict=True)):
            return None
        if self._script_contents != self._read_scripts():
            return None
        changed = []
        for owner, before, after in self._comparisons():
            if not _are_same(before, after):
                if settings_only and not _are_same(_variables(before), _variables(after)):
                    return None
                changed.append(owner)
        return changed

    def restore(self, tensors_only: bool) -> None:
        """Put back into the containers what they held, or just the tensors that dicts held."""
        for container, items in self._saved():
            if isinstance(container, dict):
                keys, values = items[: len(items) // 2], items[len(items) // 2 :]
                entries = dict(zip(keys, values, strict=True))
                if tensors_only:
                    entries = {key: x for key, x in entries.items() if isinstance(x, Tensor)}
                else:
                    container.clear()
                container.update(entries)
            elif not tensors_only:
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(items)

    def _watch(self, container: Any, owner: Any) -> None:
        self._containers.append(container)
        self._owners[id(container)] = owner

    def _saved(self) -> Iterator[tuple[Any, list[Any]]]:
        """Each container that held or holds anything, with what it held: keys, then values."""
        contents = iter(self._contents)
        held = [list(islice(contents, length)) for length in self._lengths]
        for container, items in zip(self._filled, held, strict=True):
            values = islice(contents, len(items) if isinstance(container, dict) else 0)
            yield container, [*items, *values]
        for container in filter(None, self._empty):
            yield container, []

    def _comparisons(self) -> Iterator[tuple[Any, list[Any], list[Any]]]:
        """Each container or instance, with what it held and what it holds."""
        for container, before in self._saved():
            values = _values(container) if isinstance(container, dict) else ()
            yield self._owners[id(container)], before, [*container, *values]
        in_slots = self._contents[len(self._contents) - len(self._slots) :]
        for (slot, owner), value in zip(self._slots, in_slots, strict=True):
            yield owner, [value], [slot_value(slot, owner)]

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


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _variables(values: list[Any]) -> list[Any]:
    return list(filterfalse(_is_constant, values))


def _is_constant(value: Any) -> bool:
    if type(value) in (tuple, torch.Size):
        return all(map(_is_constant, value))
    return type(value) in ATOMS or isinstance(value, Enum | torch.dtype | torch.device)
