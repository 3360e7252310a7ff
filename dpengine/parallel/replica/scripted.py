"""TorchScript modules, whose attributes live in C++."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.jit import ScriptModule
from torch.jit._recursive import wrap_cpp_module

from dpengine.parallel.batch.containers import leaves, map_leaves


def contents(module: ScriptModule) -> list[Any]:
    """The tensors and settings of the module and all that is inside it."""
    values = leaves([value for _, value in _attributes(module)])
    return [value for value in values if isinstance(value, torch.Tensor | int | float | str)]


def copy_with(module: ScriptModule, own: Callable[[Any], Any]) -> Any:
    """A module with the same code, in which `own(tensor)` stands in for each tensor."""
    copies: dict[str, Any] = {"": copy.copy(module._c)}
    for path, value in _attributes(module):
        parent, _, name = path.rpartition(".")
        if isinstance(value, torch._C.ScriptModule):
            copies[path] = copy.copy(value)
            copies[parent].setattr(name, copies[path])
        else:
            copies[parent].setattr(name, map_leaves(own, value))
    return wrap_cpp_module(copies[""])


def _attributes(module: ScriptModule) -> list[tuple[str, Any]]:
    """By dotted path, parents first."""
    iterators = vars(torch._C)["_jit_debug_module_iterators"](module._c)
    return list(iterators["named_attributes_r"])
