"""SemanticKITTI's classes, and the synthetic scans."""

import shutil

import numpy as np
import pytest
import torch

import dpengine as dp
from dpengine import kitti
from dpengine.kitti.classes import OFFICIAL


def test_the_official_label_map():
    written = [10, 11, 15, 18, 20, 30, 31, 32, 40, 44, 48, 49, 50, 51, 70, 71, 72, 80, 81, 0]
    assert OFFICIAL.to_raw_ids(np.array([*range(19), kitti.IGNORED])).tolist() == written
    raw = np.array([252 + (7 << 16), 13, 258, 254, 253, 255, 60, 1, 52, 99], dtype=np.uint32)
    assert OFFICIAL.to_classes(raw).tolist() == [0, 4, 3, 5, 6, 7, 8] + [kitti.IGNORED] * 3


def test_synthetic_scans_have_every_class_and_never_overwrite_others(synthetic_scans, tmp_path):
    data = shutil.copytree(synthetic_scans, tmp_path / "data")
    dataset = kitti.SemanticKitti(data, "train")
    found = torch.cat([dataset[n]["point_labels"] for n in range(len(dataset))]).unique()
    assert found.tolist() == [kitti.IGNORED, *range(19)]
    assert not list(data.glob("sequences/11/labels"))
    (data / "SYNTHETIC.txt").unlink()
    with pytest.raises(dp.UsageError, match="aren't synthetic"):
        kitti.write_synthetic(data)
