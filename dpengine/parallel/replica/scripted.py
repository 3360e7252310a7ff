"""TorchScript modules, whose attributes live in C++."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.jit import ScriptModule

from dpengine import _torch_compat as compat
from dpengine.parallel.batch.containers import leaves, map_leaves


def contents(module: ScriptModule) -> list[Any]:
    """The tensors and settings of the module and all that is inside it."""
    values = leaves([value for _, value in compat.script_attributes(module)])
    return [value for value in values if isinstance(value, torch.Tensor | int | float | str)]


def copy_with(module: ScriptModule, own: Callable[[Any], Any]) -> Any:
    """A module with the same code, in which `own(tensor)` stands in for each tensor."""
    copies: dict[str, Any] = {"": copy.copy(compat.cpp_module(module))}
    for path, value in compat.script_attributes(module):
        parent, _, name = path.rpartition(".")
        if isinstance(value, compat.CppModule):
            copies[path] = copy.copy(value)
            copies[parent].setattr(name, copies[path])
        else:
            copies[parent].setattr(name, map_leaves(own, value))
    return compat.from_cpp_module(copies[""])
