"""Loss scaling, schedules, several optimizers, and running out of memory."""

import math
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler

import dpengine as dp
from dpengine.training.optim import precision
from tests.hooks.test_hooks import hook
from tests.oracle import (
    assert_same_weights,
    cross_entropy,
    engine_for,
    groups,
    labelled,
    mlp,
    plain_loop,
    sgd,
    twins,
)


def test_fp16_follows_torchs_grad_scaler(monkeypatch):
    monkeypatch.setattr(precision, "_STEPS_UNTIL_DOUBLED", 3)
    model, reference = (each.float() for each in twins(mlp))
    batches, scales, expected = [(x.float() * 30, y) for x, y in labelled()], [], []
    optimizer = sgd(model)
    schedule = lr_scheduler.ExponentialLR(optimizer, 0.9)
    hooks = [hook(on_step_end=lambda state: scales.append(state.loss_scale))]
    options = {"optimizer": optimizer, "scheduler": schedule, "clip_norm": 1, "hooks": hooks}
    engine_for(model, ["cpu"], loss=F.cross_entropy, precision="fp16", **options).fit(
        batches, epochs=3
    )

    optimizer, scaler = sgd(reference), torch.amp.GradScaler("cpu", growth_interval=3)
    for batch in batches * 3:
        expected.append(scaler.get_scale())
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = cross_entropy(reference, [batch])
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(reference.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.param_groups[0]["lr"] *= 0.9 if scaler.get_scale() >= expected[-1] else 1
    assert scales == expected
    assert {0.5, 1, 2} == {after / before for before, after in pairwise(scales)}
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_a_fixed_scale_is_undone_before_hooks_and_clipping_see_the_gradient(devices):
    model, reference = twins(mlp)
    options = {"precision": dp.Precision("fp32", loss_scale=1024), "batches_per_step": 3}
    engine = engine_for(model, devices(2), loss=F.cross_entropy, **options)
    for each in (model, reference):
        each[0].weight.register_hook(torch.tanh)
    engine.fit(labelled())
    plain_loop(reference, groups(labelled(), 3), cross_entropy)
    assert_same_weights(model, reference)


def test_scaling_saves_small_gradients_and_a_fixed_scale_drops_what_overflows():
    def gradient(scale):
        model = nn.Linear(1, 1)
        options = {
            "step": lambda m, x: m(x).float().sum() * 1e-9,
            "precision": dp.Precision("fp16", scale),
        }
        engine_for(model, **options).fit([torch.ones(1, 1)] * 2)
        return model.bias.grad.item()

    assert gradient(1) == 0
    assert gradient(2**20) == pytest.approx(1e-9, rel=1e-3)
    with pytest.warns(RuntimeWarning, match="not finite"):
        gradient(1e20)


def test_the_dynamic_scale_is_resumed():
    def engine():
        options = {"precision": "fp16", "run_dir": "run", "default_hooks": True}
        spy = hook(on_step_end=lambda state: scales.append(state.loss_scale))
        return engine_for(mlp(), step=lambda m, x: m(x).sum(), hooks=[spy], **options)

    scales, batches = [], [torch.full((9, 5), 50.0)] * 4
    engine().fit(batches)
    engine().fit(batches, resume=True)
    assert scales == [2**16, 2**15, 2**14, 2**13]


def rates(**options):
    seen = []
    spy = hook(on_step_start=lambda state: seen.append(state.optimizers[0].param_groups[0]["lr"]))
    options["hooks"] = [spy, *options.get("hooks", [])]
    model = options.pop("model", None) or mlp().double()
    engine_for(model, loss=F.cross_entropy, **options).fit(labelled(), labelled()[:1], epochs=3)
    return seen


@pytest.mark.parametrize(
    ("decay", "shape"),
    [
        ("polynomial", lambda t: (1 - t) ** 0.9),
        ("cosine", lambda t: (1 + math.cos(math.pi * t)) / 2),
        ("exponential", lambda t: 0.01**t),
    ],
)
@pytest.mark.parametrize(("warmup", "rising"), [(0, 0), (3, 3), (0.25, 3), (20, 20)])
def test_warmup_and_decay(decay, shape, warmup, rising):
    expected = [
        0.1 * ((n + 1) / (rising + 1) if n < rising else shape((n - rising) / (12 - rising)))
        for n in range(12)
    ]
    assert rates(scheduler=dp.warmup_and_decay(decay, warmup)) == pytest.approx(expected)


@pytest.mark.parametrize("watching", [False, True])
def test_schedulers_that_count_epochs_or_watch_a_score(watching):
    model, scores = mlp().double(), iter([1.0, 2.0, 3.0])
    optimizer = sgd(model)
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    schedule = dp.hooks.Schedule(plateau if watching else lr_scheduler.StepLR(optimizer, 2, 0.5))
    hooks = [schedule, dp.hooks.Validation(step=lambda model, batch: next(scores))]
    assert rates(model=model, optimizer=optimizer, hooks=hooks) == [0.1] * 8 + [0.05] * 4


def test_several_optimizers_with_groups_and_schedulers():
    def optimization(model):
        body = torch.optim.SGD(
            [{"params": model[0].weight}, {"params": model[0].bias, "lr": 1}], 0.1
        )
        head = torch.optim.Adam(model[2].parameters(), 0.01)
        return [body, head], [lr_scheduler.StepLR(body, 1, 0.5), lr_scheduler.LinearLR(head)]

    model, reference = twins(mlp)
    optimizers, schedulers = optimization(model)
    engine_for(model, loss=F.cross_entropy, optimizer=optimizers, scheduler=schedulers).fit(
        labelled()
    )
    optimizers, schedulers = optimization(reference)
    for batches in groups(labelled(), 2):
        reference.zero_grad()
        cross_entropy(reference, batches).backward()
        for each in optimizers + schedulers:
            each.step()
    assert_same_weights(model, reference)


def within(rows, counted=True):
    def step(model, batch):
        loss = cross_entropy(model, [batch])
        if len(batch[0]) > rows:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return dp.Mean(loss, len(batch[0])) if counted else loss

    return step


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("counted", [False, True])
def test_out_of_memory_is_retried_in_pieces_with_the_same_gradient(devices, split, counted, capsys):
    model, reference = twins(mlp)
    options = {"split": split, "batches_per_step": 3}
    engine_for(model, devices(2), step=within(2, counted), **options).fit(labelled())
    engine_for(reference, step=within(99, counted), **options).fit(labelled())
    assert_same_weights(model, reference)
    assert "in 4 pieces" in capsys.readouterr().err


@pytest.mark.parametrize("batches", [labelled(), [(*each, torch.ones(99)) for each in labelled()]])
def test_out_of_memory_says_what_to_lower_when_pieces_do_not_help(batches):
    engine = engine_for(mlp().double(), step=lambda model, batch: within(0)(model, batch[:2]))
    with pytest.raises(torch.OutOfMemoryError, match="Lower the loader's batch size"):
        engine.fit(batches)


def test_a_step_that_is_not_finite_can_raise_and_be_replayed():
    batches = labelled()
    batches[3][0][0] = torch.nan
    hooks = [dp.hooks.Faults("raise")]
    engine = engine_for(mlp().double(), loss=F.cross_entropy, hooks=hooks, run_dir="run")
    with pytest.raises(FloatingPointError, match=r"Step 2 .* replica 1 .*faults/step-00000002.pt"):
        engine.fit(batches)
    saved, model = torch.load(Path("run/faults/step-00000002.pt")), mlp().double()
    model.load_state_dict(saved["model"])
    assert [cross_entropy(model, [each]).isnan() for each in saved["batches"]] == [False, True]
