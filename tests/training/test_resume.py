"""A run that is stopped and resumed ends like the unbroken one."""

import json
import os
import random
import signal
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from tests import resumable
from tests.hooks.test_hooks import curves, hook
from tests.resumable import SignalAt, engine, fit, shuffled

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def ending(run_dir):
    """All of the last checkpoint that is a number: weights, averages, optimizers and history."""
    contents = torch.load(Path(run_dir, "checkpoints/last.pt"), weights_only=True)
    parts = [contents["model"], contents["hooks"]["WeightAverage.0"], contents["history"]]
    optimizers = contents["optimization"]["optimizers"]
    rates = [each["param_groups"][0]["lr"] for each in optimizers]
    return *parts, [each["state"] for each in optimizers], rates, contents["step"]


def assert_same_ending(run_dir, unbroken):
    torch.testing.assert_close(ending(run_dir), ending(unbroken), rtol=0, atol=0)


@pytest.mark.timeout(240)
@pytest.mark.parametrize(
    ("mode", "runs"),
    [("cpu", 15), *(pytest.param(x, 4, marks=pytest.mark.pretend) for x in ("eager", "graphed"))],
)
def test_stopped_at_every_step_or_killed_and_resumed_in_a_new_process(mode, runs):
    command = [sys.executable, resumable.__file__, mode]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "Traceback" not in result.stderr, result.stderr.partition("Traceback")[2][:3000]
    statuses = json.loads(result.stdout)
    assert len(statuses) == runs
    assert "runs eagerly" not in result.stderr
    for name, (*stops, last) in statuses.items():
        assert (set(stops) <= {-9 if "killed" in name else 143}, last) == (True, 0), name
        assert_same_ending(name, "workers" if "workers" in name else "unbroken")
        steps = [point.step for point in curves(name)["train/loss"]]
        assert steps == list(range(1, resumable.STEPS + 1)), name


def stop_and_resume(make_loader, step, **options):
    with pytest.raises(SystemExit):
        fit(engine("broken", SignalAt(step)), make_loader())
    fit(resumed := engine("broken", **options), make_loader())
    return resumed


def fixed_data():
    return TensorDataset(torch.arange(95.0).view(19, 5).sin(), torch.arange(19) % 3)


def stateful():
    from torchdata.stateful_dataloader import StatefulDataLoader

    torch.manual_seed(2)
    return StatefulDataLoader(resumable.Augmented(), batch_size=4, shuffle=True)


class Cursor:
    """Goes on from where it was, and can't be replayed."""

    def __init__(self):
        self.taken = 0

    def __iter__(self):
        while self.taken % 6 < 5:
            self.taken += 1
            yield fixed_data()[self.taken % 13 : self.taken % 13 + 4]
        self.taken += 1

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.taken = state["taken"]

    def __len__(self):
        return 5


LOADERS = {
    "own generator": lambda: shuffled(generator=torch.Generator().manual_seed(3)),
    "torchdata": stateful,
    "own state": Cursor,
    "persistent": lambda: DataLoader(fixed_data(), 4, True, num_workers=1, persistent_workers=True),
}


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("step", [1, 3, 5])
def test_other_loaders(name, step):
    unbroken, *legs = loaders = [LOADERS[name]() for _ in range(3)]
    fit(engine("unbroken"), unbroken)
    warns = pytest.warns(RuntimeWarning, match="only if they augment")
    with warns if name == "persistent" else nullcontext():
        stop_and_resume(legs.pop, step)
    for loader in loaders:  # left to the garbage collector, persistent workers take seconds to end
        loader._iterator = None
    assert_same_ending("broken", "unbroken")


def test_a_save_at_the_start_of_a_step_resumes_exactly():
    saver = hook(on_step_start=lambda state: state.step == 4 and state.save("midway.pt"))
    fit(engine("unbroken", saver))
    engine("second").fit(shuffled(), shuffled(), epochs=3, resume="midway.pt")
    assert_same_ending("second", "unbroken")


def test_loaders_that_share_a_generator():
    def run(run_dir, *hooks):
        generator = torch.Generator().manual_seed(3)
        loaders = [shuffled(generator=generator) for _ in range(2)]
        engine(run_dir, *hooks).fit(*loaders, epochs=3, resume=True)

    run("unbroken")
    with pytest.raises(SystemExit):
        run("broken", SignalAt(5))
    run("broken")
    assert_same_ending("broken", "unbroken")


def test_a_run_that_is_stopped_at_its_last_step_still_gets_its_validation():
    engine("unbroken").fit(shuffled(), shuffled(), steps=5)
    with pytest.raises(SystemExit):
        engine("broken", SignalAt(5)).fit(shuffled(), shuffled(), steps=5)
    for _ in range(2):
        engine("broken").fit(shuffled(), shuffled(), steps=5, resume=True)
        assert_same_ending("broken", "unbroken")


def test_a_loader_with_hidden_state_is_noticed():
    class Hidden:
        def __iter__(self):
            random.shuffle(items)
            return iter(items)

        def __len__(self):
            return len(items)

    items = [fixed_data()[n : n + 4] for n in range(9)]
    with pytest.warns(RuntimeWarning, match="other batches than it did"):
        stop_and_resume(Hidden, 2)


def test_an_iterator_is_said_to_be_inexact():
    engine("run", scheduler=None).fit(iter(shuffled()), steps=1)
    with pytest.warns(RuntimeWarning, match="is an iterator"):
        engine("run", scheduler=None).fit(iter(shuffled()), steps=2, resume=True)


def test_on_more_devices_it_agrees_to_rounding():
    fit(unbroken := engine("unbroken"))
    resumed = stop_and_resume(shuffled, 4, devices=["cpu"] * 3)
    torch.testing.assert_close(resumed.model[3].state_dict(), unbroken.model[3].state_dict())


def test_a_signal_to_the_loaders_workers_too():
    class SignalAll:
        def on_step_start(self, state):
            if state.step == 3:
                os.kill(os.getpid(), signal.SIGTERM)
                for worker in torch.multiprocessing.active_children():
                    worker.kill()
                    worker.join()

    fit(engine("unbroken"), shuffled(num_workers=1))
    with pytest.raises(SystemExit):
        fit(engine("broken", SignalAll()), shuffled(num_workers=1))
    fit(engine("broken"), shuffled(num_workers=1))
    assert_same_ending("broken", "unbroken")
