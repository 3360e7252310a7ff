"""Writes LAS and LAZ files, through laspy."""

import copy
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dpengine.errors import UsageError
from dpengine.lidar.formats.fields import AXES, COLORS, flatten, free_name
from dpengine.lidar.formats.labelled import LabelledCloud
from dpengine.lidar.formats.las_reader import LasSource
from dpengine.lidar.formats.source import Columns, library
from dpengine.lidar.output import open_output
from dpengine.log import warn

# Point formats 0 to 5 hold classes up to 31. The later ones, of LAS 1.4, hold them up to 255.
_WITH_LARGE_CLASSES = {0: 6, 1: 6, 2: 7, 3: 7, 4: 9, 5: 10}
_WITH_COLORS = {0: 2, 1: 3, 4: 5, 6: 7, 9: 10}
_SCAN_ANGLE_UNIT = 0.006  # degrees, from point format 6 on
_CLASS_NAMES, _WAVEFORMS = ("LASF_Spec", 0), ("LASF_Spec", 65535)  # ids of records
_MAX_EXTRA_FIELDS = 341  # as many as one record can describe


def write_las(path: Path, cloud: LabelledCloud) -> None:
    laspy, is_compressed = library("laspy", path), path.suffix.lower() == ".laz"
    if is_compressed:
        library("lazrs", path)
    if cloud.largest_id > 255:
        warn(
            "LAS's classification holds ids up to 255, so points with larger ids get 0 there. "
            "The extra field `label` has every point's id."
        )
    source = cloud.source
    points = (
        _FromLas(laspy, path, cloud, source)
        if isinstance(source, LasSource)
        else _FromOtherFormat(laspy, path, cloud)
    )
    with (
        open_output(path) as file,
        # "ignore" lets text that is not ASCII pass as it was read.
        laspy.LasWriter(
            file, points.header, is_compressed, closefd=False, encoding_errors="ignore"
        ) as writer,
    ):
        for record in points.records():
            writer.write_points(record)
        if points.header.evlrs:
            writer.write_evlrs(points.header.evlrs)


class _FromLas:
    """The input's header and points, in a point format that has room for the labels and colours."""

    def __init__(self, laspy: Any, path: Path, cloud: LabelledCloud, source: LasSource) -> None:
        self._laspy, self._cloud, self._source = laspy, cloud, source
        self._originals = cloud.originals(cloud.colors)
        self.header = header = copy.deepcopy(source.header)
        old = source.header.point_format
        number = _WITH_LARGE_CLASSES.get(old.id, old.id) if cloud.largest_id > 31 else old.id
        new = laspy.PointFormat(_WITH_COLORS.get(number, number) if cloud.colors else number)
        new.dimensions += [x for x in old.extra_dimensions if x.name not in cloud.own_labels]
        versions = laspy.point.dims.VERSION_TO_POINT_FMT
        least = min(version for version, formats in versions.items() if new.id in formats)
        version = laspy.header.Version.from_str(max(str(header.version), least))
        header.set_version_and_point_format(version, new)
        added = {new: cloud.summaries[old].dtype for old, new in self._originals.items()}
        _add_fields(laspy, path, header, cloud, added, described_by=source.header)

        losses = ["the names of its own classes"] * _remove_records(header, _CLASS_NAMES)
        cloud.warn_of_losses(path, *losses)
        _remove_records(header, _WAVEFORMS)
        header.global_encoding.waveform_data_packets_internal = False
        header.start_of_waveform_data_packet_record = 0
        _remove_records(header, ("copc",))  # an index of the compressed chunks, which change
        if old.id < 6 <= new.id:
            self._mark_coordinate_system(path)

    def records(self) -> Iterator[Any]:
        cloud, rows = self._cloud, slice(0, 0)
        for old in self._source.records():
            rows = slice(rows.stop, rows.stop + len(old))
            new = self._laspy.PackedPointRecord.zeros(len(old), self.header.point_format)
            for name in set(old.point_format.dimension_names) - set(cloud.own_labels):
                if name in old.array.dtype.names and name in new.array.dtype.names:
                    new.array[name] = old.array[name]  # as stored, without scaling
                elif name == "scan_angle_rank":
                    new["scan_angle"] = np.rint(old[name] / _SCAN_ANGLE_UNIT)
                else:
                    new[name] = np.asarray(old[name])
            for name, original in self._originals.items():
                new[original] = np.asarray(old[name])
            _set_labels(new, cloud.raw_ids(rows))
            if cloud.colors:
                _set_colors(new, cloud.class_colors(rows).T)
            yield new

    def _mark_coordinate_system(self, path: Path) -> None:
        """The later point formats expect it as WKT text, and the earlier ones as GeoTIFF keys."""
        vlrs = self.header.vlrs
        if vlrs.get("GeoKeyDirectoryVlr") and not vlrs.get("WktCoordinateSystemVlr"):
            warn(
                f"{path} has point format {self.header.point_format.id}, to hold ids above 31. Its "
                "coordinate system is kept as GeoTIFF keys, which some programs ignore in that "
                "format. If yours does, assign the coordinate system there."
            )
        else:
            self.header.global_encoding.wkt = True


class _FromOtherFormat:
    """A LAS 1.4 header and points. Fields that LAS has no place for become extra fields."""

    def __init__(self, laspy: Any, path: Path, cloud: LabelledCloud) -> None:
        self._laspy, self._cloud = laspy, cloud
        first = next(self._chunks())
        self.header = header = laspy.LasHeader(version="1.4", point_format=6 + ("red" in first))
        header.global_encoding.wkt = True
        self._choose_scale(path)

        copied = cloud.copied()
        self._intensity = copied.get(cloud.intensity or "")
        summaries = {new: cloud.summaries[old] for old, new in copied.items()}
        standard = {each.name: each for each in header.point_format.dimensions}
        taken = {name.lower() for name in (*standard, *header.point_format.dtype().names)}
        taken |= set(laspy.point.record.OLD_LASPY_NAMES)
        self._names: dict[str, str] = {}
        for name in [name for name in first if name not in (*AXES, *COLORS, "label")]:
            target = "intensity" if name == self._intensity else name
            if (
                target in standard
                and name in summaries
                and _fits(summaries[name], standard[target])
            ):
                self._names[name] = target
            elif name.lower() in taken:
                self._names[name] = free_name(f"original_{name}", {*first, *self._names.values()})
            else:
                self._names[name] = name
        added = {new: first[old].dtype for old, new in self._names.items() if new not in standard}
        _add_fields(laspy, path, header, cloud, added)

        cloud.warn_of_losses(path)
        if not all(cloud.summaries[axis].is_finite for axis in cloud.axes):
            warn(
                f"{cloud.source.path} has points without a position, which LAS can't hold. In "
                f"{path} they lie at the centre of the cloud, and are flagged as withheld."
            )

    def records(self) -> Iterator[Any]:
        header, cloud = self.header, self._cloud
        for columns in self._chunks():
            record = self._laspy.PackedPointRecord.zeros(len(columns["x"]), header.point_format)
            record["return_number"][:] = record["number_of_returns"][:] = 1
            if cloud.intensity and self._intensity:
                summary = cloud.summaries[cloud.intensity]
                scale = 65535 if summary.high <= 1 else min(1, 65535 / summary.high)
                intensity = np.nan_to_num(columns[self._intensity].astype("f8") * scale)
                record["intensity"] = np.rint(intensity.clip(0, 65535))
            for old, new in self._names.items():
                record[new] = columns[old].astype(np.asarray(record[new]).dtype)
            positions = np.column_stack([columns[axis] for axis in AXES])
            is_missing = ~np.isfinite(positions).all(axis=1)
            positions[is_missing] = header.offsets
            record["X"], record["Y"], record["Z"] = np.rint(
                (positions - header.offsets) / header.scales
            ).T
            record["withheld"] = np.asarray(record["withheld"]) | is_missing
            _set_labels(record, columns["label"])
            if "red" in columns:
                _set_colors(record, [columns[name] for name in COLORS])
            yield record

    def _chunks(self) -> Iterator[Columns]:
        return map(flatten, self._cloud.chunks("f8"))

    def _choose_scale(self, path: Path) -> None:
        """The finest power of ten with which the positions fit LAS's 32-bit integers."""
        axes = [self._cloud.summaries[axis] for axis in self._cloud.axes]
        reach = max(axis.high / 2 - axis.low / 2 for axis in axes) + 1
        exponent = max(-7, math.ceil(math.log10(reach / (2**31 - 1))))
        if exponent > -3:
            raise UsageError(
                f"{path} can't hold the points of {self._cloud.source.path} to a millimetre, as "
                f"they lie {2 * reach:.3g} m apart. Remove the outliers, or write .ply instead."
            )
        self.header.scales = np.full(3, 10.0**exponent)
        self.header.offsets = np.rint([axis.low / 2 + axis.high / 2 for axis in axes])


def _fits(summary: Any, dimension: Any) -> bool:
    """Whether one of LAS's own fields holds these values exactly."""
    if dimension.name in ("X", "Y", "Z", "classification"):
        return False
    is_within = dimension.min <= summary.low and summary.high <= dimension.max
    return bool(is_within and (summary.is_whole or dimension.name == "gps_time"))


def _add_fields(
    laspy: Any,
    path: Path,
    header: Any,
    cloud: LabelledCloud,
    types: dict[str, np.dtype[Any]],
    described_by: Any = None,
) -> None:
    """Add extra fields, and `label` if the classification is too small for the ids."""
    if cloud.largest_id > 255:
        types = {**types, "label": np.dtype(np.uint32)}
    header.add_extra_dims(
        [laspy.ExtraBytesParams(n, x.newbyteorder("=")) for n, x in types.items()]
    )
    # laspy describes all extra fields anew. It drops their "no data" values and gets their ranges
    # wrong, so the input's descriptions are put back and the optional ranges are left out.
    earlier = {each.name: each for each in _descriptions(described_by)} if described_by else {}
    descriptions = _descriptions(header)
    if len(descriptions) > _MAX_EXTRA_FIELDS:
        raise UsageError(f"{path} can't hold {len(descriptions)} extra fields. Write .ply instead.")
    for index, each in enumerate(descriptions):
        if each.name != b"label":
            descriptions[index] = each = copy.copy(earlier.get(each.name, each))
        if each.data_type:
            each.options &= ~(each.MIN_BIT_MASK | each.MAX_BIT_MASK)


def _descriptions(header: Any) -> list[Any]:
    records = header.vlrs.get("ExtraBytesVlr")
    return records[0].extra_bytes_structs if records else []


def _remove_records(header: Any, ids: tuple[str | int, ...]) -> bool:
    """Remove the records with this user id, and this record id if given. True if there were any."""
    found = False
    for records in (header.vlrs, header.evlrs or []):
        for record in [x for x in records if (x.user_id, x.record_id)[: len(ids)] == ids]:
            records.remove(record)
            found = True
    return found


def _set_labels(record: Any, raw_ids: Any) -> None:
    record["classification"] = np.where(raw_ids > 255, 0, raw_ids).astype(np.uint8)
    if "label" in record.array.dtype.names:
        record["label"] = raw_ids


def _set_colors(record: Any, colors: Any) -> None:
    for name, values in zip(COLORS, colors, strict=True):
        record[name] = values.astype(np.uint16) * 257  # from 8 bits to LAS's 16
