"""Builds the user's own network from `package.module:factory`, for the steps of this package.

The steps call `model(features, coordinates)` and expect a row of logits for each voxel. Hooks adapt
any other network to that. Unlike a wrapper, they leave the keys of its state dict as they are.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dpengine import minkowski
from dpengine.errors import UsageError
from dpengine.lidar.factories import call_factory, import_factory
from dpengine.sparse import layers
from dpengine.sparse.grid import round_down
from dpengine.sparse.minkowski import import_minkowski, sparse_tensor
from dpengine.sparse.models.point_voxel import PointVoxelNet
from dpengine.sparse.ops.groups import read
from dpengine.sparse.tensor import SparseTensor

MakeInput = Callable[[Tensor, Tensor], Any]

_LOGIT_KEYS = ("logits", "seg_logits", "out")  # the others are Pointcept's and torchvision's


def build_model(
    name: str, folders: Sequence[str], channels: int, classes: int, backend: str
) -> nn.Module:
    """Call the factory `name`, whose module is installed or lies in one of `folders`."""
    with _minkowski_from(backend):
        model = call_factory(import_factory(name, folders), name, channels, classes)
    if not isinstance(model, nn.Module):
        raise UsageError(f"{name} must return a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(model, torch.jit.ScriptModule):
        raise UsageError(f"{name} returns a TorchScript module. Return the ordinary one.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UsageError(f"{name} returns a model that has no parameter to train.")
    if not isinstance(model, PointVoxelNet):
        if make_input := _input_for(model):
            model.register_forward_pre_hook(partial(_as_one_input, make_input), prepend=True)
        model.register_forward_hook(partial(_as_logits, classes))
    return model


@contextmanager
def _minkowski_from(backend: str) -> Iterator[None]:
    """Inside, `import MinkowskiEngine` gives the real one only if that is the back end."""
    if backend == "minkowski":
        import_minkowski()
        yield
        return
    names = [name for name in sys.modules if name.partition(".")[0] == "MinkowskiEngine"]
    hidden = {name: sys.modules.pop(name) for name in names}
    minkowski.install()
    try:
        yield
    finally:
        minkowski.uninstall()
        sys.modules.update(hidden)


def _input_for(model: nn.Module) -> MakeInput | None:
    """How to make the one argument of `forward`. None if it takes features and coordinates."""
    model = getattr(model, "_orig_mod", model)  # torch.compile hides the signature
    first, *others = inspect.signature(model.forward).parameters.values()
    if first.kind is first.VAR_POSITIONAL or any(map(_takes_coordinates, others[:1])):
        return None
    takes_field = "TensorField" in str(first.annotation)
    bases = {base for module in model.modules() for base in type(module).__mro__}
    if any(base.__module__.startswith("dpengine.minkowski") for base in bases):
        return _field if takes_field else minkowski.SparseTensor
    if any(base.__module__.startswith("Minkowski") for base in bases):
        return _real_field if takes_field else sparse_tensor
    return SparseTensor if layers.Convolution in bases else _features_alone


def _takes_coordinates(parameter: inspect.Parameter) -> bool:
    is_named = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return is_named and (parameter.default is parameter.empty or "coor" in parameter.name)


def _field(features: Tensor, coordinates: Tensor) -> Any:
    return minkowski.TensorField(features, coordinates.float())


def _real_field(features: Tensor, coordinates: Tensor) -> Any:
    return import_minkowski().TensorField(features, coordinates.float())


def _features_alone(features: Tensor, coordinates: Tensor) -> Tensor:
    return features


def _as_one_input(make_input: MakeInput, _: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any]:
    return (make_input(*inputs),)


def _as_logits(classes: int, model: nn.Module, inputs: tuple[Any, ...], output: Any) -> Tensor:
    if isinstance(output, Mapping):
        keys = [*output] if len(output) == 1 else [key for key in _LOGIT_KEYS if key in output]
        output = output[keys[0]] if keys else output
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    if hasattr(output, "tensor_stride") and type(output).__name__ != "TensorField":
        output = _at_voxels(output, inputs[1] if len(inputs) > 1 else inputs[0].C)
    logits, voxels = getattr(output, "F", output), len(getattr(inputs[0], "F", inputs[0]))
    if not isinstance(logits, Tensor) or logits.shape != (voxels, classes):
        raise UsageError(
            f"{type(model).__name__} must give {classes} logits for each of {voxels} voxels, not "
            f"{_described(logits)}. Return a tensor or a sparse tensor: alone, first in a tuple, "
            'or as "logits" in a dict.'
        )
    return logits


def _described(output: Any) -> str:
    if isinstance(output, Mapping):
        return f"a dict of {[*output]}"
    return f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__


def _at_voxels(output: Any, coordinates: Tensor) -> Tensor:
    """For each input voxel, the row of the output that holds it, or zeros if it was pruned."""
    coordinates = coordinates.to(output.C)
    if torch.equal(output.C, coordinates):
        return torch.as_tensor(output.F)
    strides = torch.as_tensor(output.tensor_stride).expand(3).tolist()
    grid = SparseTensor(output.F, output.C).grid
    return read(output.F, grid.rows_at(round_down(coordinates, strides)))
