"""Finding a split's scans in a data folder."""

import os
from dataclasses import dataclass
from pathlib import Path

from dpengine.errors import UsageError
from dpengine.training.console import plural

SPLITS = {"train": (0, 1, 2, 3, 4, 5, 6, 7, 9, 10), "val": (8,), "test": tuple(range(11, 22))}

SYNTHETIC_NOTE = "SYNTHETIC.txt"
"""Beside `sequences`, this file marks scans as simulated."""


@dataclass(frozen=True)
class Scan:
    sequence: int
    points: Path
    labels: Path | None

    def prediction_path(self, root: Path) -> Path:
        folder = root / "sequences" / f"{self.sequence:02}" / "predictions"
        return folder / f"{self.points.stem}.label"


@dataclass(frozen=True)
class Split:
    name: str
    scans: list[Scan]
    synthetic: bool
    unlabelled: int
    """Scans that were left out for having no labels."""

    def __str__(self) -> str:
        found = {scan.sequence for scan in self.scans}
        noun = "synthetic scan" if self.synthetic else "scan"
        text = f"{self.name}: {plural(len(self.scans), noun)} from {_sequences(found)}"
        if missing := set(SPLITS[self.name]) - found:
            text += f"; none from {_sequences(missing)}"
        if self.unlabelled:
            text += f"; {plural(self.unlabelled, 'scan')} without labels left out"
        return text


def find_split(data: str | os.PathLike[str], name: str, labelled: bool) -> Split:
    """The split's scans in order, paired with their labels by name."""
    if name not in SPLITS:
        raise UsageError(f"split must be one of {list(SPLITS)}, not {name!r}.")
    root = _sequences_folder(Path(data).expanduser())
    folders = _numbered(root, suffix="")
    scans = []
    for sequence in SPLITS[name]:
        if sequence in folders:
            points = _numbered(folders[sequence] / "velodyne", ".bin")
            labels = _numbered(folders[sequence] / "labels", ".label") if labelled else {}
            scans += [Scan(sequence, points[n], labels.get(n)) for n in sorted(points)]
    if not scans:
        raise UsageError(
            f"{root} has no scans of the {name} split: expected velodyne/NNNNNN.bin in "
            f"{_sequences(set(SPLITS[name]))}. They are in KITTI's odometry download, "
            "data_odometry_velodyne.zip."
        )
    usable = [scan for scan in scans if scan.labels or not labelled]
    if not usable:
        raise UsageError(
            f"{root} has scans of the {name} split, but no labels/NNNNNN.label for them. Unpack "
            "SemanticKITTI's data_odometry_labels.zip into the same folder as the scans."
        )
    return Split(name, usable, (root.parent / SYNTHETIC_NOTE).exists(), len(scans) - len(usable))


def _sequences_folder(data: Path) -> Path:
    if not data.is_dir():
        raise UsageError(f"{data} is not a folder. Give the folder that holds sequences/.")
    for candidate in (data / "dataset" / "sequences", data / "sequences", data):
        if any(folder.is_dir() for folder in _numbered(candidate, suffix="").values()):
            return candidate
    raise UsageError(
        f"{data} is not a SemanticKITTI folder: it has no sequences/00/velodyne/000000.bin or "
        "the like. Give the folder that holds sequences/. To try without the data set, run "
        "`dpengine kitti synthesize --out DIR`."
    )


def _numbered(folder: Path, suffix: str) -> dict[int, Path]:
    """The entries named by a number, which leaves out what operating systems drop in folders."""
    found: dict[int, Path] = {}
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
        if path.stem.isdecimal() and path.suffix.lower() == suffix:
            twin = found.setdefault(int(path.stem), path)
            if twin != path and not twin.samefile(path):
                raise UsageError(f"{twin} and {path} have the same number. Remove one.")
    return found


def _sequences(numbers: set[int]) -> str:
    listed = ", ".join(f"{number:02}" for number in sorted(numbers))
    return f"sequence{'s' * (len(numbers) > 1)} {listed}"
