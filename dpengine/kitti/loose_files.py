"""Finds point-cloud files that are not arranged in sequences: one file, or a flat folder."""

from pathlib import Path

from dpengine.kitti.names import and_more, is_system_file, natural_order
from dpengine.kitti.sequence_files import SCANS
from dpengine.lidar.formats import SUFFIXES
from dpengine.lidar.label_map import LabelMap, is_list_file
from dpengine.log import logger, plural


def loose_files(data: Path, label_map: LabelMap) -> list[Path]:
    """The file `data`, or the clouds in that folder or sequence. None if it holds a data set."""
    if not data.is_dir():
        return [data] if data.suffix.lower() in SUFFIXES or _is_other_file(data) else []
    entries = [path for path in data.iterdir() if not is_system_file(path.name)]
    entries.sort(key=lambda path: natural_order(path.name))
    clouds = [path for path in entries if path.suffix.lower() in SUFFIXES and not path.is_dir()]
    splits = map(label_map.sequences, label_map.splits)
    lists = {Path(str(entry)).name for split in splits for entry in split if is_list_file(entry)}
    if any(path.name in lists or _belongs_to_a_data_set(path) for path in entries):
        return []
    if not clouds:
        scans = data / SCANS.subfolder
        return loose_files(scans, label_map) if scans.is_dir() else []
    left_out = sorted(set(entries) - set(clouds))
    rest = f"; left out: {and_more(left_out[0].name, len(left_out))}" if left_out else ""
    logger.info(f"{data} holds {plural(len(clouds), 'point cloud')}{rest}")
    return clouds


def _is_other_file(path: Path) -> bool:
    """The reader then names the formats. An archive gets the advice to unpack it."""
    return path.is_file() and path.suffix.lower() != ".zip"


def _belongs_to_a_data_set(path: Path) -> bool:
    return (path if path.name in ("sequences", "dataset") else path / SCANS.subfolder).is_dir()
