"""PCD files, the format of the Point Cloud Library (PCL), through pypcd4."""

import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dpengine.lidar.formats import rows
from dpengine.lidar.formats.fields import COLORS, free_name
from dpengine.lidar.formats.labelled import LabelledCloud
from dpengine.lidar.formats.source import Columns, Source, library, wrong_count
from dpengine.lidar.output import open_output
from dpengine.log import warn

_PADDING = "_"
_MAX_LZF_RATIO = 88  # three bytes can stand for 264


class PcdSource(Source):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self.open() as file:
            self.header = header = _parse_header(rows.read_header(file, "DATA"), path)
            self._start = file.tell()
            self.set_count(header.points)
            if header.width * header.height != self.count:
                raise wrong_count(self.count, f"{header.height:,} rows of {header.width:,}")
            fields: dict[str, Any] = {}
            self._padding = set()
            for name, kind, size, count in zip(
                header.fields, header.type, header.size, header.count, strict=True
            ):
                unique = free_name(name, fields) if name in fields else name
                fields[unique] = (f"<{kind.lower()}{size}", (count,) if count > 1 else ())
                if name == _PADDING:
                    self._padding.add(unique)
            self._dtype = np.dtype([(name, *layout) for name, layout in fields.items()])
            if header.data == "ascii":
                rows.check_text(file, self.count)
            elif header.data == "binary":
                rows.check_binary(file, self.count, self._dtype.itemsize, self.size)
            else:
                self._read_sizes(file)

    def chunks(self) -> Iterator[Columns]:
        read: Callable[[Any, np.dtype[Any], int], Iterator[Columns]] = self._compressed_chunks
        if self.header.data in ("ascii", "binary"):
            read = rows.text_chunks if self.header.data == "ascii" else rows.binary_chunks
        with self.open() as file:
            file.seek(self._start)
            for columns in read(file, self._dtype, self.count):
                yield _unpack_colors({n: x for n, x in columns.items() if n not in self._padding})

    def _read_sizes(self, file: Any) -> tuple[int, int]:
        """The bytes of the compressed points, and of the same points uncompressed."""
        packed, unpacked = struct.unpack("<II", file.read(8))
        if unpacked != self.count * self._dtype.itemsize:
            raise wrong_count(self.count, unpacked // self._dtype.itemsize)
        if not unpacked / _MAX_LZF_RATIO <= packed <= self.size - file.tell():
            raise wrong_count(self.count, "fewer")
        return packed, unpacked

    def _compressed_chunks(self, file: Any, dtype: np.dtype[Any], count: int) -> Iterator[Columns]:
        """The points are one compressed block, which holds one whole field after another."""
        packed, unpacked = self._read_sizes(file)
        data = library("lzf", self.path).decompress(file.read(packed), unpacked)
        if data is None or len(data) != unpacked:
            raise ValueError("its points can't be decompressed")
        columns = {
            name: np.frombuffer(data, field[0], count, offset=field[1] * count)
            for name, field in (dtype.fields or {}).items()
        }
        for part in rows.slices(count, dtype.itemsize):
            yield {name: values[part] for name, values in columns.items()}


def write_pcd(path: Path, cloud: LabelledCloud) -> None:
    pypcd4, source = library("pypcd4", path), cloud.source
    cloud.warn_of_losses(path, *source.only_in_own_format)
    is_float32 = cloud.is_float32 or cloud.is_near_origin
    if not is_float32 and not isinstance(source, PcdSource):
        warn(
            f"{path} has its coordinates as doubles, because they are too large for floats. Many "
            "programs read only floats from PCD files. For those, write .laz or .ply instead."
        )
    layout = {"width": source.count}
    if isinstance(source, PcdSource):
        layout = {key: getattr(source.header, key) for key in ("width", "height", "viewpoint")}
    with open_output(path) as file:
        for columns in cloud.chunks("f4" if is_float32 else "f8"):
            columns = _pack_colors(columns)
            if not file.tell():
                header = pypcd4.MetaData(
                    fields=list(columns),
                    size=[values.itemsize for values in columns.values()],
                    type=[values.dtype.kind.upper() for values in columns.values()],
                    count=[values[0].size for values in columns.values()],
                    points=source.count,
                    data="binary",
                    **layout,
                )
                file.write(header.compose_header().encode())
            file.write(rows.as_rows(columns).tobytes())


def _parse_header(lines: list[str], path: Path) -> Any:
    """pypcd4's own parser refuses what PCL allows: older versions, and no COUNT or WIDTH."""
    entries = {key.lower(): values for key, *values in map(str.split, lines)}
    for key in ("fields", "size", "type", "points", "data"):
        if not entries.get(key):
            raise ValueError(f"its header has no {key.upper()}")
    entries = {"count": ["1"] * len(entries["fields"]), "width": entries["points"], **entries}
    if len({len(entries[key]) for key in ("fields", "size", "type", "count")}) > 1:
        raise ValueError("its header's FIELDS, SIZE, TYPE and COUNT differ in length")
    lists = {
        k: v for k, v in entries.items() if k in ("fields", "size", "type", "count", "viewpoint")
    }
    single = {k: v[0] for k, v in entries.items() if k in ("points", "width", "height", "data")}
    return library("pypcd4", path).MetaData(**lists, **single)


def _unpack_colors(columns: Columns) -> Columns:
    """PCL keeps a colour in the four bytes of one number: blue, green, red and alpha."""
    for name in ("rgb", "rgba"):
        if name in columns and columns[name][0].nbytes == 4 and "red" not in columns:
            packed = np.ascontiguousarray(columns.pop(name))
            blue, green, red, alpha = packed.view(np.uint8).reshape(-1, 4).T
            columns |= {"red": red, "green": green, "blue": blue}
            if name == "rgba":
                columns[free_name("alpha", columns)] = alpha
    return columns


def _pack_colors(columns: Columns) -> Columns:
    if "red" in columns:
        red, green, blue = (columns.pop(name).astype(np.uint32) for name in COLORS)
        columns["rgb"] = (red << 16 | green << 8 | blue).view(np.float32)
    return columns
