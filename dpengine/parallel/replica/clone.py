"""Building a replica's module tree around the tensors that it is given."""

import copy
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from functools import partial
from types import BuiltinMethodType, CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from dpengine.parallel.batch.containers import rebuild
from dpengine.parallel.replica import scripted
from dpengine.parallel.replica.introspection import (
    COLLECTIONS,
    UNSET,
    cell_value,
    generated_members,
    is_record,
    parts,
    slot_value,
    slots,
)
from dpengine.parallel.replica.module_graph import ModuleGraph


class ModuleClone:
    """A copy of a graph's model, in which `tensors` stand in for the graph's tensors.

    Whatever pointed at one of the model's private objects points at the copy's own, so ties,
    aliases and bound methods survive. The module objects of an `earlier` clone are reused.
    """

    def __init__(
        self, graph: ModuleGraph, tensors: Sequence[Tensor], earlier: "ModuleClone | None" = None
    ) -> None:
        self._private = graph.private
        self._copies: dict[int, Any] = dict(zip(map(id, graph.tensors), tensors, strict=True))
        # Mutable objects exist before any is filled, so cycles need no special care.
        shells = []
        for key, original in graph.private.items():
            shell = _shell(original, earlier._copies.get(key) if earlier else None)
            if shell is not None:
                self._copies[key] = shell
                shells.append((shell, original))
        # A key's hash needs its contents, so inner objects come first, and dicts and sets last.
        shells.reverse()
        for shell, original in sorted(shells, key=lambda x: isinstance(x[0], dict | set)):
            self._fill(shell, original)
        for shell, original in shells:
            if isinstance(original, nn.Module):
                self._give_own_class(shell)
        self.model: nn.Module = self.copy_of(graph.model)
        self.objects = list(self._copies.values())
        self._originals = {id(shell): original for shell, original in shells}

    def copy_of(self, original: Any) -> Any:
        key = id(original)
        if key not in self._private:
            return original
        if key not in self._copies:
            self._copies[key] = self._copy_immutable(original)
        return self._copies[key]

    def original_of(self, copy: Any) -> Any:
        """For one of the clone's containers or instances, the one that it was copied from."""
        return self._originals[id(copy)]

    def refill(self, originals: Iterable[Any]) -> None:
        """Copy the contents of these containers and instances again. They hold no new objects."""
        for original in originals:
            shell = self._copies[id(original)]
            if isinstance(shell, COLLECTIONS):
                shell.clear()
            self._fill(shell, original)

    def _fill(self, shell: Any, original: Any) -> None:
        own = self.copy_of
        if isinstance(original, dict):
            for key, value in original.items():
                shell[own(key)] = own(value)
        elif isinstance(original, COLLECTIONS):
            (shell.update if isinstance(shell, set) else shell.extend)(map(own, original))
        elif isinstance(original, CellType):
            shell.cell_contents = own(cell_value(original))
        else:
            if hasattr(original, "__dict__"):
                vars(shell).clear()
                vars(shell).update({name: own(value) for name, value in vars(original).items()})
            for slot in slots(original.__class__):
                if (value := slot_value(slot, original)) is not UNSET:
                    slot.__set__(shell, own(value))
                elif slot_value(slot, shell) is not UNSET:
                    slot.__delete__(shell)

    def _give_own_class(self, module: nn.Module) -> None:
        """A generated class may close over the master, as those of `parametrize` do."""
        cls = type(module)
        members = generated_members(cls).items()
        if own := {name: self.copy_of(x) for name, x in members if id(x) in self._private}:
            module.__class__ = type(cls.__name__, (cls,), own)
            # Only the garbage collector frees a class, so it must not hold on to the weights.
            pending = list(own.values())
            for value in pending:
                if isinstance(value, CellType) and cell_value(value) is module:
                    value.cell_contents = weakref.proxy(module)
                elif issubclass(type(value), FunctionType | property | CellType):
                    pending += [x for x in parts(value) if not any(x is seen for seen in pending)]

    def _copy_immutable(self, original: Any) -> Any:
        own = self.copy_of
        if isinstance(original, torch.jit.ScriptModule):
            return scripted.copy_with(original, own)
        if isinstance(original, property):
            return property(*map(own, parts(original)))
        if isinstance(original, tuple):
            return rebuild(original, dict(enumerate(map(own, original))))
        if isinstance(original, frozenset):
            return frozenset(map(own, original))
        if isinstance(original, MethodType):
            return MethodType(own(original.__func__), own(original.__self__))
        if isinstance(original, BuiltinMethodType):
            return getattr(own(original.__self__), original.__name__)
        if isinstance(original, partial):
            keywords = {name: own(value) for name, value in original.keywords.items()}
            return partial(own(original.func), *map(own, original.args), **keywords)
        if isinstance(original, weakref.ref):
            make = weakref.WeakMethod if isinstance(original, weakref.WeakMethod) else weakref.ref
            return make(own(original()))
        return self._copy_function(original)

    def _copy_function(self, original: FunctionType) -> FunctionType:
        own = self.copy_of
        function = FunctionType(
            original.__code__,
            original.__globals__,
            original.__name__,
            tuple(map(own, original.__defaults__ or ())),
            tuple(map(own, original.__closure__ or ())),
        )
        self._copies[id(original)] = function  # its attributes may refer back to it
        keywords = original.__kwdefaults__ or {}
        function.__kwdefaults__ = {name: own(value) for name, value in keywords.items()}
        vars(function).update({name: own(value) for name, value in vars(original).items()})
        return function


def _shell(original: Any, earlier_copy: Any) -> Any:
    """An object of the same type that awaits its contents; None if the type is immutable."""
    cls: Any = type(original)
    if isinstance(original, torch.jit.ScriptModule):
        return None
    if isinstance(original, nn.Module) and type(earlier_copy) is cls:
        return earlier_copy
    if cls in (dict, OrderedDict, list, set, CellType):
        return cls()
    if isinstance(original, COLLECTIONS):
        shell = copy.copy(original)  # keeps a defaultdict's factory and a deque's limit
        shell.clear()
        return shell
    if is_record(cls):
        return (object if isinstance(original, nn.Module) else cls).__new__(cls)
    return None
