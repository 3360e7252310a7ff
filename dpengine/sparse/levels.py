"""Builds all the levels and maps of a network at once, with one wait for the device.

One at a time, each level and each map would wait for its own size, and take its own launches.
"""

from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad

from dpengine.parallel.device.transfer import to_device
from dpengine.sparse.kernels.choice import kernels_for
from dpengine.sparse.kernels.tables import Table, TableMap
from dpengine.sparse.keys import Box, Packing
from dpengine.sparse.pyramid import MapKey
from dpengine.sparse.window import box_offsets


def strides_of(keys: Collection[MapKey]) -> list[int]:
    return sorted({1, *(stride for key in keys for stride in key[:2])})


def levels_of(coordinates: Tensor, strides: Sequence[int]) -> tuple[Box, dict[int, Tensor]]:
    """The box around some int32 rows, and their distinct cells at each stride, in key order."""
    units = _constants([[1, each, each, each] for each in strides], coordinates)[:, None]
    cells = coordinates.div(units, rounding_mode="floor") * units
    low, high = cells.amin((0, 1)), coordinates.amax(0)
    # The box is not on the host yet, so the keys are packed by sizes that are on the device.
    row, plane, cloud = (high - low + 1)[1:].cumprod(0)
    weights = torch.stack([cloud, torch.ones_like(row), row, plane])
    keys, order = ((cells - low) * weights).sum(2).sort(dim=1)
    is_first = pad(keys[:, 1:] != keys[:, :-1], (1, 0), value=True)
    numbers = torch.cat([coordinates.amin(0), high, is_first.sum(1)]).tolist()
    box, counts = Box(numbers[:4], numbers[4:8]), numbers[8:]
    Packing(box, margin=max(strides))  # it refuses a box whose keys have overflowed
    level, place = is_first.nonzero_static(size=sum(counts)).unbind(1)
    distinct = cells[level, order[level, place]].int()
    return box, dict(zip(strides, distinct.split(counts), strict=True))


def tables_of(
    box: Box,
    levels: Mapping[int, Tensor],
    keys: Collection[MapKey],
    sizes: Mapping[int, int] | None = None,
) -> dict[MapKey, TableMap]:
    """The maps between the levels of `levels_of`, without a wait. `sizes` are for padding."""
    margin = max(key.output_stride + key.stride * key.kernel_size * key.dilation for key in keys)
    packing, rows = Packing(box, margin), [len(level) for level in levels.values()]
    # A symmetric map is its own way back, through the opposite offsets.
    searches = [(key, sign) for key in keys for sign in ((1,) if _is_symmetric(key) else (1, -1))]
    offsets = [[sign * each for each in _offsets(key, packing)] for key, sign in searches]
    ends = [key[:2] if sign > 0 else key[1::-1] for key, sign in searches]
    widths = [(sizes or {}).get(target, len(levels[target])) for _, target in ends]
    origin = [each - margin for each in box.low]
    numbers = [origin, packing.strides, widths, list(accumulate(widths, initial=0))[:-1], *offsets]
    joined = torch.cat(list(levels.values()))
    on_device = _constants([x for each in numbers for x in each], joined)
    low, weights, repeats, starts, *steps = on_device.split(list(map(len, numbers)))

    packed = dict(zip(levels, ((joined - low) * weights).sum(1).split(rows), strict=True))
    places = torch.arange(max(rows), device=joined.device)
    in_order = {stride: (own, places[: len(own)]) for stride, own in packed.items()}
    in_order[1] = packed[1].sort()  # the finest level alone keeps the order that it was given
    if sizes:
        packed = dict(
            zip(sizes, joined_with_padding(packed, sizes).split(list(sizes.values())), strict=True)
        )
    search = kernels_for(joined.device, torch.float32).search
    found = [
        search(*in_order[source], packed[target], own)
        for (source, target), own in zip(ends, steps, strict=True)
    ]
    orders = _orders([sort_key for _, sort_key in found], starts, repeats).split(widths)
    tables = {x: Table(y[0], order) for x, y, order in zip(searches, found, orders, strict=True)}
    return {
        key: TableMap(tables[key, 1], tables.get((key, -1)) or tables[key, 1].mirrored())
        for key in keys
    }


def joined_with_padding(levels: Mapping[int, Tensor], sizes: Mapping[int, int]) -> Tensor:
    """The levels one after the other, each filled up to its size with rows of -1."""
    first = next(iter(levels.values()))
    filler = first.new_full((max(sizes.values()), *first.shape[1:]), -1)
    return torch.cat([x for s, own in levels.items() for x in (own, filler[: sizes[s] - len(own)])])


def _orders(sort_keys: list[Tensor], starts: Tensor, repeats: Tensor) -> Tensor:
    """One sort for all tables. Each table's start, in the high bits, keeps its rows together."""
    joined = torch.cat(sort_keys)
    start = starts.repeat_interleave(repeats, output_size=len(joined))
    return (joined.add(start, alpha=2**31).argsort(stable=True) - start).int()


def _is_symmetric(key: MapKey) -> bool:
    return key.stride == key.output_stride and key.kernel_size % 2 == 1


def _offsets(key: MapKey, packing: Packing) -> list[int]:
    steps = (key.dilation * key.stride,) * 3
    return packing.distances(box_offsets((key.kernel_size,) * 3, steps))


def _constants(values: Sequence[object], like: Tensor) -> Tensor:
    return to_device(torch.tensor(values, dtype=torch.int64, device="cpu"), like.device)
