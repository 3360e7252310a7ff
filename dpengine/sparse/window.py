"""The shape of a kernel: which offsets it reads, and how far it moves between outputs."""

from functools import cache
from itertools import product
from operator import mul
from typing import NamedTuple

from dpengine.sparse.keys import Offsets


class Window(NamedTuple):
    """A size, a stride and a dilation for each axis."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    cells: Offsets | None = None
    """The offsets before dilation, for a kernel that doesn't fill its box."""

    @property
    def is_cube(self) -> bool:
        return self.cells is None and len(set(self.size)) == len(set(self.dilation)) == 1

    @property
    def volume(self) -> int:
        return len(self.offsets(self.stride))

    def for_pooling(self) -> "Window":
        """A pool whose size is its stride covers its output's cell, even if the size is odd."""
        if self.size != self.stride or self.cells is not None:
            return self
        cells = tuple(cell[::-1] for cell in product(*map(range, reversed(self.size))))
        return self._replace(dilation=(1,) * len(self.size), cells=cells)

    def offsets(self, strides: tuple[int, ...]) -> Offsets:
        """In units of the finest grid, for a kernel that lies on a grid of these strides."""
        steps = tuple(map(mul, strides, self.dilation))
        if self.cells is None:
            return box_offsets(self.size, steps)
        return tuple(tuple(map(mul, cell, steps)) for cell in self.cells)


@cache
def box_offsets(size: tuple[int, ...], steps: tuple[int, ...]) -> Offsets:
    """With x varying fastest. Odd sizes are centred; even ones start at 0."""
    axes = [
        [(index - length // 2 * (length % 2)) * step for index in range(length)]
        for length, step in zip(size, steps, strict=True)
    ]
    return tuple(offset[::-1] for offset in product(*reversed(axes)))
