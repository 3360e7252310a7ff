"""Reads LAS and LAZ files, through laspy."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dpengine.lidar.formats import las_checks
from dpengine.lidar.formats.fields import AXES
from dpengine.lidar.formats.rows import slices
from dpengine.lidar.formats.source import Columns, Source, library


class LasSource(Source):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._laspy = library("laspy", path)
        with self.open() as file:
            las_checks.check_records(file, self.size)
            file.seek(0)
            self.header = header = self._laspy.LasHeader.read_from(file, read_evlrs=True)
            self.set_count(header.point_count)
            if not np.isfinite([header.scales, header.offsets]).all() or not header.scales.all():
                raise ValueError("its header has no valid scales and offsets")
            file.seek(header.offset_to_point_data)
            self._backend = self._laspy.LazBackend.Lazrs
            if header.are_points_compressed:
                lazrs = library("lazrs", path)
                las_checks.check_compressed(file, header, self.size, lazrs)
                if las_checks.has_small_chunks(header, lazrs):
                    self._backend = self._laspy.LazBackend.LazrsParallel
            else:
                las_checks.check_uncompressed(file, header, self.size)
        if any(each.user_id == "LASF_Projection" for each in [*header.vlrs, *(header.evlrs or ())]):
            self.only_in_own_format = ("the coordinate system",)
        if header.global_encoding.waveform_data_packets_internal:
            self.left_out = ("the waveforms",)

    def records(self) -> Iterator[Any]:
        """Chunks of points as laspy has them, with integer coordinates."""
        with self.open() as file:
            reader = self._laspy.LasReader(file, laz_backend=self._backend, read_evlrs=False)
            for rows in slices(self.count, self.header.point_format.size):
                record = reader.read_points(rows.stop - rows.start)
                if self.header.are_points_compressed:
                    las_checks.check_spread(record, self.header)
                yield record

    def chunks(self) -> Iterator[Columns]:
        names = [*AXES, *list(self.header.point_format.dimension_names)[len(AXES) :]]
        for record in self.records():
            yield {name: np.asarray(record[name]) for name in names}
