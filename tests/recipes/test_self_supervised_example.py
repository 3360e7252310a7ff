"""The example of training with a queue learns, and says what is wrong with bad data."""

import numpy as np
import pytest

from examples import self_supervised

pytestmark = pytest.mark.timeout(120)


def run(flags):
    self_supervised.main(self_supervised.parser.parse_args(["--devices=cpu,cpu", *flags.split()]))


def test_the_features_improve(capsys):
    run("--epochs 8")
    lines = capsys.readouterr().out.splitlines()[-3:]
    _, untrained, trained = (float(line.split()[1]) for line in lines)
    assert trained > untrained + 0.03


@pytest.mark.parametrize(
    ("inputs", "message"),
    [(np.ones((9, 16)), "grey pictures"), (np.full((9, 4, 4), np.nan), "without NaN")],
)
def test_bad_data_is_refused(inputs, message):
    np.savez("data.npz", inputs=inputs, labels=np.arange(9) % 2)
    with pytest.raises(SystemExit, match=message):
        run("--data data.npz")


def test_other_pictures(capsys):
    np.savez("data.npz", inputs=np.arange(540).reshape(18, 5, 6) % 7, labels=list("ab" * 9))
    run("--data data.npz --epochs 1 --queue 4")
    assert "Trained: " in capsys.readouterr().out
