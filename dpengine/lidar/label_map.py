"""The label map, which converts the raw ids in label files to classes and back.

A raw id is the number that a file stores. A class is an index into the network's outputs. Several
raw ids may share one class, and others are ignored in training and scoring.
"""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dpengine.lidar.label_yaml import read_label_yaml
from dpengine.sparse.voxels import IGNORED

UNKNOWN = -1
"""The class of a raw id that the map doesn't define."""

SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class LabelMap:
    """The classes of a data set in SemanticKITTI's layout, and its splits. Make one with `load`."""

    classes: tuple[str, ...]
    raw_ids: tuple[tuple[int, ...], ...]
    """Of each class. Predictions are written with the first."""
    colors: tuple[tuple[int, ...], ...]
    """Of each class, as RGB."""
    ignored_ids: tuple[int, ...]
    train: tuple[int, ...] = (0, 1, 2, 3, 4, 5, 6, 7, 9, 10)
    val: tuple[int, ...] = (8,)
    test: tuple[int, ...] = tuple(range(11, 22))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "LabelMap":
        """From a YAML file in the layout of the official tool's semantic-kitti.yaml."""
        return cls(**read_label_yaml(Path(path).expanduser()))

    def sequences(self, split: str) -> tuple[int, ...]:
        return {"train": self.train, "val": self.val, "test": self.test}[split]

    def to_classes(self, raw: NDArray[np.uint32]) -> NDArray[np.int64]:
        return self._class_of.take(raw & 0xFFFF).astype(np.int64)  # the high half is the instance

    def to_raw_ids(self, classes: NDArray[np.int64]) -> NDArray[np.uint32]:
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
