"""Runs that the release left in mid-epoch resume to the weights that it reached without a stop."""

import json
from pathlib import Path

import pytest
import torch

from tests.release import programs


class FirstStep:
    def on_fit_start(self, state):
        self.step = state.step


def test_a_run_folder_resumes(unpack):
    expected, first = unpack("run"), FirstStep()
    found = programs.fit("run", first, resume=True)
    assert first.step == 10
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)


# Another CPU rounds the scans' features differently, which rightly warns that the batches differ.
@pytest.mark.filterwarnings("ignore:.*the loader gives other batches")
def test_a_kitti_run_resumes(unpack):
    expected = unpack("kitti-run")
    before = json.loads(Path("kitti-run/history.json").read_text())["train/loss"]
    assert programs.train_kitti("kitti-run", "--resume") == 0
    after = json.loads(Path("kitti-run/history.json").read_text())["train/loss"]
    assert (before["steps"], after["steps"]) == ([1, 2, 3], [1, 2, 3, 4, 5, 6])
    assert after["values"][:3] == before["values"]
    # The command trains in float32. The three steps move a typical weight by 2e-3.
    torch.testing.assert_close(programs.last_weights("kitti-run"), expected, rtol=1e-5, atol=1e-5)
