"""The cache of one input's coordinates at every stride, and of the kernel maps between them.

It is packed into a single tensor when it is pickled or copied to another device.
"""

from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpengine.parallel.device.transfer import to_device
from dpengine.sparse.kernel_map import KernelMap
from dpengine.sparse.kernels.route import Route, Shape
from dpengine.sparse.keys import Box


class MapKey(NamedTuple):
    stride: int
    output_stride: int
    kernel_size: int
    dilation: int


class _Outline(NamedTuple):
    box: Box
    strides: list[int]
    routes: dict[MapKey, list[Shape]]
    sizes: list[int]


@dataclass
class Pyramid:
    """It lives as long as any of its sparse tensors.

    It travels as one tensor: each costs a file descriptor between processes, or a copy to a device.
    """

    box: Box
    coordinates: dict[int, Tensor]
    """By stride."""
    maps: dict[MapKey, KernelMap] = field(default_factory=dict)

    def to(self, device: torch.device) -> "Pyramid":
        """A copy, even on the same device: what is built on it later isn't added to this one."""
        if next(iter(self.coordinates.values())).device == device:
            return Pyramid(self.box, self.coordinates.copy(), self.maps.copy())
        outline, values = self._pack()
        return _unpack(outline, to_device(values, device))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, self._pack()

    def _pack(self) -> tuple[_Outline, Tensor]:
        # The maps are copied first, in case another thread is adding levels and maps.
        maps, coordinates = self.maps.copy(), self.coordinates.copy()
        tensors = [level.flatten() for level in coordinates.values()]
        tensors += [x for pairs in maps.values() for route in pairs.routes for x in route[1:]]
        shapes = {key: [route.shape for route in pairs.routes] for key, pairs in maps.items()}
        outline = _Outline(self.box, list(coordinates), shapes, [len(x) for x in tensors])
        return outline, torch.cat(tensors)


def _unpack(outline: _Outline, values: Tensor) -> Pyramid:
    tensors, per_route = iter(values.split(outline.sizes)), len(Route._fields) - 1
    coordinates = {stride: next(tensors).view(-1, 4) for stride in outline.strides}
    maps = {
        key: KernelMap.of(*(Route(shape, *islice(tensors, per_route)) for shape in shapes))
        for key, shapes in outline.routes.items()
    }
    return Pyramid(outline.box, coordinates, maps)
