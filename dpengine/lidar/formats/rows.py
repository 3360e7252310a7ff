"""The text header and the rows of a PLY or PCD file, which the two formats lay out alike.

Their libraries read and write only whole files, so the rows pass through NumPy in chunks.
"""

import io
import math
from collections.abc import Iterator
from itertools import islice
from typing import Any, BinaryIO

import numpy as np

from dpengine.lidar.formats.fields import AXES, FLOAT32_RANGE
from dpengine.lidar.formats.source import CHUNK_BYTES, Columns, wrong_count

_MAX_HEADER_BYTES = 2**20


def read_header(file: BinaryIO, last: str) -> list[str]:
    """The lines up to the one that starts with the word `last`. The file is left after it."""
    lines = []
    while line := file.readline(_MAX_HEADER_BYTES - file.tell()):
        lines.append(line.decode("utf-8-sig", "replace").strip())
        if lines[-1].split()[:1] == [last]:
            return list(filter(None, lines))
    raise ValueError(f"it has no header that ends with {last}")


def check_binary(file: BinaryIO, count: int, row_bytes: int, end: int) -> None:
    """Refuse rows that don't fit before `end`, or that stop short of it."""
    start = file.tell()
    found = max(end - start, 0) // row_bytes
    if found < count:
        raise wrong_count(count, found)
    if found > count:
        file.seek(start + count * row_bytes)
        # PCL pads its files with up to a memory page of zeros.
        rest = end - file.tell()
        if rest > 2**16 or file.read(rest).strip(b"\0\r\n"):
            raise wrong_count(count, found)
        file.seek(start)


def check_text(file: BinaryIO, count: int, other_lines: int = 0) -> None:
    """Refuse a wrong number of lines. Counting them is far quicker than parsing them."""
    start = file.tell()
    found = sum(not line.isspace() for line in file) - other_lines
    if found != count:
        raise wrong_count(count, max(found, 0))
    file.seek(start)


def binary_chunks(file: BinaryIO, dtype: np.dtype[Any], count: int) -> Iterator[Columns]:
    for rows in slices(count, dtype.itemsize):
        yield as_columns(np.frombuffer(file.read((rows.stop - rows.start) * dtype.itemsize), dtype))


def text_chunks(file: BinaryIO, dtype: np.dtype[Any], count: int) -> Iterator[Columns]:
    names = dtype.names or ()
    # Doubles hold every smaller type exactly, and accept whole numbers that are written as "3.0".
    wide = [
        (n, "f8" if dtype[n].base.itemsize < 8 else dtype[n].base, dtype[n].shape) for n in names
    ]
    lines = (line for line in file if not line.isspace())
    for rows in slices(count, 8 * dtype.itemsize):
        text = io.BytesIO(b"".join(islice(lines, rows.stop - rows.start)))
        columns = as_columns(np.loadtxt(text, np.dtype(wide), comments=None, ndmin=1))
        for name, values in columns.items():
            with np.errstate(invalid="ignore", over="ignore"):
                typed = values.astype(dtype[name].base)
            if typed.dtype.kind != "f" and (typed != values).any():
                raise ValueError(f"its field {name} has values that are not {typed.dtype}")
            if name.lower() in AXES:  # surveys often have more digits than their stated type holds
                typed = np.where(np.abs(values) < FLOAT32_RANGE, typed, values)
            columns[name] = typed
        yield columns


def slices(count: int, row_bytes: int) -> Iterator[slice]:
    step = math.ceil(CHUNK_BYTES / row_bytes)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def as_columns(rows: np.ndarray[Any, Any]) -> Columns:
    return {name: rows[name] for name in rows.dtype.names or ()}


def as_rows(columns: Columns) -> np.ndarray[Any, Any]:
    """The columns as one array of little-endian records."""
    fields = [(name, x.dtype.newbyteorder("<"), x.shape[1:]) for name, x in columns.items()]
    rows = np.empty(len(columns["x"]), fields)
    for name, values in columns.items():
        rows[name] = values
    return rows
