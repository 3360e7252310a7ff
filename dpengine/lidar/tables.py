"""Formats scores as a text table, as CSV and as JSON."""

import csv
import io
import json
from collections.abc import Mapping
from typing import Any

Scores = Mapping[str, Any]

_PER_CLASS = "per_class_iou/"


def score_table(scores: Scores) -> str:
    """Format segmentation scores as a text table.

    Args:
        scores: The result of `score_classes`, or of an evaluation with `scoring_step`.

    Returns:
        A line with each class's IoU, and then lines with the mean IoU and the accuracy.
    """
    rows = _rows(scores)
    width = max(len(name) for name, _ in rows) + 1
    lines = [f"{name:<{width}}{score:.4f}" for name, score in rows]
    rule = "-" * len(lines[0])
    return "\n".join([f"{'class':<{width}}IoU", rule, *lines[:-2], rule, *lines[-2:]])


def as_csv(scores: Scores) -> bytes:
    # The apostrophe keeps a spreadsheet from running a class's name as a formula.
    rows = [("'" * (name[0] in "=+-@") + name, f"{score:.6f}") for name, score in _rows(scores)]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([("class", "IoU"), *rows])
    # Without the mark, Excel garbles accents.
    return text.getvalue().encode("utf-8" if text.getvalue().isascii() else "utf-8-sig")


def as_json(scores: Scores) -> str:
    totals = {name: scores[name] for name in ("miou", "accuracy")}
    return json.dumps({**totals, "per_class_iou": per_class(scores)})


def per_class(scores: Scores) -> dict[str, float]:
    return {k.removeprefix(_PER_CLASS): x for k, x in scores.items() if k.startswith(_PER_CLASS)}


def _rows(scores: Scores) -> list[tuple[str, float]]:
    return [*per_class(scores).items(), ("mIoU", scores["miou"]), ("accuracy", scores["accuracy"])]
