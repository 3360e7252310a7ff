"""Rotating, slicing and mixing training scans."""

import numpy as np
import pytest
import torch

from dpengine import kitti
from dpengine.lidar import augmentation
from dpengine.lidar.augmentation import Cloud
from tests.kitti_files import unscaled


def test_augmentation_turns_and_scales_rigidly(synthetic_scans):
    plain, changed = (
        kitti.SemanticKitti(synthetic_scans, "train", 0.001, augment=flag)[0]
        for flag in (False, None)
    )
    before, after = (unscaled(each["features"])[each["point_voxel"]] for each in (plain, changed))
    scale = after[0, 2] / before[0, 2]
    assert 0.95 <= scale <= 1.05
    torch.testing.assert_close(after[:, :3].norm(dim=1), before[:, :3].norm(dim=1) * scale)
    assert torch.equal(after[:, 3], before[:, 3])
    assert (after[:, 0] - before[:, 0] * scale).abs().mean() > 0.1


def test_a_small_yaw_keeps_the_road_along_x():
    ahead = np.float32([[1, 0, 0, 0]])
    x, y = np.vstack([augmentation.turn_mirror_and_scale(ahead, 10) for _ in range(200)]).T[:2]
    assert 9 < np.degrees(np.arctan(abs(y / x))).max() <= 10
    assert 70 < (x < 0).sum() < 130


def ring(labels, pitches=0.0):
    """A point for each degree of bearing, which its remission holds."""
    yaw, pitch = np.radians(np.arange(360) + 0.5), np.radians(pitches)
    columns = [np.cos(yaw), np.sin(yaw), np.tan(pitch) + 0 * yaw, np.arange(360)]
    return Cloud(np.float32(np.stack(columns, axis=1)), np.zeros(360, np.int64) + labels)


def is_one_arc(degrees):
    return np.count_nonzero(~np.isin((degrees + 1) % 360, degrees)) == 1


def test_a_sector_is_one_slice_and_focus_aims_it_at_rare_classes():
    cloud = ring(np.arange(360) == 200)
    for focus, least, most in [(0, 0, 15), (1, 85, 120)]:
        parts = [augmentation.sector(cloud, 10, focus) for _ in range(200)]
        assert all(len(part.points) == 10 and is_one_arc(part.points[:, 3]) for part in parts)
        assert all(np.array_equal(part.labels, part.points[:, 3] == 200) for part in parts)
        assert least <= sum(part.labels.sum() for part in parts) <= most


def test_laser_mix_alternates_bands_of_pitch():
    pitches, counts = np.linspace(5, -27, 360), set()
    for _ in range(30):
        points, labels = augmentation.laser_mix(ring(0, pitches), ring(1, pitches))
        order = points[:, 3].argsort()
        assert points[order, 3].tolist() == list(range(360))
        edges = pitches[np.flatnonzero(np.diff(labels[order]))]
        counts.add(len(edges) + 1)
        assert edges == pytest.approx(np.linspace(3, -25, len(edges) + 2)[1:-1], abs=0.1)
    assert counts == {3, 4, 5, 6}


def test_polar_mix_swaps_half_a_turn_and_pastes_objects_three_times():
    first, second, swaps = ring(8), ring(9), 0
    second = Cloud(np.vstack([second.points, [[5, 0, 1, -1]]], dtype="f4"), np.r_[second.labels, 2])
    for _ in range(40):
        points, labels = augmentation.polar_mix(first, second, [2])
        assert sorted(points[labels > 2, 3]) == list(range(360))
        if (labels == 9).any():
            swaps += 1
            assert (labels == 9).sum() == 180
            assert is_one_arc(points[labels == 9, 3])
        x, y, z, _ = points[labels == 2][-3:].T
        assert (np.hypot(x, y), z) == (pytest.approx([5] * 3), pytest.approx([1] * 3))
        turns = np.degrees(np.arctan2(y, x)) % 360
        assert turns[0] == 0 < turns[1] < 120 < turns[2] < 240
    assert 10 < swaps < 30
