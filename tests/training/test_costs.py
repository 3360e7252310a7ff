"""What a step costs, counted and not timed; and that no saving changes a result."""

import re
import sys
import threading
from collections import Counter
from functools import partial, wraps
from types import MethodType

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import dpengine as dp
from dpengine.hooks import bottlenecks
from dpengine.parallel.device import flat
from dpengine.parallel.replica import replicas
from dpengine.parallel.threads import interpreter
from tests.oracle import (
    assert_close,
    assert_same_weights,
    cross_entropy,
    engine_for,
    groups,
    labelled,
    mlp,
    plain_loop,
    twins,
)


def deep(layers):
    return nn.Sequential(*(nn.Linear(5, 5) for _ in range(layers)), mlp())


def warmed_up(model, count, **options):
    """An engine whose next steps are routine ones, and a step's batches."""
    engine = engine_for(model.double(), ["cpu"] * count, loss=F.cross_entropy, **options)
    batches = labelled([4] * count)
    engine.fit(batches, steps=4)
    return engine, batches


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("count", [1, 2, 8])
def test_a_routine_step_copies_no_weights_and_reads_each_number_once(count):
    engine, batches = warmed_up(deep(10), count)
    with Operations() as operations:
        engine.fit(batches)
    made = Counter(operations.names)
    assert made["copy_"] + made["clone"] + made["empty_like"] + made["_to_copy"] == 0
    # Each replica's count, to weigh and to report, and its loss; then the gradient's norm.
    assert made["_local_scalar_dense"] == 3 * count + 1
    assert made["_foreach_add_"] == count - 1


def test_routine_steps_start_no_threads_and_rebuild_nothing(monkeypatch):
    engine, batches = warmed_up(deep(2), 3, default_hooks=True, run_dir="run")
    started, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda x: (started.append(x.name), start(x)))
    monkeypatch.setattr(replicas, "ModuleGraph", None)
    engine.fit(batches * 30)
    assert [name for name in started if "dpengine" in name] == [
        "dpengine-watchdog",
        "dpengine-checkpoint",
    ]


def python_calls(layers, count):
    """Of dpengine's own functions in a routine step, on every thread."""
    calls, counting = [], []

    def profile(frame, event, _):
        if counting and event == "call" and "dpengine." in frame.f_globals.get("__name__", ""):
            calls.append(None)

    class Window:
        def on_step_start(self, state):
            counting[:] = [None] * (state.step == 4)

        def on_step_end(self, state):
            counting.clear()

    threading.setprofile(profile), sys.setprofile(profile)
    try:
        engine, batches = warmed_up(deep(layers), count, hooks=[Window()])
        engine.fit(batches)
    finally:
        threading.setprofile(None), sys.setprofile(None)
    return len(calls)


def test_the_engines_work_grows_no_faster_than_layers_and_replicas():
    base = python_calls(4, 2)
    assert 0 < python_calls(4, 1) < 270
    assert python_calls(40, 2) < 3 * base
    assert python_calls(4, 8) < 4 * base
    assert python_calls(4, 16) < 8 * base


class Branching(nn.Module):
    """With a weight that only some shards use, and one whose gradient arrives in two parts."""

    def __init__(self):
        super().__init__()
        self.stem, self.twice, self.rare = (nn.Linear(5, 5) for _ in range(3))
        self.unused, self.head = nn.Linear(5, 5), mlp()

    def forward(self, x):
        hidden = self.twice(checkpoint(self.twice, self.stem(x), use_reentrant=True))
        return self.head(self.rare(hidden) if len(x) > 4 else hidden)


@pytest.mark.parametrize(("count", "per_step"), [(2, 2), (3, 3), (3, 5), (2, 7)])
def test_gradients_that_are_packed_during_backward(monkeypatch, count, per_step):
    monkeypatch.setattr(flat, "BUCKET_BYTES", 100)
    kept = []

    class Keep:
        def on_gradients(self, state):
            grad = state.model.stem.weight.grad
            kept.append((grad, grad.clone()))

    def loss_of(model, batches):
        losses = [F.cross_entropy(model(x), y, reduction="sum") for x, y in batches]
        return sum(losses) / sum(len(y) for _, y in batches)

    model, reference = twins(Branching)
    options = {"loss": F.cross_entropy, "batches_per_step": per_step, "hooks": [Keep()]}
    engine_for(model, ["cpu"] * count, **options).fit(labelled(), epochs=2)
    plain_loop(reference, groups(labelled(), per_step) * 2, loss_of)
    assert_same_weights(model, reference)
    assert all(torch.equal(grad, copy) for grad, copy in kept)


@pytest.mark.parametrize("count", [2, 3])
def test_large_gradients_that_share_storage_on_only_some_replicas(monkeypatch, count):
    monkeypatch.setattr(flat, "BUCKET_BYTES", 1)

    def step(model, batch):
        loss = cross_entropy(model[1], [batch])
        both = model[0][0].weight.view(-1) + model[0][1].weight.view(-1)
        return loss + both.square().sum() if len(batch[0]) > 1 else loss

    model, reference = twins(lambda: nn.Sequential(deep(2)[:2], mlp()))
    batches = labelled((1, 3, 4))[:count]
    engine_for(model, ["cpu"] * count, step=step, precision=dp.Precision(loss_scale=128)).fit(
        batches
    )
    plain_loop(reference, [batches], lambda m, own: sum(step(m, x) for x in own) / count)
    assert_same_weights(model, reference)


def test_a_large_gradient_keeps_its_memory_from_step_to_step(monkeypatch):
    monkeypatch.setattr(flat, "BUCKET_BYTES", 100)
    engine, batches = warmed_up(mlp(), 2)
    address = engine.model[0].weight.grad.data_ptr()
    with Operations() as operations:
        engine.fit(batches)
    assert engine.model[0].weight.grad.data_ptr() == address
    assert "zeros" not in operations.names
    assert "empty_like" not in operations.names


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD, torch.optim.Adafactor])
def test_the_update_runs_once_with_its_hooks_on_the_callers_thread(kind):
    models, calls = twins(lambda: deep(2)), []
    options = {"momentum": 0.9} if kind is torch.optim.SGD else {}
    ours, theirs = (
        kind([{"params": m[0].parameters()}, {"params": m[1:].parameters(), "lr": 0.03}], **options)
        for m in models
    )
    ours.register_step_pre_hook(lambda *_: calls.append(threading.current_thread()))
    schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (ours, theirs)]
    theirs.register_step_post_hook(lambda *_: schedules[1].step())
    options = {"loss": F.cross_entropy, "optimizer": ours, "scheduler": schedules[0]}
    engine_for(models[0], ["cpu"] * 3, **options).fit(labelled())
    plain_loop(models[1], groups(labelled(), 3), cross_entropy, theirs)
    assert_same_weights(*models)
    assert calls == [threading.current_thread()] * 3
    assert list(ours.state_dict()["state"]) == list(theirs.state_dict()["state"])
    assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


@pytest.mark.parametrize("scheduler_first", [False, True])
def test_a_wrapped_optimizer_step_is_not_bypassed(scheduler_first):
    optimizer, calls = torch.optim.AdamW((model := mlp().double()).parameters()), []
    schedule = partial(torch.optim.lr_scheduler.ExponentialLR, optimizer, 0.5)
    scheduler, inner = schedule() if scheduler_first else None, optimizer.step
    wrapper = wraps(inner)(lambda *_: (calls.append(None), inner()))
    optimizer.step = wrapper if scheduler_first else MethodType(wrapper, optimizer)
    options = {"optimizer": optimizer, "scheduler": scheduler or schedule()}
    engine_for(model, loss=F.cross_entropy, **options).fit(labelled())
    assert len(calls) == 4


def test_the_callers_thread_count_is_back_after_an_error():
    before = torch.get_num_threads()
    with pytest.raises(ZeroDivisionError):
        engine_for(mlp(), step=lambda *_: 1 / 0).fit(labelled())
    assert torch.get_num_threads() == before


ROUTINE = {"all": 10**6, "data": 10**4, "stalled": 10**4, "reduce": 10**5, "yielded": 50}


@pytest.mark.parametrize(
    ("spent", "remedy"),
    [
        ({}, None),
        ({"data": 400_000}, "loader 40% .* num_workers"),
        ({"read_ahead": 400_000}, None),
        ({"read_ahead": 400_000, "reduce": 1000}, "loader 41%"),
        ({"stalled": 300_000, "yielded": 9000}, "lock 30% .* torchrun"),
        ({"stalled": 300_000}, None),  # the step sleeps
        ({"stalled": 300_000, "yielded": 9000, "preempted": 5000}, None),  # the machine is busy
        ({"stalled": 300_000, "yielded": 9000, "reduce": 600_000}, None),  # so are the GPUs
    ],
)
def test_a_bottleneck_is_named_once_with_its_remedy(monkeypatch, capsys, spent, remedy):
    def totals(state):
        assert real_totals(state)["all"] > 0
        return Counter({name: x * state.step for name, x in (ROUTINE | spent).items()})

    real_totals = bottlenecks._totals
    monkeypatch.setattr(bottlenecks, "_totals", totals)
    monkeypatch.setattr(interpreter, "is_locked", lambda: True)
    engine, batches = warmed_up(mlp(), 2, hooks=[dp.hooks.Bottlenecks("1 step")])
    engine.fit(batches * 40)
    said = [line for line in capsys.readouterr().err.splitlines() if "of the time" in line]
    assert len(said) == bool(remedy)
    assert all(re.search(remedy, line) for line in said)


def test_an_import_that_turned_the_lock_on_is_reported(monkeypatch):
    monkeypatch.setattr(interpreter, "was_locked_by_an_import", lambda: True)
    with pytest.warns(RuntimeWarning, match="PYTHON_GIL=0") as caught:
        warmed_up(mlp(), 2, default_hooks=True)[0].fit(labelled())
    assert len(caught) == 1
