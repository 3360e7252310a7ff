"""The coordinates of a sparse tensor at one stride, with access to the cached kernel maps."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dpengine.errors import UsageError
from dpengine.sparse.kernel_map import KernelMap, map_between
from dpengine.sparse.keys import distinct_rows
from dpengine.sparse.pyramid import MapKey, Pyramid


@dataclass(frozen=True, eq=False)
class Grid:
    """Distinct rows of (cloud, x, y, z), in finest-grid units and multiples of `stride`."""

    pyramid: Pyramid
    stride: int

    @property
    def coordinates(self) -> Tensor:
        return self.pyramid.coordinates[self.stride]

    def to(self, device: torch.device) -> "Grid":
        return Grid(self.pyramid.to(device), self.stride)

    def coarser(self, factor: int) -> "Grid":
        stride, known = self.stride * factor, self.pyramid.coordinates
        if stride not in known:
            cells = _in_units(self.coordinates, stride)
            cells = cells[distinct_rows(cells, self.pyramid.box.in_units(stride))[0]]
            known[stride] = torch.cat([cells[:, :1], cells[:, 1:] * stride], dim=1)
        return Grid(self.pyramid, stride)

    def finer(self, factor: int) -> "Grid":
        if self.stride % factor or self.stride // factor not in self.pyramid.coordinates:
            raise UsageError(
                f"A transposed convolution of stride {factor} has no finer coordinates to return "
                f"to from stride {self.stride}. It must follow a convolution of the same stride."
            )
        return Grid(self.pyramid, self.stride // factor)

    def map_to(self, output: "Grid", size: int, dilation: int) -> KernelMap:
        """The map of a convolution from this grid to itself or a coarser one."""
        key, maps = MapKey(self.stride, output.stride, size, dilation), self.pyramid.maps
        if key not in maps:
            factor, cells = output.stride // self.stride, _in_units(self.coordinates, self.stride)
            output_cells = cells if factor == 1 else _in_units(output.coordinates, self.stride)
            box = self.pyramid.box.in_units(self.stride, factor)
            maps[key] = map_between(cells, output_cells, box, size, dilation)
        return maps[key]


def _in_units(coordinates: Tensor, stride: int) -> Tensor:
    return torch.cat([coordinates[:, :1], coordinates[:, 1:] // stride], dim=1)  # floors
