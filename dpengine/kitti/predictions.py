"""Scores prediction files against their labels."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm import tqdm

from dpengine.errors import UsageError
from dpengine.kitti.folders import lacking, require_listed
from dpengine.kitti.inventory import Inventory
from dpengine.kitti.names import listed
from dpengine.kitti.sequence_files import SequenceFiles
from dpengine.lidar import files
from dpengine.lidar.label_map import LabelMap
from dpengine.lidar.scoring import confusion_matrix, named_scores
from dpengine.log import logger, plural


def score_files(
    data: Path,
    labels: Path | None,
    predictions: Path,
    split: str,
    label_map: LabelMap,
    *,
    scan_folder: str | None = None,
    label_folder: str | None = None,
    columns: int | None = None,
) -> dict[str, Any]:
    """The scores of every labelled scan of the split. The scans themselves may be absent."""
    confusion, classes, doubted = torch.tensor(0), label_map.classes, False
    inventory = Inventory(data, labels or data, label_map, scan_folder, label_folder)
    pairs = _pairs(inventory, predictions, split, columns)
    for paths in tqdm(pairs, "scoring", unit="scan", disable=None):
        truth, prediction = (files.read_labels(path, label_map) for path in paths)
        if not doubted and (doubted := _may_be_training_ids(truth, prediction, label_map)):
            warnings.warn(
                f"{paths[1]} has only classes with low ids, so it may hold training ids. It is "
                "scored as raw ids: if that is wrong, map it through learning_map_inv.",
                stacklevel=2,
            )
        pair = torch.from_numpy(truth), torch.from_numpy(prediction)
        confusion = confusion + confusion_matrix(*pair, len(classes))
    return named_scores(confusion, classes)


def _pairs(
    inventory: Inventory, predictions: Path, split: str, columns: int | None
) -> list[tuple[Path, Path]]:
    """Each file of labels with its prediction, once all their sizes have been checked."""
    found, tree = inventory.split(split), SequenceFiles(predictions, "predictions")
    scans, truths = found.scans, found.labels
    require_listed(found.absent_labels, "--labels, or else to --data")
    if inventory.labels and not truths:
        raise lacking(inventory.labels, split, found)
    labelled = {sequence for sequence, _ in truths}
    predicted, notes = tree.files(list(dict.fromkeys([*found.sequences, *labelled])))
    if missing := [key for key in truths if key not in predicted]:
        key = missing[0]
        raise UsageError(
            f"{tree.expected(key[0], scans.get(key, truths[key]).stem)} is missing: it is the "
            f"prediction for {truths[key]}. {len(missing)} of the {len(truths)} labelled scans "
            f"have none. Predict the whole {split} split."
        )
    for key, truth in truths.items():
        scan = scans.get(key)
        points = files.check_sizes(scan, truth, columns) if scan else files.count_labels(truth)
        files.require_label_count(predicted[key], points, truth)
    parts = [f"{split}: {plural(len(truths), 'labelled scan')} from {found.origin(labelled)}"]
    if absent := set(found.sequences) - labelled:
        parts.append(f"none from {listed(absent)}")
    # A list shares its sequences with other splits, whose predictions may be there too.
    own = {key for key in predicted if key[0] in found.sequences}
    if unlabelled := (scans.keys() | own) - truths.keys():
        parts.append(f"{plural(len(unlabelled), 'scan')} without labels left out")
    logger.info("; ".join([*parts, *found.notes, *notes, *inventory.unused()]))
    return [(truth, predicted[key]) for key, truth in truths.items()]


def _may_be_training_ids(
    truth: NDArray[np.int64], prediction: NDArray[np.int64], label_map: LabelMap
) -> bool:
    """Some training ids are raw ids too, as 15 is of vegetation and of motorcycles."""
    is_low = np.array([*(min(ids) <= len(label_map.classes) for ids in label_map.raw_ids), True])
    low_truth, low_prediction = (is_low[classes.clip(min=-1)] for classes in (truth, prediction))
    return bool(low_prediction.all() and prediction.max() >= 0 and low_truth.mean() < 0.5)
