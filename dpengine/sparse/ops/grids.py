"""Adds grids to a pyramid: given, generated, pruned and merged ones, and the clouds' origins."""

from collections.abc import Sequence
from itertools import pairwise
from operator import floordiv, mod, mul

import torch
from torch import Tensor
from torch.nn.functional import pad

from dpengine.errors import UsageError
from dpengine.parallel.device.transfer import to_device
from dpengine.sparse.grid import Grid, round_down
from dpengine.sparse.keys import Box, Offsets, distinct_rows, first_occurrences
from dpengine.sparse.pyramid import Level, Pyramid
from dpengine.sparse.window import Window


def empty_pyramid(dimension: int) -> Pyramid:
    return Pyramid(Box([0] * (dimension + 1), [0] * (dimension + 1)), {})


def insert(pyramid: Pyramid, coordinates: Tensor, level: Level) -> tuple[Grid, Tensor, Tensor]:
    """Add a grid of the distinct rows. Return it, the unique index and the inverse mapping."""
    box = Box.around(coordinates)
    first, inverse = first_occurrences(coordinates, box)
    if len(first) < len(coordinates):
        coordinates = coordinates[first]
    pyramid.box = pyramid.box.joined(box) if pyramid.coordinates else box
    return _add(pyramid, coordinates, level), first, inverse


def adopt(pyramid: Pyramid, grid: Grid) -> Grid:
    """The same rows as a grid of `pyramid`. Moving a batch gives each tensor its own pyramid."""
    if grid.pyramid is pyramid:
        return grid
    twin = Grid.at(pyramid, grid.level)
    if twin.exists and have_same_rows(twin, grid):
        return twin
    return insert(pyramid, grid.coordinates, grid.level)[0]


def have_same_rows(a: Grid, b: Grid) -> bool:
    return a.coordinates is b.coordinates or torch.equal(a.coordinates, b.coordinates)


def downsampled(grid: Grid, window: Window, expand: bool = False) -> Grid:
    """The outputs of a strided layer. `expand` takes every cell under a kernel on an input."""
    if not expand:
        return grid.coarser(window.stride)
    strides = tuple(map(mul, grid.level.strides, window.stride))
    cells = _spread(grid, window.offsets(grid.level.strides))
    if strides != grid.level.strides:
        cells = cells[(cells == round_down(cells, strides)).all(dim=1)]
    return _add(grid.pyramid, cells, Level(strides))


def upsampled(grid: Grid, window: Window, expand: bool = False) -> Grid:
    """The outputs of a transposed layer: the unnamed finer grid, or else all that it reaches."""
    strides = finer_strides(grid, window)
    known = Grid.at(grid.pyramid, Level(strides))
    if known.exists and not expand:
        return known
    return _add(grid.pyramid, _spread(grid, window.offsets(strides)), Level(strides))


def finer_strides(grid: Grid, window: Window) -> tuple[int, ...]:
    strides = grid.level.strides
    if not all(strides) or any(map(mod, strides, window.stride)):
        raise UsageError(
            f"A transposed layer of stride {list(window.stride)} can't divide the tensor stride "
            f"{list(strides)}. Give its input a tensor_stride that is a multiple of the layer's."
        )
    return tuple(map(floordiv, strides, window.stride))


def pruned(grid: Grid, rows: Tensor) -> Grid:
    return _add(grid.pyramid, grid.coordinates[rows], _fresh(grid, "pruned"))


def union(grids: Sequence[Grid]) -> tuple[Grid, Sequence[Tensor]]:
    """A grid of all their cells, and for each of them the places of its rows there."""
    strides = {grid.level.strides for grid in grids}
    if len(strides) > 1:
        raise UsageError(
            f"Tensors of different strides, {sorted(strides)}, can't be merged. Bring them to one "
            "stride first, with a strided or a transposed layer."
        )
    cells = torch.cat([grid.coordinates for grid in grids])
    merged, _, places = insert(grids[0].pyramid, cells, _fresh(grids[0], "merge"))
    return merged, places.split([len(grid.coordinates) for grid in grids])


def origins(pyramid: Pyramid, coordinates: Tensor) -> tuple[Grid, Tensor]:
    """A grid of stride 0 with a row for each cloud, in order, and the row of each coordinate.

    It has the clouds of the pyramid's first input too, so pruning doesn't shorten a batch.
    """
    clouds = coordinates[:, 0].int()
    level = Level((0,) * (coordinates.shape[1] - 1))
    cells = pad(clouds[:, None], (0, len(level.strides)))
    grid = Grid.at(pyramid, level)
    if grid.exists and (rows := grid.rows_at(cells)).all():
        return grid, rows - 1
    first = next(iter((pyramid.points or pyramid.coordinates).values()), coordinates)
    numbers = torch.cat([first[:, 0].int(), clouds]).unique()
    grid = insert(pyramid, pad(numbers[:, None], (0, len(level.strides))), level)[0]
    return grid, grid.rows_at(cells) - 1


def grid_origins(grid: Grid) -> tuple[Grid, Tensor]:
    """`origins` of a grid's rows, built once."""

    def build() -> tuple[Level, Tensor]:
        # A cached grid would refer back to its pyramid, which only the collector could then free.
        with torch.inference_mode(False):  # a later training pass saves these rows for backward
            origin, rows = origins(grid.pyramid, grid.coordinates)
        return origin.level, rows

    level, rows = grid.pyramid.remember(("origins", grid.key), build)
    return Grid.at(grid.pyramid, level), rows


def rows_by_cloud(coordinates: Tensor, origin: Grid) -> list[Tensor]:
    """The rows of each cloud, from cloud 0 to the last one that has an origin."""
    clouds, order = coordinates[:, 0].long().sort(stable=True)
    count = int(origin.coordinates[:, 0].max()) + 1 if len(origin.coordinates) else 0
    ends = torch.searchsorted(clouds, torch.arange(count + 1, device=clouds.device)).tolist()
    return [order[start:stop] for start, stop in pairwise(ends)]


def _fresh(grid: Grid, name: str) -> Level:
    """A level with a name that no stride has used, because coarser grids inherit the name."""
    return Level(grid.level.strides, f"{name}#{len(grid.pyramid.coordinates)}")


def _spread(grid: Grid, offsets: Offsets) -> Tensor:
    """The distinct cells at these offsets from the grid's. The pyramid's box grows to hold them."""
    moves = torch.tensor([(0, *offset) for offset in offsets], dtype=torch.int32, device="cpu")
    cells = (grid.coordinates[:, None] + to_device(moves, grid.coordinates.device)).flatten(0, 1)
    grid.pyramid.box = grid.box.grown(offsets)
    return cells[distinct_rows(cells, grid.pyramid.box)[0]]


def _add(pyramid: Pyramid, cells: Tensor, level: Level) -> Grid:
    """Stores distinct cells within the box, under a new name if the level is taken."""
    if Grid.at(pyramid, level).exists:
        level = level._replace(name=f"{level.name}#{len(pyramid.coordinates)}")
    grid = Grid.at(pyramid, level)
    if not grid.special and grid.stride > 1 and (cells[:, 1:] % grid.stride).any():
        grid = Grid(pyramid, grid.stride, level)
    pyramid.coordinates[grid.key] = cells
    return grid
