"""Rotating, slicing and mixing training scans."""

import numpy as np
import pytest
import torch

import dpengine as dp
from dpengine import kitti
from dpengine.kitti.classes import OFFICIAL
from dpengine.lidar import augmentation, field_of_view
from dpengine.lidar.augmentation import Augmenter, Cloud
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


def fitted(cloud, label_map=OFFICIAL, **settings):
    """An augmenter that neither turns nor slices. It still mirrors and scales."""
    augmenter = Augmenter(kitti.Augmentation(max_yaw=0, **settings), label_map)
    state = torch.get_rng_state()
    augmenter.fit([Cloud(cloud.points * np.float32([9, 9, 9, 1]), cloud.labels)])
    assert torch.equal(torch.get_rng_state(), state)
    return augmenter


@pytest.mark.parametrize(
    ("seen", "given", "expected"),
    [((22, -22), None, (22, -22)), ((2, -24), None, (3, -25)), ((22, -22), (-5, 15), (15, -5))],
)
def test_laser_mix_cuts_the_sensors_pitch_unless_it_is_kittis_or_given(seen, given, expected):
    pitches = np.linspace(*seen, 360)
    augmenter = fitted(ring(0, pitches), mix="laser", pitch=given)
    for _ in range(10):
        points, labels = augmenter(ring(0, pitches), lambda: ring(1, pitches))
        edges = pitches[np.flatnonzero(np.diff(labels[points[:, 3].argsort()]))]
        assert len(edges) >= 2
        assert edges == pytest.approx(np.linspace(*expected, len(edges) + 2)[1:-1], abs=0.13)


@pytest.mark.parametrize("pitch", [(3, -25), (0, 0), (-100, 3), (1,), (np.nan, 3)])
def test_a_wrong_pitch_is_refused(pitch):
    with pytest.raises(dp.UsageError, match="lowest and then the highest"):
        kitti.Augmentation(pitch=pitch)


def test_synthetic_scans_have_kittis_view(synthetic_scans):
    for path in synthetic_scans.glob("sequences/*/velodyne/*"):
        points = np.fromfile(path, "f4").reshape(-1, 4)
        assert field_of_view.pitch_range(points) == (-25, 3)
        assert field_of_view.bearing_range(points) is None


@pytest.mark.parametrize("start", [-45, 0, 135])
def test_polar_mix_stays_within_a_partial_view(start):
    in_view = (np.arange(360) - start) % 360 < 90
    first, second = ring(8).only(in_view), ring(9).only(in_view)
    assert field_of_view.bearing_range(first.points) == (start, start + 90)
    swapped = set()
    for _ in range(40):
        _, labels = augmentation.polar_mix(first, second, [], (start, start + 90))
        swapped.add((len(labels), int((labels == 9).sum())))
        points, labels = augmentation.polar_mix(first, second, [9], (start, start + 90))
        x, y, _, _ = points.T
        assert ((np.degrees(np.arctan2(y, x)) - start + 0.001) % 360 < 90.002).all()
        assert np.hypot(x, y) == pytest.approx(1)
        assert len(labels) == 4 * 90
    assert swapped == {(90, 0), (90, 45)}


def test_polar_mix_says_when_it_has_nothing_to_paste():
    trees = kitti.LabelMap(("oak", "elm"), ((1,), (2,)), ((0, 0, 0), (9, 9, 9)), (0,))
    with pytest.warns(UserWarning, match="no class of the label map .* --paste"):
        fitted(ring(1), trees, mix="polar")
    with pytest.warns(UserWarning, match="absent .* --paste"):
        fitted(ring(1), trees, mix="both", paste=("oak",))
    augmenter = fitted(ring(1), trees, mix="polar", paste=("elm",))
    assert len(augmenter(ring(1), lambda: ring(1)).labels) == 4 * 360
