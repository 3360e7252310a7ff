"""Compares the sizes that a LAS or LAZ file states with the file itself.

laspy and lazrs trust them, so a damaged one could cost minutes or gigabytes, or end the process.
Each check raises a ValueError that says what is wrong.
"""

import math
import struct
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np

from dpengine.lidar.formats.fields import AXES
from dpengine.lidar.formats.rows import check_binary
from dpengine.lidar.formats.source import wrong_count

_VLR_BYTES, _EVLR_BYTES = 54, 60  # the headers of a variable-length record and of an extended one
_UNCHUNKED, _LAYERED = 1, 3  # kinds of LAZ compressor
_MAX_CHUNK_POINTS = 2**20  # the usual chunk has 50,000
_MAX_SPREAD = 100  # times the size that the header states
_LAYERS = {6: 9, 7: 10, 8: 11, 9: 10, 10: 12}  # by point format, and one more for each extra byte


def check_records(file: BinaryIO, size: int) -> None:
    """The variable-length records, which laspy reads along with the header."""
    if file.read(4) != b"LASF":
        raise ValueError("it doesn't start with LASF")
    points_start, count = _unpack(file, 96, "<II")
    if not count * _VLR_BYTES <= points_start <= size:
        raise ValueError("its header is longer than the file")
    major, minor = _unpack(file, 24, "2B")
    if major != 1 or minor > 5:
        raise ValueError(f"its version, {major}.{minor}, is not one from 1.0 to 1.5")
    if minor >= 4:
        position, count = _unpack(file, 235, "<QI")
        for _ in range(count):
            if position < points_start or not any(_unpack(file, position + 2, "16B")):
                raise ValueError("the records after its points are missing")
            position += _EVLR_BYTES + _unpack(file, position + 20, "<Q")[0]
            if position > size:
                raise ValueError("it ends within the records after its points")


def check_uncompressed(file: BinaryIO, header: Any, size: int) -> None:
    ends = [size, header.start_of_first_evlr if header.number_of_evlrs else size]
    if header.global_encoding.waveform_data_packets_internal:
        ends.append(header.start_of_waveform_data_packet_record or size)
    check_binary(file, header.point_count, header.point_format.size, min(ends))


def has_small_chunks(header: Any, lazrs: Any) -> bool:
    """Whether a LAZ file may be read in parallel, which allocates whole chunks at once."""
    settings = _settings(header)
    vlr = lazrs.LazVlr(settings)
    if settings[0] == _UNCHUNKED:
        return False
    return bool(vlr.uses_variable_size_chunks() or vlr.chunk_size() <= _MAX_CHUNK_POINTS)


def check_compressed(file: BinaryIO, header: Any, size: int, lazrs: Any) -> None:
    """A LAZ file's points are compressed in chunks, and a table after them lists their sizes."""
    settings, point_format = _settings(header), header.point_format
    vlr, count, start = lazrs.LazVlr(settings), header.point_count, header.offset_to_point_data
    expected = lazrs.LazVlr.new_for_compression(point_format.id, point_format.num_extra_bytes)
    if _items(settings) != _items(expected.record_data()):
        raise ValueError("its header and its compressor disagree on the fields of a point")
    if settings[0] == _UNCHUNKED:
        return
    (table_start,) = _unpack(file, start, "<q")
    if table_start == -1:  # it was written to a pipe
        (table_start,) = _unpack(file, size - 8, "<q")
    room = table_start - start - 8
    if room < 0 or _unpack(file, table_start + 4, "<I")[0] > room // vlr.item_size() + 1:
        raise ValueError("its table of chunks is missing")
    file.seek(start)
    table = lazrs.read_chunk_table(file, vlr)
    if sum(length for _, length in table) > room:
        raise ValueError("its table of chunks is wrong")

    if settings[0] == _LAYERED:
        found = _count_layered(file, header, [length for _, length in table])
    elif vlr.uses_variable_size_chunks():
        found = sum(points for points, _ in table)
    else:  # only the header says how many points the last chunk has
        chunks = math.ceil(count / vlr.chunk_size())
        if chunks != len(table):
            raise wrong_count(count, "more" if chunks < len(table) else "fewer")
        last = (count - 1) % vlr.chunk_size() + 1
        file.seek(start + 8 + sum(length for _, length in table[:-1]))
        if last <= _MAX_CHUNK_POINTS:
            _check_last_chunk(file.read(table[-1][1]), last, header, lazrs)
        return
    if found != count:
        raise wrong_count(count, found)


def check_spread(record: Any, header: Any) -> None:
    """LAZ has no checksum, but damaged bytes often decompress to points all over the map."""
    stated = np.max(header.maxs - header.mins)  # some programs leave it zero or a little wrong
    spread = max(np.ptp(np.asarray(record[axis])) for axis in AXES)
    if 0 < stated * _MAX_SPREAD < spread:
        raise ValueError(f"its points lie {spread:.3g} apart, but its header says {stated:.3g}")


def _check_last_chunk(data: bytes, count: int, header: Any, lazrs: Any) -> None:
    """If its points can be read without its last bytes, it holds further ones."""
    data, points = data[:-8], bytearray(count * header.point_format.size)
    with suppress(lazrs.LazrsError):
        table = [(count, len(data))]
        lazrs.decompress_points_with_chunk_table(data, _settings(header), points, table)
        raise wrong_count(header.point_count, "more")


def _count_layered(file: BinaryIO, header: Any, lengths: list[int]) -> int:
    """Each chunk has one plain point, its number of points, and the sizes of its layers."""
    point_format, position, found = header.point_format, header.offset_to_point_data + 8, 0
    layout = f"<{1 + _LAYERS[point_format.id] + point_format.num_extra_bytes}I"
    for length in filter(None, lengths):
        points, *layers = _unpack(file, position + point_format.size, layout)
        if sum(layers) > length:
            raise ValueError("a chunk of its points is wrong")
        position, found = position + length, found + points
    return found


def _settings(header: Any) -> bytes:
    return bytes(header.vlrs[header.vlrs.index("LasZipVlr")].record_data)


def _items(settings: bytes) -> list[tuple[int, ...]]:
    """The type and the size of each part of a point, as the compressor's settings list them."""
    return [item[:2] for item in struct.iter_unpack("<3H", settings[34:])] + [
        tuple(settings[32:34])
    ]


def _unpack(file: BinaryIO, position: int, layout: str) -> tuple[int, ...]:
    if position + struct.calcsize(layout) > file.seek(0, 2):
        raise ValueError("it ends too early")
    file.seek(position)
    return struct.unpack(layout, file.read(struct.calcsize(layout)))
