"""PLY files, through plyfile. The points are the element `vertex`."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dpengine.lidar.formats import rows
from dpengine.lidar.formats.fields import flatten
from dpengine.lidar.formats.labelled import LabelledCloud
from dpengine.lidar.formats.source import Columns, Source, library
from dpengine.lidar.output import open_output
from dpengine.log import warn


class PlySource(Source):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._plyfile = library("plyfile", path)
        with self.open() as file:
            # plyfile refuses comments that are not ASCII, and has no public way to read a header.
            lines = rows.read_header(file, "end_header")
            self._header_bytes = "\n".join([*lines, ""]).encode("ascii", "replace")
            self.header = self._plyfile.PlyData._parse_header(io.BytesIO(self._header_bytes))
            self._start = file.tell()
            if "vertex" not in self.header or not self.header["vertex"].properties:
                raise ValueError("its header has no element `vertex` with properties")
            self.set_count(self.header["vertex"].count)
            self._check_size(file)
        others = [each.name for each in self.header if each.name != "vertex" and each.count]
        # PCL ends every file with a camera, which says nothing about the points.
        self.left_out = tuple(f"the element `{name}`" for name in others if name != "camera")

    def chunks(self) -> Iterator[Columns]:
        vertex = self.header["vertex"]
        with self.open() as file:
            file.seek(self._start)
            if self.header.elements[0] is vertex and not _has_lists(vertex):
                read = rows.text_chunks if self.header.text else rows.binary_chunks
                yield from read(file, vertex.dtype(self.header.byte_order), self.count)
            else:
                yield self._read_whole(file)

    def _read_whole(self, file: Any) -> Columns:
        """The slow way, for the rare files in which a point's place can't be computed."""
        content = io.BytesIO(self._header_bytes + file.read())
        columns = rows.as_columns(self._plyfile.PlyData.read(content)["vertex"].data)
        for name, values in list(columns.items()):
            if values.dtype == object:
                if len({len(each) for each in values}) == 1 and len(values[0]):
                    columns[name] = np.stack(list(values))
                else:
                    del columns[name]
                    self.left_out = tuple(dict.fromkeys([*self.left_out, f"the lists `{name}`"]))
        return columns

    def _check_size(self, file: Any) -> None:
        vertex = self.header["vertex"]
        others = [each for each in self.header if each is not vertex and each.count]
        if not all(each.count > 0 and each.properties for each in others):
            raise ValueError("its header has an element with a negative count or no properties")
        if self.header.text:
            rows.check_text(file, self.count, sum(each.count for each in others))
        elif not others and not _has_lists(vertex):
            rows.check_binary(file, self.count, vertex.dtype().itemsize, self.size)
        elif not any(self._ends_with_file(file, is_uniform) for is_uniform in (True, False)):
            raise ValueError("the counts in its header don't match its size")

    def _ends_with_file(self, file: Any, is_uniform: bool) -> bool:
        """Whether the elements fill the file. It is quick if all lists are like the first row's."""
        position = self._start
        for element in (each for each in self.header if each.count):
            repeats = element.count if is_uniform or not _has_lists(element) else 1
            for _ in range(element.count // repeats):
                position += repeats * self._row_bytes(file, element, position)
                if position > self.size:
                    return False
        file.seek(position)
        return self.size - position <= 2 and not file.read().strip()  # a last line end may follow

    def _row_bytes(self, file: Any, element: Any, position: int) -> int:
        size = 0
        for each in element.properties:
            length = 1
            if hasattr(each, "len_dtype"):
                file.seek(min(position + size, self.size))
                stored = file.read(np.dtype(each.len_dtype).itemsize)
                length = int.from_bytes(
                    stored, "big" if self.header.byte_order == ">" else "little"
                )
                size += np.dtype(each.len_dtype).itemsize
            size += length * np.dtype(each.val_dtype).itemsize
        return size


def write_ply(path: Path, cloud: LabelledCloud) -> None:
    plyfile, source = library("plyfile", path), cloud.source
    cloud.warn_of_losses(path, *source.only_in_own_format)
    for name, summary in cloud.summaries.items():
        if summary.dtype.kind != "f" and summary.magnitude >= 2**53:
            warn(f"{path} has the field {name} rounded to doubles, as PLY has no 64-bit integers.")
    with open_output(path) as file:
        for columns in cloud.chunks("f4" if cloud.is_float32 else "f8"):
            # Without asking, CloudCompare loads only the fields whose names start with `scalar_`.
            columns["scalar_label"] = columns["label"].astype("f4")
            flat = flatten(columns)
            points = rows.as_rows(
                {n: x.astype("f8") if x.itemsize == 8 else x for n, x in flat.items()}
            )
            if not file.tell():
                properties = plyfile.PlyElement.describe(points, "vertex").properties
                vertex = plyfile.PlyElement("vertex", properties, source.count)
                header = plyfile.PlyData([vertex], byte_order="<")
                if isinstance(source, PlySource):  # comments may state an offset or a projection
                    header.comments = source.header.comments + source.header["vertex"].comments
                    header.obj_info = source.header.obj_info
                file.write(f"{header.header}\n".encode())
            file.write(points.tobytes())


def _has_lists(element: Any) -> bool:
    return bool(element.dtype().hasobject)
