"""The host's side of each kernel: it allocates the result, chooses the tiles and launches."""

import math

import torch
from torch import Tensor

from dpengine.sparse.kernels.fused import programs, tiles
from dpengine.sparse.kernels.fused.launching import ALIGNMENT, launch
from dpengine.sparse.kernels.tables import Table

SEARCH_ROWS = 32
KEY_BITS = 31
"""Those of an int32 that isn't negative. With more offsets, neighbouring ones share a bit."""

SCRATCH_BYTES = 2**25
"""The most memory for the weight gradient's partial sums."""
ENOUGH_PROGRAMS = 4096
"""To fill a large GPU several times over, since some offsets have far more pairs than others."""
SPLIT_ROWS = 512
"""The fewest targets that are worth a partial sum of their own."""


def search(keys: Tensor, rows: Tensor, targets: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """As `tables.search`, in one launch. The sort key is a mask of the neighbours that exist."""
    volume, count = len(offsets), len(targets)
    sources = targets.new_empty((volume, count), dtype=torch.int32)
    sort_keys = targets.new_empty(count, dtype=torch.int32)
    inputs = [each.contiguous() for each in (keys, rows, targets, offsets)]
    launch(
        programs.search,
        (_parts(count, SEARCH_ROWS),),
        (*inputs, sources, sort_keys),
        (len(keys), count, volume, _parts(volume, KEY_BITS)),
        tile_rows=SEARCH_ROWS,
    )
    return sources, sort_keys


def multiply(table: Table, rows: Tensor, kernel: Tensor) -> Tensor:
    """As `tables.multiply`, in one launch."""
    (volume, count), inner, width = table.sources.shape, rows.shape[1], kernel.shape[2]
    if kernel.shape != (volume, inner, width) or kernel.dtype != rows.dtype:
        raise ValueError(f"The kernel should be {rows.dtype}, of shape [{volume}, {inner}, any].")
    rows, sums = _with_dense_rows(rows), rows.new_empty((count, width))
    offset_stride, inner_stride, width_stride = kernel.stride()
    is_aligned = _is_aligned(rows) and _is_aligned(kernel)
    tile = tiles.for_multiply(inner, width, rows.itemsize, is_aligned)
    launch(
        programs.multiply,
        (_parts(count, tile.rows) * _parts(width, tile.width),),
        (table.sources, table.order, rows, kernel, sums),
        (count, volume, int(table.is_mirrored)),
        inner=inner,
        width=width,
        row_stride=rows.stride(0),
        offset_stride=offset_stride,
        inner_stride=inner_stride,
        width_stride=width_stride,
        **_settings(tile, rows.dtype),
    )
    return sums


def outer(table: Table, rows: Tensor, partners: Tensor) -> Tensor:
    """As `tables.outer`. One launch makes partial sums, and a second adds them up."""
    (volume, count), inner, width = table.sources.shape, rows.shape[1], partners.shape[1]
    if partners.shape[0] != count or partners.dtype != rows.dtype:
        raise ValueError(f"The partners should be {count} rows of {rows.dtype}.")
    rows, partners = _with_dense_rows(rows), _with_dense_rows(partners)
    is_aligned = _is_aligned(rows) and _is_aligned(partners)
    tile = tiles.for_outer(inner, width, rows.itemsize, is_aligned)
    matrix_tiles = _parts(inner, tile.inner) * _parts(width, tile.width)
    splits = _splits(count, volume * matrix_tiles, volume * inner * width * torch.float32.itemsize)
    partial_sums = rows.new_empty((splits, volume, inner, width), dtype=torch.float32)
    launch(
        programs.outer,
        (matrix_tiles, volume, splits),
        (table.sources, table.order, rows, partners, partial_sums),
        (count, int(table.is_mirrored)),
        inner=inner,
        width=width,
        row_stride=rows.stride(0),
        partner_stride=partners.stride(0),
        **_settings(tile, rows.dtype),
    )
    return partial_sums[0] if splits == 1 else partial_sums.sum(0)


def _splits(count: int, programs_each: int, bytes_each: int) -> int:
    """Into how many parts to split the weight gradient's sum over `count` targets."""
    if not bytes_each:
        return 1
    useful = min(count // SPLIT_ROWS, _parts(ENOUGH_PROGRAMS, programs_each))
    return max(1, min(useful, SCRATCH_BYTES // bytes_each))


def _settings(tile: tiles.Tile, dtype: torch.dtype) -> dict[str, int | str | None]:
    is_exact = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    return {
        "tile_rows": tile.rows,
        "tile_inner": tile.inner,
        "tile_width": tile.width,
        "precision": "ieee" if is_exact else "tf32",  # Triton's default, which half types ignore
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        "maxnreg": tile.registers,
    }


def _with_dense_rows(values: Tensor) -> Tensor:
    """A slice of columns, such as the gradient of a concatenation, needs no copy."""
    return values if values.stride(1) == 1 else values.contiguous()


def _is_aligned(values: Tensor) -> bool:
    """Whether Triton can tell that whole vectors may be read. The first size plays no part."""
    strides = [stride for stride in values.stride() if stride != 1]
    numbers = (values.data_ptr(), *values.shape[1:], *strides)
    return len(strides) == values.ndim - 1 and math.gcd(*numbers) % ALIGNMENT == 0


def _parts(total: int, size: int) -> int:
    return -(-total // size)
