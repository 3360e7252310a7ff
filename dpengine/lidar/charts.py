"""Draws a confusion matrix and a bar chart of each class's IoU, to fit TensorBoard's cards."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dpengine.lidar.page import (
    BLACK,
    CARD_LINE,
    CARD_TEXT,
    CARD_WIDTH,
    MARGIN,
    WHITE,
    Color,
    Page,
    class_label,
    widest,
)

_NAME_WIDTH, _CELL_WIDTH = 240, 24  # pixels
_MOST_CLASSES = 100  # a matrix grows with their square
_EMPTY, _FULL = 240, (10, 60, 150)


def confusion_chart(confusion: NDArray[np.int64], names: Sequence[str]) -> Image.Image:
    """For each true class, the percentage of its points that went to each predicted one.

    Columns are headed by the classes' numbers, because names would take a third of the card.
    """
    totals = confusion.sum(axis=1)
    shown = np.sort((-totals).argsort(kind="stable")[:_MOST_CLASSES])
    shares = confusion[np.ix_(shown, shown)] / totals[shown, None].clip(min=1)
    labels = [class_label(n, names[n], _NAME_WIDTH, CARD_TEXT) for n in shown]
    title = "% of each true class (row), by prediction"
    if len(shown) < len(names):
        title += f", for the {len(shown)} most frequent of {len(names)} classes"

    indent = widest(labels, CARD_TEXT) + _CELL_WIDTH + 2 * MARGIN
    width = max(indent + _CELL_WIDTH * len(shown), MARGIN + widest([title], CARD_TEXT)) + MARGIN
    cell = (width - indent - MARGIN) // len(shown)
    page = Page(width, CARD_LINE * (len(shown) + 2) + MARGIN, CARD_TEXT)

    def write_number(left: int, line: int, number: int, ink: Color = BLACK) -> None:
        size = 18 if number < 100 else 13
        page.write(left, _middle(line), str(number), "m", ink, size)

    page.write(MARGIN, _middle(0), title)
    for index, (number, label) in enumerate(zip(shown, labels, strict=True)):
        page.write(indent - _CELL_WIDTH - MARGIN, _middle(index + 2), label, "r")
        write_number(indent - _CELL_WIDTH // 2 - 2, index + 2, number)
        write_number(indent + index * cell + cell // 2, 1, number)
    for (row, column), share in np.ndenumerate(shares):
        left, top = indent + column * cell, (row + 2) * CARD_LINE
        color = tuple(round(_EMPTY - share**0.5 * (_EMPTY - full)) for full in _FULL)
        page.pen.rectangle((left, top, left + cell - 2, top + CARD_LINE - 2), color)
        if percent := round(100 * share):
            write_number(left + cell // 2, row + 2, percent, WHITE if share > 0.3 else BLACK)
    return page.softened()


def iou_chart(ious: Mapping[str, float], colors: Sequence[Color]) -> Image.Image:
    labels = [class_label(n, name, _NAME_WIDTH, CARD_TEXT) for n, name in enumerate(ious)]
    left = widest(labels, CARD_TEXT) + 2 * MARGIN
    right = CARD_WIDTH - widest(["0.000"], CARD_TEXT) - 2 * MARGIN
    page = Page(CARD_WIDTH, CARD_LINE * len(ious) + MARGIN, CARD_TEXT)
    for line, (label, iou, color) in enumerate(zip(labels, ious.values(), colors, strict=True)):
        top, bottom = _middle(line) - 8, _middle(line) + 8
        page.write(left - MARGIN, _middle(line), label, "r")
        page.pen.rectangle((left, top, right, bottom), (_EMPTY,) * 3)
        page.pen.rectangle((left, top, left + (right - left) * iou, bottom), color)
        page.write(right + MARGIN, _middle(line), f"{iou:.3f}")
    return page.softened()


def _middle(line: int) -> int:
    return line * CARD_LINE + CARD_LINE // 2
