"""Tests that take the `devices` fixture run on CPU replicas, on GPUs and on simulated devices."""

import os
import re
import signal
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path

import pytest
import torch

import dpengine as dp
from dpengine import kitti
from tests import simulator
from tests.pretend import cuda_rehearsal

REAL_SCANS = Path(__file__).resolve().parents[2] / "shared" / "data" / "semantic-kitti"
SLOWEST = ("test_processes", "test_simulated")
"""They start first, so that the others can fill in around them."""
BASIC = ("test_exactness", "test_functions")
"""Other accelerators differ from CUDA only in how tensors travel, which these files cover."""

# Otherwise transformers would download kernels when it finds a GPU.
os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0")


def pytest_addoption(parser):
    parser.addoption("--simulated", action="store_true", help="run only on simulated devices")
    parser.addoption("--gpus", action="append", help="a list for `devices`, such as 2,1 or 0,cpu")
    parser.addoption("--require-minkowski", action="store_true", help="fail, not skip, without it")
    parser.addoption("--as-installed", action="store_true", help="skip files that lack a package")


def pytest_configure(config):
    if config.getoption("simulated"):
        simulator.install()


class OptionalModule(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            missing = error.__cause__.name if isinstance(error.__cause__, ImportError) else None
            if missing and not missing.startswith(("dpengine", "tests", "torch.")):
                pytest.skip(f"needs {missing}", allow_module_level=True)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    """For `make gpu-check`, which can't install the extras. One failed import would stop it all."""
    if parent.config.getoption("as_installed"):
        return OptionalModule.from_parent(parent, path=module_path)
    return None


def pytest_generate_tests(metafunc):
    if "devices" in metafunc.fixturenames:
        if metafunc.config.getoption("simulated"):
            lists = [pytest.param([f"sim:{index}" for index in range(simulator.COUNT)], id="sim")]
        else:
            lists = [pytest.param(["cpu"], id="cpu")]
            lists += [
                pytest.param(names.split(","), marks=pytest.mark.gpu, id=f"gpus-{names}")
                for names in metafunc.config.getoption("gpus") or [every_gpu()]
            ]
        metafunc.parametrize("devices", lists, indirect=True)


def every_gpu():
    return ",".join(map(str, range(max(1, torch.cuda.device_count()))))


def pytest_sessionstart():
    # A shell's background job starts with Ctrl-C ignored, and the tests that send it would wait.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    if config.getoption("simulated"):
        items[:] = filter(runs_on_simulated_devices, items)
    else:
        items[:] = [item for item in items if "sim" not in item.fixturenames]
        items.sort(key=lambda item: item.path.stem not in SLOWEST)


def pytest_ignore_collect(collection_path, config):
    """Importing every test file would take longer than the tests on simulated devices do."""
    if config.getoption("simulated") and collection_path.match("test_*.py"):
        has_own = re.search(r"\bsim\b", collection_path.read_text("utf-8"))
        return not (has_own or collection_path.stem in BASIC) or None
    return None


def runs_on_simulated_devices(item):
    is_basic = item.path.stem in BASIC
    return "sim" in item.fixturenames or (is_basic and "devices" in item.fixturenames)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA: run `make test-cuda`")
    if item.get_closest_marker("pretend") and not cuda_rehearsal:
        pytest.skip("needs pretend GPUs: run `make test-cuda`")
    if item.get_closest_marker("triton") and not find_spec("triton"):
        pytest.skip("needs Triton: run `make test-triton`")


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # a slow disk would set the pace
    torch.manual_seed(0)


@pytest.fixture
def devices(request):
    """A function from a number of replicas to their devices. A list that is too short repeats."""
    listed = dp.resolve_devices(request.param)
    return lambda count: list(islice(cycle(listed), count))


@pytest.fixture
def sim():
    """For tests of the simulated devices alone."""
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
