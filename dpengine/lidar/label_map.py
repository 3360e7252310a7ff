"""The label map, which converts the raw ids in label files to classes and back.

A raw id is the number that a file stores. A class is an index into the network's outputs. Several
raw ids may share one class, and others are ignored in training and scoring.
"""

import colorsys
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpengine.errors import UsageError
from dpengine.lidar.class_names import is_movable
from dpengine.lidar.label_rules import Interpretation, listed
from dpengine.lidar.label_yaml import read_label_yaml
from dpengine.sparse.voxels import IGNORED

UNKNOWN = -1
"""The class of a raw id that the map doesn't define."""

MAX_CLASSES = 256
SPLITS = ("train", "val", "test")

_OFFICIAL_MOVABLE = (
    *("car", "bicycle", "motorcycle", "truck", "other-vehicle"),
    *("person", "bicyclist", "motorcyclist"),
)


def is_list_file(entry: int | str) -> bool:
    """Whether an entry of a split is a file that lists scans, and not a sequence."""
    return str(entry).lower().endswith((".lst", ".txt", ".csv"))


@dataclass(frozen=True)
class LabelMap:
    """The classes of a data set, the raw ids that stand for them in its files, and its splits.

    A raw id is the number that a file stores. A class is an index into the network's outputs. Make
    a map with `LabelMap.of` or `LabelMap.load`. Each argument is also an attribute.

    Args:
        classes: The names of the classes, in order.
        raw_ids: The raw ids of each class. A prediction is written with the first of them.
        colors: The colour of each class, as (red, green, blue) from 0 to 255.
        ignored_ids: The raw ids that are left out of training and scoring.
        train: The training split: sequences by number or by name, or files that list scans.
        val: The validation split, in the same form.
        test: The test split, in the same form.
        extra_splits: The name and the entries of each further split.
        movable: The classes that PolarMix pastes by default. Names that are not classes are
            dropped.
        notes: Sentences that say how the map's file was understood, for `describe`.

    Example:
        ```python
        import numpy as np
        from dpengine.lidar import LabelMap

        labels = LabelMap.of({"ground": 2, "plants": (3, 4, 5)}, ignored=0)
        classes = labels.to_classes(np.array([2, 5, 0]))
        assert classes.tolist() == [0, 1, -100]
        assert labels.to_raw_ids(classes).tolist() == [2, 3, 0]
        ```
    """

    classes: tuple[str, ...]
    raw_ids: tuple[tuple[int, ...], ...]
    colors: tuple[tuple[int, ...], ...]
    ignored_ids: tuple[int, ...]
    train: tuple[int | str, ...] = (0, 1, 2, 3, 4, 5, 6, 7, 9, 10)
    val: tuple[int | str, ...] = (8,)
    test: tuple[int | str, ...] = tuple(range(11, 22))
    extra_splits: tuple[tuple[str, tuple[int | str, ...]], ...] = ()
    # A run that was recorded without this field pasted the official names, and must go on so.
    movable: tuple[str, ...] = field(default=_OFFICIAL_MOVABLE, compare=False)
    notes: tuple[str, ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        movable = tuple(name for name in self.classes if name in self.movable)
        object.__setattr__(self, "movable", movable)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    @classmethod
    def of(
        cls,
        classes: Mapping[str, int | Iterable[int]],
        *,
        ignored: int | Iterable[int] = (),
        colors: Mapping[str, str | Sequence[int]] | None = None,
    ) -> "LabelMap":
        """Make a label map in code, without a file.

        Args:
            classes: Each class's name, with its raw id or ids. Predictions get the first id.
            ignored: The raw ids that are left out of training and scoring.
            colors: Colours by class name, as `(red, green, blue)` or `"#RRGGBB"`. The other classes
                get colours automatically.

        Returns:
            A map with the classes in the given order, and SemanticKITTI's splits.

        Raises:
            UsageError: There are not 1 to 256 classes, an id is given twice or is outside 0 to
                65535, or a colour is invalid.
        """
        if not 0 < len(classes) <= MAX_CLASSES:
            raise UsageError(
                f"The map scores {len(classes)} classes, and must score 1 to {MAX_CLASSES}."
            )
        colors = colors or {}
        if strangers := [name for name in colors if name not in classes]:
            raise UsageError(f"`colors` must map names of classes, and {strangers[0]!r} isn't one.")
        raw_ids, ignored_ids = tuple(map(_ids, classes.values())), _ids(ignored)
        if not all(raw_ids):
            raise UsageError(f"The class {list(classes)[raw_ids.index(())]!r} needs a raw id.")
        ((commonest, uses),) = Counter(chain(*raw_ids, ignored_ids)).most_common(1)
        if uses > 1:
            raise UsageError(f"The raw id {commonest} is given twice. Keep it in one place.")
        shades = (_rgb(colors.get(name, _spare_color(n))) for n, name in enumerate(classes))
        movable = tuple(filter(is_movable, classes))
        return cls(tuple(classes), raw_ids, tuple(shades), ignored_ids, movable=movable)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "LabelMap":
        """Read a label map from a YAML file in the layout of SemanticKITTI's semantic-kitti.yaml.

        Args:
            path: The file. A split's list file is looked for beside it, then in the data folder.

        Returns:
            The map. Its `describe` says how the file was understood.

        Raises:
            UsageError: The file can't be read, has a mistake, or can be understood in two ways.
        """
        path = Path(path).expanduser()
        try:
            file = read_label_yaml(path)
            read = Interpretation(file)
            label_map = cls.of(read.classes, ignored=read.ignored, colors=read.colors)
            given = file.splits or {name: label_map.sequences(name) for name in SPLITS}
            splits = {name: tuple(_located(x, path.parent) for x in given[name]) for name in given}
        except OSError as error:
            raise UsageError(f"The label map {path} can't be read: {error.strerror}.") from None
        except UsageError as error:
            reason = str(error)[0].lower() + str(error)[1:]
            raise UsageError(f"The label map {path} can't be used: {reason}") from None
        train, val, test = map(splits.pop, SPLITS)
        extra, notes = tuple(splits.items()), tuple(read.notes)
        return replace(label_map, train=train, val=val, test=test, extra_splits=extra, notes=notes)

    @property
    def splits(self) -> tuple[str, ...]:
        """The names of the splits: train, val, test, and then any others."""
        return (*SPLITS, *dict(self.extra_splits))

    def sequences(self, split: str) -> tuple[int | str, ...]:
        """List what one split consists of.

        Args:
            split: One of `splits`.

        Returns:
            Its sequences, by number or by name, or the files that list its scans.

        Raises:
            KeyError: The map has no such split.
        """
        usual = {"train": self.train, "val": self.val, "test": self.test}
        return (usual | dict(self.extra_splits))[split]

    def describe(self) -> str:
        """Describe the map in words, so that you can check it.

        Returns:
            A few lines that give each class with its raw ids, and say what is ignored and why.
        """
        classes = zip(self.classes, map(listed, self.raw_ids), strict=True)
        return "\n".join(
            [
                f"Classes: {', '.join(f'{name} ({ids})' for name, ids in classes)}.",
                f"Ignored raw ids: {listed(self.ignored_ids) or 'none'}.",
                *self.notes,
            ]
        )

    def to_classes(self, raw: NDArray[np.uint32]) -> NDArray[np.int64]:
        """Convert raw ids to classes.

        Args:
            raw: An integer array of raw ids. Only the low 16 bits count, because SemanticKITTI
                keeps the number of the instance in the high bits.

        Returns:
            The classes, as int64. An ignored id gives `IGNORED`. An id that the map lacks gives -1,
                which `RandomCrops` and `score_classes` refuse.
        """
        return self._class_of.take(raw & 0xFFFF).astype(np.int64)  # the high half is the instance

    def to_raw_ids(self, classes: NDArray[np.int64]) -> NDArray[np.uint32]:
        """Convert classes to the raw ids that a file stores.

        Args:
            classes: An integer array of classes, which may include `IGNORED`.

        Returns:
            The first raw id of each class, as uint32. `IGNORED` gives the first ignored id, or the
                first class's id if the map ignores nothing.
        """
        # A map that ignores nothing has no id for "no answer", and gives its first class.
        no_answer = self.ignored_ids or self.raw_ids[0]
        written = np.array([ids[0] for ids in (*self.raw_ids, no_answer)], dtype="<u4")
        return written[np.where(classes == IGNORED, -1, classes)]

    @cached_property
    def _class_of(self) -> NDArray[np.int16]:
        table = np.full(2**16, UNKNOWN, dtype=np.int16)
        table[list(self.ignored_ids)] = IGNORED
        for index, ids in enumerate(self.raw_ids):
            table[list(ids)] = index
        return table


def _located(entry: int | str, folder: Path) -> int | str:
    """Makes the path of a list file absolute, if it is found from the map's folder."""
    beside = (folder / str(entry)).absolute()
    return str(beside) if is_list_file(entry) and beside.is_file() else entry


def _ids(given: int | Iterable[int]) -> tuple[int, ...]:
    ids = tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(isinstance(raw, int | np.integer) and 0 <= raw < 2**16 for raw in ids):
        raise UsageError(f"Raw ids are whole numbers from 0 to 65535, not {given!r}.")
    return tuple(map(int, ids))


def _rgb(color: str | Sequence[int]) -> tuple[int, ...]:
    with suppress(ValueError, TypeError):
        shades = bytes.fromhex(color.lstrip("#")) if isinstance(color, str) else bytes([*color])
        if len(shades) == 3:
            return tuple(shades)
    raise UsageError(f'A colour is (red, green, blue) from 0 to 255 or "#RRGGBB", not {color!r}.')


def _spare_color(number: int) -> tuple[int, ...]:
    """Steps of the golden ratio keep any number of hues apart."""
    return tuple(round(255 * x) for x in colorsys.hsv_to_rgb(number * 0.618 % 1, 0.8, 0.95))
