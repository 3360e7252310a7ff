"""A sparse tensor and its maps in one of a few fixed shapes, so that a CUDA graph can hold them."""

import math
from collections.abc import Collection, Mapping
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpengine.errors import UsageError
from dpengine.parallel.batchnorm.padding import Padding, RowCount
from dpengine.parallel.device.transfer import to_device
from dpengine.sparse.grid import Grid
from dpengine.sparse.kernels.tables import Table, TableMap
from dpengine.sparse.keys import Box
from dpengine.sparse.levels import joined_with_padding, levels_of, strides_of, tables_of
from dpengine.sparse.pyramid import MapKey, Pyramid
from dpengine.sparse.tensor import SparseTensor, require_rows

_SMALLEST = 256
_GROWTH = 2 ** (1 / 3)
"""From one bucket to the next. Eight graphs then cover a sixfold range of sizes."""
_SHRINKAGE = 2 / 3
"""Each level gets this share of the rows of the one before. LiDAR scans shrink faster."""
_ALIGNMENT = 64


class PaddedPyramid(Pyramid):
    """Rows of padding have the cloud number -1, and no neighbours."""

    def __init__(
        self, levels: dict[Any, Tensor], maps: dict[MapKey, Any], paddings: dict[int, Padding]
    ) -> None:
        self.coordinates, self.maps, self.paddings = levels, maps, paddings
        self.points, self.derived = {}, {}

    def padding_at(self, stride: int) -> Padding:
        return self.paddings[stride]

    @property
    def box(self) -> Box:  # type: ignore[override]
        """Whatever builds a level or a map asks for this first."""
        raise UsageError(
            "A padded tensor has only the maps that its MapBuilder saw the model use, and stays on "
            "its device. Make the MapBuilder from the model that takes it."
        )


class PaddedTensor(NamedTuple):
    """What `MapBuilder.padded` returns: plain tensors, which are a graph's inputs."""

    features: Tensor
    coordinates: Tensor
    """Those of all levels, one after the other."""
    sizes: dict[int, int]
    """By stride, each level's rows with its padding."""
    rows: dict[int, RowCount]
    """The same without it."""
    tables: dict[MapKey, tuple[Table, ...]]
    """A symmetric map needs only one."""

    def pad(self, values: Tensor, fill: float = 0) -> Tensor:
        """Values with a row for each voxel, with rows of `fill` added to match the features."""
        if len(values) != int(self.rows[1]):
            raise UsageError(
                f"pad takes one row for each of {int(self.rows[1])} voxels, not {len(values)}."
            )
        return _padded(values, self.sizes[1], fill)

    def unpack(self) -> SparseTensor:
        """The tensor to give the model. The loss must ignore the padding in the model's output."""
        levels = dict(
            zip(self.sizes, self.coordinates.split(list(self.sizes.values())), strict=True)
        )
        masks = {stride: level[:, :1] >= 0 for stride, level in levels.items()}
        paddings = {x: Padding(self.rows[x], mask, mask.sum()) for x, mask in masks.items()}
        maps = {
            key: TableMap(forward, backward[0] if backward else forward.mirrored())
            for key, (forward, *backward) in self.tables.items()
        }
        pyramid = PaddedPyramid(levels, maps, paddings)
        return SparseTensor._on_grid(self.features, Grid(pyramid, 1))


def pad_to_bucket(features: Tensor, coordinates: Tensor, keys: Collection[MapKey]) -> PaddedTensor:
    require_rows(features, coordinates)
    if not len(coordinates):
        raise UsageError("A batch without voxels can't be padded. Leave such batches out.")
    coordinates = to_device(coordinates.int(), features.device)
    box, levels = levels_of(coordinates, strides_of(keys))
    if len(levels[1]) < len(coordinates) or box.low[0] < 0:
        raise UsageError(
            "Padding needs distinct coordinates, with clouds numbered from 0. Make them with "
            "voxelize() or make_sample()."
        )
    levels[1] = coordinates
    sizes = bucket_of({stride: len(level) for stride, level in levels.items()})
    maps = tables_of(box, levels, keys, sizes) if keys else {}
    return PaddedTensor(
        _padded(features, sizes[1], 0),
        joined_with_padding(levels, sizes),
        sizes,
        {stride: RowCount(len(level)) for stride, level in levels.items()},
        {key: pair[:1] if pair.backward.is_mirrored else pair[:] for key, pair in maps.items()},
    )


def bucket_of(rows: Mapping[int, int]) -> dict[int, int]:
    """The smallest sizes that hold these levels.

    One number fixes all of them, so shapes are few. It depends on this batch alone, and not on
    earlier ones, so that a resumed run pads alike, and so rounds alike.
    """
    for number in count():
        finest = _SMALLEST * _GROWTH**number
        sizes = {
            stride: _ALIGNMENT * math.ceil(finest * _SHRINKAGE**depth / _ALIGNMENT)
            for depth, stride in enumerate(rows)
        }
        if all(sizes[stride] >= rows[stride] for stride in rows):
            break
    return sizes


def _padded(values: Tensor, rows: int, fill: float) -> Tensor:
    widths = [0, 0] * (values.ndim - 1) + [0, rows - len(values)]
    return torch.nn.functional.pad(values, widths, value=fill)
