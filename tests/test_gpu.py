"""What only a real GPU can show. Every test that takes `devices` runs on one as well."""

import warnings

import pytest
import torch
from torch.nn import functional as F

from dpengine.__main__ import main
from tests.oracle import engine_for, labelled, mlp

pytestmark = pytest.mark.gpu


def two_replicas():
    return [0, 1 % torch.cuda.device_count()]


def test_a_step_waits_for_the_gpu_once_a_round_and_once_more():
    engine = engine_for(mlp().double(), two_replicas(), loss=F.cross_entropy, batches_per_step=4)
    engine.fit(labelled()[:4])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            engine.fit(labelled()[:4])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert 1 <= sum("called a synchronizing" in str(each.message) for each in caught) <= 3


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_the_kitti_command_learns(synthetic_scans, capsys):
    arguments = ["--data", str(synthetic_scans), "--run-dir", "run", "--steps", "40"]
    devices = ",".join(map(str, two_replicas()))
    assert main(["kitti", "train", *arguments, "--devices", devices]) == 0
    assert float(capsys.readouterr().out.split("accuracy")[1].split()[0]) > 0.6
