"""The files in fixtures/ were written by release 211f015. make_fixtures.py says how."""

import shutil

import pytest
import torch

from tests.release import FIXTURES


@pytest.fixture
def unpack():
    """Unpacks an archive into the current folder. Returns what the release computed from it."""

    def unpack(name, result="expected.pt"):
        shutil.unpack_archive(FIXTURES / f"{name}.tar.xz", filter="data")
        return torch.load(result, weights_only=False)

    return unpack
