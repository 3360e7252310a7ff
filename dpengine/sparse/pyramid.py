"""The cache of one input's coordinates at every stride, and of the kernel maps between them.

It is packed into a single tensor when it is pickled or copied to another device.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from dpengine.parallel.batchnorm.padding import Padding
from dpengine.parallel.device.transfer import to_device
from dpengine.sparse.kernel_map import AnyMap, KernelMap
from dpengine.sparse.kernels.choice import is_fused
from dpengine.sparse.kernels.route import Route, Shape
from dpengine.sparse.keys import Box

T = TypeVar("T")


class MapKey(NamedTuple):
    stride: int
    output_stride: int
    kernel_size: int
    dilation: int


class Level(NamedTuple):
    """Names a set of coordinates: its stride along each axis, and a name among those strides."""

    strides: tuple[int, ...]
    name: str = ""


class _Outline(NamedTuple):
    box: Box
    strides: list[int | Level]
    routes: dict[MapKey, list[Shape]]
    sizes: list[int]


@dataclass
class Pyramid:
    """The coordinates and the maps that all sparse tensors made from one input share.

    It is sent as one tensor, because each tensor costs a file descriptor between processes, or a
    copy to a device.
    """

    box: Box
    """Once aligned to a level's strides, it holds that level."""
    coordinates: dict[int | Level, Tensor]
    """By stride for the ordinary levels: unnamed, in three dimensions, with one stride."""
    maps: dict[MapKey, AnyMap] = field(default_factory=dict)
    """Those of cubic kernels between ordinary levels."""
    points: dict[Level, Tensor] = field(default_factory=dict)
    """Rows of real-valued coordinates, which travel beside the rest."""
    derived: dict[Hashable, Any] = field(default_factory=dict)
    """All other maps and tables. They don't travel, and are built again when needed."""

    def padding_at(self, stride: int) -> Padding | None:
        """Which of a level's rows are padding, if any are."""
        return None

    def remember(self, key: Hashable, build: Callable[[], T]) -> T:
        if key not in self.derived:
            self.derived[key] = build()
        return cast(T, self.derived[key])

    def to(self, device: torch.device) -> "Pyramid":
        """A copy, even on the same device: what is built on it later isn't added to this one."""
        points = {level: to_device(rows, device) for level, rows in self.points.copy().items()}
        coordinates = self.coordinates.copy()
        if not coordinates or next(iter(coordinates.values())).device == device:
            return Pyramid(self.box, coordinates, self.maps.copy(), points)
        outline, values = self._pack(with_maps=not is_fused(device, torch.float32))
        return _unpack(outline, to_device(values, device), points)

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.coordinates:
            return Pyramid, (self.box, {}, {}, self.points)
        return _unpack, (*self._pack(), self.points)

    def _pack(self, with_maps: bool = True) -> tuple[_Outline, Tensor]:
        """Pack it into one tensor, without the fused kernels' tables, which a GPU rebuilds fast."""
        # The maps are copied first, in case another thread is adding levels and maps.
        every_map, coordinates = self.maps.copy(), self.coordinates.copy()
        maps = {key: x for key, x in every_map.items() if with_maps and isinstance(x, KernelMap)}
        tensors = [level.flatten() for level in coordinates.values()]
        tensors += [x for pairs in maps.values() for route in pairs.routes for x in route[1:]]
        shapes = {key: [route.shape for route in pairs.routes] for key, pairs in maps.items()}
        outline = _Outline(self.box, list(coordinates), shapes, [len(x) for x in tensors])
        return outline, torch.cat(tensors)


def _unpack(
    outline: _Outline, values: Tensor, points: dict[Level, Tensor] | None = None
) -> Pyramid:
    tensors, per_route = iter(values.split(outline.sizes)), len(Route._fields) - 1
    columns = len(outline.box.low)
    coordinates = {stride: next(tensors).view(-1, columns) for stride in outline.strides}
    maps: dict[MapKey, AnyMap] = {
        key: KernelMap.of(*(Route(shape, *islice(tensors, per_route)) for shape in shapes))
        for key, shapes in outline.routes.items()
    }
    return Pyramid(outline.box, coordinates, maps, points or {})
