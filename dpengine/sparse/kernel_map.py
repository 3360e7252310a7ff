"""Builds kernel maps: the pairs of input and output rows for each offset of a kernel."""

from typing import NamedTuple

import torch
from torch import Tensor

from dpengine.sparse.kernels.memory import empty
from dpengine.sparse.kernels.route import Route, lay_out
from dpengine.sparse.keys import Box, Packing


class KernelMap(NamedTuple):
    forward: Route
    """From inputs to outputs."""
    backward: Route
    centre: int | None = None
    """The offset that pairs each row with itself. Its pairs need no list, so routes omit them."""

    @classmethod
    def of(cls, forward: Route, backward: Route | None = None) -> "KernelMap":
        """A symmetric map needs one route: the way back is the same, through opposite offsets."""
        if backward is None:
            return cls(forward, forward.mirrored(), forward.shape.volume // 2)
        return cls(forward, backward)

    @property
    def routes(self) -> list[Route]:
        """What `of` takes."""
        return [self.forward, self.backward] if self.centre is None else [self.forward]

    def reversed(self) -> "KernelMap":
        return KernelMap(self.backward, self.forward, self.centre)


def map_between(inputs: Tensor, outputs: Tensor, box: Box, size: int, dilation: int) -> KernelMap:
    """The map of a kernel over rows of (cloud, x, y, z) in a box, in units of the input's stride.

    Offset k is ix + size * (iy + size * iz). Odd sizes are centred; even ones start at 0.
    """
    if outputs is inputs and size % 2:
        # Around the same cells, the offsets after the centre mirror those before it.
        before = _neighbours(inputs, inputs, box, size, dilation, size**3 // 2)
        centre = before.new_zeros(1, len(inputs))
        after = _inverse(before.flip(0), len(inputs))
        table = torch.cat([before, centre, after], out=empty(before, size**3, len(inputs)))
        return KernelMap.of(*lay_out(table))
    table = _neighbours(inputs, outputs, box, size, dilation, size**3)
    return KernelMap.of(*lay_out(table, _inverse(table, len(inputs))))


def _neighbours(
    inputs: Tensor, outputs: Tensor, box: Box, size: int, dilation: int, offsets: int
) -> Tensor:
    """For the first `offsets` offsets of each output, the input row from 1, or 0 for none."""
    packing = Packing(box, margin=size * dilation)
    input_keys = packing.pack(inputs)
    output_keys = input_keys if outputs is inputs else packing.pack(outputs)
    keys, order = input_keys.sort()
    rows = order.int() + 1
    steps = (torch.arange(size, device=keys.device) - size // 2 * (size % 2)) * dilation
    _, _, y_stride, z_stride = packing.strides
    lines = (steps[:, None] * z_stride + steps * y_stride).flatten()[: -(-offsets // size)]

    # The cells of a line along x have consecutive keys, so one search serves the whole line.
    wanted = lines[:, None] + steps[0] + output_keys
    found = []
    for along in range(size):
        if along == 0 or dilation > 1:
            place = torch.searchsorted(keys, wanted).flatten()
        place.clamp_max_(len(keys) - 1)
        hit = keys.index_select(0, place) == wanted.flatten()
        found.append((rows.index_select(0, place) * hit).view_as(wanted))
        place += hit
        wanted += dilation
    return torch.stack(found, dim=1).flatten(0, 1)[:offsets]


def _inverse(table: Tensor, sources: int) -> Tensor:
    """The table from the other end. Column 0 collects the entries that have no source."""
    targets = torch.arange(1, table.shape[1] + 1, dtype=table.dtype, device=table.device)
    inverse = table.new_zeros(len(table), sources + 1)
    return inverse.scatter_(1, table.long(), targets.expand_as(table))[:, 1:]
