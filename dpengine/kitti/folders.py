"""Finds the scans of a split, or a single scan, and pairs them with their labels."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dpengine.errors import UsageError
from dpengine.kitti.classes import OFFICIAL
from dpengine.kitti.inventory import Inventory, SplitFiles
from dpengine.kitti.names import Name, and_more, listed, name_of, shown
from dpengine.kitti.sequence_files import SCANS, Key, PathLike, SequenceFiles
from dpengine.lidar.label_map import SPLITS, LabelMap
from dpengine.log import plural

OFFICIAL_SCANS = (
    *(4541, 1101, 4661, 801, 271, 2761, 1101, 1101, 4071, 1591, 1201),
    *(921, 1061, 3281, 631, 1901, 1731, 491, 1801, 4981, 831, 2721),
)
"""By sequence."""


class Scan(NamedTuple):
    sequence: Name
    points: Path
    labels: Path | None

    @property
    def prediction_name(self) -> str:
        return f"sequences/{shown(self.sequence)}/predictions/{self.points.stem}.label"


@dataclass(frozen=True)
class Split:
    name: str
    scans: list[Scan]
    synthetic: bool
    missing_sequences: list[Name]
    official_size: int | None
    """The scans that SemanticKITTI has in these sequences, if this may be SemanticKITTI."""
    unlabelled: int
    """Scans that were left out for having no labels."""
    unpaired: int
    """Label files that were left out for having no scan."""
    origin: str = ""
    """The sequences and the lists that gave the scans."""
    notes: tuple[str, ...] = ()
    """On the folders that were chosen, and on other files that were left out."""

    @property
    def is_partial(self) -> bool:
        return len(self.scans) < (self.official_size or 0)

    def __str__(self) -> str:
        scans = plural(len(self.scans), "synthetic scan" if self.synthetic else "scan")
        whole = f" of SemanticKITTI's {self.official_size}" if self.is_partial else ""
        origin = self.origin or listed({scan.sequence for scan in self.scans})
        parts = [f"{self.name}: {scans}{whole} from {origin}"]
        if self.missing_sequences:
            parts.append(f"none from {listed(self.missing_sequences)}")
        if self.unlabelled:
            parts.append(f"{plural(self.unlabelled, 'scan')} without labels left out")
        if self.unpaired:
            parts.append(f"{plural(self.unpaired, 'label file')} without scans left out")
        return "; ".join([*parts, *self.notes])


def find_split(
    data: PathLike,
    name: str,
    labels: PathLike | None,
    label_map: LabelMap = OFFICIAL,
    *,
    scan_folder: str | None = None,
    label_folder: str | None = None,
) -> Split:
    """The scans of a split in order, each once.

    Args:
        data: The folder of sequences, to which the paths in list files are relative.
        name: One of `label_map.splits`, or several joined as "train+val".
        labels: The folder in which to seek labels. If given, scans without any are left out.
        label_map: It says which sequences or list files each split has.
        scan_folder: The folder inside each sequence that holds its scans.
        label_folder: The folder inside each sequence that holds its labels.

    Raises:
        UsageError: The split is empty, a listed file is absent, or the folder is ambiguous.
    """
    inventory = Inventory(data, labels, label_map, scan_folder, label_folder)
    found = inventory.split(name)
    require_listed(found.absent_scans, "--data")
    require_listed(found.absent_labels, "--labels, or else to --data")
    if not found.scans:
        raise lacking(inventory.scans, name, found)
    scans = (Scan(key[0], path, found.labels.get(key)) for key, path in found.scans.items())
    paired = [scan for scan in scans if scan.labels or labels is None]
    if inventory.labels and not paired:
        raise lacking(inventory.labels, name, found)
    sequences = {scan.sequence for scan in paired}
    sizes = [official_sizes(inventory, part) for part in inventory.parts(name)]
    return Split(
        name,
        paired,
        inventory.scans.is_synthetic,
        missing_sequences=[each for each in found.sequences if each not in sequences],
        official_size=sum(sum(own.values()) for own in sizes) if all(sizes) else None,
        unlabelled=len(found.scans) - len(paired),
        unpaired=len(found.labels) - len(paired) if found.labels else 0,
        origin=found.origin(sequences),
        notes=(*found.notes, *inventory.unused()),
    )


def find_scan(
    data: PathLike,
    labels: PathLike | None,
    sequence: Name | None = None,
    frame: Name | None = None,
    *,
    label_map: LabelMap = OFFICIAL,
    scan_folder: str | None = None,
    label_folder: str | None = None,
) -> Scan:
    """One scan, with its labels if it has any. The other arguments are as for `find_split`.

    Args:
        sequence: A sequence, or a scan as "08/9" or as the path in a list. By default, the first
            validation scan, or the first of another split if the label map has no val split.
        frame: By default, the sequence's first.

    Raises:
        UsageError: There is no such scan.
    """
    inventory = Inventory(data, labels, label_map, scan_folder, label_folder)
    if sequence is None:
        split = next(filter(label_map.sequences, ("val", *label_map.splits)), "val")
        found = inventory.split(split)
        if not found.scans:
            require_listed(found.absent_scans, "--data")
            raise lacking(inventory.scans, split, found)
        key = next(iter(found.scans))
    else:
        typed = str(sequence) if frame is None else f"{sequence}/{frame}"
        found, key = _named(inventory, label_map, Path(typed.replace("\\", "/")))
    return Scan(key[0], found.scans[key], found.labels.get(key))


def find_prediction(predictions: PathLike, scan: Scan) -> Path:
    """The file that holds a scan's prediction. Raises a UsageError if there is none."""
    return SequenceFiles(predictions, "predictions").file(scan.sequence, scan.points.stem)


def shared_scans(first: Iterable[Scan], second: Iterable[Scan]) -> list[Scan]:
    """The scans of `second` whose file is in `first` too, under any name or through a link."""
    files = set(map(file_identity, first))
    return [scan for scan in second if file_identity(scan) in files]


def file_identity(scan: Scan) -> object:
    """It is equal for all the paths that lead to a scan's file."""
    try:
        status = scan.points.stat()
    except OSError:
        return scan.points
    return (status.st_dev, status.st_ino) if status.st_ino else scan.points


def official_sizes(inventory: Inventory, split: str) -> dict[Name, int]:
    """The number of scans in each of a split's sequences, if this may be SemanticKITTI."""
    sequences, lists = inventory.entries(split)
    tree = inventory.scans
    if split not in SPLITS or lists or tuple(sequences) != OFFICIAL.sequences(split):
        return {}
    if tree.is_synthetic or tree.choose(sequences)[0] != tree.kind.subfolder:
        return {}
    return {sequence: OFFICIAL_SCANS[int(sequence)] for sequence in sequences}


def require_listed(absent: list[str], flag: str) -> None:
    """Refuses a list that names files which don't exist."""
    if absent:
        more = f" Of the listed files, {len(absent)} are absent." * (len(absent) > 1)
        raise UsageError(
            f"{absent[0]}.{more} Add the file, or correct the line: its path is relative to {flag}."
        )


def lacking(tree: SequenceFiles, name: str, found: SplitFiles) -> UsageError:
    """The error for a split that has no usable file of the tree's kind."""
    if found.labels and found.scans:
        scan, labels = (next(iter(own.values())) for own in (found.scans, found.labels))
        return UsageError(
            f"No label file of the {name} split has the name of a scan: compare {labels} with "
            f"{scan}. Rename them, or pair them in a list file."
        )
    if found.sequences:
        return tree.lacks(f"the {name} split", found.sequences)
    return UsageError(
        f"The {name} split has no {tree.kind.noun}: {and_more(found.lists[0], len(found.lists))} "
        "names none. Give the path of a scan, and then of its label file, on each line."
    )


def _named(inventory: Inventory, label_map: LabelMap, typed: Path) -> tuple[SplitFiles, Key]:
    """Seeks a scan in the lists, which say what its labels are, and then in the sequences."""
    tree, parts = inventory.scans, typed.parts or ("",)
    if "sequences" in parts[:-1]:
        parts = parts[parts.index("sequences") + 1 :]
    sequence, found = name_of(parts[0]), SplitFiles()
    lists = {path: None for split in label_map.splits for path in inventory.entries(split)[1]}
    for path in filter(os.path.isfile, lists):
        inventory.add_list(found, path)
    if key := _match(found.scans, parts):
        return found, key
    if sequence in tree.sequences:
        inventory.add_sequences(found := SplitFiles(), [sequence])
        if key := _match(found.scans, parts):
            return found, key
        if len(parts) == 2:
            expected = tree.expected(sequence, _frame(parts[1]))
            raise UsageError(f"There is no {expected}. {SCANS.source}")
    present = f" It has {listed(tree.sequences)}." * bool(tree.sequences)
    raise UsageError(
        f"{tree.given} has no scan {typed}. Give a sequence and a frame, such as 08/9, or a path "
        f"from a list.{present}"
    )


def _match(scans: dict[Key, Path], parts: tuple[str, ...]) -> Key | None:
    """A sequence's first scan, a frame of a sequence, or the scan whose path ends so."""
    sequence, frame = name_of(parts[0]), _frame(parts[-1])
    if len(parts) == 1 and (first := next((key for key in scans if key[0] == sequence), None)):
        return first
    if len(parts) == 2 and (sequence, frame) in scans:
        return sequence, frame
    if len(parts) == 1 and parts[0].isdecimal():  # it means a sequence, and not a frame
        return None
    matches = [
        key
        for key, path in scans.items()
        if key[1] == frame and path.absolute().parts[-len(parts) : -1] == parts[:-1]
    ]
    if len(matches) > 1:
        raise UsageError(
            f"{Path(*parts)} could be {scans[matches[0]]} or {scans[matches[1]]}. Give more of "
            "its path."
        )
    return matches[0] if matches else None


def _frame(name: str) -> Name:
    return name_of(name[: -len(SCANS.suffix)] if name.lower().endswith(SCANS.suffix) else name)
