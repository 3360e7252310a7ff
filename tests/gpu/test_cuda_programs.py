"""The commands and the examples, on pretend GPUs."""

import json
import math
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from dpengine import kitti
from tests.hooks.test_hooks import curves
from tests.kitti_files import run, scores
from tests.launching import python

pytestmark = [
    pytest.mark.pretend,
    pytest.mark.timeout(600),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]

EXAMPLES = Path(__file__).parents[2] / "examples"
COUNTED_COMMAND = """
import json, sys, cuda_rehearsal
from dpengine.__main__ import main

status = main(["kitti", *sys.argv[1:]])
print(json.dumps(cuda_rehearsal.counters()))
sys.exit(status)
"""


def example(monkeypatch, name, *flags):
    monkeypatch.setattr(sys, "argv", [name, "--devices", "0,1", *map(str, flags)])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")


def assert_trained(run_dir, steps, validates=True):
    logged = curves(run_dir)
    assert [point.step for point in logged["train/loss"]] == list(range(1, steps + 1))
    assert all(math.isfinite(point.value) for point in logged["train/loss"])
    assert logged["workload/mb_cuda_1"][-1].value > 0
    assert any(tag.startswith("val/") for tag in logged) == validates
    assert torch.load(run_dir / "checkpoints/last.pt")["step"] == steps


@pytest.fixture(params=["synthetic_scans", "real_scans"])
def scans(request):
    return request.getfixturevalue(request.param)


def test_the_kitti_command_trains_resumes_and_predicts(scans, capsys):
    own = ("--run-dir", "run", "--devices", "0,1")
    assert run("train", "--data", scans, *own, "--steps", 2) == 0
    final = scores(capsys, "train", *own, "--resume", "--steps", 4)
    assert_trained(Path("run"), 4)
    assert [point.step for point in curves("run")["val/miou"]] == [2, 4]
    assert curves("run")["val/miou"][-1].value == pytest.approx(final["miou"])
    assert run("predict", *own, "--split", "val", "--out", "out") == 0
    assert scores(capsys, "score", "--data", scans, "--predictions", "out") == final


def test_the_kitti_command_with_cuda_graphs(synthetic_scans, monkeypatch, capsys):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda x: replays.append(x) or replay(x))
    flags = ["--data", synthetic_scans, "--devices", "0,1", "--precision", "fp32", "--steps", 5]
    flags += ["--scans-per-batch", 1, "--sector", "none", "--learning-rate", 1e-5]
    assert run("train", *flags, "--run-dir", "lovasz", "--cuda-graphs", "--steps", 1) == 0
    assert "because the Lovász loss reads the GPU" in capsys.readouterr().err
    assert run("train", *flags, "--run-dir", "eager", "--lovasz", 0) == 0
    assert not replays
    assert run("train", *flags, "--run-dir", "graphed", "--lovasz", 0, "--cuda-graphs") == 0
    assert "runs eagerly" not in capsys.readouterr().err
    assert len(replays) >= 8
    eager, graphed = (
        [x.value for x in curves(each)["train/loss"]] for each in ("eager", "graphed")
    )
    assert graphed == pytest.approx(eager, rel=1e-4)


def test_the_kitti_example(scans, monkeypatch, capsys):
    example(monkeypatch, "semantic_kitti", "--data", scans, "--steps", 3)
    assert "mIoU" in capsys.readouterr().out
    assert_trained(next(Path("runs").iterdir()), 3)


def counted_command(*arguments, **environment):
    output, status = python("-c", COUNTED_COMMAND, *arguments, **environment)
    assert status == 0, output
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize("network", ["minkunet", "point-voxel"])
def test_the_kitti_command_opens_only_the_listed_gpus(synthetic_scans, network):
    flags = f"--run-dir run --devices 2,1 --steps 2 --network {network}".split()
    used = counted_command("train", "--data", synthetic_scans, *flags)
    assert [device["contexts"] for device in used] == [0, 1, 1, 0]


def test_the_full_preset_in_counts_mode():
    kitti.write_synthetic("scans", scans=2)
    flags = ["--data", "scans", "--run-dir", "run", "--preset", "full", "--steps", 2]
    used = counted_command("train", *flags, CUDA_REHEARSAL_VALUES="0")
    assert all(device["launches"] > 1000 and device["nccl_calls"] > 8 for device in used)
    assert torch.load("run/checkpoints/last.pt")["optimization"]["updates"] == 2


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("image_segmentation", "--steps 2 --crop 32 --batch-size 2"),
        ("volume_segmentation", "--steps 2 --patch 8"),
        ("classification", "--epochs 1 --size 8"),
    ],
)
def test_an_example(monkeypatch, name, flags):
    example(monkeypatch, name, *flags.split())
    (checkpoint,) = Path().glob("runs/*/checkpoints/last.pt")
    assert_trained(checkpoint.parents[1], torch.load(checkpoint)["step"], "volume" not in name)


def test_the_language_model_example(monkeypatch):
    from tests.test_examples import save_tiny_model

    save_tiny_model("tiny")
    example(monkeypatch, "language_model", "--model", "tiny", "--steps", 3)
    assert_trained(next(Path("runs").iterdir()), 3)


def test_the_distillation_example(monkeypatch, capsys):
    inputs = np.uint8([0, 200] * 10).repeat(4).reshape(20, 2, 2)
    np.savez("own.npz", inputs=inputs, labels=["dark", "light"] * 10)
    example(monkeypatch, "distillation", "--data", "own.npz", "--epochs", 20)
    assert capsys.readouterr().out.count("accuracy 1.0") == 2


def test_the_notebook():
    cells = json.loads((EXAMPLES / "interrupt_and_continue.ipynb").read_text("utf-8"))["cells"]
    settings, *rest = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    output, status = python("-c", "\n".join([settings, "DEVICES, EPOCHS = [0, 1], 2", *rest]))
    assert status == 0, output
    assert "Training on cuda:0, cuda:1" in output
    assert "bit for bit: True" in output
