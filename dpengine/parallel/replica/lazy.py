"""Giving lazy layers their weights before the model is copied."""

from collections.abc import Callable, Iterable
from itertools import chain

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from dpengine import _torch_compat as compat
from dpengine.parallel.replica.rollback import Rollback


def has_lazy_layers(model: nn.Module) -> bool:
    return any(map(is_lazy, chain(model.parameters(), model.buffers())))


def materialize(model: nn.Module, calls: Iterable[Callable[[], object]]) -> None:
    """Make as many of these trial calls as it takes. They leave buffers as they were."""
    buffers = {name: buffer for name, buffer in model.named_buffers() if not is_lazy(buffer)}
    rollback = Rollback(buffers.values())
    norms = [module for module in model.modules() if isinstance(module, compat.NormBase)]
    modes = [norm.training for norm in norms]
    try:
        for norm in norms:  # a lazy one has no statistics yet that could be backed up
            norm.training = False
        for call in calls:
            if has_lazy_layers(model):
                with torch.no_grad():
                    call()
    finally:
        rollback.restore()
        for name, buffer in buffers.items():  # forward may have assigned another
            path, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(path), attribute, buffer)
        for norm, training in zip(norms, modes, strict=True):
            norm.training = training
