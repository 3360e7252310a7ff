"""The hook protocol and the built-in hooks."""

import io
import re
import sys
from contextlib import contextmanager

import pytest
import torch
from torch.nn import functional as F

import dpengine as dp
from dpengine.training import trigger
from dpengine.training.hook_list import EVENTS
from tests.oracle import engine_for, labelled, mlp


def run(run_dir, *hooks, **options):
    options = {"run_dir": run_dir, "hooks": hooks, "default_hooks": True} | options
    return engine_for(mlp().double(), loss=F.cross_entropy, **options)


def hook(**methods):
    return type("Hook", (), {name: staticmethod(method) for name, method in methods.items()})()


def reader_of(run_dir):
    # Imported here because `make gpu-check` collects this file on machines without TensorBoard.
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(run_dir), {"histograms": 0}).Reload()


def curves(run_dir):
    reader = reader_of(run_dir)
    return {tag: reader.Scalars(tag) for tag in reader.Tags()["scalars"]}


def test_the_order_of_events():
    seen = []
    methods = {e: lambda state, e=e: seen.append(f"{e[3:]} {state.step}") for e in EVENTS}
    run(False, hook(**methods)).fit(labelled()[:3], labelled())
    assert ", ".join(seen) == (
        "fit_start 0, epoch_start 0, step_start 0, gradients 0, step_end 1, step_start 1, "
        "gradients 1, step_end 2, epoch_end 2, evaluation 2, fit_end 2"
    )


def test_a_hook_can_stop_the_run_which_is_then_validated_and_saved(tmp_path):
    engine = run(tmp_path, hook(on_step_end=lambda state: state.step == 2 and state.stop()))
    assert engine.fit(labelled(), labelled(), epochs=5).steps("val/loss") == [2]
    assert torch.load(tmp_path / "checkpoints/last.pt")["step"] == 2


def test_tensorboards_own_reader_finds_the_history(tmp_path):
    def step(model, batch):
        loss = dp.counted(F.cross_entropy, model(batch[0]), batch[1])
        return {"loss": loss, "samples": dp.Sum(len(batch[1]))}

    extra = hook(on_fit_end=lambda state: state.log("mine", torch.tensor(2.5)))
    options = {"run_dir": tmp_path, "default_hooks": True, "hooks": [extra]}
    engine = engine_for(mlp().double(), step=step, **options)
    engine.fit(labelled(), labelled())
    history = engine.fit(labelled(), labelled())
    found = curves(tmp_path)
    reported = {"train/loss", "train/samples", "val/loss", "val/samples", "mine"}
    assert set(history) == reported | {"vitals/lr", "vitals/grad_norm"}
    assert [point.value for point in found["train/samples"]] == [14, 8, 7, 9] * 2
    assert [point.step for point in found["val/loss"]] == [4, 8]
    for tag in history:
        points = found[tag]
        assert [point.step for point in points] == history.steps(tag)
        assert [point.value for point in points] == pytest.approx(history[tag])


def test_a_failure_loses_no_scalar_and_resuming_repeats_none(tmp_path):
    failing = hook(on_step_end=lambda state: 1 / (state.step - 6))
    with pytest.raises(ZeroDivisionError):
        run(tmp_path, failing).fit(labelled(), epochs=3)
    assert [point.step for point in curves(tmp_path)["train/loss"]] == [1, 2, 3, 4, 5, 6]
    run(tmp_path).fit(labelled(), epochs=3, resume=True)
    assert [point.step for point in curves(tmp_path)["train/loss"]] == list(range(1, 13))


@pytest.mark.parametrize(
    ("every", "steps"), [("3 steps", [3, 6, 9, 12]), ("2 epochs", [8, 12]), ("5 min", [5, 10, 12])]
)
def test_validation_intervals(monkeypatch, every, steps):
    now = [0]
    monkeypatch.setattr(trigger, "time", hook(monotonic=lambda: now[-1]))
    a_minute_a_step = hook(on_step_start=lambda state: now.append(now[-1] + 60))
    engine = run(False, a_minute_a_step, dp.hooks.Validation(every))
    assert engine.fit(labelled(), labelled(), epochs=3).steps("val/loss") == steps


@pytest.mark.parametrize(("options", "best"), [({}, 12), ({"highest": "val/loss"}, 8)])
def test_best_and_last_checkpoints(tmp_path, options, best):
    scores, weights = iter([float("nan"), 5.0, 1.0, 3.0]), {}
    validation = dp.hooks.Validation(step=lambda model, batch: next(scores))
    keep = hook(on_evaluation=lambda s: weights.update({s.step: s.model[0].weight.clone()}))
    engine = run(tmp_path, dp.hooks.Checkpoint(**options), validation, keep)
    engine.fit(labelled(), labelled()[:1], epochs=3)
    # A new engine knows the best score from the checkpoint.
    engine = run(tmp_path, dp.hooks.Checkpoint(**options), validation, keep)
    engine.fit(labelled(), labelled()[:1], epochs=4, resume=True)
    for name, step in [("best", best), ("last", 16)]:
        engine.load(name)
        assert torch.equal(engine.model[0].weight, weights[step])
    saved = torch.load(tmp_path / "checkpoints/best.pt", weights_only=True)
    assert list(saved["model"]) == list(mlp().state_dict())


def test_watching_a_missing_score_names_the_others_and_saves_first(tmp_path):
    with pytest.raises(dp.UsageError, match=r"'miou'.*It reports loss"):
        run(tmp_path, dp.hooks.Checkpoint(highest="miou")).fit(labelled(), labelled())
    assert (tmp_path / "checkpoints/last.pt").exists()


def test_a_given_hook_replaces_the_default_and_no_folder_means_no_files(tmp_path):
    history = run(False, dp.hooks.Validation("3 steps")).fit(labelled(), labelled(), steps=6)
    assert history.steps("val/loss") == [3, 6]
    assert not list(tmp_path.iterdir())


def test_progress_prints_plain_lines_off_a_terminal(capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)  # another test may import it
    run(False).fit(labelled(), labelled())
    printed = capsys.readouterr()
    assert not printed.out
    assert "\r" not in printed.err
    assert re.search(r"^step 4/4, loss [\d.]+, [\d.]+ steps/s, 00:00 left$", printed.err, re.M)
    assert "Validation at step 4: loss" in printed.err


def test_progress_draws_a_bar_on_a_terminal(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    run(False).fit(labelled())
    assert re.search(r"\repoch 1: 100%.* 4/4 \[.*<.*step.*loss \d", terminal.getvalue())


def test_a_users_hook_can_do_what_the_built_in_ones_do():
    seen = []

    @contextmanager
    def around():
        seen.append("evaluating")
        yield

    class Own:
        def on_fit_start(self, state):
            state.once_started.append(lambda state: seen.append(("started", state.step)))
            state.while_evaluating.append(around)
            state.when_saved.append(lambda saved: seen.append(("saved", saved.step)))

        def on_step_end(self, state):
            if state.step == 1:
                assert state.validate()
                assert state.snapshot()["identity"] == state.run_id
                assert (state.timings().batches, state.world.size) == (2, 1)

    options = {"hooks": [Own()], "default_hooks": True, "run_dir": "run"}
    engine_for(mlp().double(), loss=F.cross_entropy, **options).fit(labelled(), labelled())
    assert (seen[0], seen.count("evaluating"), seen[-1]) == (("started", 0), 2, ("saved", 4))
