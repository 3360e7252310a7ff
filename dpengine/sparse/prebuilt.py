"""Builds a model's kernel maps before its forward pass, for example in a loader's workers."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dpengine.errors import UsageError
from dpengine.parallel.device.transfer import to_device
from dpengine.sparse.grid import Grid
from dpengine.sparse.kernels.choice import is_fused
from dpengine.sparse.layers import Convolution
from dpengine.sparse.levels import levels_of, strides_of, tables_of
from dpengine.sparse.padded import PaddedTensor, pad_to_bucket
from dpengine.sparse.pyramid import MapKey, Pyramid
from dpengine.sparse.tensor import SparseTensor


class MapBuilder:
    """Builds a model's kernel maps before its forward pass, for example in a loader's workers.

    A kernel map lists which voxels are neighbours, and each convolution needs one. Call the builder
    on a `SparseTensor`: it adds the maps to that tensor, and returns it. The builder keeps no
    reference to the model, so it is cheap to send to workers.

    Args:
        model: A model of `dpengine.sparse` layers that takes one `SparseTensor`. It is run once, on
            two voxels in eval mode, to see which maps it needs.
        in_channels: The number of features of each input voxel.

    Raises:
        UsageError: The model has no `sparse.Convolution`.

    Example:
        ```python
        import torch
        from dpengine import sparse

        model = sparse.Convolution(4, 8, kernel_size=3)
        build_maps = sparse.MapBuilder(model, in_channels=4)
        x = sparse.SparseTensor(torch.rand(2, 4), torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0]]))
        output = model(build_maps(x))
        ```
    """

    def __init__(self, model: nn.Module, in_channels: int) -> None:
        if not any(isinstance(module, Convolution) for module in model.modules()):
            raise UsageError(
                f"{type(model).__name__} has no built-in sparse convolution to build maps for. "
                "MinkowskiEngine builds its own."
            )
        features = next(model.parameters()).new_zeros(2, in_channels)
        # Two clouds, because a BatchNorm without running statistics refuses a single row.
        voxel = SparseTensor(features, torch.tensor([[0, 0, 0, 0], [1, 0, 0, 0]]).int())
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

    def padded(self, features: Tensor, coordinates: Tensor) -> PaddedTensor:
        """Build a batch's maps and pad it to one of a few shapes, for `cuda_graphs=True`.

        Call it in the `prepare` function of a `dp.PreparedStep`. The model's output then has rows
        of padding too, and the loss must ignore them.

        Args:
            features: A row of features for each voxel.
            coordinates: Distinct integer rows of (cloud, x, y, z), with clouds numbered from 0.

        Returns:
            The padded batch. Its `unpack()` gives the `SparseTensor` for the model: call that in
                the step function. Its `pad(values, fill=0)` pads any tensor that has a row for each
                voxel, as in `pad(labels, -100)`.

        Raises:
            UsageError: The batch is empty, or the coordinates are not as described.
        """
        return pad_to_bucket(features, coordinates, self._keys)


def tensor_with_maps(features: Tensor, coordinates: Tensor, keys: Sequence[MapKey]) -> SparseTensor:
    """As `SparseTensor(features, coordinates)`. A GPU builds these maps too, with one wait."""
    if not (features.is_cuda and len(coordinates)):
        return SparseTensor(features, coordinates)
    coordinates = to_device(coordinates.int(), features.device)
    box, levels = levels_of(coordinates, strides_of(keys))
    if len(levels[1]) == len(coordinates):
        x = SparseTensor._on_grid(features, Grid(Pyramid(box, {1: coordinates}), 1))
    else:  # the constructor knows which of the duplicates to keep
        x = SparseTensor(features, coordinates)
    levels[1] = x.coordinates
    x.grid.pyramid.coordinates.update(levels.items())
    if is_fused(features.device, torch.float32):
        x.grid.pyramid.maps.update(tables_of(box, levels, keys))
    return x
