"""What only a real GPU can show. Every test that takes `devices` runs on one as well."""

import warnings

import pytest
import torch
from torch.nn import functional as F

import dpengine as dp
from dpengine.__main__ import main
from tests.oracle import (
    assert_same_weights,
    cross_entropy,
    engine_for,
    groups,
    labelled,
    mlp,
    plain_loop,
    twins,
)

pytestmark = pytest.mark.gpu


def two_replicas():
    return [0, 1 % torch.cuda.device_count()]


def test_a_step_waits_for_the_gpu_once():
    engine = engine_for(mlp().double(), two_replicas(), loss=F.cross_entropy, batches_per_step=4)
    engine.fit(labelled()[:4])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            engine.fit(labelled()[:4])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(each.message) for each in caught) == 1


def test_training_on_a_side_stream_that_lags():
    def make():
        return torch.nn.Sequential(mlp(), torch.nn.BatchNorm1d(3))

    def step(model, batch):
        torch.cuda._sleep(10**7)  # whatever reads out of stream order gets stale memory
        return dp.counted(F.cross_entropy, model(batch[0]), batch[1])

    model, reference = twins(make)
    engine = engine_for(model, two_replicas(), step=step, sync_bn=True)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        engine.fit(labelled())
    torch.cuda.synchronize()
    plain_loop(reference, groups(labelled(), 2), cross_entropy)
    assert_same_weights(model, reference)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_the_kitti_command_learns(synthetic_scans, capsys):
    arguments = ["--data", str(synthetic_scans), "--run-dir", "run", "--steps", "40"]
    devices = ",".join(map(str, two_replicas()))
    assert main(["kitti", "train", *arguments, "--devices", devices]) == 0
    assert float(capsys.readouterr().out.split("accuracy")[1].split()[0]) > 0.6
