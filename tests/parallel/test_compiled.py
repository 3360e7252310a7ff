"""Compiled replicas run side by side, and one at a time only while they compile."""

import threading

import pytest
import torch
from torch.nn import functional as F

import dpengine as dp
from tests.oracle import (
    assert_same_weights,
    cross_entropy,
    engine_for,
    groups,
    labelled,
    mlp,
    plain_loop,
    twins,
)


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def test_replicas_meet_in_the_step_once_they_are_compiled(capsys):
    barrier, calls = threading.Barrier(3, timeout=30), []

    def step(model, batch):
        calls.append(None)
        if len(calls) > 3:
            barrier.wait()
        return dp.counted(F.cross_entropy, model(batch[0]), batch[1])

    model, reference = twins(mlp)
    batches = labelled([4] * 12)
    engine_for(torch.compile(model, backend="aot_eager"), ["cpu"] * 3, step=step).fit(batches)
    plain_loop(reference, groups(batches, 3), cross_entropy)
    assert_same_weights(model, reference)
    assert len(calls) == 12
    assert "one at a time" not in capsys.readouterr().err


@pytest.mark.parametrize("per_step", [2, 4])
def test_a_new_shape_is_compiled_by_one_replica_at_a_time(devices, per_step, capsys):
    model, reference = twins(mlp)
    batches = labelled([4] * 7 + [5, 4, 1, 3, 4])
    compiled = torch.compile(model, backend="aot_eager", dynamic=False)
    engine = engine_for(compiled, devices(2), loss=F.cross_entropy, batches_per_step=per_step)
    engine.fit(batches, batches)
    plain_loop(reference, groups(batches, per_step), cross_entropy)
    assert_same_weights(model, reference)
    assert "must be compiled again" in capsys.readouterr().err
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))  # the stance is back


@pytest.mark.pretend
def test_every_gpu_gets_compiled_code_whatever_the_recompile_limit():
    def backend(graph, inputs):
        compiled_for.update(x.device.index for x in inputs if isinstance(x, torch.Tensor))
        return graph

    compiled_for, model = set(), torch.compile(mlp().double(), backend=backend)
    with torch._dynamo.config.patch(recompile_limit=2):
        engine_for(model, [0, 1, 2, 3], loss=F.cross_entropy).fit(labelled([4] * 12))
    assert compiled_for == {0, 1, 2, 3}


def test_it_can_be_switched_off(monkeypatch, capsys):
    monkeypatch.setenv("DPENGINE_PARALLEL_COMPILED", "0")
    model = torch.compile(mlp().double(), backend="eager")
    engine_for(model, loss=F.cross_entropy).fit(labelled([4] * 4))
    assert "one at a time: the model is compiled" in capsys.readouterr().err
