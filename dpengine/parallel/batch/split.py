"""`scatter`: cut a nested batch into one shard per device."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpengine.errors import UsageError
from dpengine.parallel.batch import clouds, columns
from dpengine.parallel.batch.containers import entries, map_leaves, path_to, rebuild
from dpengine.parallel.batch.layout import Cut, Layout
from dpengine.parallel.batch.markers import Zipped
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
    part_sizes: tuple[int, ...] = ()
    """For a shard of a `Zip`'s batch, how many samples it has of each part."""


class _Part(NamedTuple):
    """Fields that share their samples: a whole batch, or one loader's part of a `Zip`'s batch."""

    layout: Layout
    cut: Cut


def split(batch: Any, parts: int, dim: int = 0, as_chunks: bool = False) -> list[Shard]:
    """At most `parts` shards, none empty, still where the batch was.

    `as_chunks` gives the sizes of `torch.chunk`: 2, 2, 1 and not 2, 1, 1, 1.
    """
    if isinstance(batch, Zipped):
        return _split_zipped(batch, parts, dim)
    whole = _read(batch, dim, "batch")
    return _shards(whole, _bounds(whole.layout, parts, as_chunks))


def are_in_proportion(rounds: Sequence[Sequence[Shard]]) -> bool:
    """Whether one weight for each shard is right for the means over every part of a `Zip`."""
    sizes = [shard.part_sizes for shards in rounds for shard in shards if shard.part_sizes]
    return len({tuple(size // math.gcd(*own) for size in own) for own in sizes}) < 2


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


def _read(batch: Any, dim: int, path: str) -> _Part:
    likely, *others = columns.readings(batch) if dim == 0 else [batch]
    try:
        part = _Part(layout := Layout(), layout.read(likely, dim, path))
    except UsageError:
        for reading in others:
            with suppress(UsageError):
                return _Part(layout := Layout(), layout.read(reading, dim, path))
        raise
    if likely is batch and dim == 0 and layout.samples > 1:
        columns.question_fields(batch)
    return part


def _split_zipped(batch: Any, shards: int, dim: int) -> list[Shard]:
    """Every shard gets samples of every part, so the smallest part limits their number."""
    parts = list(_parts_of(batch, dim, "batch"))
    sizes = [part.layout.samples for part in parts]
    if not all(sizes):
        raise UsageError(
            f"The parts of a Zip's batch hold {sizes} samples, so it can't be split. Leave empty "
            "batches out of each loader."
        )
    shards, common = min(shards, *sizes), math.gcd(*sizes)
    if common >= shards and not any(part.layout.row_samples for part in parts):
        # Equal shares of every part keep a loss exact even if it has no counts.
        bounds = [[bound * size // common for bound in _even(common, shards)] for size in sizes]
    else:
        bounds = [_bounds(part.layout, shards, as_chunks=False) for part in parts]
    return [
        Shard(
            _with_parts(batch, (piece.batch for piece in pieces)),
            sum(piece.weight for piece in pieces),
            tuple(mask for piece in pieces for mask in piece.rows),
            part_sizes=tuple(int(piece.weight) for piece in pieces),
        )
        for pieces in zip(*map(_shards, parts, bounds), strict=True)
    ]


def _parts_of(batch: Any, dim: int, path: str) -> Iterator[_Part]:
    if isinstance(batch, Zipped):
        for key, item in (entries(batch) or {}).items():
            yield from _parts_of(item, dim, path_to(path, batch, key))
    else:
        yield _read(batch, dim, path)


def _with_parts(batch: Any, parts: Iterator[Any]) -> Any:
    if not isinstance(batch, Zipped):
        return next(parts)
    return rebuild(batch, {key: _with_parts(x, parts) for key, x in (entries(batch) or {}).items()})


def _shards(part: _Part, bounds: Sequence[int]) -> list[Shard]:
    interleaved = [rows for rows in part.layout.row_samples.values() if (rows.diff() < 0).any()]
    return [
        Shard(
            part.cut(start, stop),
            stop - start,
            tuple(clouds.rows_of(rows, start, stop) for rows in interleaved),
        )
        for start, stop in pairwise(bounds)
    ]


def _bounds(layout: Layout, parts: int, as_chunks: bool) -> list[int]:
    if not (samples := layout.samples):
        return []
    if ragged := layout.row_samples.values():
        loads = torch.cat([rows.long() for rows in ragged]).bincount(minlength=samples)
        return _balanced(loads, min(parts, samples))
    return (
        [*range(0, samples, -(-samples // parts)), samples] if as_chunks else _even(samples, parts)
    )


def _even(samples: int, parts: int) -> list[int]:
    each, spare = divmod(samples, parts)
    return [index * each + min(index, spare) for index in range(min(parts, samples) + 1)]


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
