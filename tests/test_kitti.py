"""SemanticKITTI's files, samples and scores."""

import shutil

import numpy as np
import pytest
import torch

import dpengine as dp
from dpengine import kitti
from dpengine.kitti import features
from dpengine.kitti.augmentation import augment
from dpengine.kitti.labels import to_classes, to_raw_ids

SCAN, LABELS = "sequences/08/velodyne/000000.bin", "sequences/08/labels/000000.label"


@pytest.fixture
def data(synthetic_scans, tmp_path):
    return shutil.copytree(synthetic_scans, tmp_path / "mes données" / "dataset")


def validation(data, **options):
    return kitti.SemanticKitti(data, "val", 0.2, **options)


def rewrite(path, dtype, change):
    change(np.fromfile(path, dtype)).tofile(path)


# What the official evaluation script gives on sequence 08 of the sample.
@pytest.mark.parametrize(
    ("predict", "miou", "accuracy"),
    [
        (lambda raw: raw, 0.6842105, 1.0),
        (lambda raw: np.full_like(raw, 40), 0.0110728, 0.2103824),
        (lambda raw: np.where(np.arange(len(raw)) % 2, raw, 0), 0.3370769, 1.0),
        (lambda raw: np.roll(raw, 100), 0.1147349, 0.5493256),
    ],
)
def test_the_official_reference_scores(real_scans, predict, miou, accuracy):
    dataset, confusion = validation(real_scans), 0
    for index, scan in enumerate(dataset.split.scans):
        prediction = torch.from_numpy(to_classes(predict(np.fromfile(scan.labels, np.uint32))))
        confusion += kitti.confusion_matrix(dataset[index]["point_labels"], prediction)
    assert kitti.mean_iou(confusion) == pytest.approx(miou, abs=5e-8)
    assert kitti.accuracy(confusion) == pytest.approx(accuracy, abs=5e-8)


def test_scores_of_a_worked_example(devices):
    truth = torch.tensor([0, 0, 0, 1, 1, kitti.IGNORED])
    prediction = torch.tensor([0, 1, kitti.IGNORED, 1, 1, 0])
    confusion = kitti.confusion_matrix(truth.to(devices(2)[1]), prediction.to(devices(2)[1])).cpu()
    assert list(kitti.class_iou(confusion).values()) == [1 / 3, 2 / 3] + [0] * 17
    assert (kitti.mean_iou(confusion), kitti.accuracy(confusion)) == (1 / 19, 3 / 4)


def test_the_label_map():
    written = [10, 11, 15, 18, 20, 30, 31, 32, 40, 44, 48, 49, 50, 51, 70, 71, 72, 80, 81, 0]
    assert to_raw_ids(np.array([*range(19), kitti.IGNORED])).tolist() == written
    raw = np.array([252 + (7 << 16), 13, 258, 254, 253, 255, 60, 1, 52, 99], dtype=np.uint32)
    assert to_classes(raw).tolist() == [0, 4, 3, 5, 6, 7, 8] + [kitti.IGNORED] * 3


def unscaled(features):
    """Spelt out, because stored weights depend on these numbers."""
    return features * torch.tensor([20, 8, 1, 0.15]) + torch.tensor([0, 0, -1, 0.3])


def test_every_point_finds_its_voxel_in_a_batch(data):
    def spoil(values):
        values[[0, 5, 10]] = np.nan, np.inf, 1e9
        return values

    rewrite(data / "sequences/08/velodyne/000001.bin", np.float32, spoil)
    dataset = validation(data)
    batch = kitti.collate([dataset[0], dataset[1]])
    scans = [np.fromfile(scan.points, np.float32).reshape(-1, 4) for scan in dataset.split.scans]
    points, voxel = torch.from_numpy(np.concatenate(scans)), batch["point_voxel"]
    assert (voxel < 0).nonzero().flatten().tolist() == [len(scans[0]) + n for n in range(3)]
    found = batch["coordinates"][voxel[voxel >= 0]]
    assert torch.equal(found[:, 1:], (points[voxel >= 0, :3] / 0.2).floor().int())
    assert found[:, 0].bincount().tolist() == [len(scans[0]), len(scans[1]) - 3]
    first = [voxel.tolist().index(n) for n in range(len(batch["labels"]))]
    assert torch.equal(batch["labels"], batch["point_labels"][first])
    means = torch.stack([points[voxel == n].mean(0) for n in range(len(first))])
    torch.testing.assert_close(unscaled(batch["features"]), means)
    classes = kitti.prediction_step(lambda features, _: torch.ones(len(features), 19), batch)
    assert torch.equal(classes == kitti.IGNORED, voxel < 0)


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
    ahead = torch.tensor([[1.0, 0, 0, 0]])
    x, y = torch.cat([augment(ahead, max_yaw=10) for _ in range(200)]).T[:2]
    assert 9 < (y / x).abs().atan().rad2deg().max() <= 10
    assert 70 < (x < 0).sum() < 130


@pytest.mark.parametrize("seed", range(12))
def test_a_sector_is_one_slice_of_the_scan(synthetic_scans, seed):
    torch.manual_seed(seed)
    whole, part = (
        kitti.SemanticKitti(synthetic_scans, "val", 1e-4, sector=n)[0] for n in (None, 100)
    )
    points, kept = (unscaled(each["features"])[each["point_voxel"]] for each in (whole, part))
    rows = torch.cdist(kept.double(), points.double()).argmin(1)
    assert torch.equal(part["point_labels"], whole["point_labels"][rows])
    bearings = torch.atan2(points[:, 1], points[:, 0]).rad2deg()
    ordered = bearings[rows].sort().values
    gaps = ordered.diff(append=ordered[:1] + 360)
    start = ordered[(gaps.argmax() + 1) % len(ordered)]
    assert 260 <= gaps.max() < 266
    (inside,) = (((bearings - start) % 360 - 50).abs() < 49.9).nonzero(as_tuple=True)
    assert set(inside.tolist()) <= set(rows.tolist())


def test_surface_features():
    points = torch.tensor([[3.0, 4.0, -1.75, 0.2], [3.0, 4.0, -1.71, 0.4]])
    (row,) = features.surface(points, dp.sparse.voxelize(points[:, :3], 1)).tolist()
    expected = [1.5 * (np.log(6) - 2.3), np.arcsinh(4) - 2, -1, 0, np.log(5) - 1, 0.1 / 0.03 - 0.7]
    assert row == pytest.approx(expected, abs=1e-4)


def test_the_loss_over_points_with_class_weights(synthetic_scans):
    dataset = kitti.SemanticKitti(synthetic_scans, "val", 0.5)
    batch, weight = kitti.collate([dataset[0], dataset[1]]), dataset.class_weights(1)
    labels, road = batch["point_labels"], kitti.CLASSES.index("road")
    assert weight[road] == pytest.approx(1 / ((labels == road).sum() / (labels >= 0).sum() + 0.02))
    logits = torch.randn(len(batch["labels"]), 19)
    loss = kitti.training_step(lambda *_: logits, batch, weight, point_power=1)
    each_point = (x[batch["point_voxel"]] for x in (logits, batch["labels"]))
    expected = torch.nn.functional.cross_entropy(*each_point, weight)
    torch.testing.assert_close(loss.value, expected)


def test_folders_as_users_keep_them(data):
    expected = validation(data)[0]
    (data / SCAN).rename((data / SCAN).with_suffix(".BIN"))
    for stray in ("velodyne/._000000.bin", "velodyne/Thumbs.db", "labels/.DS_Store"):
        (data / "sequences/08" / stray).write_text("x")
    (data / "sequences/08").rename(data / "sequences/8")
    (data.parent / "link").symlink_to(data)
    for root in (data, data / "sequences", data.parent, data.parent / "link"):
        assert len(validation(root)) == 2
        torch.testing.assert_close(validation(root)[0], expected)


def test_what_is_missing_is_said(data):
    shutil.rmtree(data / "sequences/03")
    (data / "sequences/00/labels/000000.label").unlink()
    said = str(kitti.SemanticKitti(data, "train").split)
    assert said.startswith("train: 17 synthetic scans")
    assert said.endswith("none from sequence 03; 1 scan without labels left out")


def five_floats(values):
    return np.pad(values.reshape(-1, 4)[:400], ((0, 0), (0, 1)))


@pytest.mark.parametrize(
    ("file", "dtype", "change", "message"),
    [
        (SCAN, "f4", lambda x: x[:0], "cut short"),
        (SCAN, "f4", lambda x: x[:-1], "cut short"),
        (SCAN, "f4", lambda x: x[:-4], "different scans"),
        (SCAN, "f4", lambda x: np.pad(x.reshape(-1, 4), ((0, 0), (0, 1))), "five floats"),
        (SCAN, "f4", lambda x: x * np.nan, "no finite point"),
        (LABELS, "u4", lambda x: x.astype("i8"), "int64"),
        (LABELS, "u4", lambda x: (to_classes(x).clip(-1) + 1).astype("u4"), "training ids"),
        (LABELS, "u4", lambda x: np.maximum(x, 300), r"\[300\]"),
    ],
)
def test_damaged_files_are_named(data, file, dtype, change, message):
    rewrite(data / file, dtype, change)
    with pytest.raises(dp.UsageError, match=f"000000.*{message}"):
        validation(data)[0]


def test_five_floats_are_noticed_without_labels(data):
    rewrite(data / SCAN, "f4", five_floats)
    with pytest.raises(dp.UsageError, match="five floats"):
        validation(data, labels=False)[0]


def test_remission_up_to_255_warns(data):
    rewrite(data / SCAN, "f4", lambda x: x.reshape(-1, 4) * np.float32([1, 1, 1, 255]))
    with pytest.warns(UserWarning, match="remission above 1"):
        validation(data)[0]


def test_synthetic_scans_have_every_class_and_never_overwrite_others(data):
    dataset = kitti.SemanticKitti(data, "train")
    found = torch.cat([dataset[n]["point_labels"] for n in range(len(dataset))]).unique()
    assert found.tolist() == [kitti.IGNORED, *range(19)]
    assert not list(data.glob("sequences/11/labels"))
    (data / "SYNTHETIC.txt").unlink()
    with pytest.raises(dp.UsageError, match="aren't synthetic"):
        kitti.write_synthetic(data)
