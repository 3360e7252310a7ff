"""Gathers the scan and label files of a label map's splits, from sequences and from lists."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from dpengine.errors import UsageError
from dpengine.kitti.list_files import Line, ScanList, read_list
from dpengine.kitti.names import Name, and_more, listed, name_of, natural_order
from dpengine.kitti.sequence_files import (
    LABELS,
    SCANS,
    Key,
    PathLike,
    SequenceFiles,
    files_in,
    frames_in,
)
from dpengine.lidar.label_map import LabelMap, is_list_file
from dpengine.log import plural


@dataclass
class SplitFiles:
    """The files of a split that exist, before they are paired."""

    sequences: list[Name] = field(default_factory=list)
    """Those that belong to the split whole."""
    lists: list[Path] = field(default_factory=list)
    scans: dict[Key, Path] = field(default_factory=dict)
    labels: dict[Key, Path] = field(default_factory=dict)
    absent_scans: list[str] = field(default_factory=list)
    """A message for each line of a list whose scan doesn't exist."""
    absent_labels: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def origin(self, sequences: Iterable[Name]) -> str:
        """Says where the files come from, given the sequences that had some."""
        whole = set(sequences).intersection(self.sequences)
        return " and ".join([*[listed(whole)] * bool(whole), *(path.name for path in self.lists)])


class Inventory:
    """A data folder as a label map divides it. Without a folder of `labels`, it seeks none."""

    def __init__(
        self,
        data: PathLike,
        labels: PathLike | None,
        label_map: LabelMap,
        scan_folder: str | None = None,
        label_folder: str | None = None,
    ) -> None:
        self.scans = SequenceFiles(data, "scans", scan_folder)
        self.labels = None if labels is None else SequenceFiles(labels, "labels", label_folder)
        self._label_map = label_map
        self._read: dict[Path, ScanList] = {}

    def parts(self, name: str) -> list[str]:
        """The label map's splits that a name such as "train+val" joins."""
        splits = self._label_map.splits
        parts = [name] if name in splits else [part.strip() for part in str(name).split("+")]
        parts = ["val" if part == "valid" else part for part in parts]
        if not set(parts) <= set(splits):
            raise UsageError(
                f"split must be one of {list(splits)}, or several joined by +, not {name!r}."
            )
        return list(dict.fromkeys(parts))

    def entries(self, split: str) -> tuple[list[Name], list[Path]]:
        """The sequences and the list files of one of the label map's splits."""
        entries = self._label_map.sequences(split)
        return (
            [name_of(entry) for entry in entries if not is_list_file(entry)],
            [self.scans.given / Path(str(x)).expanduser() for x in entries if is_list_file(x)],
        )

    def split(self, name: str) -> SplitFiles:
        """Each file once, in the order of the label map's sequences and then of its lists."""
        found = SplitFiles()
        for part in self.parts(name):
            sequences, lists = self.entries(part)
            self.add_sequences(found, sequences)
            for path in lists:
                self.add_list(found, path)
        if not found.sequences and not found.lists:
            raise UsageError(
                f"The label map has no {name} sequences. List some under its `split`, or choose "
                "another split."
            )
        found.notes = list(dict.fromkeys(found.notes))
        return found

    def add_sequences(self, found: SplitFiles, sequences: list[Name]) -> None:
        new = [name for name in dict.fromkeys(sequences) if name not in found.sequences]
        found.sequences += new
        for tree, known in [(self.scans, found.scans), (self.labels, found.labels)]:
            if tree:
                files, notes = tree.files(new)
                found.notes += notes
                for key in known.keys() & files.keys():  # a list has given these already
                    _add(known, key, files.pop(key))
                known.update(files)

    def add_list(self, found: SplitFiles, path: Path) -> None:
        found.lists.append(path)
        lines, headings = self._list(path)
        implied = self._implied_labels([line for line in lines if not line.labels], found.notes)
        for line in lines:
            key, place = self._key(line), f"{path}, line {line.number}: "
            scan, labels = self.scans.given / line.scan, implied.get(line.scan)
            if os.path.lexists(scan):
                _add(found.scans, key, scan, place)
            else:
                found.absent_scans.append(f"{place}there is no {scan}")
            if self.labels and line.labels:
                labels = self.labels.given / line.labels
            if labels and os.path.lexists(labels):
                _add(found.labels, key, labels, place)
            elif labels:
                found.absent_labels.append(f"{place}there is no {labels}")
        if headings:
            skipped = and_more(repr(headings[0][:80]), len(headings))
            found.notes.append(f"{skipped} read as the heading of {path.name}")
        if repeats := len(lines) - len(set(map(self._key, lines))):
            found.notes.append(f"{plural(repeats, 'repeated line')} of {path.name} left out")

    def unused(self) -> list[str]:
        """Notes on the sequences, and on the scans beside listed ones, that no split has."""
        unlisted = []
        for folder, names in self._listed.items():
            if self._sequence_of[folder] not in self._whole:
                beside = files_in(self.scans.given / folder, SCANS.suffix)
                unlisted += [str(path) for _, path in beside if path.name not in names]
        used = self._whole.union(map(self._usual_sequence, self._listed))
        notes = []
        if sequences := self.scans.sequences.keys() - used:
            notes.append(f"no split has {listed(sequences)}")
        if unlisted:
            notes.append(f"no list has {and_more(min(unlisted, key=natural_order), len(unlisted))}")
        return notes

    def _list(self, path: Path) -> ScanList:
        if path not in self._read:
            self._read[path] = read_list(path)
        return self._read[path]

    @cached_property
    def _listed(self) -> dict[str, set[str]]:
        """The names of the scans in all of the label map's lists, by their folder as typed."""
        names = defaultdict(set)
        for split in self._label_map.splits:
            for path in self.entries(split)[1]:
                with suppress(UsageError):  # it is raised when that split is opened
                    for line in self._list(path).lines:
                        folder, name = posixpath.split(line.scan)
                        names[folder].add(name)
        return names

    @cached_property
    def _whole(self) -> set[Name]:
        """The sequences that some split has whole."""
        return {name for split in self._label_map.splits for name in self.entries(split)[0]}

    @cached_property
    def _sequence_of(self) -> dict[str, Name]:
        """The sequence of each listed folder of scans.

        Where the splits use several folders of one sequence, each counts as a sequence of its own,
        named by its path. Otherwise, scans of the same name would have the same prediction.
        """
        usual = {folder: self._usual_sequence(folder) for folder in self._listed}
        siblings = defaultdict(set)
        for folder, name in usual.items():
            siblings[name].add(self._relative(folder))
        for name in self._whole.intersection(siblings):
            own = self.scans.folder(name) / self.scans.choose([name])[0]
            siblings[name] = {self._relative(own.absolute())}
        return {
            folder: name
            if siblings[name] == {self._relative(folder)}
            else name_of(self._relative(folder).removeprefix("sequences/"))
            for folder, name in usual.items()
        }

    def _usual_sequence(self, folder: str) -> Name:
        """The folder that follows sequences/ in a path, or else the first."""
        inside = f"/{self._relative(folder)}".rpartition("/sequences/")[2]
        return name_of(inside.lstrip("/").partition("/")[0])

    def _relative(self, folder: PathLike) -> str:
        """A listed folder from the data folder, as a path that stays inside any other folder."""
        parts = Path(os.path.relpath(self.scans.given / folder, self.scans.given)).parts
        return "/".join(part for part in parts if part != "..") or "scans"

    def _is_inside(self, folder: str, sequence: Name) -> bool:
        own = self._relative(self.scans.folder(sequence).absolute())
        return Path(self._relative(folder)).is_relative_to(own)

    def _key(self, line: Line) -> Key:
        folder, name = posixpath.split(line.scan)
        return self._sequence_of[folder], name_of(name[: -len(SCANS.suffix)])

    def _implied_labels(self, lines: list[Line], notes: list[str]) -> dict[str, Path]:
        """For scans listed alone: in their sequence, or else beside them or their folder."""
        if not self.labels:
            return {}
        keys = {line.scan: self._key(line) for line in lines}
        folders = {posixpath.dirname(scan): key[0] for scan, key in keys.items()}
        sequences = [name for folder, name in folders.items() if self._is_inside(folder, name)]
        in_sequences, more = self.labels.files(list(dict.fromkeys(sequences)))
        notes += more
        nearby = {folder: self._labels_near(self.labels, folder) for folder in folders}
        paths = {
            scan: in_sequences.get(key) or nearby[posixpath.dirname(scan)].get(key[1])
            for scan, key in keys.items()
        }
        return {scan: path for scan, path in paths.items() if path}

    def _labels_near(self, tree: SequenceFiles, folder: str) -> dict[Name, Path]:
        own = tree.given / folder
        if frames := frames_in(own, LABELS.suffix):
            return frames
        # Labels beside several folders of scans could belong to any of them.
        rivals = self._folders_in[Path(self._relative(folder)).parent] - {self._relative(folder)}
        if rivals and own.name != SCANS.subfolder:
            return {}
        return frames_in((own.parent if folder else own) / tree.asked, LABELS.suffix)

    @cached_property
    def _folders_in(self) -> dict[Path, set[str]]:
        """The folders of scans that the splits use, by their parent."""
        whole = (self.scans.folder(name).absolute() / self.scans.asked for name in self._whole)
        folders = defaultdict(set)
        for folder in [*map(self._relative, self._listed), *map(self._relative, whole)]:
            folders[Path(folder).parent].add(folder)
        return folders


def _add(known: dict[Key, Path], key: Key, path: Path, place: str = "") -> None:
    twin = known.setdefault(key, path)
    if twin is not path and os.path.realpath(twin) != os.path.realpath(path):
        raise UsageError(
            f"{place}{twin} and {path} are both given for frame {key[1]} of {listed(key[:1])}, "
            "which can have one scan, one label file and one prediction. Leave one out."
        )
