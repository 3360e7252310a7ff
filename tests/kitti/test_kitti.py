"""SemanticKITTI's samples, augmentation, losses and scores."""

import gc
import itertools
import shutil

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import dpengine as dp
from dpengine import kitti
from dpengine.kitti import augmentation, drawing, features, scoring
from dpengine.kitti.augmentation import Cloud
from dpengine.kitti.labels import OFFICIAL
from dpengine.kitti.lovasz import lovasz_softmax
from tests.kitti_files import SCAN, rewrite


def test_scores_of_a_worked_example(devices):
    truth = torch.tensor([0, 0, 0, 1, 1, kitti.IGNORED]).to(devices(2)[1])
    prediction = torch.tensor([0, 1, kitti.IGNORED, 1, 1, 0]).to(devices(2)[1])
    confusion = scoring.confusion_matrix(truth, prediction, 4).cpu()
    assert scoring.class_iou(confusion, "abcd") == {"a": 1 / 3, "b": 2 / 3, "c": 0, "d": 0}
    assert (scoring.mean_iou(confusion), scoring.accuracy(confusion)) == (1 / 4, 3 / 4)


def test_the_official_label_map():
    written = [10, 11, 15, 18, 20, 30, 31, 32, 40, 44, 48, 49, 50, 51, 70, 71, 72, 80, 81, 0]
    assert OFFICIAL.to_raw_ids(np.array([*range(19), kitti.IGNORED])).tolist() == written
    raw = np.array([252 + (7 << 16), 13, 258, 254, 253, 255, 60, 1, 52, 99], dtype=np.uint32)
    assert OFFICIAL.to_classes(raw).tolist() == [0, 4, 3, 5, 6, 7, 8] + [kitti.IGNORED] * 3


def unscaled(features):
    """Spelt out, because stored weights depend on these numbers."""
    return features[:, :4] * torch.tensor([20, 8, 1, 0.15]) + torch.tensor([0, 0, -1, 0.3])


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


def test_surface_features():
    points = torch.tensor([[3.0, 4.0, -1.75, 0.2], [3.0, 4.0, -1.71, 0.4]])
    (row,) = features.of_voxels("surface", points, dp.sparse.voxelize(points[:, :3], 1)).tolist()
    expected = [1.5 * (np.log(6) - 2.3), np.arcsinh(4) - 2, -1, 0, np.log(5) - 1, 0.1 / 0.03 - 0.7]
    assert row == pytest.approx(expected, abs=1e-4)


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


def test_the_loss_over_points_with_class_weights(synthetic_scans):
    dataset = kitti.SemanticKitti(synthetic_scans, "val", 0.5)
    batch, weight = kitti.collate([dataset[0], dataset[1]]), dataset.class_weights(1)
    labels, road = batch["point_labels"], kitti.CLASSES.index("road")
    assert weight[road] == pytest.approx(1 / ((labels == road).sum() / (labels >= 0).sum() + 0.02))
    logits = torch.randn(len(batch["labels"]), 19)
    loss = kitti.training_step(lambda *_: logits, batch, weight, point_power=1)
    each_point = (x[batch["point_voxel"]] for x in (logits, batch["labels"]))
    torch.testing.assert_close(loss.value, F.cross_entropy(*each_point, weight))
    more = kitti.training_step(lambda *_: logits, batch, weight, point_power=1, lovasz=2)
    torch.testing.assert_close(more.value - loss.value, 2 * lovasz_softmax(logits, batch["labels"]))


def test_a_point_voxel_networks_loss_is_over_the_points(synthetic_scans):
    batch = kitti.collate([kitti.SemanticKitti(synthetic_scans, "val", 1, point_features=True)[0]])
    model = dp.sparse.PointVoxelNet(4, 7, 19, "narrow")
    output = model(
        *(batch[n] for n in ("features", "coordinates", "point_features", "point_voxel"))
    )
    expected = F.cross_entropy(output["logits"], batch["point_labels"])
    torch.testing.assert_close(kitti.training_step(model, batch, point_power=1).value, expected)


def test_the_lovasz_loss_is_the_integral_of_one_minus_iou_over_thresholds():
    logits, labels = torch.randn(12, 4, requires_grad=True), torch.tensor([0, 1, 3, -100] * 3)
    losses = []
    for label in (0, 1, 3):
        member = labels[labels >= 0] == label
        errors = (member.float() - logits[labels >= 0].softmax(1)[:, label]).abs()
        for low, high in itertools.pairwise([0, *sorted(errors)]):
            guess = member ^ (errors >= high)
            losses.append((high - low) * (1 - (guess & member).sum() / (guess | member).sum()))
    both = [lovasz_softmax(logits, labels), sum(losses) / 3]
    torch.testing.assert_close(*both)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in both))
    assert lovasz_softmax(logits, torch.full((12,), -100)) == 0


def test_mirror_images_are_averaged_point_by_point(synthetic_scans):
    def model(features, _):
        return (unscaled(features) @ weight).sin() * 3

    weight, dataset = torch.randn(4, 19), kitti.SemanticKitti(synthetic_scans, "val", 0.001)
    points = torch.from_numpy(np.fromfile(synthetic_scans / SCAN, "f4").reshape(-1, 4))
    mirrors = [torch.tensor([x, y, 1, 1]) for x in (1, -1) for y in (1, -1)]
    chances = sum(((points * mirror @ weight).sin() * 3).softmax(1) for mirror in mirrors)
    assert torch.equal(kitti.prediction_step(model, dataset.mirrored(0)), chances.argmax(1))


def test_evaluation_keeps_nothing_of_earlier_scans(synthetic_scans):
    sample, alive = kitti.SemanticKitti(synthetic_scans, "val", 1)[0], []

    def batches():
        for index in range(30):
            if index in (6, 28):
                gc.collect()
                alive.append(sum(type(each) is torch.Tensor for each in gc.get_objects()))
            yield kitti.collate([sample])

    model = dp.sparse.MinkUNet(4, 19, "narrow")
    dp.Engine(model, ["cpu", "cpu"], run_dir=False).evaluate(batches(), kitti.scoring_step)
    assert alive[1] <= alive[0]


def test_the_top_view_shows_the_highest_point_and_every_error():
    points = np.float32([[10, 20, 5, 0], [10, 20, 0, 0], [-10, 0, 0, 0], [np.nan, 0, 0, 0]])
    truth, prediction = np.array([14, 8, 0, 0]), np.array([14, 10, 0, kitti.IGNORED])
    picture = drawing.top_view(points, truth, prediction, OFFICIAL, radius=32)

    def at(panel, x, y):
        return bytes(picture.getpixel((8 + 648 * panel + 320 + 10 * x, 340 - 10 * y))).hex()

    assert [at(panel, 10, 20) for panel in range(3)] == ["00af00", "00af00", "ff0000"]
    assert [at(panel, -10, 0) for panel in range(3)] == ["6496f5", "6496f5", "ffffff"]


def test_synthetic_scans_have_every_class_and_never_overwrite_others(synthetic_scans, tmp_path):
    data = shutil.copytree(synthetic_scans, tmp_path / "data")
    dataset = kitti.SemanticKitti(data, "train")
    found = torch.cat([dataset[n]["point_labels"] for n in range(len(dataset))]).unique()
    assert found.tolist() == [kitti.IGNORED, *range(19)]
    assert not list(data.glob("sequences/11/labels"))
    (data / "SYNTHETIC.txt").unlink()
    with pytest.raises(dp.UsageError, match="aren't synthetic"):
        kitti.write_synthetic(data)
