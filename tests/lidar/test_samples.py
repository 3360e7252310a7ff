"""The voxels and the features of a data set's samples."""

import shutil

import numpy as np
import pytest
import torch

import dpengine as dp
from dpengine import kitti
from dpengine.lidar import features
from dpengine.lidar.dataset import ScanEncoder
from tests.kitti_files import rewrite, unscaled


def test_every_point_finds_its_voxel_in_a_batch(synthetic_scans, tmp_path):
    def spoil(values):
        values[[0, 5, 10, 15]] = np.nan, np.inf, 1e9, np.nan
        return values

    data = shutil.copytree(synthetic_scans, tmp_path / "data")
    rewrite(data / "sequences/08/velodyne/000001.bin", np.float32, spoil)
    dataset = kitti.SemanticKitti(data, "val", 0.2, point_features=True)
    batch = kitti.collate([dataset[0], dataset[1]])
    scans = [np.fromfile(scan.points, np.float32).reshape(-1, 4) for scan in dataset.split.scans]
    points, voxel = torch.from_numpy(np.concatenate(scans)), batch["point_voxel"]
    assert (voxel < 0).nonzero().flatten().tolist() == [len(scans[0]) + n for n in range(4)]
    found = batch["coordinates"][voxel[voxel >= 0]]
    assert torch.equal(found[:, 1:], (points[voxel >= 0, :3] / 0.2).floor().int())
    assert found[:, 0].bincount().tolist() == [len(scans[0]), len(scans[1]) - 4]
    means = torch.stack([points[voxel == n].mean(0) for n in range(len(batch["labels"]))])
    torch.testing.assert_close(unscaled(batch["features"]), means)
    torch.testing.assert_close(unscaled(batch["point_features"])[voxel >= 0], points[voxel >= 0])
    classes = kitti.prediction_step(lambda features, _: torch.ones(len(features), 19), batch)
    assert torch.equal(classes == kitti.IGNORED, voxel < 0)

    everything = kitti.Augmentation(mix="both", sector=90, focus=1)
    varied = kitti.SemanticKitti(data, "val", 0.2, augment=everything)
    assert all(varied[1]["features"].isfinite().all() for _ in range(10))


def test_the_encoder_gives_a_data_sets_sample_without_its_files(synthetic_scans):
    dataset = kitti.SemanticKitti(
        synthetic_scans, "val", 0.2, labels=False, features="surface", point_features=True
    )
    points = np.fromfile(dataset.scans[0].points, np.float32).reshape(-1, 4)
    encode = ScanEncoder(0.2, "surface", point_features=True)
    torch.testing.assert_close(encode(points), dataset[0], rtol=0, atol=0)
    signs = [(1, 1, 1), (1, -1, 1), (-1, 1, 1), (-1, -1, 1)]
    for view, own in zip(encode.mirrored(points), signs, strict=True):
        cells = np.floor(points[:, :3] * np.float32(own) / np.float32(0.2))
        assert np.array_equal(view["coordinates"][view["point_voxel"], 1:], cells)


def test_surface_features():
    points = torch.tensor([[3.0, 4.0, -1.75, 0.2], [3.0, 4.0, -1.71, 0.4]])
    (row,) = features.of_voxels("surface", points, dp.sparse.voxelize(points[:, :3], 1)).tolist()
    expected = [1.5 * (np.log(6) - 2.3), np.arcsinh(4) - 2, -1, 0, np.log(5) - 1, 0.1 / 0.03 - 0.7]
    assert row == pytest.approx(expected, abs=1e-4)
