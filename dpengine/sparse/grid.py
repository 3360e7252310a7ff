"""The coordinates of a sparse tensor, with the maps that layers have asked for."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from dpengine.errors import UsageError
from dpengine.sparse.kernel_map import KernelMap, map_between
from dpengine.sparse.keys import distinct_rows


@dataclass
class _Pyramid:
    """All that has been worked out from one input. It lives as long as any of its tensors."""

    coordinates: dict[int, Tensor]
    maps: dict[tuple[int, int, int, int], KernelMap] = field(default_factory=dict)


class Grid:
    """Distinct rows of (cloud, x, y, z), in finest-grid units and multiples of `stride`."""

    def __init__(self, pyramid: _Pyramid, stride: int) -> None:
        self._pyramid = pyramid
        self.stride = stride
        self.coordinates = pyramid.coordinates[stride]

    @classmethod
    def of(cls, coordinates: Tensor, stride: int) -> "Grid":
        return cls(_Pyramid({stride: coordinates}), stride)

    def coarser(self, factor: int) -> "Grid":
        stride, known = self.stride * factor, self._pyramid.coordinates
        if stride not in known:
            cells = _in_units(self.coordinates, stride)
            cells = cells[distinct_rows(cells)[0]]
            known[stride] = torch.cat([cells[:, :1], cells[:, 1:] * stride], dim=1)
        return Grid(self._pyramid, stride)

    def finer(self, factor: int) -> "Grid":
        if self.stride % factor or self.stride // factor not in self._pyramid.coordinates:
            raise UsageError(
                f"A transposed convolution of stride {factor} has no finer coordinates to return "
                f"to from stride {self.stride}. It must follow a convolution of the same stride."
            )
        return Grid(self._pyramid, self.stride // factor)

    def map_to(self, output: "Grid", size: int, dilation: int) -> KernelMap:
        """The map of a convolution from this grid to itself or a coarser one."""
        key, maps = (self.stride, output.stride, size, dilation), self._pyramid.maps
        if key not in maps:
            cells = _in_units(self.coordinates, self.stride)
            same = output.stride == self.stride
            output_cells = cells if same else _in_units(output.coordinates, self.stride)
            maps[key] = map_between(cells, output_cells, size, dilation)
        return maps[key]


def _in_units(coordinates: Tensor, stride: int) -> Tensor:
    return torch.cat([coordinates[:, :1], coordinates[:, 1:] // stride], dim=1)  # floors
