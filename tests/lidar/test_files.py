"""Damaged and unusual files, read by the data set, `check` and `score`."""

import os
import random
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import dpengine as dp
from dpengine.kitti.classes import OFFICIAL
from dpengine.lidar import files
from tests.kitti_files import (
    LABELS,
    PREDICTION,
    SCAN,
    error,
    five_floats,
    predictions_from,
    rewrite,
    run,
    score,
    training_ids,
    validation,
)


@pytest.fixture
def data(synthetic_scans, tmp_path):
    return shutil.copytree(synthetic_scans, tmp_path / "mes données" / "dataset")


DAMAGED_LABELS = [
    (lambda x: x[:0], "empty"),
    (lambda x: x[:-1], "cut short"),
    (lambda x: x.astype("i8"), "int64"),
    (lambda x: x.astype("u2"), "uint16"),
    (lambda x: x.astype("f4"), "float32"),
    (lambda x: x.astype(">u4"), "big-endian"),
    (training_ids, "training ids"),
    (lambda x: OFFICIAL.to_classes(x).astype("i4"), "training ids"),
    (lambda x: np.maximum(x, 300), "[300]"),
]
DAMAGED_SCANS = [
    (lambda x: x[:0], "empty"),
    (lambda x: x[:-1], "cut short"),
    (lambda x: x[:-4], "different scans"),
    (lambda x: x.reshape(-1, 4)[:, :3], "three floats"),
    (lambda x: x.astype("f8"), "float64"),
    (lambda x: x * np.nan, "no finite point"),
    (lambda x: x * 0, "only zeros"),
    (lambda x: x.reshape(-1, 4) * np.float32([1000, 1000, 1000, 1]), "limit of 1000 m"),
]


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [(LABELS, *case) for case in DAMAGED_LABELS] + [(SCAN, *case) for case in DAMAGED_SCANS],
)
def test_damaged_files_are_named(data, capsys, file, change, cause):
    rewrite(data / file, "f4" if file == SCAN else "u4", change)
    with pytest.raises(dp.UsageError) as raised:
        validation(data)[0]
    assert str(data / file) in str(raised.value)
    assert cause in str(raised.value)
    assert run("check", "--data", data) == 1
    assert str(raised.value) in capsys.readouterr().out


@pytest.mark.parametrize(("change", "cause"), DAMAGED_LABELS)
def test_damaged_predictions_are_named(synthetic_scans, capsys, change, cause):
    rewrite(predictions_from(synthetic_scans, Path("out")) / PREDICTION, "u4", change)
    said = error(capsys, *score(synthetic_scans, "out"))
    assert str(Path("out", PREDICTION)) in said
    assert cause in said


@pytest.mark.parametrize("labels", [True, False])
def test_five_columns_give_the_samples_of_four(data, labels):
    expected = list(validation(data, labels=labels))
    for path in data.glob("sequences/08/velodyne/*"):
        rewrite(path, "f4", five_floats)
    torch.testing.assert_close(list(validation(data, labels=labels)), expected, rtol=0, atol=0)


def street(count=400, remission=1.0):
    """A partial view, in which no coordinate is negative."""
    rng = np.random.default_rng(count)
    return np.float32(rng.uniform([1, 0, 0, 0], [30, 30, 4, remission], (count, 4)))


def saved(rows, name="scan.bin"):
    np.asarray(rows, "<f4").tofile(name)
    return Path(name)


@pytest.mark.parametrize("count", [400, 401, 5000])
@pytest.mark.parametrize("remission", [0, 0.02, 255, 65535])
def test_the_contents_settle_the_columns_of_a_partial_view(count, remission):
    for filler in (None, 0, np.nan, -1):
        points = street(count, remission)
        if filler is not None:
            points[np.arange(count) % 7 > 1] = filler
        expected = np.where(points == -1, 0, points)
        for more in (np.zeros((count, 0)), np.arange(count) % 32, np.zeros(count)):
            path = saved(np.c_[points, more])
            np.testing.assert_array_equal(files.read_points(path), expected)
            assert files.check_sizes(path) == count


def test_columns_that_nothing_settles_must_be_given():
    values = np.random.default_rng(0).random(2000, "f4")
    path = saved(values)
    with pytest.raises(dp.UsageError, match="--columns 4 or --columns 5"):
        files.read_points(path)
    for columns in (4, 5):
        rows = values.reshape(-1, columns)[:, :4]
        labels = saved(np.zeros(len(rows)), "scan.label")
        assert np.array_equal(files.read_points(path, columns), rows)
        assert np.array_equal(files.read_points(path, labels=labels), rows)


def test_columns_that_the_file_contradicts_are_refused():
    with pytest.raises(dp.UsageError, match=r"five floats a point.* --columns 5"):
        files.read_points(saved(five_floats(street())), 4)
    with pytest.raises(dp.UsageError, match=r"four floats a point.* --columns 4"):
        files.read_points(saved(street()), 5)
    with pytest.raises(dp.UsageError, match="cut short"):  # its size is that of five columns
        files.read_points(saved(street().ravel()[:-5]))
    with pytest.raises(dp.UsageError, match="cut short"):
        files.read_points(saved(street()), labels=saved(np.zeros(320), "scan.label"))


@pytest.mark.parametrize("columns", [3, 6])
def test_other_columns_are_read_when_given(columns):
    points = street()
    path = saved(np.c_[points, points[:, :2] + 50][:, :columns])
    with pytest.raises(dp.UsageError, match=f"--columns {columns}"):
        files.read_points(path)
    assert np.array_equal(files.read_points(path, columns), points * [1, 1, 1, columns > 3])


def test_the_limits_can_be_changed():
    points = street() + np.float32([770_000, 6_280_000, 0, 0])
    assert np.array_equal(files.read_points(saved(points), max_range=np.inf), points)
    with pytest.raises(dp.UsageError, match="limit of 399 points"):
        files.read_points(saved(street()), max_points=399)


@pytest.mark.parametrize("filler", [0, np.nan, -1, [0, 0, 0, -1], [0, 0, 0, 0.5]])
def test_rows_without_a_return_are_left_out_and_mentioned_once(data, caplog, filler):
    points = np.fromfile(data / SCAN, "f4").reshape(-1, 4)
    is_empty = np.arange(len(points)) % 10 > 0
    points[is_empty] = filler
    saved(points, data / SCAN)
    dataset = validation(data)
    for view in [dataset[0], *dataset.mirrored(0)]:
        assert np.array_equal(view["point_voxel"] < 0, is_empty)
    assert caplog.text.count("without a return") == 1
    (doubt,) = files.doubts(files.read_points(data / SCAN), 1)
    assert doubt.startswith(f"{is_empty.sum()} points")


@pytest.mark.parametrize(
    ("top", "stated", "advised"),
    [
        (255, 1, 255),
        (100, 1, 255),
        (65535, 1, 65535),
        (65535, 255, 65535),
        (3300, 1, 4000),
        (0.02, 1, 0.02),
        (255, 65535, 255),
        (1, 255, 1),
    ],
)
def test_the_advised_scale_of_remission_ends_the_doubt(top, stated, advised):
    points = street(remission=top)
    points[0, 3] = top * 10  # a reflector
    (doubt,) = files.doubts(points, stated)
    assert doubt.endswith(f"--remission-max {advised}.")
    assert files.doubts(points, advised) == []


@pytest.mark.parametrize("value", [0, 1, -1, np.nan])
def test_absent_remission_is_mentioned(value):
    points = street()
    points[:, 3] = value
    (doubt,) = files.doubts(files.read_points(saved(points)), 1)
    assert doubt.startswith("no remission")


def test_points_with_a_position_and_remission_of_minus_one_are_kept_and_mentioned():
    points = street()
    points[::3, 3] = -1
    (doubt,) = files.doubts(read := files.read_points(saved(points)), 1)
    assert doubt.startswith("negative remission")
    assert np.array_equal(read, points)


def test_kitti_scans_raise_no_doubt(synthetic_scans):
    for path in synthetic_scans.glob("sequences/*/velodyne/*"):
        assert files.doubts(files.read_points(path), 1) == []


def test_a_scan_past_the_limit_is_refused_unread(data, monkeypatch):
    os.truncate(data / SCAN, 16 * 10_000_001)
    monkeypatch.delattr(np, "fromfile")
    with pytest.raises(dp.UsageError, match="limit of 10,000,000 points"):
        validation(data)


def test_remission_up_to_255_warns_and_has_an_option(data, capsys):
    expected = validation(data)[0]
    with pytest.warns(UserWarning, match="--remission-max 1"):
        validation(data, remission_max=255)
    for path in data.glob("sequences/08/velodyne/*"):
        rewrite(path, "f4", lambda x: x.reshape(-1, 4) * np.float32([1, 1, 1, 255]))
    with pytest.warns(UserWarning, match="--remission-max 255") as caught:
        list(validation(data))
    assert len(caught) == 1
    torch.testing.assert_close(validation(data, remission_max=255)[0], expected)
    assert run("check", "--data", data) == 0
    assert "--remission-max 255" in capsys.readouterr().out


def damage(contents, rng):
    start = rng.randrange(len(contents))
    stop = start + rng.choice([1, 4, 16, 160, len(contents)])
    filler = rng.choice([rng.randbytes, bytes, lambda size: b"\xff" * size])
    return rng.choice(
        [
            contents[:start],
            contents + filler(stop - start),
            (contents[:start] + filler(stop - start) + contents[stop:])[: len(contents)],
        ]
    )


def test_random_damage_is_refused_or_read_as_the_bytes_say(data):
    outcomes = set()
    for seed in range(300):
        rng = random.Random(seed)
        path = data / rng.choice([SCAN, LABELS])
        path.write_bytes(damage(intact := path.read_bytes(), rng))
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".* has .*remission")
                sample = validation(data, features="surface", point_features=True)[0]
        except dp.UsageError as refusal:
            outcomes.add(path.name in str(refusal) and "refused")
        else:
            outcomes.add("read")
            points = torch.from_numpy(np.fromfile(data / SCAN, "<f4").reshape(-1, 4))
            seen = (points.abs() <= torch.tensor([1e3, 1e3, 1e3, 1e6])).all(1)
            seen &= points[:, :3].any(1)
            assert torch.equal(sample["point_voxel"] >= 0, seen)
            cells = sample["coordinates"][sample["point_voxel"][seen]]
            assert torch.equal(cells, (points[seen, :3] / 0.2).floor().int())
            assert all(values.isfinite().all() for values in sample.values())
            ids = [
                OFFICIAL.raw_ids[n] if n >= 0 else (0, 1, 52, 99) for n in sample["point_labels"]
            ]
            raw = np.fromfile(data / LABELS, "<u2")[::2]
            assert all(one in own for one, own in zip(raw, ids, strict=True))
        path.write_bytes(intact)
    assert outcomes == {"refused", "read"}
