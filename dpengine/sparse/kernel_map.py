"""Builds kernel maps: the pairs of input and output rows for each offset of a kernel."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dpengine.parallel.device.transfer import to_device
from dpengine.sparse.kernels.choice import is_fused, kernels_for
from dpengine.sparse.kernels.memory import empty
from dpengine.sparse.kernels.route import Route, lay_out
from dpengine.sparse.kernels.tables import Table, TableMap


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
        """The routes from which `of` makes this map again."""
        return [self.forward, self.backward] if self.centre is None else [self.forward]

    def reversed(self) -> "KernelMap":
        return KernelMap(self.backward, self.forward, self.centre)


AnyMap = KernelMap | TableMap
"""The plain layers take the first kind, and the fused kernels the second."""


def map_between(inputs: Tensor, outputs: Tensor, offsets: list[int]) -> AnyMap:
    """The map of a kernel. Through offset k, an output reads the input with key `output + k`.

    The keys and the offsets come from one `Packing`, with room for every offset.
    """
    volume = len(offsets)
    is_symmetric = volume > 1 and volume % 2 and offsets == [-x for x in reversed(offsets)]
    if is_fused(inputs.device, torch.float32):
        return _tables_between(inputs, outputs, offsets, bool(outputs is inputs and is_symmetric))
    if outputs is inputs and is_symmetric:
        # Around the same cells, the offsets after the centre mirror those before it.
        before = neighbours(inputs, inputs, offsets, volume // 2)
        centre = before.new_zeros(1, len(inputs))
        after = inverse_table(before.flip(0), len(inputs))
        table = torch.cat([before, centre, after], out=empty(before, volume, len(inputs)))
        return KernelMap.of(*lay_out(table))
    table = neighbours(inputs, outputs, offsets, volume)
    return KernelMap.of(*lay_out(table, inverse_table(table, len(inputs))))


def _tables_between(
    inputs: Tensor, outputs: Tensor, offsets: list[int], is_symmetric: bool
) -> TableMap:
    def table(sources: Tensor, targets: Tensor, steps: Tensor) -> Table:
        search = kernels_for(sources.device, torch.float32).search
        found, sort_keys = search(*sources.sort(), targets, steps)
        return Table(found, sort_keys.argsort(stable=True).int())

    steps = to_device(torch.tensor(offsets, device="cpu"), inputs.device)
    forward = table(inputs, outputs, steps)
    return TableMap(forward, forward.mirrored() if is_symmetric else table(outputs, inputs, -steps))


def neighbours(inputs: Tensor, outputs: Tensor, offsets: list[int], count: int) -> Tensor:
    """For the first `count` offsets of each output, the input row from 1, or 0 for none."""
    if not len(inputs):
        return outputs.new_zeros(count, len(outputs), dtype=torch.int32)
    keys, order = inputs.sort()
    rows = order.int() + 1
    length = _line_length(offsets)
    lines = to_device(torch.tensor(offsets[:count:length], device="cpu"), keys.device)

    # The cells of a line along x have consecutive keys, so one search serves the whole line.
    wanted = lines[:, None] + outputs
    place = torch.searchsorted(keys, wanted).flatten()
    found = []
    for _ in range(length):
        place.clamp_max_(len(keys) - 1)
        hit = keys.index_select(0, place) == wanted.flatten()
        found.append((rows.index_select(0, place) * hit).view_as(wanted))
        place += hit
        wanted += 1
    return torch.stack(found, dim=1).flatten(0, 1)[:count]


def _line_length(offsets: list[int]) -> int:
    """The greatest length that cuts the offsets into lines of consecutive keys."""
    starts = [k for k in range(1, len(offsets)) if offsets[k] != offsets[k - 1] + 1]
    return math.gcd(len(offsets), *starts)


def inverse_table(table: Tensor, sources: int) -> Tensor:
    """The table from the other end. Column 0 collects the entries that have no source."""
    targets = torch.arange(1, table.shape[1] + 1, dtype=table.dtype, device=table.device)
    inverse = table.new_zeros(len(table), sources + 1)
    return inverse.scatter_(1, table.long(), targets.expand_as(table))[:, 1:]
