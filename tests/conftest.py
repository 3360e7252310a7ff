"""Tests that take the `devices` fixture run on CPU replicas, on GPUs and on simulated devices."""

import os
import signal
from pathlib import Path

import pytest
import torch

import dpengine as dp
from dpengine import kitti
from tests import simulator

REAL_SCANS = Path(__file__).resolve().parents[2] / "shared" / "data" / "semantic-kitti"
SLOWEST = ("test_processes", "test_simulated")
"""They start first, so that the others can fill in around them."""


def pytest_addoption(parser):
    parser.addoption("--simulated", action="store_true", help="run only on simulated devices")
    parser.addoption("--require-minkowski", action="store_true", help="fail, not skip, without it")


def pytest_configure(config):
    if config.getoption("simulated"):
        simulator.install()


def pytest_generate_tests(metafunc):
    if "devices" in metafunc.fixturenames:
        real = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
        # Other accelerators differ from CUDA only in how tensors travel, which these cover.
        is_basic = metafunc.module.__name__.endswith(("test_exactness", "test_functions"))
        simulated = ["sim-as-cuda", "sim"] if is_basic else ["sim-as-cuda"]
        kinds = simulated if metafunc.config.getoption("simulated") else real
        metafunc.parametrize("devices", kinds, indirect=True)


def pytest_sessionstart():
    # A shell's background job starts with Ctrl-C ignored, and the tests that send it would wait.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    if config.getoption("simulated"):
        items[:] = [item for item in items if {"devices", "sim"} & set(item.fixturenames)]
    else:
        items[:] = [item for item in items if "sim" not in item.fixturenames]
        items.sort(key=lambda item: item.path.stem not in SLOWEST)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # a slow disk would set the pace
    torch.manual_seed(0)


@pytest.fixture
def devices(request, monkeypatch):
    """A function from a number of replicas to their devices. A single GPU is listed repeatedly."""
    if request.param == "cpu":
        return lambda count: [torch.device("cpu")] * count
    if request.param == "sim-as-cuda":
        simulator.pose_as_cuda(monkeypatch)
    kind = request.param.partition("-")[0]
    present = torch.get_device_module(kind).device_count()
    return lambda count: [torch.device(kind, index % present) for index in range(count)]


@pytest.fixture
def sim(monkeypatch):
    """For tests of the simulated devices alone, on the CUDA path."""
    simulator.pose_as_cuda(monkeypatch)
    simulator.events.clear()
    simulator.touched.clear()
    return simulator


@pytest.fixture(scope="session")
def me(request):
    try:
        return dp.sparse.import_minkowski()
    except dp.UsageError:
        if request.config.getoption("require_minkowski"):
            raise
        pytest.skip("needs MinkowskiEngine: run `make test-minkowski`")


@pytest.fixture(scope="session")
def real_scans():
    if not REAL_SCANS.is_dir():
        pytest.skip(f"needs the SemanticKITTI sample in {REAL_SCANS}")
    return REAL_SCANS


@pytest.fixture(scope="session")
def synthetic_scans(tmp_path_factory):
    root = tmp_path_factory.mktemp("synthetic")
    kitti.write_synthetic(root, scans=2, beams=12, columns=120)
    return root
