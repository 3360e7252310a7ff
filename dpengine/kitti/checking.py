"""Checks a folder of scans, and reports which files are present, missing or broken."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

from tqdm import tqdm

from dpengine.errors import UsageError
from dpengine.kitti.folders import Scan, file_identity, official_sizes
from dpengine.kitti.inventory import Inventory, SplitFiles
from dpengine.kitti.names import Name, and_more, listed, natural_order, shown
from dpengine.kitti.sequence_files import LABELS, SCANS, Key
from dpengine.lidar import files
from dpengine.lidar.label_map import SPLITS, LabelMap
from dpengine.log import plural

_SCANS_TO_READ = 200
_MOST_SHOWN = 20
# Doubts are alike if they differ only in their figures and in their plurals.
_FIGURES = re.compile(r"\d[\d.,]*(?:e[-+]?\d+)?|s\b")


@dataclass
class FolderReport:
    classes: str = ""
    table: list[tuple[str, ...]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    doubtful: list[str] = field(default_factory=list)
    broken: list[str] = field(default_factory=list)
    scans: int = 0
    read: int = 0

    def __str__(self) -> str:
        rows = [("sequence", "split", "scans", "labels"), *self.table]
        widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
        lines = [self.classes, "", *("".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
        lists = {
            "Notes": self.notes,
            "Missing": self.missing,
            "Doubtful": self.doubtful,
            "Broken": self.broken,
        }
        for title, repeated in lists.items():
            if items := list(dict.fromkeys(repeated)):  # splits may share their files
                lines += ["", f"{title}:", *(f"  {item}" for item in items[:_MOST_SHOWN])]
                lines += [f"  and {len(items) - _MOST_SHOWN} more"] * (len(items) > _MOST_SHOWN)
        rest = " (--all reads every one)" * (self.read < self.scans)
        verdict = f"{len(self.broken)} broken" if self.broken else "none is broken"
        summary = f"Checked the sizes of {plural(self.scans, 'scan')}, and read {self.read}{rest}"
        return "\n".join([*lines, "", f"{summary}: {verdict}."])


def examine(
    data: Path,
    labels: Path | None,
    label_map: LabelMap,
    remission_max: float,
    read_all: bool,
    *,
    scan_folder: str | None = None,
    label_folder: str | None = None,
    columns: int | None = None,
) -> FolderReport:
    """Checks every file's size, and the contents of all or of a sample from each sequence."""
    report = FolderReport(label_map.describe())
    inventory = Inventory(data, labels or data, label_map, scan_folder, label_folder)
    scans = _list(inventory, label_map, report)
    step = 1 if read_all else -(-len(scans) // _SCANS_TO_READ)
    report.scans, doubts = len(scans), defaultdict(list)
    for index, scan in enumerate(tqdm(scans, "checking", unit="scan", disable=None)):
        try:
            files.possible_columns(scan.points, scan.labels, columns)
            if index % step and scan.sequence == scans[index - 1].sequence:
                continue
            report.read += 1
            points = files.read_points(scan.points, columns, labels=scan.labels)
            if scan.labels:
                files.read_labels(scan.labels, label_map)
        except (UsageError, OSError) as error:
            report.broken.append(str(error))
            continue
        for doubt in files.doubts(points, remission_max):
            doubts[_FIGURES.sub("", doubt)].append(f"{scan.points} has {doubt}")
    for first, *others in doubts.values():
        more = f" The same holds for {len(others)} more of the scans read." * bool(others)
        report.doubtful.append(first + more)
    return report


def _list(inventory: Inventory, label_map: LabelMap, report: FolderReport) -> list[Scan]:
    """Every scan of a split, once. Notes what is there and what is missing."""
    splits = {name: _list_split(inventory, name, report) for name in label_map.splits}
    if not any(splits.values()):
        raise _nothing_found(inventory, label_map, report)
    report.table.sort(key=lambda row: natural_order(row[0]))
    # Further splits, such as trainval, overlap on purpose.
    by_file = {name: {file_identity(scan): scan for scan in splits[name]} for name in SPLITS}
    for first, second in combinations(SPLITS, 2):
        if shared := [scan for file, scan in by_file[second].items() if file in by_file[first]]:
            report.doubtful.append(
                f"The {first} and {second} splits overlap: both have "
                f"{and_more(shared[0].points, len(shared))}."
            )
    for note in inventory.unused():
        report.doubtful.append(f"{_sentence(note)} A --label-map can set the splits.")
    return list(
        {(str(x.points), str(x.labels)): x for own in splits.values() for x in own}.values()
    )


def _list_split(inventory: Inventory, split: str, report: FolderReport) -> list[Scan]:
    found, (sequences, lists) = SplitFiles(), inventory.entries(split)
    inventory.add_sequences(found, sequences)
    for path in lists:
        try:
            inventory.add_list(found, path)
        except UsageError as error:
            if path.is_file():
                raise
            report.missing.append(str(error))
    report.notes += [f"{split}: {note}." for note in found.notes]
    for absent in filter(None, [found.absent_scans, found.absent_labels]):
        report.missing.append(and_more(absent[0], len(absent)))

    sizes, lacking, unlabelled = official_sizes(inventory, split), [], []
    scans_of, labels_of = _by_sequence(found.scans), _by_sequence(found.labels)
    for sequence in dict.fromkeys([*sequences, *scans_of]):
        scans, labels, whole = scans_of[sequence], labels_of[sequence], sizes.get(sequence, 0)
        count = f"{len(scans)} of {whole}" if len(scans) < whole else str(len(scans))
        if scans or labels:
            report.table.append((shown(sequence), split, count, str(len(labels))))
        if not scans:
            lacking.append(sequence)
            continue
        if not labels:
            unlabelled += [sequence] * (split != "test")
        elif not found.absent_labels:
            report.missing += _gaps(labels, scans, LABELS.suffix)
        if sequence in sequences:
            # Other names than numbers show that these are not SemanticKITTI's scans.
            is_numbered = all(isinstance(frame, int) for frame in scans)
            report.missing += _gaps(scans, labels, SCANS.suffix, whole * is_numbered)
    if lacking:
        report.missing.append(f"The scans of {listed(lacking)} ({split}). {SCANS.source}")
    if unlabelled:
        report.missing.append(f"The labels of {listed(unlabelled)}. {LABELS.source}")
    return [Scan(key[0], path, found.labels.get(key)) for key, path in found.scans.items()]


def _by_sequence(paths: dict[Key, Path]) -> dict[Name, dict[Name, Path]]:
    grouped: dict[Name, dict[Name, Path]] = defaultdict(dict)
    for (sequence, frame), path in paths.items():
        grouped[sequence][frame] = path
    return grouped


def _gaps(
    own: dict[Name, Path], others: dict[Name, Path], suffix: str, whole: int = 0
) -> list[str]:
    """Names the files that `own` lacks: the partners of `others`, and the first `whole` frames."""
    if not (frames := {*range(whole), *others} - own.keys()):
        return []
    first = min(frames, key=natural_order)
    stem = others[first].stem if first in others else f"{first:06}"
    return [and_more(next(iter(own.values())).with_name(stem + suffix), len(frames))]


def _nothing_found(inventory: Inventory, label_map: LabelMap, report: FolderReport) -> UsageError:
    entries = [inventory.entries(split) for split in label_map.splits]
    sequences = list({name: None for own, _ in entries for name in own})
    if sequences and not any(lists for _, lists in entries):
        return inventory.scans.lacks("any split", sequences)
    cause = report.missing[0] if report.missing else "The label map's splits are empty."
    return UsageError(f"{inventory.scans.given} has no scans of any split. {cause}")


def _sentence(note: str) -> str:
    return f"{note[0].upper()}{note[1:]}."
