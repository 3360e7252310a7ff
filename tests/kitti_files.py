"""Making and damaging files in SemanticKITTI's layout."""

import json

import numpy as np
import torch

from dpengine import kitti
from dpengine.__main__ import main
from dpengine.kitti.classes import OFFICIAL

SCAN, LABELS = "sequences/08/velodyne/000000.bin", "sequences/08/labels/000000.label"
PREDICTION = "sequences/08/predictions/000000.label"

# Cars and the rest, on other splits.
LABEL_MAP = """\
labels:
  0: unlabeled
  10: "=voiture, garée"
  40: sol
color_map:  # blue, green, red
  10: [245, 150, 100]
  40: [0, 10, 20]
learning_map:
  0: 0
  10: 1
  11: 0
  15: 0
  18: 1
  20: 1
  30: 0
  31: 0
  32: 0
  40: 2
  44: 2
  48: 2
  49: 2
  50: 2
  51: 2
  70: 2
  71: 2
  72: 2
  80: 2
  81: 2
learning_map_inv:
  0: 0
  1: 10
  2: 40
learning_ignore:
  0: True
  1: False
  2: False
split:
  train: [0, 1]
  valid:
    - 010
  test: [8]
"""


def rewrite(path, dtype, change):
    change(np.fromfile(path, dtype)).tofile(path)


def five_floats(values):
    return np.pad(values.reshape(-1, 4), ((0, 0), (0, 1)))


def training_ids(raw):
    return (OFFICIAL.to_classes(raw).clip(-1) + 1).astype("u4")


def predictions_from(data, out, change=lambda raw: raw):
    folder = out / "sequences/08/predictions"
    folder.mkdir(parents=True)
    for path in data.glob("sequences/08/labels/*.label"):
        change(np.fromfile(path, "<u4")).tofile(folder / path.name)
    return out


def unscaled(features):
    """Spelt out, because stored weights depend on these numbers."""
    return features[:, :4] * torch.tensor([20, 8, 1, 0.15]) + torch.tensor([0, 0, -1, 0.3])


def validation(data, **options):
    return kitti.SemanticKitti(data, "val", 0.2, **options)


def score(data, predictions):
    return "score", "--data", data, "--predictions", predictions


def run(*arguments):
    return main(["kitti", *map(str, arguments)])


def scores(capsys, *arguments):
    capsys.readouterr()
    assert run(*arguments, "--json") == 0
    return json.loads(capsys.readouterr().out)


def error(capsys, *arguments):
    """The one line with which a command fails."""
    assert run(*arguments) == 1
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("dpengine: error: ")
    return last
