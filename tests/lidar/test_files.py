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
                warnings.filterwarnings("ignore", ".*remission above")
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
