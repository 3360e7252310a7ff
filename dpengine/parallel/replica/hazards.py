"""What in a model makes it unsafe for its replicas to run at the same time."""

import dis
import random
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.jit import ScriptModule

from dpengine import _torch_compat as compat
from dpengine.parallel.replica.introspection import COLLECTIONS, REFERENCES, is_record, parts
from dpengine.parallel.replica.module_graph import ModuleGraph

COMPILED = "the model is compiled, and compiling is not thread-safe"
SHARED_BY_HOOKS = "a forward hook can write to an object outside the model, which they would share"
OWN_GENERATOR = "they share a random generator that the model holds"

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def is_compiled(graph: ModuleGraph) -> bool:
    forwards = [getattr(type(module), "forward", None) for module in _python_modules(graph)]
    return any(map(compat.is_compiled, [*graph.private.values(), *forwards]))


def hazard_in(graph: ModuleGraph) -> str | None:
    """Why the replicas must always run one at a time, if they must."""
    if any(isinstance(value, _GENERATORS) for value in graph.shared):
        return OWN_GENERATOR
    for module in _python_modules(graph):
        for hook in compat.forward_hooks(module):
            if _reaches_outside(hook, graph):
                return SHARED_BY_HOOKS
    return None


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
            is_own = isinstance(value, FunctionType) and not value.__module__.startswith("torch.")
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
