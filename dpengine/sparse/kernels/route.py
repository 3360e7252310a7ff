"""The route: one direction of a kernel map, with its pairs arranged for matrix products."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from dpengine.sparse.kernels.memory import empty

BLOCK = 128
"""Slots per block."""
TILE = 16384
"""Target rows per tile."""


class Shape(NamedTuple):
    """What the host knows of a route, so that layers never have to ask the device."""

    runs: list[list[int]]
    """The number of pairs in each run, by tile and offset."""
    volume: int
    """The kernel's number of offsets."""
    is_mirrored: bool = False
    """Whether offsets count from the kernel's end."""


class Route(NamedTuple):
    """Pairs of a source row and a target row, one to a slot. All tensors are int32.

    The targets are cut into tiles, which bound the memory that a layer works in. The pairs of one
    tile and one kernel offset are a run, padded to whole blocks. So a block needs only one matrix
    of the kernel, and products come in few shapes.
    """

    shape: Shape
    sources: Tensor
    """Each slot's source row."""
    targets: Tensor
    """Each slot's target row, counted from 1. Padding has 0."""
    slots: Tensor
    """The slots that hold a pair, by target row."""
    row_starts: Tensor
    """Where each target row's `slots` begin."""
    offsets: Tensor
    """Each block's kernel offset."""
    run_starts: Tensor
    """Each run's first block."""

    def add_up(self, products: Tensor) -> Tensor:
        """Sum a row per slot into the targets. Unlike `index_add_`, this needs no atomics."""
        return embedding_bag(self.slots, products, self.row_starts, mode="sum")

    def mirrored(self) -> "Route":
        return self._replace(shape=self.shape._replace(is_mirrored=True))

    def parts(self, most_slots: int) -> Iterator[tuple[slice, "Route"]]:
        """Ranges of target rows with their routes: as many tiles as fit, and at least one."""
        tiles, volume, _ = self.shape
        step = max(1, most_slots // (BLOCK * max(_blocks_in([tile]) for tile in tiles)))
        block = pair = 0
        for first in range(0, len(tiles), step):
            runs, rows = tiles[first : first + step], slice(first * TILE, (first + step) * TILE)
            end_block, end_pair = block + _blocks_in(runs), pair + sum(map(sum, runs))
            span = slice(block * BLOCK, end_block * BLOCK)
            part = Route(
                self.shape._replace(runs=runs),
                self.sources[span],
                (self.targets[span] - rows.start).clamp_min_(0),
                self.slots[pair:end_pair] - span.start,
                self.row_starts[rows] - pair,
                self.offsets[block:end_block],
                self.run_starts[first * volume : (first + step) * volume] - block,
            )
            yield rows, part
            block, pair = end_block, end_pair


def blocks_for(pairs: int) -> int:
    return -(-pairs // BLOCK)


def lay_out(*tables: Tensor) -> list[Route]:
    """A route for each table, with one wait for the device in all.

    A table gives, for each offset and target row, the source row counted from 1, or 0 for none.
    """
    ranks = [torch.sign(table, out=empty(table, *table.shape)).cumsum_(1) for table in tables]
    tile_ends = [torch.cat([rank[:, TILE - 1 : -1 : TILE], rank[:, -1:]], 1).T for rank in ranks]
    totals = [pad(ends, (0, 0, 1, 0)) for ends in tile_ends]
    on_host = torch.cat(totals).cpu().split([len(total) for total in totals])
    runs = [total.diff(dim=0).tolist() for total in on_host]
    return [_route(*each) for each in zip(tables, ranks, totals, runs, strict=True)]


def _route(table: Tensor, rank: Tensor, total: Tensor, runs: list[list[int]]) -> Route:
    """`rank` counts an offset's pairs up to each row, and `total` up to the start of each tile."""
    (volume, rows), block_count = table.shape, _blocks_in(runs)
    blocks = (total.diff(dim=0).flatten() + (BLOCK - 1)) // BLOCK
    run_starts = blocks.cumsum(0, dtype=torch.int32) - blocks
    offsets = torch.repeat_interleave(blocks, output_size=block_count) % volume

    target, offset = table.bool().T.nonzero_static(size=sum(map(sum, runs))).unbind(1)
    entry = target.add(offset, alpha=rows)
    run = offset.add(target // TILE, alpha=volume)
    slot_of_rank_0 = run_starts * BLOCK - total[:-1].flatten() - 1
    slots = rank.flatten().index_select(0, entry) + slot_of_rank_0.index_select(0, run)
    places, source = slots.long(), table.flatten().index_select(0, entry) - 1
    sources = slots.new_zeros(block_count * BLOCK).scatter_(0, places, source)
    targets = torch.zeros_like(sources).scatter_(0, places, target.int() + 1)
    row_counts = slots.new_zeros(rows).scatter_add_(0, target, torch.ones_like(slots))
    row_starts = row_counts.cumsum(0, dtype=torch.int32) - row_counts
    return Route(Shape(runs, volume), sources, targets, slots, row_starts, offsets, run_starts)


def _blocks_in(runs: list[list[int]]) -> int:
    return sum(blocks_for(pairs) for tile in runs for pairs in tile)
