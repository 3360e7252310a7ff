"""Draws a scan seen from above: as one wide picture, or as cards for TensorBoard."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dpengine.lidar.files import Points, usable
from dpengine.lidar.label_map import LabelMap
from dpengine.lidar.page import (
    BLACK,
    CARD_HEIGHT,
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

Classes = NDArray[np.int64]

RADIUS = 30.0
"""Metres shown on each side of the sensor."""

_PANEL, _TEXT, _LINE, _NAME_WIDTH = 640, 13, 20, 300  # pixels
_GROUND = (104, 108, 114)  # dark sidewalks and pale poles both show on it
_UNLABELLED, _RIGHT, _WRONG = BLACK, WHITE, (255, 0, 0)


class _View(NamedTuple):
    """Points in the order of drawing, each of one of the named kinds, or -1 for unlabelled."""

    places: Points
    kinds: Classes
    names: Sequence[str]
    colors: Sequence[Color]

    def key(self, kind: int, room: int, size: int) -> tuple[str, Color]:
        """A kind's entry in a legend."""
        if kind < 0:
            return "unlabelled", _UNLABELLED
        return class_label(kind, self.names[kind], room, size), self.colors[kind]


def colors_of(classes: Classes, colors: Sequence[Color]) -> NDArray[np.uint8]:
    return np.array([*colors, _UNLABELLED], dtype=np.uint8).take(classes.clip(min=-1), axis=0)


def top_view(
    points: Points,
    truth: Classes | None,
    prediction: Classes | None,
    label_map: LabelMap,
    radius: float = RADIUS,
) -> Image.Image:
    """Truth, prediction and errors side by side, as far as they are known. The car drives right."""
    views = _views(points, truth, prediction, label_map)
    labelled = [view for name, view in views.items() if name != "errors"]
    present = np.unique(np.concatenate([view.kinds for view in labelled]))
    keys = [labelled[0].key(kind, _NAME_WIDTH, _TEXT) for kind in present]
    width = len(views) * (_PANEL + MARGIN) + MARGIN
    entry = widest((label for label, _ in keys), _TEXT) + 2 * MARGIN + _LINE
    columns, top = (width - MARGIN) // entry, _LINE + _PANEL + MARGIN

    page = Page(width, top + -(-len(keys) // columns) * _LINE + MARGIN, _TEXT)
    for index, (title, view) in enumerate(views.items()):
        left = MARGIN + index * (_PANEL + MARGIN)
        if title == "errors":
            title = f"errors, in red: {_error_rate(view):.1%} of the labelled points"
        page.image.paste(_plot(view, np.zeros(2), radius, _PANEL), (left, _LINE))
        page.write(left, _LINE // 2, title)
        page.write(left + _PANEL, _LINE // 2, f"{2 * radius:g} m across", "r")
    for index, key in enumerate(keys):
        _write_key(page, MARGIN + index % columns * entry, top + index // columns * _LINE, *key)
    return page.image


def top_view_cards(
    points: Points, truth: Classes | None, prediction: Classes, label_map: LabelMap
) -> dict[str, Image.Image]:
    """The "truth", "prediction" and "errors" of the dense part of a scan, each with a legend."""
    views = _views(points, truth, prediction, label_map)
    centre, radius = _dense_square(views["prediction"].places)
    left, lines = CARD_HEIGHT + MARGIN, CARD_HEIGHT // CARD_LINE - 3
    cards = {}
    for title, view in views.items():
        page = Page(CARD_WIDTH, CARD_HEIGHT + 2, CARD_TEXT)  # with a gap for stacking
        heading = f"errors: {_error_rate(view):.1%}" if title == "errors" else title
        page.write(left, 14, heading, size=26)
        page.write(left, 40, f"width: {2 * radius:g} m")

        kinds, counts = np.unique(view.kinds, return_counts=True)
        kinds = kinds[(-counts).argsort(kind="stable")]
        if len(kinds) > lines:
            page.write(left, CARD_HEIGHT - CARD_LINE // 2, f"and {len(kinds) - lines + 1} rarer")
            kinds = kinds[: lines - 1]
        for line, kind in enumerate(np.sort(kinds), start=3):
            key = view.key(kind, CARD_WIDTH - left - _LINE, CARD_TEXT)
            _write_key(page, left, line * CARD_LINE, *key)
        cards[title] = page.softened()
        cards[title].paste(_plot(view, centre, radius, CARD_HEIGHT))
    return cards


def _views(
    points: Points, truth: Classes | None, prediction: Classes | None, label_map: LabelMap
) -> dict[str, _View]:
    upwards = np.flatnonzero(usable(points))
    upwards = upwards[points[upwards, 2].argsort(kind="stable")]
    places = points[upwards, :2]
    views = {
        title: _View(places, classes[upwards].clip(min=-1), label_map.classes, label_map.colors)
        for title, classes in (("truth", truth), ("prediction", prediction))
        if classes is not None
    }
    if len(views) == 2:
        true, predicted = (view.kinds for view in views.values())
        kinds = np.where(true < 0, -1, true != predicted)
        order = (kinds == 1).argsort(kind="stable")  # no error is hidden
        views["errors"] = _View(places[order], kinds[order], ("right", "wrong"), (_RIGHT, _WRONG))
    return views


def _error_rate(errors: _View) -> float:
    return int((errors.kinds == 1).sum()) / max(1, int((errors.kinds >= 0).sum()))


def _dense_square(places: Points) -> tuple[NDArray[np.float64], float]:
    """The centre and half the side of a square around most points, for a sensor of any range."""
    low, high = np.quantile(places, [0.05, 0.95], axis=0) if len(places) else np.zeros((2, 2))
    side = 1.2 * max(*(high - low), 0.1)  # enough for all of an evenly filled tile
    return (low + high) / 2, float(f"{side:.2g}") / 2


def _plot(view: _View, centre: NDArray[np.float64], radius: float, side: int) -> Image.Image:
    """Each point as four pixels. Later points cover earlier ones."""
    places = np.floor(((view.places - centre) * [1, -1] / radius + 1) * (side / 2))
    inside = np.flatnonzero(((places >= 0) & (places < side - 1)).all(axis=1))
    columns, rows = places[inside].astype(np.int64).T
    latest = np.full((side, side), -1)
    for down, right in np.ndindex(2, 2):
        np.maximum.at(latest, (rows + down, columns + right), inside)
    colors = np.vstack([colors_of(view.kinds, view.colors), np.array([_GROUND], dtype=np.uint8)])
    return Image.fromarray(colors[latest])


def _write_key(page: Page, left: int, top: int, label: str, color: Color) -> None:
    page.pen.rectangle((left, top + 3, left + 13, top + 16), color, BLACK)
    page.write(left + _LINE, top + _LINE // 2, label)
