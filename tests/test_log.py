"""Messages reach the terminal once, and log.txt, however the program has set up `logging`."""

from pathlib import Path

import pytest

from tests.launching import python

PROGRAM = """
import logging.config, torch, dpengine as dp
for number, set_up in enumerate([
    lambda: None,
    lambda: logging.basicConfig(level=logging.DEBUG),
    lambda: logging.basicConfig(level=logging.ERROR, force=True),
    lambda: logging.config.dictConfig({"version": 1}),
]):
    set_up()
    step = lambda model, x: model(x).sum()
    dp.Engine(torch.nn.Linear(1, 1), "cpu", step=step, run_dir=str(number)).fit([torch.ones(1)])
"""


@pytest.mark.timeout(300)
def test_the_root_loggers_settings_change_nothing():
    output, status = python("-c", PROGRAM)
    assert status == 0, output
    assert output.count("Training on cpu") == 4
    logs = [Path(str(number), "log.txt").read_text() for number in range(4)]
    assert [log.count("Training on cpu") for log in logs] == [1] * 4
    assert "Finished at step 1" in logs[3]
    assert "Finished at step 1" not in output
