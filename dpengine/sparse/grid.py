"""The coordinates of a sparse tensor at one stride, with access to the cached kernel maps."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import mul

import torch
from torch import Tensor

from dpengine.errors import UsageError
from dpengine.sparse.kernel_map import AnyMap, map_between, neighbours
from dpengine.sparse.keys import Box, Offsets, Packing, distinct_rows, per_column
from dpengine.sparse.pyramid import Level, MapKey, Pyramid
from dpengine.sparse.window import box_offsets


@dataclass(frozen=True, eq=False)
class Grid:
    """Distinct rows of (cloud, x, y, z), in finest-grid units and multiples of `stride`.

    That describes an ordinary level. Any other has a `special` level, whose first stride is
    `stride`. It may have any number of axes, and coordinates that aren't multiples of its strides.
    """

    pyramid: Pyramid
    stride: int
    special: Level | None = None

    @classmethod
    def at(cls, pyramid: Pyramid, level: Level) -> "Grid":
        """The grid of a level, which need not exist yet."""
        stride = level.strides[0]
        is_ordinary = stride and level == ((stride,) * 3, "") and level not in pyramid.coordinates
        return cls(pyramid, stride, None if is_ordinary else level)

    @property
    def key(self) -> int | Level:
        return self.special or self.stride

    @property
    def level(self) -> Level:
        return self.special or Level((self.stride,) * 3)

    @property
    def exists(self) -> bool:
        return self.key in self.pyramid.coordinates

    @property
    def coordinates(self) -> Tensor:
        return self.pyramid.coordinates[self.special or self.stride]

    @property
    def box(self) -> Box:
        return self.pyramid.box.aligned(self.level.strides)

    def to(self, device: torch.device) -> "Grid":
        return Grid(self.pyramid.to(device), self.stride, self.special)

    def coarser(self, factor: int | Sequence[int]) -> "Grid":
        strides, name = self.level
        factors = (factor,) * len(strides) if isinstance(factor, int) else factor
        strides = tuple(map(mul, strides, factors))
        output = Grid.at(self.pyramid, Level(strides, name))
        if output.exists:
            return output
        if output.special:
            cells = round_down(self.coordinates, strides)
            cells = cells[distinct_rows(cells, output.box)[0]]
        else:
            cells = _in_units(self.coordinates, output.stride)
            cells = cells[distinct_rows(cells, self.pyramid.box.in_units(output.stride))[0]]
            cells = torch.cat([cells[:, :1], cells[:, 1:] * output.stride], dim=1)
        self.pyramid.coordinates[output.key] = cells
        return output

    def finer(self, factor: int) -> "Grid":
        strides = self.level.strides
        output = Grid.at(self.pyramid, Level(tuple(stride // factor for stride in strides)))
        if any(stride % factor for stride in strides) or not output.exists:
            raise UsageError(
                f"A transposed convolution of stride {factor} has no finer coordinates to return "
                f"to from stride {self.stride}. It must follow a convolution of the same stride."
            )
        return output

    def map_to(self, output: "Grid", size: int, dilation: int) -> AnyMap:
        """The map of a cubic kernel from this grid to itself or a coarser one."""
        if self.special or output.special:
            steps = tuple(stride * dilation for stride in self.level.strides)
            return self.map_through(output, box_offsets((size,) * len(steps), steps))
        key, maps = MapKey(self.stride, output.stride, size, dilation), self.pyramid.maps
        if key not in maps:
            # In units of the stride, neighbours along x have consecutive keys, which is faster.
            factor = output.stride // self.stride
            packing = Packing(self.pyramid.box.in_units(self.stride, factor), size * dilation)
            keys = output_keys = packing.pack(_in_units(self.coordinates, self.stride))
            if factor != 1:
                output_keys = packing.pack(_in_units(output.coordinates, self.stride))
            offsets = packing.distances(box_offsets((size,) * 3, (dilation,) * 3))
            maps[key] = map_between(keys, output_keys, offsets)
        return maps[key]

    def map_through(self, output: "Grid", offsets: Offsets) -> AnyMap:
        """The map by which each output reads this grid's rows at these offsets from it."""
        return self.pyramid.remember(
            ("map", self.key, output.key, offsets),
            lambda: map_between(*self._keys(output, offsets)),
        )

    def table_through(self, output: "Grid", offsets: Offsets) -> Tensor:
        """For each offset and output, this grid's row there counted from 1, or 0 for none."""
        return self.pyramid.remember(
            ("table", self.key, output.key, offsets),
            lambda: neighbours(*self._keys(output, offsets), len(offsets)),
        )

    def rows_at(self, cells: Tensor) -> Tensor:
        """For any integer coordinates, this grid's row there counted from 1, or 0 for none."""
        packing = Packing(self.box)
        low, high = (per_column(corner[0], corner[1:], cells) for corner in self.box)
        is_inside = ((cells >= low) & (cells <= high)).all(dim=1)
        keys = packing.pack(cells).where(is_inside, -1)
        return neighbours(packing.pack(self.coordinates), keys, [0], 1)[0].long()

    def _keys(self, output: "Grid", offsets: Offsets) -> tuple[Tensor, Tensor, list[int]]:
        packing = Packing(self.box.joined(output.box).grown(offsets))
        keys = packing.pack(self.coordinates)
        output_keys = keys if output.key == self.key else packing.pack(output.coordinates)
        return keys, output_keys, packing.distances(offsets)


def round_down(coordinates: Tensor, strides: Sequence[int]) -> Tensor:
    """The corner of the cell that holds each row, as int32. At stride 0 that is the origin."""
    cells = (coordinates.floor() if coordinates.is_floating_point() else coordinates).int()
    if set(strides) == {1}:
        return cells
    steps = per_column(1, strides, cells)
    return cells // steps.clamp(min=1) * steps


def _in_units(coordinates: Tensor, stride: int) -> Tensor:
    return torch.cat([coordinates[:, :1], coordinates[:, 1:] // stride], dim=1)  # floors
