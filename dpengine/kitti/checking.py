"""Checks a SemanticKITTI folder, and reports which files are present, missing or broken."""

from dataclasses import dataclass, field
from pathlib import Path

from tqdm import tqdm

from dpengine.errors import UsageError
from dpengine.kitti.classes import OFFICIAL
from dpengine.kitti.folders import OFFICIAL_SCANS, Scan, SequenceFiles, listed
from dpengine.lidar import files
from dpengine.lidar.label_map import SPLITS, LabelMap
from dpengine.log import plural

_SCANS_TO_READ = 200
_MOST_SHOWN = 20


@dataclass
class FolderReport:
    table: list[tuple[str, ...]] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    doubtful: list[str] = field(default_factory=list)
    broken: list[str] = field(default_factory=list)
    scans: int = 0
    read: int = 0

    def __str__(self) -> str:
        rows = [("sequence", "split", "scans", "labels"), *self.table]
        lines = ["{:<10}{:<7}{:<14}{}".format(*row) for row in rows]
        lists = {"Missing": self.missing, "Doubtful": self.doubtful, "Broken": self.broken}
        for title, items in lists.items():
            if items:
                lines += ["", f"{title}:", *(f"  {item}" for item in items[:_MOST_SHOWN])]
                lines += [f"  and {len(items) - _MOST_SHOWN} more"] * (len(items) > _MOST_SHOWN)
        rest = " (--all reads every one)" * (self.read < self.scans)
        verdict = f"{len(self.broken)} broken" if self.broken else "none is broken"
        summary = f"Checked the sizes of {plural(self.scans, 'scan')}, and read {self.read}{rest}"
        return "\n".join([*lines, "", f"{summary}: {verdict}."])


def examine(
    data: Path, labels: Path | None, label_map: LabelMap, remission_max: float, read_all: bool
) -> FolderReport:
    """Checks every file's size, and the contents of all or of a sample from each sequence."""
    findings = FolderReport()
    scans = _list(
        SequenceFiles(data, "velodyne"),
        SequenceFiles(labels or data, "labels"),
        label_map,
        findings,
    )
    step = 1 if read_all else -(-len(scans) // _SCANS_TO_READ)
    findings.scans, odd_remission = len(scans), []
    for index, scan in enumerate(tqdm(scans, "checking", unit="scan", disable=None)):
        try:
            files.check_sizes(scan.points, scan.labels)
            if index % step and scan.sequence == scans[index - 1].sequence:
                continue
            findings.read += 1
            points = files.read_points(scan.points)
            if scan.labels:
                files.read_labels(scan.labels, label_map)
        except (UsageError, OSError) as error:
            findings.broken.append(str(error))
            continue
        if doubt := files.remission_doubt(points, remission_max):
            odd_remission.append(f"{scan.points} has {doubt}")
        if lost := int((~files.usable(points)).sum()):
            findings.doubtful.append(
                f"{scan.points} has {plural(lost, 'point')} that the network won't see: not "
                f"finite, or beyond {files.MAX_RANGE:g} m."
            )
    if odd_remission:
        more = f" So have {len(odd_remission) - 1} more." * (len(odd_remission) > 1)
        findings.doubtful.insert(0, odd_remission[0] + more)
    return findings


def _list(
    tree: SequenceFiles, label_tree: SequenceFiles, label_map: LabelMap, findings: FolderReport
) -> list[Scan]:
    """Every scan of a split, once. Notes what is there and what is missing."""
    scans: dict[int, list[Scan]] = {}
    for split in SPLITS:
        sequences = label_map.sequences(split)
        is_official = sequences == OFFICIAL.sequences(split) and not tree.is_synthetic
        absent, unlabelled = [], []
        for sequence in sequences:
            points, labels = tree.frames(sequence), label_tree.frames(sequence)
            scans[sequence] = [Scan(sequence, path, labels.get(n)) for n, path in points.items()]
            whole = OFFICIAL_SCANS[sequence] if is_official else 0
            count = f"{len(points)} of {whole}" if len(points) < whole else str(len(points))
            if points or labels:
                findings.table.append((f"{sequence:02}", split, count, str(len(labels))))
            if not points:
                absent.append(sequence)
            elif not labels:
                unlabelled += [sequence] * (split != "test")
            elif without := points.keys() - labels.keys():
                findings.missing.append(_gaps(label_tree, sequence, without))
            if points and (without := {*range(whole), *labels} - points.keys()):
                findings.missing.append(_gaps(tree, sequence, without))
        if absent:
            findings.missing.append(f"The scans of {listed(absent)} ({split}). {tree.source}")
        if unlabelled:
            findings.missing.append(f"The labels of {listed(unlabelled)}. {label_tree.source}")
    if unused := tree.sequences.keys() - scans.keys():
        findings.doubtful.append(
            f"No split has {listed(unused)}. A --label-map can set the splits."
        )
    if not any(scans.values()):
        raise UsageError(f"{tree.root} has no scans of any split. {tree.source}")
    findings.table.sort()
    return [scan for sequence in sorted(scans) for scan in scans[sequence]]


def _gaps(tree: SequenceFiles, sequence: int, frames: set[int]) -> str:
    more = f" and {len(frames) - 1} more" * (len(frames) > 1)
    return f"{tree.expected(sequence, min(frames))}{more}"
