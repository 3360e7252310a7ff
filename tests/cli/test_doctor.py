"""`dpengine doctor` reports what it finds, and fails when training is wrong."""

import re

import pytest
import torch

from dpengine.cli.main import main
from dpengine.doctor import exactness, scaling
from dpengine.parallel.device import group
from dpengine.training.graphs import verification
from tests.launching import python

QUICK = ["doctor", "--batch-size", "1", "--seconds", "0"]


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(exactness, "_WIDTH", 8)
    monkeypatch.setattr(scaling, "rows", lambda *_: [])


def results(output):
    return dict(re.findall(r"\| ([\w ]+) \| (ok|FAILED|not run)\b", output))


def test_the_report_on_cpu_replicas(capsys):
    assert main([*QUICK, "--devices", "cpu,cpu"]) == 0
    output = capsys.readouterr().out
    assert list(results(output).values()) == ["ok", "not run", "not run", "ok"]
    assert re.search(r"\| 2 \| \d+ \(\d+\.\d\d\) \| not run \|", output)


def test_a_wrong_sum_fails_it(small, monkeypatch, capsys):
    monkeypatch.setattr(group.DeviceGroup, "reduce", lambda *_: None)
    assert main([*QUICK, "--devices", "cpu,cpu"]) == 1
    assert "| Eager | FAILED: the weights differ by" in capsys.readouterr().out


@pytest.mark.parametrize("flags", ["--seconds nan", "--batch-size 0", "--devices 99"])
def test_bad_flags_are_refused(capsys, flags):
    assert main(["doctor", *flags.split()]) == 1
    assert capsys.readouterr().err.startswith("dpengine: error:")


@pytest.mark.pretend
@pytest.mark.timeout(280)
def test_the_report_on_gpus():
    output, status = python("-m", "dpengine", *QUICK)
    assert status == 0, output
    assert list(results(output).values()) == ["ok"] * 4
    assert "NCCL works among cuda:0, cuda:1, cuda:2, cuda:3." in output
    assert output.count(" direct |") == 12
    assert re.findall(r"\| (\d) \| \d+ \(.*\) \| \d+ \(", output) == ["1", "2", "4"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("check", "verdict", "text"),
    [("first_mismatch", "gradient", "A replay"), ("is_finite", False, "the step ran eagerly")],
)
def test_a_fallback_fails_it(small, monkeypatch, capsys, check, verdict, text):
    monkeypatch.setattr(verification, check, lambda *_: verdict)
    assert main([*QUICK, "--devices", f"0,{torch.cuda.device_count() - 1}"]) == 1
    assert f"| Graphed | FAILED: {text}" in capsys.readouterr().out
