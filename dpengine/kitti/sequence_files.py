"""Finds the files of one kind in a folder of sequences, each of which has them in a subfolder."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from dpengine.errors import UsageError
from dpengine.kitti.names import (
    Name,
    and_more,
    in_order,
    is_system_file,
    listed,
    name_of,
    original_of,
    shown,
)

PathLike = str | os.PathLike[str]
Key = tuple[Name, Name]
"""A sequence and a frame, which pair a scan with its labels and its prediction."""

SYNTHETIC_NOTE = "SYNTHETIC.txt"
"""Beside `sequences`, this file marks scans as simulated."""

# These bound the search of folders that hold something else, such as thousands of images.
_ENTRIES_TO_SEARCH = 500
_SUBFOLDERS_TO_SEARCH = 50
_NOT_SEQUENCES = {"dataset", "sequences", "velodyne", "labels", "predictions", "voxels"}


class Kind(NamedTuple):
    noun: str
    subfolder: str
    """SemanticKITTI's."""
    suffix: str
    flag: str | None
    """It names another subfolder."""
    source: str


SCANS = Kind(
    "scans", "velodyne", ".bin", "--scan-folder", "Scans are in KITTI's data_odometry_velodyne.zip."
)
LABELS = Kind(
    "labels",
    "labels",
    ".label",
    "--label-folder",
    "Labels are in SemanticKITTI's data_odometry_labels.zip: unpack it into the same folder as "
    "the scans, or give its folder as --labels.",
)
PREDICTIONS = Kind(
    "predictions", "predictions", ".label", None, "`dpengine kitti predict --out DIR` writes them."
)
_KINDS = {kind.noun: kind for kind in (SCANS, LABELS, PREDICTIONS)}


class SequenceFiles:
    """The files `sequences/SEQUENCE/SUBFOLDER/FRAME.*` of "scans", "labels" or "predictions"."""

    def __init__(self, folder: PathLike, noun: str, subfolder: str | None = None) -> None:
        self.given = given = Path(folder).expanduser()
        if not given.is_dir():
            unpack = "Unpack it, and give" if given.suffix.lower() == ".zip" else "Give"
            raise UsageError(f"{given} is not a folder. {unpack} the folder that holds sequences/.")
        self.kind = kind = _KINDS[noun]
        self.asked = Path(subfolder.replace("\\", "/")).as_posix() if subfolder else kind.subfolder
        if Path(self.asked).is_absolute() or ".." in self.asked.split("/"):
            raise UsageError(
                f"{kind.flag} names a folder inside each sequence, such as {kind.subfolder}, and "
                f"{subfolder} is outside them. Give the whole tree as --data or --labels."
            )
        self._is_free = kind.flag is not None and not subfolder
        self._searched: dict[Name, set[str]] = {}
        self.root, self.sequences = self._find_root()

    @property
    def is_synthetic(self) -> bool:
        return (self.root.parent / SYNTHETIC_NOTE).exists()

    def folder(self, sequence: Name) -> Path:
        return self.sequences.get(sequence) or self.root / shown(sequence)

    def files(self, sequences: Sequence[Name]) -> tuple[dict[Key, Path], list[str]]:
        """The files in order, and notes on where they are and on what was passed over."""
        subfolder, notes = self.choose(sequences)
        found, copies = {}, []
        for sequence in sequences:
            frames = frames_in(self.folder(sequence) / subfolder, self.kind.suffix)
            for frame, path in frames.items():
                if isinstance(frame, str) and original_of(frame) in frames:
                    copies.append(path)
                else:
                    found[sequence, frame] = path
        if copies:
            notes.append(f"{and_more(copies[0], len(copies))} left out, for having a copy's name")
        return found, notes

    def choose(self, sequences: Iterable[Name]) -> tuple[str, list[str]]:
        """The subfolder to read, and notes on it. One serves all, so that sources never mix."""
        kind, chosen = self.kind, self.asked
        found = sorted({name for sequence in sequences for name in self._subfolders(sequence)})
        if found and chosen not in found:
            if self._is_free and len(found) > 1:
                raise UsageError(
                    f"The sequences in {self.root} have {kind.noun} in several folders: "
                    f"{', '.join(found)}. Choose one with {kind.flag}."
                )
            if self._is_free:
                chosen = found[0]
            # ScribbleKITTI trains on scribbles, and validates on a sequence with full labels.
            elif kind.subfolder in found and any(
                chosen in self._subfolders(other) for other in self.sequences
            ):
                chosen = kind.subfolder
        notes = [f"{kind.noun} from {chosen}/"] * (chosen in found and chosen != kind.subfolder)
        if chosen == kind.subfolder != self.asked:
            notes.append(f"{kind.noun} from {chosen}/, as there is no {self.asked}/")
        if others := [f"{name}/" for name in found if name != chosen]:
            notes.append(f"{kind.noun} in {', '.join(others)} not used ({kind.flag} chooses)")
        return chosen, notes

    def file(self, sequence: Name, frame: Name) -> Path:
        if path := self.files([sequence])[0].get((sequence, name_of(frame))):
            return path
        raise UsageError(f"There is no {self.expected(sequence, frame)}. {self.kind.source}")

    def expected(self, sequence: Name, frame: Name) -> Path:
        """Where a missing file belongs."""
        stem = f"{frame:06}" if isinstance(frame, int) else frame
        return self.folder(sequence) / self.choose([sequence])[0] / f"{stem}{self.kind.suffix}"

    def lacks(self, what: str, sequences: Sequence[Name]) -> UsageError:
        """The error for finding no files of `what`, such as "the val split"."""
        kind, (subfolder, notes) = self.kind, self.choose(sequences)
        pattern = f"{subfolder}/000000{kind.suffix}"
        if not self.sequences:
            return UsageError(
                f"{self.given} is not a SemanticKITTI folder: it has no sequences/08/{pattern} or "
                f"the like. Give the folder that holds sequences/. {kind.source}"
            )
        advice = f"Found: {'; '.join(notes)}." if notes else kind.source
        if not self.sequences.keys() & sequences:
            advice = f"It has {listed(self.sequences)}. A --label-map can set the splits. {advice}"
        return UsageError(
            f"{self.root} has no {kind.noun} of {what}: expected {pattern} in "
            f"{listed(sequences)}. {advice}"
        )

    def _find_root(self) -> tuple[Path, dict[Name, Path]]:
        """The first place whose sequences have this kind of file, or else that has sequences."""
        candidates = []
        for root in (self.given / "dataset" / "sequences", self.given / "sequences", self.given):
            sequences = _by_name((x.name, root / x.name) for x in _entries(root) if _is_sequence(x))
            if any((path / self.asked).is_dir() for path in sequences.values()):
                return root, sequences
            candidates += [(root, sequences)] * bool(sequences)
        return candidates[0] if candidates else (self.given / "sequences", {})

    def _subfolders(self, sequence: Name) -> set[str]:
        """Those of a sequence that hold files of this kind."""
        if sequence not in self._searched:
            folder, suffix = self.folder(sequence), self.kind.suffix
            found = set(_search(folder, suffix)) if self.kind.flag else set()
            for name in {self.asked, self.kind.subfolder} - found:
                if any(files_in(folder / name, suffix)):
                    found.add(name)
            self._searched[sequence] = found
        return self._searched[sequence]


def files_in(folder: Path, suffix: str) -> Iterator[tuple[str, Path]]:
    """The stem and the path of each file with a suffix, in any order."""
    for path in folder.iterdir() if folder.is_dir() else ():
        if (name := path.name).lower().endswith(suffix) and not is_system_file(name):
            yield name[: -len(suffix)], path


def frames_in(folder: Path, suffix: str) -> dict[Name, Path]:
    """The files with a suffix, by name and in order."""
    return _by_name(files_in(folder, suffix))


def _by_name(paths: Iterable[tuple[str, Path]]) -> dict[Name, Path]:
    found: dict[Name, Path] = {}
    for text, path in paths:
        twin = found.setdefault(name_of(text), path)
        if twin is not path and not twin.samefile(path):
            same = "number" if text.isdecimal() else "name"
            raise UsageError(f"{twin} and {path} have the same {same}. Remove one.")
    return {name: found[name] for name in in_order(found)}


def _is_sequence(entry: os.DirEntry[str]) -> bool:
    """Outside sequences/, a folder must show by its number or its files that it is one."""
    folder = Path(entry)
    with suppress(PermissionError):
        if folder.is_dir() and entry.name not in _NOT_SEQUENCES:
            return (
                entry.name.isdecimal()
                or folder.parent.name == "sequences"
                or (folder / PREDICTIONS.subfolder).is_dir()
                or any(_search(folder, (SCANS.suffix, LABELS.suffix)))
            )
    return False


def _search(folder: Path, suffix: str | tuple[str, ...], inner: str = ".") -> Iterator[str]:
    """The subfolders that hold files with a suffix, down to the depth of velodyne_points/data."""
    with suppress(PermissionError):
        entries = list(islice(_entries(folder / inner), _ENTRIES_TO_SEARCH))
        if any(entry.name.lower().endswith(suffix) for entry in entries):
            yield inner
        names = [] if "/" in inner else [entry.name for entry in entries if entry.is_dir()]
        for name in sorted(names)[:_SUBFOLDERS_TO_SEARCH]:
            # These hold .bin and .label files too, which are neither scans nor the truth.
            if not any(word in name.lower() for word in ("voxel", "pred")):
                yield from _search(folder, suffix, Path(inner, name).as_posix())


def _entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    if folder.is_dir():
        with os.scandir(folder) as entries:
            yield from (entry for entry in entries if not is_system_file(entry.name))
