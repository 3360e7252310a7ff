"""Which input row feeds which output row, through which offset of a kernel."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from dpengine.sparse.keys import Packing


class Side:
    """One end of a kernel map's pairs: the input rows, or the output rows."""

    def __init__(self, rows: Tensor, size: int) -> None:
        self.rows = rows
        self._size = size
        self._bags: tuple[Tensor, Tensor] | None = None

    def add_up(self, values: Tensor) -> Tensor:
        """Sum one value per pair into this side's rows.

        Unlike `index_add_`, this needs no atomics, so it is repeatable on a GPU.
        """
        if self._bags is None:
            rows, pairs = self.rows.sort(stable=True)
            counts = rows.new_zeros(self._size).scatter_add_(0, rows, torch.ones_like(rows))
            self._bags = pairs, counts.cumsum(0) - counts
        pairs, starts = self._bags
        return torch.nn.functional.embedding_bag(pairs, values, starts, mode="sum")


@dataclass(frozen=True)
class KernelMap:
    inputs: Side
    outputs: Side
    counts: list[int]
    """Pairs per offset."""
    centre: int | None = None
    """The offset that pairs each row with itself. Its pairs are left out, as they need no list."""

    def by_offset(self) -> Iterator[tuple[int, Tensor, Tensor, slice]]:
        """Each offset that has pairs: its input rows, its output rows, and its span of pairs."""
        start = 0
        for offset, count in enumerate(self.counts):
            if count:
                span = slice(start, start + count)
                yield offset, self.inputs.rows[span], self.outputs.rows[span], span
                start += count

    def reversed(self) -> "KernelMap":
        return KernelMap(self.outputs, self.inputs, self.counts, self.centre)


def map_between(inputs: Tensor, outputs: Tensor, size: int, dilation: int) -> KernelMap:
    """The map of a kernel over rows of (cloud, x, y, z), in units of the input's stride.

    Offset k is ix + size * (iy + size * iz). Odd sizes are centred; even ones start at 0.
    """
    # Around the same cells, the offsets after the centre mirror those before it.
    symmetric = outputs is inputs and size % 2 == 1
    searched = size**3 // 2 if symmetric else size**3
    sources, targets, counts = _find_pairs(inputs, outputs, size, dilation, searched)
    if symmetric:
        sources, targets = (
            torch.cat([sources, targets.flip(0)]),
            torch.cat([targets, sources.flip(0)]),
        )
        counts = [*counts, 0, *reversed(counts)]
    centre = searched if symmetric else None
    return KernelMap(Side(sources, len(inputs)), Side(targets, len(outputs)), counts, centre)


def _find_pairs(
    inputs: Tensor, outputs: Tensor, size: int, dilation: int, offsets: int
) -> tuple[Tensor, Tensor, list[int]]:
    """The input and output rows that the first `offsets` offsets pair, and how many each does."""
    if not offsets or not len(inputs):
        nothing = inputs.new_zeros(0, dtype=torch.int64)
        return nothing, nothing, [0] * offsets
    packing = Packing(torch.cat([inputs, outputs]), margin=size * dilation)
    keys, order = packing.pack(inputs).sort()
    steps = (torch.arange(size, device=keys.device) - size // 2 * (size % 2)) * dilation
    _, _, y_stride, z_stride = packing.strides
    lines = (steps[:, None] * z_stride + steps * y_stride).flatten()[: -(-offsets // size)]

    # The cells of a line along x have consecutive keys, so one search serves the whole line.
    wanted = lines[:, None] + steps[0] + packing.pack(outputs)
    places, hits = [], []
    for along in range(size):
        if along == 0 or dilation > 1:
            place = torch.searchsorted(keys, wanted)
        place = place.clamp_max(len(keys) - 1)
        places.append(place)
        hits.append(keys[place] == wanted)
        place, wanted = place + hits[-1], wanted + dilation

    hit = torch.stack(hits, dim=1).flatten(0, 1)[:offsets]
    offset, targets = hit.nonzero().unbind(1)
    sources = order[torch.stack(places, dim=1).flatten(0, 1)[offset, targets]]
    return sources, targets.contiguous(), hit.sum(1).tolist()
