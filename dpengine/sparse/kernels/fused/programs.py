"""The code that runs on the GPU. A program is one instance of a kernel, and works on one tile.

Row counts change with every batch, and tables may be slices of one packed tensor. Triton must not
specialize on either, or it would compile again in the middle of a run.
"""

import triton
import triton.language as tl


@triton.jit(
    do_not_specialize=["key_count", "target_count", "volume", "group_size"],
    do_not_specialize_on_alignment=["keys", "rows", "targets", "offsets"],
)
def search(
    keys, rows, targets, offsets, sources, sort_keys,
    key_count, target_count, volume, group_size,
    tile_rows: tl.constexpr,
):  # fmt: skip
    """Finds a tile of targets' neighbours. Each group of consecutive offsets has one key bit."""
    target = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)
    is_target = target < target_count
    target_key = tl.load(targets + target, is_target, other=-1)
    group = tl.arange(0, 32)
    has_neighbour = tl.zeros((32, tile_rows), tl.int32)
    for member in range(group_size):
        offset = group * group_size + member
        is_offset = offset < volume
        wanted = tl.load(offsets + offset, is_offset, other=0)[:, None] + target_key[None, :]
        is_wanted = is_offset[:, None] & (target_key >= 0)[None, :] & (key_count > 0)
        place, span = tl.zeros((32, tile_rows), tl.int32), key_count
        while span > 1:  # if the key is there, its first place is among `span` from `place` on
            half = span // 2
            probe = tl.load(keys + (place + (half - 1)), is_wanted, other=0)
            place = tl.where(probe < wanted, place + half, place)
            span -= half
        is_found = is_wanted & (tl.load(keys + place, is_wanted, other=0) == wanted)
        source = tl.load(rows + place, is_found, other=-1).to(tl.int32) + 1
        entry = offset.to(tl.int64)[:, None] * target_count + target[None, :]
        tl.store(sources + entry, source, is_offset[:, None] & is_target[None, :])
        has_neighbour |= is_found.to(tl.int32)

    # The further an offset is from the middle of the list, the rarer it is, and the higher its bit.
    last_group = (volume - 1) // group_size
    distance = 2 * tl.minimum(group, last_group) - last_group
    bit = tl.where(distance < 0, -distance - 1, distance)
    tl.store(sort_keys + target, tl.sum(has_neighbour << bit[:, None], 0), is_target)


@triton.jit(
    do_not_specialize=["target_count", "volume", "is_mirrored"],
    do_not_specialize_on_alignment=["sources", "order"],
)
def multiply(
    sources, order, rows, kernel, sums,
    target_count, volume, is_mirrored,
    inner, width, row_stride, offset_stride, inner_stride, width_stride,
    tile_rows: tl.constexpr, tile_inner: tl.constexpr, tile_width: tl.constexpr,
    precision: tl.constexpr,
):  # fmt: skip
    """A masked implicit GEMM: it gathers a tile's source rows straight into the matrix product."""
    # The last tiles have the most neighbours. They start first, so that short ones end the launch.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    column_tiles, chunks = tl.cdiv(width, tile_width), tl.cdiv(inner, tile_inner)
    column = program % column_tiles * tile_width + tl.arange(0, tile_width)
    place = (program // column_tiles).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)
    is_column, is_target = column < width, place < target_count
    target = tl.load(order + place, is_target, other=0)

    total = tl.zeros((tile_rows, tile_width), tl.float32)
    for first in range(0, volume, 32):
        candidate = (first + tl.arange(0, 32)).to(tl.int64)[:, None]
        entries = sources + candidate * target_count + target[None, :]
        pending, count = _used_lines(tl.load(entries, (candidate < volume) & is_target, other=0))
        chunk = 0
        # One loop without branches, over offsets and channels, is what Triton can pipeline.
        for _ in range(count * chunks):
            offset = (first + _lowest_bit(pending)).to(tl.int64)
            source = tl.load(sources + offset * target_count + target, is_target, other=0)
            channel = chunk * tile_inner + tl.arange(0, tile_inner)
            left = _gather(rows, source - 1, source > 0, row_stride, channel, inner)
            number = tl.where(is_mirrored != 0, volume - 1 - offset, offset)
            matrix = kernel + number * offset_stride
            weights = matrix + channel[:, None] * inner_stride + column[None, :] * width_stride
            right = tl.load(weights, (channel < inner)[:, None] & is_column[None, :], other=0.0)
            total = tl.dot(left, right, total, input_precision=precision)
            is_last = chunk == chunks - 1
            pending = tl.where(is_last, pending & (pending - 1), pending)
            chunk = tl.where(is_last, 0, chunk + 1)

    results = sums + target.to(tl.int64)[:, None] * width + column[None, :]
    tl.store(results, total.to(sums.dtype.element_ty), is_target[:, None] & is_column[None, :])


@triton.jit(
    do_not_specialize=["target_count", "is_mirrored"],
    do_not_specialize_on_alignment=["sources", "order"],
)
def outer(
    sources, order, rows, partners, partial_sums,
    target_count, is_mirrored,
    inner, width, row_stride, partner_stride,
    tile_rows: tl.constexpr, tile_inner: tl.constexpr, tile_width: tl.constexpr,
    precision: tl.constexpr,
):  # fmt: skip
    """Sums a tile of one offset's matrix over one split of the targets.

    Tiles of targets are dealt to the splits in turn, because sorting has put an offset's together.
    """
    offset, volume = tl.program_id(1), tl.num_programs(1)
    split, splits = tl.program_id(2), tl.num_programs(2)
    column_tiles = tl.cdiv(width, tile_width)
    channel = tl.program_id(0) // column_tiles * tile_inner + tl.arange(0, tile_inner)
    column = tl.program_id(0) % column_tiles * tile_width + tl.arange(0, tile_width)
    sources += offset.to(tl.int64) * target_count
    in_tile = tl.arange(0, tile_rows)

    total = tl.zeros((tile_inner, tile_width), tl.float32)
    for first in range(split, tl.cdiv(target_count, tile_rows), 32 * splits):
        candidate = (first + tl.arange(0, 32) * splits).to(tl.int64)
        places = candidate[:, None] * tile_rows + in_tile[None, :]
        pending, count = _used_lines(_pairs_at(sources, order, places, target_count)[0])
        for _ in range(count):
            place = (first + _lowest_bit(pending) * splits).to(tl.int64) * tile_rows + in_tile
            source, target = _pairs_at(sources, order, place, target_count)
            left = _gather(rows, source - 1, source > 0, row_stride, channel, inner)
            right = _gather(partners, target, source > 0, partner_stride, column, width)
            total = tl.dot(tl.trans(left), right, total, input_precision=precision)
            pending &= pending - 1

    matrix = split * volume + tl.where(is_mirrored != 0, volume - 1 - offset, offset)
    results = partial_sums + (matrix.to(tl.int64) * inner + channel)[:, None] * width
    is_result = (channel < inner)[:, None] & (column < width)[None, :]
    tl.store(results + column[None, :], total, is_result)


@triton.jit
def _pairs_at(sources, order, place, target_count):
    """The sources and the targets at these places of the order."""
    target = tl.load(order + place, place < target_count, other=0)
    return tl.load(sources + target, place < target_count, other=0), target


@triton.jit
def _gather(values, row, is_row, row_stride, column, width):
    """These rows and columns of `values`, with zeros for those that don't exist."""
    pointers = values + row.to(tl.int64)[:, None] * row_stride + column[None, :]
    return tl.load(pointers, is_row[:, None] & (column < width)[None, :], other=0.0)


@triton.jit
def _used_lines(sources):
    """A bit for each of 32 lines, set if the line has any source, and the number of set bits."""
    is_used = (tl.max(sources, 1) > 0).to(tl.int32)
    return tl.sum(is_used.to(tl.int64) << tl.arange(0, 32).to(tl.int64), 0), tl.sum(is_used, 0)


@triton.jit
def _lowest_bit(bits):
    """The position of the lowest set bit, read from the exponent of that power of two."""
    return ((bits & -bits).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
