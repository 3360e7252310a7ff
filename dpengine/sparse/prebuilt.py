"""Builds a model's kernel maps before its forward pass, for example in a loader's workers."""

import torch
from torch import nn

from dpengine.errors import UsageError
from dpengine.sparse.layers import Convolution
from dpengine.sparse.tensor import SparseTensor


class MapBuilder:
    """Called on a `SparseTensor`, builds the maps that `model` will need, and returns the tensor.

    It learns which from one pass of the model over a single voxel of `in_channels` features, in
    evaluation mode. It keeps no reference to the model, so it is cheap to send to workers.
    """

    def __init__(self, model: nn.Module, in_channels: int) -> None:
        if not any(isinstance(module, Convolution) for module in model.modules()):
            raise UsageError(
                f"{type(model).__name__} has no built-in sparse convolution to build maps for. "
                "MinkowskiEngine builds its own."
            )
        features = next(model.parameters()).new_zeros(1, in_channels)
        voxel = SparseTensor(features, torch.zeros(1, 4, dtype=torch.int32))
        modes = {module: module.training for module in model.modules()}
        try:
            for module in modes:
                module.training = False
            with torch.no_grad():
                model(voxel)
        finally:
            for module, mode in modes.items():
                module.training = mode
        self._keys = list(voxel.grid.pyramid.maps)

    def __call__(self, x: SparseTensor) -> SparseTensor:
        for stride, output_stride, size, dilation in self._keys:
            grid = x.grid.coarser(stride)
            grid.map_to(grid.coarser(output_stride // stride), size, dilation)
        return x
