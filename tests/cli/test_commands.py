"""The `dpengine kitti` commands and the example, as a user runs them."""

import json
import runpy
import shutil
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dpengine import kitti
from dpengine.kitti.recipe import PRESETS, Recipe
from dpengine.lidar.schedules import SCHEDULES
from tests.hooks.test_hooks import curves
from tests.kitti_files import LABEL_MAP, SCAN, error, rewrite, run, scores

TWO = ("--devices", "cpu,cpu")


def train(data, run_dir, *more):
    return "train", "--data", data, "--run-dir", run_dir, *TWO, *more


def table(text):
    rows = [line.split() for line in text.splitlines()]
    return {row[0]: float(row[1]) for row in rows if len(row) == 2 and row[1][0].isdigit()}


@pytest.fixture(scope="module")
def trained(synthetic_scans, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("trained")
    assert run(*train(synthetic_scans, run_dir, "--steps", 40)) == 0
    return run_dir


def test_training_learns_and_evaluate_agrees_with_tensorboard(trained, capsys):
    assert run("evaluate", "--run-dir", trained, "--checkpoint", "best") == 0
    printed = capsys.readouterr()
    found, logged = table(printed.out), curves(trained)
    assert "2 synthetic scans" in printed.err
    assert list(found) == [*kitti.CLASSES, "mIoU", "accuracy"]
    assert found["accuracy"] > 0.6
    assert found["mIoU"] == pytest.approx(logged["val/miou"][-1].value, abs=1e-4)
    assert found["road"] == pytest.approx(logged["val/per_class_iou/road"][-1].value, abs=1e-4)
    for name in ("scores-last.csv", "scores-best.csv"):
        saved = table((trained / name).read_text().replace(",", " "))
        assert saved == pytest.approx(found, abs=1e-4)


def test_pictures_in_tensorboard_and_from_the_command(trained, synthetic_scans):
    events = EventAccumulator(str(trained)).Reload()
    assert set(events.Tags()["images"]) > {"val/top_view", "val/confusion", "val/iou_by_class"}
    assert any(tag.startswith("val/cloud") for tag in events.Tags()["tensors"])
    assert run("picture", "--run-dir", trained, "--out", "run.png") == 0
    assert run("predict", "--run-dir", trained, "--split", "val", "--out", "out") == 0
    drawing = ("picture", "--data", synthetic_scans)
    assert run(*drawing, "--predictions", "out", "--scan", "8/0", "--out", "files.png") == 0
    assert run(*drawing, "--out", "truth.png") == 0
    assert run("picture", "--run-dir", trained, "--scan", "11/1", "--out", "test.png") == 0
    pictures = {path.stem: np.array(Image.open(path)) for path in Path().glob("*.png")}
    assert np.array_equal(pictures["run"], pictures["files"])
    assert np.array_equal(pictures["run"][:660, :650], pictures["truth"][:660, :650])
    assert pictures["test"].shape[1] == pictures["truth"].shape[1]


def test_predicted_files_score_as_evaluate_says(trained, synthetic_scans, capsys):
    data = shutil.copytree(synthetic_scans, Path("data"))
    rewrite(data / SCAN, "f4", lambda x: np.where(np.arange(len(x)) % 41, x, np.nan))
    bare, found = shutil.copytree(data, "bare", ignore=shutil.ignore_patterns("labels")), []
    for tta in ("--tta", "--no-tta"):
        own = ("--run-dir", trained, tta, *TWO)
        assert (
            run("predict", *own, "--data", bare, "--split", "val", "--out", ".", "--overwrite") == 0
        )
        found.append(scores(capsys, "score", "--data", data, "--predictions", "."))
        assert found[-1] == scores(capsys, "evaluate", *own, "--data", data, "--table", "t.csv")
    assert found[0] != found[1]


def test_a_submission(trained, synthetic_scans):
    assert run("predict", "--run-dir", trained, "--out", "out", "--zip", *TWO) == 0
    folders = [f"sequences/{n}/{more}" for n in range(11, 22) for more in ("", "predictions/")]
    sizes = {"sequences/": 0} | dict.fromkeys(folders, 0)
    for scan in sorted(synthetic_scans.glob("sequences/*/velodyne/*.bin"))[22:]:
        sizes[f"sequences/{scan.parts[-3]}/predictions/{scan.stem}.label"] = scan.stat().st_size / 4
    with zipfile.ZipFile("out/submission.zip") as archive:
        assert {entry.filename: entry.file_size for entry in archive.infolist()} == sizes
        for name in filter(sizes.get, sizes):
            assert archive.read(name) == Path("out", name).read_bytes()


def test_a_failed_submission_leaves_the_earlier_one(trained, synthetic_scans, capsys):
    data = shutil.copytree(synthetic_scans, Path("data"))
    predict = ("predict", "--run-dir", trained, "--data", data, "--zip", "out/s.zip")
    Path("out").mkdir()
    Path("out/s.zip").write_text("earlier")
    assert "--overwrite" in error(capsys, *predict)
    rewrite(data / "sequences/11/velodyne/000001.bin", "f4", lambda x: x * np.nan)
    (data / "SYNTHETIC.txt").unlink()
    with pytest.warns(UserWarning, match="expects 20351 predictions"):
        assert "000001.bin has no finite point" in error(capsys, *predict, "--overwrite")
    shutil.rmtree(data / "sequences/15")
    assert "sequence 15" in error(capsys, *predict, "--overwrite")
    assert [path.read_text() for path in Path("out").iterdir()] == ["earlier"]


def test_the_run_folder_records_every_option(synthetic_scans, capsys):
    Path("map.yaml").write_text(LABEL_MAP, "utf-8")
    scans = shutil.copytree(synthetic_scans, "scans", ignore=shutil.ignore_patterns("labels"))
    options = "--network point-voxel --mix both --paste sol --sector none --scans-per-batch 1"
    options += " --sync-bn --tta --seed 5 --remission-max 2 --label-map map.yaml --steps 1"
    assert run(*train(scans, "run", "--labels", synthetic_scans, *options.split())) == 0
    before = Recipe.load(Path("run"))
    assert (before.network, before.paste, before.sector) == ("point-voxel", ("sol",), None)
    assert before.label_map == kitti.LabelMap.load("map.yaml")
    Path("map.yaml").unlink()
    final = scores(capsys, "train", "--run-dir", "run", "--resume", "--steps", 2, *TWO)
    assert Recipe.load(Path("run")) == replace(before, steps=2)
    assert [point.step for point in curves(Path("run"))["train/loss"]] == [1, 2]
    assert list(final["per_class_iou"]) == ["=voiture, garée", "sol"]
    assert scores(capsys, "evaluate", "--run-dir", "run", *TWO) == final
    assert run("predict", "--run-dir", "run", "--out", "out") == 0
    assert set(np.fromfile("out/sequences/08/predictions/000001.label", "<u4")) <= {10, 40}


def test_the_full_preset_is_the_published_recipe():
    full = PRESETS["full"]
    assert (full.plan, full.voxel_size, full.mix, full.epochs) == ("34C", 0.05, "both", 36)
    optimizer = torch.optim.SGD([torch.zeros(1)], full.learning_rate)
    scheduler, rates = SCHEDULES[full.schedule](optimizer, 72), []
    for _ in range(72):
        rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert rates == pytest.approx([0.008] * 48 + [0.0008] * 16 + [0.00008] * 8)


def test_the_full_presets_step_is_the_same_on_any_number_of_devices(synthetic_scans):
    smaller = ["--preset", "full", "--plan", "narrow", "--voxel-size", 1, "--steps", 1]
    losses = []
    for count in (1, 9):
        devices = ",".join(["cpu"] * count)
        assert run(*train(synthetic_scans, count, *smaller, "--devices", devices)) == 0
        config = json.loads(Path(f"{count}/config.json").read_text())
        assert config["batches_per_step"] * config["settings"]["scans_per_batch"] == 16
        losses.append(curves(Path(str(count)))["train/loss"][0].value)
    assert losses == pytest.approx([losses[0]] * 2)


def test_mistakes_get_one_line(trained, synthetic_scans, capsys):
    data = synthetic_scans
    shutil.copytree(data, "bare", ignore=shutil.ignore_patterns("labels"))
    shutil.copytree(data, "no-val", ignore=shutil.ignore_patterns("08"))
    recipe = (trained / "recipe.json").read_text()
    for name, text in [("cut", "{"), ("odd", recipe.replace('"seed": 0', '"seed": "x"'))]:
        Path(name).mkdir()
        Path(name, "recipe.json").write_text(text)
    Path("taken.png").touch()
    predict = ("predict", "--run-dir", trained)
    for arguments, message in [
        (("train", "--run-dir", "run"), "Give --data"),
        (train("nowhere", "run"), "not a folder"),
        (train(trained, "run"), "not a SemanticKITTI folder"),
        (train("bare", "run"), "data_odometry_labels.zip"),
        (train("no-val", "run"), "no scans of the val split"),
        (train(data, "run", "--devices", "98,99"), "cuda:98 is not available"),
        (train(data, "run", "--paste", "cars"), "no class 'cars'"),
        (train(data, "run", "--steps", "none"), "needs a length"),
        (train(data, trained), "--resume"),
        (train(data, trained, "--resume", "--preset", "full"), "another preset"),
        (train(data, trained, "--resume", "--voxel-size", 1), "another voxel size"),
        (("evaluate", "--run-dir", "run"), "no recipe.json"),
        (("evaluate", "--run-dir", "cut"), "damaged"),
        (("evaluate", "--run-dir", "odd"), "seed must be a whole number"),
        (predict, "Give --out"),
        ((*predict, "--out", "taken.png"), "can't be written"),
        ((*predict, "--zip", "s.tar"), "must end in .zip"),
        ((*predict, "--zip", "--split", "val"), "the test split"),
        (("picture", "--data", data, "--out", "taken.png"), "--overwrite"),
        (("picture", "--data", data, "--out", "a.png", "--scan", "8/7"), "000007.bin"),
        (("picture", "--data", "bare", "--out", "a.png"), "has no labels"),
    ]:
        assert message in error(capsys, *arguments)
    assert not Path("run").exists()


def test_a_wrong_flag_says_what_is_expected(capsys):
    with pytest.raises(SystemExit):
        run(*train("data", "run", "--voxel-size", "nan"))
    assert "--voxel-size: expected a number from 0.01 to 10" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["check", "train", "evaluate", "predict", "score", "picture"])
def test_help(name, capsys):
    with pytest.raises(SystemExit):
        run(name, "--help")
    assert f"For example: dpengine kitti {name} --" in capsys.readouterr().out


def test_the_example(synthetic_scans, monkeypatch, capsys):
    script = str(Path(__file__).parents[2] / "examples" / "semantic_kitti.py")
    monkeypatch.setattr(sys, "argv", [script, "--data", str(synthetic_scans), *TWO, "--steps", "3"])
    runpy.run_path(script, run_name="__main__")
    assert len(table(capsys.readouterr().out)) == 21
