"""Accelerators other than CUDA. Tests with the `sim` fixture run only in that process."""

import subprocess
import sys
import threading
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

import dpengine as dp
from dpengine.parallel.device import peers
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


@pytest.mark.timeout(280)
def test_device_tests_pass_on_simulated_devices():
    command = [sys.executable, "-m", "pytest", "--simulated", "-q", "-m", "not minkowski"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_simulator_refuses_operands_from_another_device(sim):
    with pytest.raises(RuntimeError, match="one device"):
        torch.ones(2).to("sim:0") + torch.ones(2).to("sim:1")


def test_device_names(sim):
    assert list(map(str, engine_for(mlp(), None).devices)) == ["sim:0", "sim:1", "sim:2"]
    assert list(map(str, engine_for(mlp(), "2, sim").devices)) == ["sim:2", "sim:0"]
    with pytest.raises(dp.UsageError, match=r"sim:3 is not available.*sim:0, sim:1, sim:2"):
        engine_for(mlp(), [0, 3])


def test_each_replica_has_its_device_and_the_callers_stream_current(sim):
    seen = set()

    def step(model, batch):
        places = (model[0].weight.device.index, batch[0].device.index, torch.sim.current_device())
        seen.add((*places, torch.sim.current_stream(None)))
        return cross_entropy(model, [batch])

    with torch.sim.stream("side"):
        engine_for(mlp().double(), [2, 1], step=step).fit(labelled())
    assert seen == {(2, 2, 2, "side"), (1, 1, 1, "side")}
    assert torch.sim.current_device() == 0
    assert sim.touched == {1, 2}


@pytest.mark.parametrize("order", [[0, 0, 1, 1], [1, 0, 1], ["cpu", 1], [1, "cpu"]])
def test_repeated_and_mixed_devices(sim, order):
    model, reference = twins(mlp)
    engine_for(model, order, loss=F.cross_entropy).fit(labelled())
    plain_loop(reference, groups(labelled(), len(order)), cross_entropy)
    assert_same_weights(model, reference)


@pytest.fixture
def unchecked_peers():
    checks = (peers.can_use_nccl, peers._try_copy)
    for check in checks:
        check.cache_clear()
    yield
    for check in checks:
        check.cache_clear()


@pytest.mark.parametrize("found_by", ["the check", "the user"])
def test_peer_copies_that_return_zeros_go_through_the_host(
    sim, unchecked_peers, monkeypatch, found_by
):
    def make():
        return torch.nn.Sequential(torch.nn.BatchNorm1d(5), mlp())

    monkeypatch.setattr(sim, "peer_fault", torch.Tensor.zero_)
    if found_by == "the user":
        monkeypatch.setenv("DPENGINE_PEER_COPIES", "0")
    model, reference = twins(make)
    with pytest.warns(UserWarning, match="corrupted") if found_by == "the check" else nullcontext():
        engine = engine_for(model, [0, 1, 2], loss=F.cross_entropy, sync_bn=True)
    engine.fit(labelled()[:6])
    plain_loop(reference, groups(labelled()[:6], 3), cross_entropy)
    assert_same_weights(model, reference)


def test_a_peer_copy_that_hangs_is_an_error(sim, unchecked_peers, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(sim, "peer_fault", lambda copy: release.wait(60))
    monkeypatch.setattr(peers, "TIMEOUT_SECONDS", 0.1)
    with pytest.raises(dp.UsageError, match="DPENGINE_PEER_COPIES=0"):
        engine_for(mlp(), [0, 1])
    release.set()
    for thread in threading.enumerate():
        if thread.name == "dpengine-peer-check":
            thread.join()


def test_a_checkpoint_from_another_card_touches_only_the_listed_ones(sim):
    engine = engine_for(mlp().double(), [0], loss=F.cross_entropy)
    engine.fit(labelled())
    engine.save("saved.pt")
    sim.touched.clear()
    engine_for(mlp().double(), [2, 1], loss=F.cross_entropy).fit(labelled(), resume="saved.pt")
    assert sim.touched == {1, 2}
