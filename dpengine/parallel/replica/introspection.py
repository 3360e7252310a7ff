"""What the Python objects inside a model refer to."""

import logging
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial, wraps
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    SimpleNamespace,
)
from typing import Any, TypeVar

import torch
from torch import nn

from dpengine import _torch_compat as compat
from dpengine.parallel.replica import scripted

T = TypeVar("T")

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
"""The types that hold nothing and never change."""

COLLECTIONS = (dict, list, set, deque)
"""The mutable containers."""

REFERENCES = (FunctionType, MethodType, BuiltinMethodType, partial, CellType, weakref.ref, property)
"""Objects that point at things without owning them."""

UNSET = object()
"""Stands for an empty slot or closure cell."""

# A model may hold these for convenience, but what they hold is no part of it.
_NOT_PART_OF_A_MODEL = (
    logging.Logger,
    threading.Thread,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.utils.data.DataLoader,
    torch.utils.data.Dataset,
)
_FRAMEWORK_PACKAGES = ("dpengine.", *compat.COMPILER_PACKAGES)


def _per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """A cache that lets a generated class go, and with it the model that it closes over."""
    known: weakref.WeakKeyDictionary[type, T] = weakref.WeakKeyDictionary()

    @wraps(function)
    def cached(cls: type) -> T:
        try:
            return known[cls]
        except KeyError:
            return known.setdefault(cls, function(cls))

    return cached


@_per_class
def is_record(cls: type) -> bool:
    """Whether instances are just their attributes, so that copying those copies the instance."""
    if issubclass(cls, nn.Module) or cls is SimpleNamespace:
        return True
    written_in_python = cls is not object and cls.__new__ is object.__new__
    owns_a_resource = hasattr(cls, "__del__")
    is_outside = issubclass(cls, _NOT_PART_OF_A_MODEL) or cls.__module__.startswith(
        _FRAMEWORK_PACKAGES
    )
    return written_in_python and not (owns_a_resource or is_outside)


def generated_members(cls: type) -> dict[str, Any]:
    """Methods and properties of classes made at run time, which may close over one instance."""
    members: dict[str, Any] = {}
    if _has_generated_base(cls):
        for base in reversed(cls.__mro__):
            members |= vars(base) if _is_generated(base) else dict.fromkeys(vars(base))
    return {name: x for name, x in members.items() if isinstance(x, FunctionType | property)}


@_per_class
def _has_generated_base(cls: type) -> bool:
    return any(map(_is_generated, cls.__mro__))


def _is_generated(cls: type) -> bool:
    return vars(sys.modules.get(cls.__module__, sys)).get(cls.__qualname__) is not cls


@_per_class
def slots(cls: type) -> tuple[MemberDescriptorType, ...]:
    return tuple(
        member
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for member in vars(base).values()
        if isinstance(member, MemberDescriptorType)
    )


def slot_value(slot: MemberDescriptorType, owner: object) -> Any:
    """Read the slot itself: `getattr` would fall back to a parameter of the same name."""
    try:
        return slot.__get__(owner)
    except AttributeError:
        return UNSET


def cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNSET


def parts(value: Any) -> list[Any]:
    """The objects that `value` refers to directly; nothing for an opaque one."""
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, (*COLLECTIONS, tuple, frozenset)):
        return list(value)
    if isinstance(value, FunctionType):
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        return [*(value.__closure__ or ()), *defaults]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, BuiltinMethodType):
        return [value.__self__]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, CellType):
        return [cell_value(value)]
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, property):
        return [value.fget, value.fset, value.fdel]
    if isinstance(value, torch.jit.ScriptModule):
        return scripted.contents(value)
    cls: type = type(value)
    if is_record(cls):
        attributes = getattr(value, "__dict__", {}).values()
        return [*attributes, *(slot_value(slot, value) for slot in slots(cls))]
    return []
