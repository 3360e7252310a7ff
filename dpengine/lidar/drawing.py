"""Draws a scan seen from above, a confusion matrix, and a bar chart of each class's IoU."""

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from dpengine.lidar.files import Points, usable
from dpengine.lidar.label_map import LabelMap

Classes = NDArray[np.int64]
Color = tuple[int, ...]

RADIUS = 30.0
"""Metres shown on each side of the sensor."""

_PANEL, _LINE, _MARGIN = 640, 20, 8  # pixels
_PAPER, _INK = (255, 255, 255), (0, 0, 0)
_GROUND = (104, 108, 114)  # dark sidewalks and pale poles both show on it
_UNLABELLED, _RIGHT, _WRONG = (0, 0, 0), (255, 255, 255), (255, 0, 0)


def colors_of(classes: Classes, label_map: LabelMap) -> NDArray[np.uint8]:
    palette = np.array([*label_map.colors, _UNLABELLED], dtype=np.uint8)
    return palette.take(classes.clip(min=-1), axis=0)


def top_view(
    points: Points,
    truth: Classes | None,
    prediction: Classes | None,
    label_map: LabelMap,
    radius: float = RADIUS,
) -> Image.Image:
    """Truth, prediction and errors side by side, as far as they are known. The car drives right."""
    shown = {"truth": truth, "prediction": prediction}
    known = {title: classes for title, classes in shown.items() if classes is not None}
    upwards = np.flatnonzero(usable(points))
    upwards = upwards[points[upwards, 2].argsort(kind="stable")]
    panels = {
        title: _plot(points[upwards], colors_of(classes[upwards], label_map), radius)
        for title, classes in known.items()
    }
    if truth is not None and prediction is not None:
        wrong = (truth >= 0) & (truth != prediction)
        shades = np.array([_UNLABELLED, _RIGHT, _WRONG], dtype=np.uint8)[(truth >= 0) + 1 * wrong]
        order = upwards[wrong[upwards].argsort(kind="stable")]  # no error is hidden
        share = wrong.sum() / max(1, (truth >= 0).sum())
        title = f"errors, in red: {share:.1%} of the labelled points"
        panels[title] = _plot(points[order], shades[order], radius)

    present = np.unique(np.concatenate(list(known.values())).clip(min=-1))
    names, colors = [*label_map.classes, "unlabelled"], [*label_map.colors, _UNLABELLED]
    width = len(panels) * (_PANEL + _MARGIN) + _MARGIN
    legend = _legend({names[n]: colors[n] for n in present}, width)
    picture, pen = _page(width, _LINE + _PANEL + _MARGIN + legend.height)
    for index, (title, panel) in enumerate(panels.items()):
        left = _MARGIN + index * (_PANEL + _MARGIN)
        picture.paste(panel, (left, _LINE))
        _write(pen, left, 0, title)
        _write(pen, left + _PANEL, 0, f"{2 * radius:g} m across", "r")
    picture.paste(legend, (0, _LINE + _PANEL + _MARGIN))
    return picture


def confusion_chart(confusion: NDArray[np.int64], names: Sequence[str]) -> Image.Image:
    """For each true class, the percentage of its points that went to each predicted one."""
    shares = confusion[:, : len(names)] / confusion.sum(axis=1, keepdims=True).clip(min=1)
    indent, cell = _widest(names), 26
    side = indent + cell * len(names) + _MARGIN
    labels, pen = _page(side, side)
    for index, name in enumerate(names):
        _write(pen, indent - _MARGIN // 2, indent + index * cell + 3, name, "r")
    # The same names head the columns, reading upwards.
    heads, pen = _page(indent, side - indent)
    for index, name in enumerate(names):
        _write(pen, _MARGIN // 2, index * cell + 3, name)
    labels.paste(heads.rotate(90, expand=True), (indent, 0))
    pen = ImageDraw.Draw(labels)
    _write(pen, _MARGIN, indent - 2 * _LINE, "% of each")
    _write(pen, _MARGIN, indent - _LINE - 4, "true class")
    for (row, column), share in np.ndenumerate(shares):
        left, top = indent + column * cell, indent + row * cell
        color = tuple(round(240 - share**0.5 * (240 - full)) for full in (10, 60, 150))
        pen.rectangle((left, top, left + cell - 2, top + cell - 2), color)
        if share >= 0.005:
            ink = _PAPER if share > 0.3 else _INK
            _write(pen, left + cell // 2, top + 3, f"{100 * share:.0f}", "m", ink)
    return labels


def iou_chart(ious: Mapping[str, float], colors: Sequence[Color]) -> Image.Image:
    indent, full = _widest(list(ious)), 400
    picture, pen = _page(indent + full + 50, _LINE * len(ious) + 2 * _MARGIN)
    for index, ((name, iou), color) in enumerate(zip(ious.items(), colors, strict=True)):
        top = _MARGIN + index * _LINE
        _write(pen, indent - _MARGIN // 2, top, name, "r")
        pen.rectangle((indent, top + 2, indent + full, top + _LINE - 3), (240, 240, 240))
        pen.rectangle((indent, top + 2, indent + full * iou, top + _LINE - 3), color)
        _write(pen, indent + full + _MARGIN, top, f"{iou:.3f}")
    return picture


def _plot(points: Points, colors: NDArray[np.uint8], radius: float) -> Image.Image:
    """Each point as four pixels. Later points cover earlier ones."""
    places = np.floor((points[:, :2] * [1, -1] / radius + 1) * (_PANEL / 2))
    inside = np.flatnonzero(((places >= 0) & (places < _PANEL - 1)).all(axis=1))
    columns, rows = places[inside].astype(np.int64).T
    latest = np.full((_PANEL, _PANEL), -1)
    for down, right in np.ndindex(2, 2):
        np.maximum.at(latest, (rows + down, columns + right), inside)
    return Image.fromarray(np.vstack([colors, np.array([_GROUND], dtype=np.uint8)])[latest])


def _legend(colors: Mapping[str, Color], width: int) -> Image.Image:
    entry = _widest(list(colors)) + _LINE
    columns = max(1, (width - _MARGIN) // entry)
    picture, pen = _page(width, -(-len(colors) // columns) * _LINE + _MARGIN)
    for index, (name, color) in enumerate(colors.items()):
        left, top = _MARGIN + index % columns * entry, index // columns * _LINE
        pen.rectangle((left, top + 3, left + 13, top + 16), color, _INK)
        _write(pen, left + _LINE, top, name)
    return picture


def _page(width: int, height: int) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    picture = Image.new("RGB", (width, height), _PAPER)
    return picture, ImageDraw.Draw(picture)


def _write(
    pen: ImageDraw.ImageDraw, x: int, top: int, text: str, align: str = "l", ink: Color = _INK
) -> None:
    pen.text((x, top + _LINE // 2), text, ink, _font(), anchor=f"{align}m")


def _widest(names: Sequence[str]) -> int:
    return round(max(_font().getlength(name) for name in [*names, "true class"])) + 2 * _MARGIN


@cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(13)
