"""Finds scans, labels and predictions in folders with SemanticKITTI's layout."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dpengine.errors import UsageError
from dpengine.kitti.classes import OFFICIAL
from dpengine.lidar.label_map import SPLITS, LabelMap
from dpengine.log import plural

PathLike = str | os.PathLike[str]

SYNTHETIC_NOTE = "SYNTHETIC.txt"
"""Beside `sequences`, this file marks scans as simulated."""

OFFICIAL_SCANS = (
    *(4541, 1101, 4661, 801, 271, 2761, 1101, 1101, 4071, 1591, 1201),
    *(921, 1061, 3281, 631, 1901, 1731, 491, 1801, 4981, 831, 2721),
)
"""By sequence."""

_SUFFIXES = {"velodyne": ".bin", "labels": ".label", "predictions": ".label"}
_SOURCES = {
    "velodyne": "Scans are in KITTI's data_odometry_velodyne.zip.",
    "labels": "Labels are in SemanticKITTI's data_odometry_labels.zip: unpack it into the same "
    "folder as the scans, or give its folder as --labels.",
    "predictions": "`dpengine kitti predict --out DIR` writes them.",
}


class SequenceFiles:
    """The files `sequences/NN/KIND/NNNNNN.*` of one kind: "velodyne", "labels" or "predictions"."""

    def __init__(self, folder: PathLike, kind: str) -> None:
        given = Path(folder).expanduser()
        if not given.is_dir():
            unpack = "Unpack it, and give" if given.suffix.lower() == ".zip" else "Give"
            raise UsageError(f"{given} is not a folder. {unpack} the folder that holds sequences/.")
        self.kind, self.source = kind, _SOURCES[kind]
        candidates = {
            root: {n: path for n, path in _numbered(root, "").items() if path.is_dir()}
            for root in (given / "dataset" / "sequences", given / "sequences", given)
        }
        with_kind = [r for r, own in candidates.items() if any(map(self._has_kind, own.values()))]
        roots = with_kind or [root for root, sequences in candidates.items() if sequences]
        if not roots:
            raise UsageError(
                f"{given} is not a SemanticKITTI folder: it has no sequences/08/{self._pattern} or "
                f"the like. Give the folder that holds sequences/. {self.source}"
            )
        self.root = roots[0]
        self.sequences = candidates[self.root]

    @property
    def is_synthetic(self) -> bool:
        return (self.root.parent / SYNTHETIC_NOTE).exists()

    def frames(self, sequence: int) -> dict[int, Path]:
        """By number, in order."""
        return _numbered(self._folder(sequence), _SUFFIXES[self.kind])

    def files(self, sequences: Iterable[int]) -> dict[tuple[int, int], Path]:
        """By the numbers of the sequence and the frame, which pair the files of two trees."""
        return {(n, frame): path for n in sequences for frame, path in self.frames(n).items()}

    def file(self, sequence: int, frame: int) -> Path:
        if path := self.frames(sequence).get(frame):
            return path
        raise UsageError(f"There is no {self.expected(sequence, frame)}. {self.source}")

    def expected(self, sequence: int, frame: int) -> Path:
        """Where a missing file belongs."""
        return self._folder(sequence) / f"{frame:06}{_SUFFIXES[self.kind]}"

    def lacks(self, split: str, sequences: Iterable[int]) -> UsageError:
        noun = "scans" if self.kind == "velodyne" else self.kind
        return UsageError(
            f"{self.root} has no {noun} of the {split} split: expected {self._pattern} in "
            f"{listed(sequences)}. {self.source}"
        )

    @property
    def _pattern(self) -> str:
        return f"{self.kind}/000000{_SUFFIXES[self.kind]}"

    def _has_kind(self, sequence: Path) -> bool:
        return (sequence / self.kind).is_dir()

    def _folder(self, sequence: int) -> Path:
        return self.sequences.get(sequence, self.root / f"{sequence:02}") / self.kind


class Scan(NamedTuple):
    sequence: int
    points: Path
    labels: Path | None

    @property
    def prediction_name(self) -> str:
        return f"sequences/{self.sequence:02}/predictions/{int(self.points.stem):06}.label"


@dataclass(frozen=True)
class Split:
    name: str
    scans: list[Scan]
    synthetic: bool
    missing_sequences: list[int]
    official_size: int | None
    """The scans that SemanticKITTI has in these sequences, if this may be SemanticKITTI."""
    unlabelled: int
    """Scans that were left out for having no labels."""
    unpaired: int
    """Label files that were left out for having no scan."""

    @property
    def is_partial(self) -> bool:
        return len(self.scans) < (self.official_size or 0)

    def __str__(self) -> str:
        scans = plural(len(self.scans), "synthetic scan" if self.synthetic else "scan")
        whole = f" of SemanticKITTI's {self.official_size}" if self.is_partial else ""
        parts = [f"{self.name}: {scans}{whole} from {listed({s.sequence for s in self.scans})}"]
        if self.missing_sequences:
            parts.append(f"none from {listed(self.missing_sequences)}")
        if self.unlabelled:
            parts.append(f"{plural(self.unlabelled, 'scan')} without labels left out")
        if self.unpaired:
            parts.append(f"{plural(self.unpaired, 'label file')} without scans left out")
        return "; ".join(parts)


def find_split(
    data: PathLike, name: str, labels: PathLike | None, label_map: LabelMap = OFFICIAL
) -> Split:
    """The split's scans in order. Given a folder of `labels`, those that have some in it."""
    sequences = sequences_of(name, label_map)
    tree = SequenceFiles(data, "velodyne")
    if not (points := tree.files(sequences)):
        raise tree.lacks(name, sequences)
    paired, label_files = list(points), {}
    if labels is not None:
        label_tree = SequenceFiles(labels, "labels")
        label_files = label_tree.files(sequences)
        if not (paired := [key for key in points if key in label_files]):
            raise label_tree.lacks(name, sequences)
    is_official = sequences == OFFICIAL.sequences(name) and not tree.is_synthetic
    return Split(
        name,
        [Scan(key[0], points[key], label_files.get(key)) for key in paired],
        tree.is_synthetic,
        missing_sequences=sorted(set(sequences) - {sequence for sequence, _ in paired}),
        official_size=sum(OFFICIAL_SCANS[n] for n in sequences) if is_official else None,
        unlabelled=len(points) - len(paired),
        unpaired=len(label_files.keys() - points.keys()),
    )


def find_scan(data: PathLike, labels: PathLike, sequence: int, frame: int | None) -> Scan:
    """A frame, by default the sequence's first, with its labels if it has any."""
    tree = SequenceFiles(data, "velodyne")
    frame = min(tree.frames(sequence), default=0) if frame is None else frame
    return Scan(
        sequence,
        tree.file(sequence, frame),
        SequenceFiles(labels, "labels").frames(sequence).get(frame),
    )


def sequences_of(split: str, label_map: LabelMap) -> tuple[int, ...]:
    if split not in SPLITS:
        raise UsageError(f"split must be one of {list(SPLITS)}, not {split!r}.")
    if not (sequences := label_map.sequences(split)):
        raise UsageError(f"The label map has no {split} sequences. List some under its `split`.")
    return sequences


def listed(sequences: Iterable[int]) -> str:
    numbers = [f"{number:02}" for number in sorted(sequences)]
    return f"sequence{'s' * (len(numbers) > 1)} {', '.join(numbers)}"


def _numbered(folder: Path, suffix: str) -> dict[int, Path]:
    """The entries named by a number, which leaves out what operating systems drop in folders."""
    found: dict[int, Path] = {}
    for path in folder.iterdir() if folder.is_dir() else ():
        stem, dot, ending = path.name.partition(".")
        if stem.isdecimal() and dot + ending.lower() == suffix:
            twin = found.setdefault(int(stem), path)
            if twin is not path and not twin.samefile(path):
                raise UsageError(f"{twin} and {path} have the same number. Remove one.")
    return dict(sorted(found.items()))
