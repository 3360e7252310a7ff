"""What in a model makes it unsafe for its replicas to run at the same time."""

import dis
import random
import sysconfig
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.jit import ScriptModule
from torch.utils.data import Dataset

from dpengine import _torch_compat as compat
from dpengine.parallel.replica.introspection import ATOMS, COLLECTIONS, REFERENCES, is_record, parts
from dpengine.parallel.replica.module_graph import ModuleGraph

COMPILED = "the model is compiled, and compiling is not thread-safe"
SHARED_BY_HOOKS = "a forward hook can write to an object outside the model, which they would share"
SHARED_WITH_BACKWARD = "forward and backward hooks share an object outside the model"
OWN_GENERATOR = "they share a random generator that the model or the step function holds"

CROSSED_HOOKS = (
    "Forward and backward hooks share an object outside the model. All replicas run forward before "
    "any runs backward, so a hook may get what another replica left. Keep that object on the "
    "module."
)

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_GLOBAL_GENERATORS = (torch.default_generator, *parts(random.random), *parts(np.random.rand))
_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib")), str(Path(__file__).parents[2]))


def is_compiled(graph: ModuleGraph) -> bool:
    forwards = [getattr(type(module), "forward", None) for module in _python_modules(graph)]
    return any(map(compat.is_compiled, [*graph.private.values(), *forwards]))


def hazard_in(graph: ModuleGraph) -> str | None:
    """Why the replicas must always run one at a time, if they must."""
    modules = _python_modules(graph)
    if any(_reaches_outside(hook, graph) for x in modules for hook in compat.forward_hooks(x)):
        backward = (hook for x in modules for hook in compat.backward_hooks(x))
        is_in_both = any(_reaches_outside(hook, graph) for hook in backward)
        return SHARED_WITH_BACKWARD if is_in_both else SHARED_BY_HOOKS
    return OWN_GENERATOR if any(isinstance(x, GENERATORS) for x in graph.shared) else None


def generators_in(root: object, in_data_sets: bool = False) -> list[Any]:
    """The random generators that an object holds, or that a function can name.

    They come in a fixed order, and without the global ones.
    """
    pending, seen = [root], {id(root), *map(id, _GLOBAL_GENERATORS)}
    for value in pending:
        held = _reachable_from(value, in_data_sets)
        for part in held:
            if type(part) not in ATOMS and id(part) not in seen:
                seen.add(id(part))
                pending.append(part)
    return [value for value in pending if issubclass(type(value), GENERATORS)]


def _reachable_from(value: Any, in_data_sets: bool) -> list[Any]:
    cls: type = type(value)
    if issubclass(cls, (*COLLECTIONS, tuple)):
        items = dict.values(value) if issubclass(cls, dict) else value  # a lazy mapping stays so
        return list(items) if len(items) <= 1000 else []
    if cls is FunctionType:
        return parts(value) + (list(_globals_of(value)) if _is_the_users(value) else [])
    if not (is_record(cls) or (in_data_sets and issubclass(cls, Dataset))):
        return parts(value)
    members = (item for base in cls.__mro__ for item in vars(base).items())
    methods = [x for name, x in members if name != "__init__" and _is_the_users(x)]
    return [
        *(parts(value) if is_record(cls) else getattr(value, "__dict__", {}).values()),
        *methods,
    ]


def _is_the_users(function: object) -> bool:
    return type(function) is FunctionType and not function.__code__.co_filename.startswith(
        _LIBRARIES
    )


def _python_modules(graph: ModuleGraph) -> list[nn.Module]:
    return [module for module in graph.modules if not isinstance(module, ScriptModule)]


def _reaches_outside(hook: Any, graph: ModuleGraph) -> bool:
    pending, seen = [hook], set()
    for value in pending:
        cls: type = type(value)
        if id(value) in seen or cls.__module__.startswith("torch.nn.utils."):  # weight norms
            continue
        seen.add(id(value))
        if isinstance(value, FunctionType):
            if any(map(_assigns_outside, _codes(value.__code__))):
                return True
            pending += _globals_of(value)
        if isinstance(value, (*REFERENCES, tuple)):
            pending += parts(value)
        elif not graph.is_owned(value) and (isinstance(value, COLLECTIONS) or is_record(cls)):
            return True
    return False


def _globals_of(function: FunctionType) -> Iterator[Any]:
    """The objects that it names, and the functions, apart from torch's."""
    for code in _codes(function.__code__):
        for value in map(function.__globals__.get, code.co_names):
            is_own = isinstance(value, FunctionType) and not str(value.__module__).startswith(
                "torch."
            )
            if is_own or not callable(value):
                yield value


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


@lru_cache(maxsize=1024)
def _assigns_outside(code: CodeType) -> bool:
    return any(
        op.opname == "STORE_GLOBAL"
        or (op.opname == "STORE_DEREF" and op.argval in code.co_freevars)
        for op in dis.get_instructions(code)
    )
