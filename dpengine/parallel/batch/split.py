"""`scatter`: cut a nested batch into one shard per device."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpengine.parallel.batch import clouds
from dpengine.parallel.batch.containers import map_leaves
from dpengine.parallel.batch.layout import Layout
from dpengine.parallel.device.transfer import to_device


class Shard(NamedTuple):
    batch: Any
    weight: float
    """What a plain mean over it counts for: its samples, or 1 for a whole loader batch."""
    rows: tuple[Tensor, ...] = ()
    """For each ragged field whose samples are interleaved, a mask of the shard's rows."""
    process: int = 0
    """The one that runs it."""
    staged: Callable[[], Any] | None = None
    """Gives a copy of the batch that is already on its way to the device, or else None."""


def split(batch: Any, parts: int, dim: int = 0, as_chunks: bool = False) -> list[Shard]:
    """At most `parts` shards, none empty, still where the batch was.

    `as_chunks` gives the sizes of `torch.chunk`: 2, 2, 1 and not 2, 1, 1, 1.
    """
    layout = Layout()
    cut = layout.read(batch, dim)
    samples, ragged = layout.samples, layout.row_samples.values()
    if not samples:
        return []
    if ragged:
        loads = torch.cat([rows.long() for rows in ragged]).bincount(minlength=samples)
        bounds = _balanced(loads, min(parts, samples))
    elif as_chunks:
        bounds = [*range(0, samples, -(-samples // parts)), samples]
    else:
        each, spare = divmod(samples, parts)
        bounds = [index * each + min(index, spare) for index in range(min(parts, samples) + 1)]
    interleaved = [rows for rows in ragged if (rows.diff() < 0).any()]
    return [
        Shard(
            cut(start, stop),
            stop - start,
            tuple(clouds.rows_of(rows, start, stop) for rows in interleaved),
        )
        for start, stop in pairwise(bounds)
    ]


def in_batch_order(output: Any, shards: Sequence[Shard]) -> Any:
    """Put a joined output that has a row per point back into the order of the batch's points."""
    orders = {}
    for masks in zip(*(shard.rows for shard in shards), strict=True):
        orders[len(masks[0])] = torch.cat([mask.nonzero()[:, 0] for mask in masks]).argsort()

    def reorder(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and leaf.ndim and len(leaf) in orders:
            return leaf[to_device(orders[len(leaf)], leaf.device)]
        return leaf

    return map_leaves(reorder, output) if orders else output


def _balanced(loads: Tensor, parts: int) -> list[int]:
    """Bounds at which each part comes nearest to an even share of the load that is left."""
    so_far = [0, *loads.cumsum(0).tolist()]
    bounds = [0]
    for left in range(parts, 1, -1):
        start = bounds[-1]
        target = so_far[start] + (so_far[-1] - so_far[start]) / left
        stops = range(start + 1, len(loads) - left + 2)
        bounds.append(min((abs(so_far[stop] - target), stop) for stop in stops)[1])
    return [*bounds, len(loads)]
