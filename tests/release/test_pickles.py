"""What users pickled with the release still loads, and still works."""

import math
import pickle
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import dpengine as dp
from dpengine import kitti
from dpengine._moved import MOVED
from tests.lidar.test_drawing import logged_pictures
from tests.release import RELEASED, programs


def test_every_path_that_a_pickle_may_hold_imports():
    missing = []
    for path in [*RELEASED["pickled"], *(f"dpengine.{former}" for former in MOVED)]:
        try:
            pickle.loads("c{}\n{}\n.".format(*path.rsplit(".", 1)).encode())
        except (ImportError, AttributeError):
            missing.append(path)
    assert missing == [], "Add them to dpengine/_moved.py."


def test_former_paths_are_lazy_and_work_as_the_first_import():
    program = (
        "import sys; from dpengine.parallel.markers import Shared;"
        "assert 'dpengine.kitti' not in sys.modules;"
        "from dpengine.kitti.labels import LabelMap"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_no_stand_in_hides_a_real_module():
    for module in pkgutil.walk_packages(dp.__path__, "dpengine."):
        assert module.name not in sys.modules or sys.modules[module.name].__spec__.origin


def test_public_names_and_their_instances(unpack):
    loaded = unpack("objects", "objects.pt")
    for path, value in loaded["public"].items():
        assert value is pkgutil.resolve_name(path)
    instances = loaded["instances"]
    plain, augmented = instances["data sets"]
    torch.testing.assert_close(plain[1], kitti.SemanticKitti("scans", "val", 1)[1])
    assert augmented[0]["features"].isfinite().all()
    assert instances["history"].steps("train/loss") == [1]
    assert instances["report"].ok
    assert instances["precision"] == dp.Precision("fp16", 128)


def test_a_pickled_pictures_hook_draws(unpack):
    instances = unpack("objects", "objects.pt")["instances"]
    _, pictures = logged_pictures(instances["data sets"][0], instances["pictures"])
    assert {"val/top_view", "val/confusion", "val/iou_by_class"} < set(pictures)


def test_a_fault_file_replays(unpack):
    _, expected = unpack("fault")
    fault = torch.load(Path("faults/step-00000001.pt"), weights_only=False)
    (batch,) = fault["batches"]
    markers = [type(batch[name]) for name in ("scale", "names", "rows", "more")]
    assert markers == [dp.Shared, dp.Samples, dp.Clouds, dp.Fields]
    assert batch["x"].grid.pyramid.maps
    spoilt, mended = programs.replay(fault)
    assert math.isnan(spoilt)
    assert mended == pytest.approx(expected, rel=1e-9)


def test_whole_models_give_the_same_outputs(unpack):
    expected = unpack("models")
    found = programs.call_models(torch.load("models.pt", weights_only=False))
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)
