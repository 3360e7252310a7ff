"""Users' folders, read by the data set, `check` and `score`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import dpengine as dp
from dpengine import kitti
from tests.kitti_files import (
    LABELS,
    PREDICTION,
    SCAN,
    error,
    predictions_from,
    rewrite,
    run,
    score,
    scores,
    training_ids,
    validation,
)


@pytest.fixture
def data(synthetic_scans, tmp_path):
    return shutil.copytree(synthetic_scans, tmp_path / "mes données" / "dataset")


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
def test_the_official_reference_scores(real_scans, tmp_path, capsys, predict, miou, accuracy):
    found = scores(capsys, *score(real_scans, predictions_from(real_scans, tmp_path, predict)))
    assert (found["miou"], found["accuracy"]) == pytest.approx((miou, accuracy), abs=5e-8)


def test_folders_as_users_keep_them(data, capsys):
    predictions_from(data, data, lambda raw: np.roll(raw, 3))
    sample, expected = validation(data)[0], scores(capsys, *score(data, data))
    for file in (SCAN, LABELS, PREDICTION):
        path = data / file
        for stray in (f"._{path.name}", "Thumbs.db", ".DS_Store", f"{path.name}.bak", "0 (1).bin"):
            path.with_name(stray).write_text("x")
        path.rename(path.with_name(f"0{path.suffix.upper()}"))
    (data / "sequences/08/voxels").mkdir()
    (data / "sequences/08/voxels/000000.bin").write_text("x")
    (data / "sequences/08").rename(data.parent / "elsewhere")
    (data / "sequences/8").symlink_to(data.parent / "elsewhere")
    (data.parent / "link").symlink_to(data)
    for root in (data, data / "sequences", data.parent, data.parent / "link"):
        assert len(validation(root)) == 2
        torch.testing.assert_close(validation(root)[0], sample)
        assert scores(capsys, *score(root, root)) == expected
        assert run("check", "--data", root) == 0


def test_labels_in_a_tree_of_their_own(data, capsys):
    scans, labels = (
        shutil.copytree(data, name, ignore=shutil.ignore_patterns(without))
        for name, without in [("scans", "labels"), ("labels/dataset", "velodyne")]
    )
    torch.testing.assert_close(validation(scans, labels="labels")[1], validation(data)[1])
    with pytest.raises(dp.UsageError, match=r"data_odometry_labels\.zip.*--labels"):
        validation(scans)
    with pytest.raises(dp.UsageError, match=r"data_odometry_velodyne\.zip"):
        validation(labels)
    predictions_from(data, Path("out"))
    assert scores(capsys, *score(scans, "out"), "--labels", labels)["accuracy"] == 1
    assert scores(capsys, *score(labels, "out"))["accuracy"] == 1


def test_what_is_missing_is_said(data, capsys):
    shutil.rmtree(data / "sequences/03")
    (data / "sequences/00/labels/000000.label").unlink()
    (data / "sequences/01/velodyne/000001.bin").unlink()
    said = str(kitti.SemanticKitti(data, "train").split)
    assert said.startswith("train: 16 synthetic scans")
    assert said.split("; ")[1:] == [
        "none from sequence 03",
        "1 scan without labels left out",
        "1 label file without scans left out",
    ]
    assert run("check", "--data", data) == 0
    missing = capsys.readouterr().out.split("Missing:")[1]
    for part in ("00/labels/000000.label", "01/velodyne/000001.bin", "sequence 03 (train)"):
        assert part in missing
    (data / "SYNTHETIC.txt").unlink()
    assert str(validation(data).split).startswith("val: 2 scans of SemanticKITTI's 4071")


def test_a_missing_prediction_is_named(data, capsys):
    (predictions_from(data, Path("out")) / PREDICTION).unlink()
    assert f"{Path('out', PREDICTION)} is missing" in error(capsys, *score(data, "out"))


def test_training_ids_that_are_raw_ids_too_warn(synthetic_scans):
    predictions_from(synthetic_scans, Path("out"), lambda raw: np.full_like(raw, 15))
    with pytest.warns(UserWarning, match="training ids"):
        assert run(*score(synthetic_scans, "out")) == 0


def test_check_reads_a_sample_of_a_large_folder_unless_asked(data, capsys):
    for frame in range(2, 250):
        for file in (SCAN, LABELS):
            shutil.copy(data / file, (data / file).with_stem(f"{frame:06}"))
    rewrite(data / "sequences/08/labels/000001.label", "u4", training_ids)
    assert run("check", "--data", data) == 0
    assert "sizes of 292 scans, and read 146 (--all" in capsys.readouterr().out
    assert run("check", "--data", data, "--all") == 1
