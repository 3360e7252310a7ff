"""Whatever goes wrong in a run, nothing is lost, and a resume gives the unbroken run's weights."""

import io
import json
import random
import resource
import shutil
import signal
import sys
import threading
import warnings
from collections import Counter
from contextlib import suppress
from itertools import count
from pathlib import Path
from types import SimpleNamespace as Hook

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR
from torch.utils.data import DataLoader, Dataset

import dpengine as dp
from dpengine.hooks import Checkpoint, Mirror, Record, TensorBoard, Validation, WeightAverage
from dpengine.training import trigger
from dpengine.training.checkpoint import checkpoint_file
from dpengine.training.hook_list import EVENTS
from tests.oracle import engine_for, labelled, mlp, twins
from tests.training.test_checkpoints import files_limited_to, flip_a_bit, steps_in


class Trap:
    """Counts the visits to each point of a run, and fails at one of them."""

    def __init__(self, point=None, visit=None):
        self.target, self.visits = (point, visit), Counter()

    def __call__(self, point):
        self.visits[point] += 1
        if (point, self.visits[point]) == self.target:
            raise OSError(28, "planted")


class Noisy(Dataset):
    def __init__(self, visit=lambda point: None, size=8):
        self.visit, (self.samples,) = visit, labelled([size])

    def __len__(self):
        return len(self.samples[0])

    def __getitem__(self, index):
        self.visit("loader")
        return self.samples[0][index] + torch.randn(5), self.samples[1][index]


def trapped_run(trap, folder, monkeypatch, places):
    """Two epochs of two steps. Returns the weights, their average, and the history."""

    def step(model, batch):
        trap("step" if model.training else "validation")
        return dp.counted(F.cross_entropy, model(batch[0]), batch[1])

    def schedule(optimizer, total_steps):
        return LambdaLR(optimizer, lambda number: trap("scheduler") or 0.5**number)

    class Stream(io.StringIO):
        def write(self, text):
            trap("print")

    def replace(path, target, replace=Path.replace):
        trap(f"write {Path(target).suffix}")
        return replace(path, target)

    model, _ = twins(lambda: nn.Sequential(nn.BatchNorm1d(5), nn.Dropout(), mlp()))
    early = Hook(**{event: lambda state, event=event: trap(event) for event in EVENTS})
    hooks = [early, average := WeightAverage(0.5), Checkpoint("3 steps")]
    options = {"run_dir": folder, "hooks": hooks, "default_hooks": True, "scheduler": schedule}
    engine = engine_for(model, places, step=step, sync_bn=True, seed=0, **options)
    with monkeypatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr(sys, "stderr", Stream())
        patch.setattr(Path, "replace", replace)
        loader = DataLoader(Noisy(trap), 2, shuffle=True)
        history = engine.fit(loader, labelled([3]), epochs=2, resume=True)
    return model.state_dict(), average.state_dict(), dict(history)


POINTS = [*EVENTS, "loader", "step", "validation", "scheduler", "print", "write .pt", "write .json"]


@pytest.mark.parametrize("point", POINTS)
def test_one_fault_at_each_point_of_a_run(devices, point, monkeypatch):
    expected = trapped_run(survey := Trap(), "unbroken", monkeypatch, devices(2))
    visits = range(1, survey.visits[point] + 1)
    assert visits
    # Every write and print, and a seeded choice among the visits to any other point.
    is_output = point.startswith(("write", "print"))
    if not is_output or devices(1)[0].type != "cpu":
        visits = random.Random(point).sample(visits, min(2, len(visits)))
    for visit in visits:
        trap, folder = Trap(point, visit), f"broken-{visit}"
        try:
            trapped_run(trap, folder, monkeypatch, devices(2))
        except OSError as error:
            assert not is_output
            made = int(error.__notes__[-1].split()[-2]) if trap.visits["step"] else 0
            assert not made or steps_in(f"{folder}/checkpoints")["last.pt"] == made
        else:
            assert is_output
        *weights, history = trapped_run(Trap(), folder, monkeypatch, devices(2))
        torch.testing.assert_close(weights, list(expected[:2]), rtol=0, atol=0, check_device=False)
        assert history == expected[2]


def engine(run_dir="run", *hooks, make=mlp, **options):
    options = options if "step" in options else {"loss": F.cross_entropy, **options}
    model = twins(make)[0]
    if "lr" in options:
        options["optimizer"] = torch.optim.SGD(model.parameters(), options.pop("lr"))
    return engine_for(model, run_dir=run_dir, hooks=hooks, default_hooks=True, **options)


def at_step(number, action):
    return Hook(on_step_end=lambda state: state.step == number and action(state))


def test_weights_that_are_not_sound_are_not_saved(capsys):
    def spoil(state):
        state.model[0].weight.data.fill_(torch.nan)
        raise KeyError

    with pytest.raises(KeyError):
        engine("nan", Checkpoint("1 step", keep=1), at_step(3, spoil)).fit(labelled())
    torn = engine("torn", Checkpoint("2 steps"), at_step(3, lambda state: break_optimizer(state)))

    def break_optimizer(state):
        state.optimizers[0].register_step_post_hook(lambda *_: 1 / 0)

    with pytest.raises(ZeroDivisionError):
        torn.fit(labelled())
    assert [steps_in(f"{name}/checkpoints")["last.pt"] for name in ("nan", "torn")] == [2, 2]
    assert capsys.readouterr().err.count("Step 3 was not saved") == 2


@pytest.mark.parametrize("lose", [io.StringIO.close, None])
def test_a_run_outlives_its_terminal(lose, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", screen)
    hook = at_step(1, lambda _: lose(screen) if lose else monkeypatch.setattr(sys, "stderr", None))
    engine("run", hook).fit(labelled(), labelled())
    assert steps_in()["last.pt"] == 4


def test_the_event_file_is_whole_after_a_write_that_was_cut_short():
    def fill(state):
        size = next(Path("run").glob("events.*")).stat().st_size
        state.cleanup.enter_context(files_limited_to(size + 9))

    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    empty = at_step(2, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, usual))
    hooks = [Record({"seed": 2**70}), TensorBoard(hyperparameters=True), at_step(1, fill), empty]
    with pytest.warns(RuntimeWarning, match="tried again"):
        engine("run", *hooks).fit(labelled())
    assert [x.step for x in EventAccumulator("run").Reload().Scalars("train/loss")] == [1, 3, 4]


class Stateful:
    def __init__(self, value, late=None):
        self.value, self.late, self.steps = value, late, 0

    def on_step_end(self, state):
        self.value, self.steps = self.late, self.steps + 1

    def state_dict(self):
        return {"value": self.value}


@pytest.mark.filterwarnings("ignore:Stateful has state_dict but no load_state_dict")
@pytest.mark.parametrize("value", [np.ones(2), lambda: 0, threading.Lock()], ids=type)
def test_state_that_cannot_be_saved(value):
    with pytest.raises(dp.UsageError, match="Keep state dicts to"):
        engine("early", hook := Stateful(value)).fit(labelled())
    assert hook.steps == 0
    with pytest.raises(dp.UsageError, match="Keep state dicts to"):
        engine("run", Stateful(None, late=value)).fit(labelled())
    assert steps_in()["last.pt"] == 4


def test_state_that_cannot_be_loaded_is_named_before_the_first_step():
    with pytest.raises(RuntimeWarning, match="no load_state_dict"):
        engine("run", hook := Stateful(None)).fit(labelled())
    assert hook.steps == 0


def test_changed_settings_are_reported_and_the_configuration_is_true():
    def build(lr, gamma, seed):
        optimizer = torch.optim.SGD((model := twins(mlp)[0]).parameters(), lr)
        options = {"optimizer": optimizer, "scheduler": ExponentialLR(optimizer, gamma)}
        options |= {"run_dir": "run", "default_hooks": True, "seed": seed}
        return engine_for(model, loss=F.cross_entropy, **options)

    build(0.1, 0.5, 1).fit(labelled())
    build(0.1, 0.5, 1).fit(labelled(), epochs=2, resume=True)
    with pytest.warns(RuntimeWarning) as caught:
        build(0.3, 0.9, 2).fit(labelled(), epochs=3, resume=True)
    said = " ".join(str(each.message) for each in caught)
    assert all(x in said for x in ("is 0.1, not 0.3", "is 0.5, not 0.9", "seed, 1, and not with 2"))
    config = json.loads(Path("run/config.json").read_text())
    assert (config["optimizers"][0]["lr"], config["seed"]) == (0.1, 1)


@pytest.mark.parametrize("in_a_hook", [False, True])
def test_a_rate_that_is_set_after_loading_is_used_and_recorded(in_a_hook):
    def lower(_=None):
        optimizer.param_groups[0]["lr"] = 0.001

    engine(lr=0.1).fit(labelled())
    optimizer = torch.optim.SGD((model := twins(mlp)[0]).parameters(), 0.1)
    options = {
        "run_dir": "run",
        "default_hooks": True,
        "hooks": [Hook(on_fit_start=lower)] * in_a_hook,
    }
    (trainer := engine_for(model, loss=F.cross_entropy, optimizer=optimizer, **options)).load(
        "last"
    )
    if not in_a_hook:
        lower()
    trainer.fit(labelled())
    assert optimizer.param_groups[0]["lr"] == 0.001
    engine(lr=0.1).fit(labelled(), epochs=3, resume=True)
    assert json.loads(Path("run/config.json").read_text())["optimizers"][0]["lr"] == 0.001


def test_lazy_layers_and_infinite_masks_are_saved_and_so_is_an_exit():
    def make():
        model = nn.Sequential(nn.LazyLinear(3))
        model.mask = nn.Parameter(torch.tensor([-torch.inf]))
        return model

    with pytest.raises(SystemExit):
        engine("run", at_step(3, lambda _: sys.exit()), make=make, lr=0.1).fit(labelled())
    assert steps_in()["last.pt"] == 3


def test_a_scheduler_function_starts_from_a_changed_rate():
    def halving(optimizer, total_steps):
        return ExponentialLR(optimizer, 0.5)

    rates = []
    hook = Hook(on_step_start=lambda state: rates.append(state.optimizers[0].param_groups[0]["lr"]))
    engine("run", Checkpoint("2 steps"), lr=1.0, scheduler=halving).fit(labelled())
    second = engine("run", hook, lr=8.0, scheduler=halving)
    second.fit(labelled(), epochs=1, resume="run/checkpoints/step-00000002.pt")
    assert rates == [2, 1]


def test_a_scheduler_that_failed_makes_up_its_step():
    def rates(folder, trap):
        optimizer = torch.optim.SGD((model := twins(mlp)[0]).parameters(), 1.0)
        scheduler = LambdaLR(optimizer, lambda number: trap("scheduler") or 0.5**number)
        hook = Hook(on_step_start=lambda _: seen.append(optimizer.param_groups[0]["lr"]))
        options = {"optimizer": optimizer, "scheduler": scheduler, "hooks": [hook, Checkpoint()]}
        engine_for(model, loss=F.cross_entropy, run_dir=folder, **options).fit(
            labelled(), epochs=1, resume=True
        )

    seen = []
    with pytest.raises(OSError, match="planted"):
        rates("run", Trap("scheduler", 3))
    rates("run", Trap())
    assert seen == [1, 0.5, 0.25, 0.125]


def test_a_scheduler_inside_another_goes_on_with_the_real_optimizer():
    class Delayed(LambdaLR):
        def step(self):
            self.inner.step() if self.last_epoch > 0 else super().step()

    def final_rate(*limits):
        for steps in limits:
            optimizer = torch.optim.SGD((model := twins(mlp)[0]).parameters(), 1.0)
            outer = Delayed(optimizer, lambda _: 1)
            outer.inner = ExponentialLR(optimizer, 0.5)
            options = {"optimizer": optimizer, "scheduler": outer, "hooks": [Checkpoint()]}
            trainer = engine_for(model, loss=F.cross_entropy, run_dir=str(limits), **options)
            trainer.fit(labelled(), steps=steps, resume=True)
        return optimizer.param_groups[0]["lr"]

    assert final_rate(3, 5) == final_rate(5) == 0.5**4


GENERATORS = {
    "torch": (lambda: torch.Generator().manual_seed(1), lambda x: torch.rand((), generator=x)),
    "python": (lambda: random.Random(1), random.Random.random),
    "numpy": (lambda: np.random.default_rng(1), lambda x: x.random()),
    "legacy": (lambda: np.random.RandomState(1), lambda x: x.rand()),
}


@pytest.mark.parametrize("kind", GENERATORS)
@pytest.mark.parametrize("in_the_model", [False, True])
def test_a_generator_of_the_users_is_resumed_even_after_a_failed_step(kind, in_the_model):
    def weights(folder, fails_at=None):
        (make, draw), calls = GENERATORS[kind], count()
        holder = None if in_the_model else Hook(generator=make())

        def step(model, batch):
            loss = F.cross_entropy(model(batch[0]), batch[1]) * draw((holder or model).generator)
            return loss if next(calls) != fails_at else 1 / 0

        trainer = engine(folder, step=step)
        trainer.model.generator = make() if in_the_model else None
        with suppress(ZeroDivisionError):
            trainer.fit(labelled(), epochs=1, resume=True)
        return trainer.model.state_dict()

    weights("broken", fails_at=5)
    torch.testing.assert_close(weights("broken"), weights("unbroken"), rtol=0, atol=0)


def test_state_that_a_checkpoint_lacks_is_named_at_a_resume():
    def step(model, batch):
        model.calls += 1
        model.late, model.replaced = float(model.calls > 2), model.replaced + 1
        model.unsaved.add_(1), model.saved.add_(1)
        return F.cross_entropy(model(batch[0]), batch[1])

    def make():
        model = mlp()
        model.calls, model.temperature, model.late, model.replaced = 0, 1.0, 0.0, torch.zeros(())
        nn.utils.spectral_norm(model[0])
        model.register_buffer("unsaved", torch.zeros(()), persistent=False)
        model.register_buffer("saved", torch.zeros(()))
        return model

    cool = Hook(on_step_start=lambda state: setattr(state.model, "temperature", state.step))
    engine("run", cool, make=make, step=step).fit(labelled([2] * 6))
    with pytest.warns(RuntimeWarning, match="had changed calls, late, replaced, unsaved, which"):
        engine("run", cool, make=make, step=step).fit(labelled([2] * 6), epochs=2, resume=True)


class OwnRandom(Noisy):
    def __init__(self, *args):
        super().__init__(*args)
        self.generator = torch.Generator()

    def __getitem__(self, index):
        x, label = super().__getitem__(index)
        return x * torch.rand((), generator=self.generator), label


SHARED = random.Random()


class SharedRandom(Noisy):
    def __init__(self, *args):
        super().__init__(*args)
        SHARED.seed(0)

    def __getitem__(self, index):
        x, label = super().__getitem__(index)
        return x * SHARED.random(), label


@pytest.mark.parametrize(("kind", "loads"), [(Noisy, 2 + 4), (OwnRandom, 24), (SharedRandom, 24)])
def test_used_samples_are_loaded_again_only_if_the_run_needs_it(kind, loads):
    def weights(folder, steps, trap):
        loader = DataLoader(kind(trap, 30), 2, shuffle=True)
        (trainer := engine(folder)).fit(loader, steps=steps, resume=True)
        return trainer.model.state_dict()

    weights("broken", 5, Trap())
    actual = weights("broken", 6, trap := Trap())
    torch.testing.assert_close(actual, weights("unbroken", 6, Trap()), rtol=0, atol=0)
    assert trap.visits["loader"] == loads


@pytest.mark.parametrize("error", [None, EOFError])
def test_a_signal_ends_the_passing_over_of_used_batches(error):
    class Stream:
        def __iter__(self):
            for batch in labelled([2] * 20):
                loaded.append(batch)
                if len(loaded) == 10 + 3:
                    signal.raise_signal(signal.SIGTERM)
                    if error:  # as when the loader's workers got it too
                        raise error
                yield batch

    loaded = []
    engine().fit(Stream(), steps=5)
    with pytest.raises(SystemExit):
        engine().fit(Stream(), steps=8, resume=True)
    assert len(loaded) == 13
    assert engine().fit(Stream(), steps=8, resume=True) == engine(False).fit(Stream(), steps=8)


def mirrored(folder, *scores, hooks=()):
    remaining = iter(scores)
    validation = Validation("2 steps", lambda model, batch: next(remaining))
    url = Path("mirror").absolute().as_uri()
    return engine(folder, Checkpoint("2 steps", keep=9), validation, Mirror(url), *hooks)


def best_score(folder):
    contents = torch.load(f"{folder}/checkpoints/best.pt")
    return contents["history"]["val/loss"][1][-1].item()


@pytest.mark.parametrize("folder", ["run", "another machine"])
def test_a_rewind_outlasts_a_kill(folder):
    def copy(state):
        for name in (folder, "mirror"):
            shutil.copytree(name, f"killed/{name}")

    mirrored("run", 3, 2, 1).fit(labelled(), labelled([2]), steps=6)
    rewound = mirrored(folder, 5, hooks=[at_step(3, copy)])
    rewound.fit(labelled(), labelled([2]), steps=4, resume="run/checkpoints/step-00000002.pt")
    for name in (folder, "mirror"):
        (trainer := engine(False)).load(f"killed/{name}")
        assert trainer.fit(labelled(), steps=1).steps("train/loss") == [1, 2]
        assert best_score(name) == 1


def test_a_rewind_that_fails_at_its_start_leaves_the_mirror_whole():
    mirrored("run", 3, 2, 1).fit(labelled(), labelled([2]), steps=6)
    failing = mirrored("elsewhere", hooks=[Hook(on_fit_start=lambda _: 1 / 0)])
    with pytest.raises(ZeroDivisionError):
        failing.fit(labelled(), steps=4, resume="run/checkpoints/step-00000002.pt")
    assert torch.load("mirror/checkpoints/last.pt")["step"] == 6


def test_going_back_to_a_superseded_try_at_the_same_step_outlasts_a_crash():
    first = engine("run", Checkpoint("2 steps")).fit(labelled())["train/loss"]
    other = engine("run", clip_norm=0.01)
    other.fit(labelled(), epochs=1, resume="run/checkpoints/step-00000002.pt")
    (path,) = Path("run").glob("*/superseded*/step-00000004.pt")
    with pytest.raises(ZeroDivisionError):
        engine("run", Hook(on_step_start=lambda _: 1 / 0)).fit(labelled(), epochs=2, resume=path)
    assert engine().fit(labelled(), epochs=1, resume=True)["train/loss"] == first


@pytest.mark.filterwarnings("ignore:Damaged")
@pytest.mark.parametrize("where", ["run", "mirror"])
@pytest.mark.parametrize("fault", ["damaged", "missing", "stale"])
def test_the_better_best_is_kept_on_both_sides(where, fault):
    mirrored("run", 3, 1, 2).fit(labelled(), labelled([2]), steps=6)
    path = Path(where, "checkpoints", "best.pt")
    if fault == "stale":  # as a kill between two uploads leaves it
        shutil.copyfile(path.with_name("step-00000002.pt"), path)
    else:
        flip_a_bit(path) if fault == "damaged" else path.unlink()
    mirrored("run", 2.5).fit(labelled(), labelled([2]), steps=8, resume=True)
    assert best_score("run") == best_score("mirror") == 1
    checkpoint_file.read(path, "It")  # which tests the checksums


def test_the_history_is_appended_to_between_ever_rarer_replacements(monkeypatch):
    def look(state):
        lines = Path("run/history.jsonl")
        texts = lines.read_text().splitlines() if lines.exists() else []
        parts = map(json.loads, [Path("run/history.json").read_text(), *texts])
        steps = [part["train/loss"]["steps"] for part in parts]
        assert [step for part in steps for step in part] == list(range(1, state.step + 1))
        sizes.add(len(steps[0]))

    sizes = set()
    monkeypatch.setattr(trigger.Trigger, "after_step", lambda *_: True)
    hooks = [Record(), Hook(on_step_end=look)]
    engine_for(twins(mlp)[0], loss=F.cross_entropy, run_dir="run", hooks=hooks).fit(
        labelled([2] * 80)
    )
    assert sizes == {1, 3, 7, 15, 31}
    assert not Path("run/history.jsonl").exists()
    assert len(json.loads(Path("run/history.json").read_text())["train/loss"]["values"]) == 40


def test_a_second_thread_is_refused_and_a_hook_is_not():
    def meddle(state):
        trainer.evaluate(labelled())
        calls = [trainer.evaluate, trainer.fit, trainer.check, lambda x: list(trainer.predict(x))]
        thread = threading.Thread(target=lambda: errors.extend(map(error_of, calls)))
        thread.start(), thread.join()

    def error_of(call):
        with pytest.raises(dp.UsageError) as caught:
            call(labelled())
        return str(caught.value)

    errors, trainer = [], engine(False, at_step(1, meddle))
    trainer.fit(labelled())
    assert ["Another thread" in error for error in errors] == [True] * 4


@pytest.mark.parametrize("split", [False, True])
def test_a_batch_that_contains_itself(split):
    batch = {"x": torch.ones(2, 5)}
    batch["all"] = (batch,)
    with pytest.raises(dp.UsageError, match="contains itself"):
        engine(False, step=lambda model, batch: 0, split=split).fit([batch])
    with pytest.raises(dp.UsageError, match="contains itself"):
        dp.DataParallel(mlp(), ["cpu", "cpu"])(batch)


def test_a_folder_that_cannot_be_written():
    Path("run/.lock").mkdir(parents=True)  # which stops root too
    with pytest.raises(dp.UsageError, match="can't be written"):
        engine().fit(labelled())
