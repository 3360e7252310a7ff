"""Which of a model's objects each replica needs its own copy of."""

import io
import sys
from collections import defaultdict
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from dpengine import _torch_compat as compat
from dpengine.errors import UsageError
from dpengine.parallel.device.resolve import CPU
from dpengine.parallel.replica.introspection import (
    ATOMS,
    COLLECTIONS,
    REFERENCES,
    generated_members,
    is_record,
    parts,
)

_SYNCHRONIZING = ("_thread", "threading", "queue", "_queue")

# A larger container of plain values, such as a vocabulary, is too costly to watch every step.
_TABLE_LENGTH = 1000


class ModuleGraph:
    """A walk over a model that finds what is private to a replica.

    Private are modules, tensors, plain helper objects, the containers that these hold, and whatever
    leads to one of them: a bound method, a closure over `self`. The rest, such as constants, locks
    and open files, is shared. A function or hook that refers to something outside the model doesn't
    make that thing part of it.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._found: dict[int, Any] = {}
        self._holders: dict[int, list[int]] = defaultdict(list)
        references = self._walk_owned()
        self._owned = set(self._found)
        self._follow_references(references)
        private = self._with_holders(self._mutable_state())
        self.private = {key: value for key, value in self._found.items() if key in private}
        self.shared = [value for key, value in self._found.items() if key not in private]
        self.tensors = [value for value in self.private.values() if isinstance(value, Tensor)]
        self.modules = [value for value in self.private.values() if isinstance(value, nn.Module)]
        if any(map(nn.parameter.is_lazy, self.tensors)):
            raise UsageError(
                "The model has lazy layers whose weights don't exist yet. Call it once on a "
                "batch that reaches them all."
            )
        self._registered = [*model.parameters(), *model.buffers()]
        self._registered_ids = set(map(id, self._registered))
        self._home = self._registered[0].device if self._registered else CPU

    def is_owned(self, value: object) -> bool:
        """Whether this is a part of the model, of which each replica has its own."""
        return id(value) in self._owned and id(value) in self.private

    def destination(self, tensor: Tensor, device: torch.device) -> torch.device:
        """Where a replica on `device` keeps a tensor: one that the model keeps aside stays so."""
        follows = id(tensor) in self._registered_ids or tensor.device == self._home
        return device if follows else tensor.device

    def _walk_owned(self) -> list[Any]:
        """Find what the model holds in attributes and containers; return the references met."""
        references: list[Any] = []
        hook_tables: set[int] = set()
        pending = [self.model]
        self._found[id(self.model)] = self.model
        for value in pending:
            if isinstance(value, nn.Module):
                hook_tables.update(id(vars(value).get(name)) for name in compat.HOOK_TABLES)
                references += generated_members(type(value)).values()
            for part in self._link(value):
                is_hook = id(value) in hook_tables and not isinstance(part, nn.Module)
                if is_hook or isinstance(part, REFERENCES):
                    references.append(part)
                elif id(part) not in self._found:
                    self._found[id(part)] = part
                    pending.append(part)
        return references

    def _follow_references(self, pending: list[Any]) -> None:
        for value in pending:
            if id(value) not in self._found:
                self._found[id(value)] = value
                pending += [
                    part
                    for part in self._link(value)
                    if isinstance(part, (*REFERENCES, tuple))
                    or (callable(part) and not isinstance(part, nn.Module))
                ]

    def _link(self, holder: Any) -> list[Any]:
        held = [part for part in parts(holder) if type(part) not in ATOMS]
        for part in held:
            self._holders[id(part)].append(id(holder))
        return held

    def _mutable_state(self) -> set[int]:
        pending: list[Any] = [
            value
            for key, value in self._found.items()
            if isinstance(value, Tensor | nn.Module) or (key in self._owned and _is_helper(value))
        ]
        state = set(map(id, pending))
        for value in pending:
            for part in parts(value):
                is_container = isinstance(part, (*COLLECTIONS, tuple))
                if is_container and id(part) not in state and not _is_table(part):
                    state.add(id(part))
                    pending.append(part)
        # A tuple is private only by what it holds.
        return {key for key in state if not isinstance(self._found[key], tuple)}

    def _with_holders(self, keys: set[int]) -> set[int]:
        pending = list(keys)
        for key in pending:
            holders = set(self._holders[key]) - keys
            keys |= holders
            pending += holders
        return keys


def _is_helper(value: Any) -> bool:
    """Whether forward could use this as scratch space, and a copy of it would do as well."""
    cls: type = type(value)
    if not is_record(cls) or _is_standard(cls) or not (held := parts(value)):
        return False
    is_frozen = getattr(getattr(cls, "__dataclass_params__", None), "frozen", False)
    if is_frozen or any(value is x for x in vars(sys.modules.get(cls.__module__, sys)).values()):
        return False  # a constant, which may be compared by identity
    # One that guards itself with a lock, or writes to a file, is meant to be shared.
    return not any(isinstance(x, io.IOBase) or type(x).__module__ in _SYNCHRONIZING for x in held)


def _is_standard(cls: type) -> bool:
    return (
        cls is not SimpleNamespace and cls.__module__.partition(".")[0] in sys.stdlib_module_names
    )


def _is_table(container: Any) -> bool:
    return len(container) > _TABLE_LENGTH and ATOMS.issuperset(map(type, parts(container)))
