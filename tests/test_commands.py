"""The `dpengine kitti` commands and the example, as a user runs them."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from dpengine import kitti
from dpengine.__main__ import main
from dpengine.kitti.labels import to_classes
from tests.test_hooks import curves


def command(name, data, run_dir, *more):
    places = ["--data", data, "--run-dir", run_dir, "--devices", "cpu,cpu"]
    return main(["kitti", name, *map(str, [*places, *more])])


def table(text):
    rows = [line.split() for line in text.splitlines()]
    return {row[0]: float(row[1]) for row in rows if len(row) == 2 and row[1][0].isdigit()}


@pytest.fixture(scope="module")
def trained(synthetic_scans, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("trained")
    assert command("train", synthetic_scans, run_dir, "--steps", 40) == 0
    return run_dir


def test_training_learns_and_evaluate_agrees_with_tensorboard(trained, synthetic_scans, capsys):
    assert command("evaluate", synthetic_scans, trained, "--checkpoint", "best") == 0
    printed = capsys.readouterr()
    scores, logged = table(printed.out), curves(trained)
    assert "2 synthetic scans" in printed.err
    assert list(scores) == [*kitti.CLASSES, "mIoU", "accuracy"]
    assert scores["accuracy"] > 0.6
    assert scores["mIoU"] == pytest.approx(logged["val/miou"][-1].value, abs=1e-4)
    assert scores["road"] == pytest.approx(logged["val/per_class_iou/road"][-1].value, abs=1e-4)


def test_predicted_files_score_as_evaluate_says(trained, synthetic_scans, tmp_path, capsys):
    unlabelled = shutil.copytree(synthetic_scans, "data", ignore=shutil.ignore_patterns("labels"))
    assert command("predict", unlabelled, trained, "--split", "val", "--out", "out") == 0
    confusion = 0
    for truth in sorted(synthetic_scans.glob("sequences/08/labels/*")):
        paths = truth, tmp_path / "out/sequences/08/predictions" / truth.name
        classes = [torch.from_numpy(to_classes(np.fromfile(path, "<u4"))) for path in paths]
        confusion += kitti.confusion_matrix(*classes)
    command("evaluate", synthetic_scans, trained)
    assert table(capsys.readouterr().out)["mIoU"] == round(kitti.mean_iou(confusion), 4)


def test_the_test_split_gets_a_label_for_every_point(trained, synthetic_scans, tmp_path):
    assert command("predict", synthetic_scans, trained, "--split", "test", "--out", "out") == 0
    files = sorted(tmp_path.glob("out/sequences/*/predictions/*.label"))
    scans = sorted(synthetic_scans.glob("sequences/*/velodyne/*.bin"))[22:]
    assert [4 * file.stat().st_size for file in files] == [scan.stat().st_size for scan in scans]


def test_resume_continues_with_the_saved_recipe(synthetic_scans, tmp_path):
    assert command("train", synthetic_scans, "run", "--steps", 1, "--seed", 5) == 0
    assert command("train", synthetic_scans, "run", "--steps", 10, "--resume") == 0
    assert [point.step for point in curves(tmp_path / "run")["train/loss"]] == list(range(1, 11))
    assert json.loads((tmp_path / "run/recipe.json").read_text())["seed"] == 5


def test_mistakes_get_one_line(trained, synthetic_scans, tmp_path, capsys):
    shutil.copytree(synthetic_scans, "bare", ignore=shutil.ignore_patterns("labels"))
    shutil.copytree(synthetic_scans, "no-val", ignore=shutil.ignore_patterns("08"))
    (shutil.copytree(trained, tmp_path / "hurt") / "recipe.json").write_text("{")
    for arguments, message in [
        (("train", "nowhere", "run"), "not a folder"),
        (("train", trained, "run"), "not a SemanticKITTI folder"),
        (("train", "bare", "run"), "data_odometry_labels.zip"),
        (("train", "no-val", "run"), "no scans of the val split"),
        (("train", synthetic_scans, "run", "--devices", "98,99"), "cuda:98 is not available"),
        (("train", synthetic_scans, trained), "--resume"),
        (("train", synthetic_scans, trained, "--resume", "--preset", "full"), "another preset"),
        (("evaluate", synthetic_scans, "run"), "no recipe.json"),
        (("evaluate", synthetic_scans, "hurt"), "damaged"),
        (
            ("predict", synthetic_scans, trained, "--split", "val", "--out", "hurt/recipe.json"),
            "dir",
        ),
    ]:
        assert command(*arguments) == 1
        last = capsys.readouterr().err.splitlines()[-1]
        assert last.startswith("dpengine: error: ")
        assert message in last
    assert not (tmp_path / "run").exists()


def test_the_example(synthetic_scans):
    script = Path(__file__).parents[1] / "examples" / "semantic_kitti.py"
    arguments = ["--data", synthetic_scans, "--devices", "cpu,cpu", "--steps", "3"]
    result = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert len(table(result.stdout)) == 21
