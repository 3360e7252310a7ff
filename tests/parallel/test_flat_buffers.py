"""The clones' memory stays where it is, and every collective spans the same GPUs."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dpengine as dp
from dpengine.parallel.replica import replicas
from tests.oracle import (
    assert_same_weights,
    cross_entropy,
    engine_for,
    groups,
    in_sequence,
    labelled,
    mlp,
    plain_loop,
    twins,
)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.scale = mlp(), 1.0

    def forward(self, x):
        return self.layers(x) * self.scale


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(mlp() for _ in range(3))

    def forward(self, x):
        return self.branches[len(x) % 3](x)


def noting_addresses(addresses):
    def step(model, batch):
        addresses.setdefault(id(model), set()).add(model.layers[0].weight.data_ptr())
        return dp.counted(F.cross_entropy, model(batch[0]), batch[1])

    return step


def test_settings_and_freezing_reach_the_clones_without_a_rebuild(devices, monkeypatch):
    model, reference = twins(Scaled)
    addresses, batches = {}, labelled()[:3]
    engine = engine_for(model, devices(3), step=noting_addresses(addresses))
    engine.fit(batches, steps=2)
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
    plain_loop(reference, [batches] * 2, cross_entropy, optimizer)
    addresses.clear()
    monkeypatch.setattr(replicas, "ModuleGraph", None)
    for scale, is_trainable in [(2.0, True), (3.0, False), (3.0, True)]:
        for each in (model, reference):
            each.scale = scale
            each.layers[0].requires_grad_(is_trainable)
        engine.fit(batches)
        plain_loop(reference, [batches], cross_entropy, optimizer)
    assert_same_weights(model, reference)
    assert [len(each) for each in addresses.values()] == [1] * 3


def test_weights_keep_their_addresses_when_the_clones_are_rebuilt(devices):
    addresses, batches = {}, labelled()[:3]
    engine = engine_for(model := Scaled().double(), devices(3), step=noting_addresses(addresses))
    engine.fit(batches, steps=2)
    addresses.clear()
    engine.fit(batches)
    model.layers.append(nn.Identity())
    engine.fit(batches)
    assert [len(each) for each in addresses.values()] == [1] * 3


def test_a_gradient_that_a_hook_keeps_is_never_overwritten(devices):
    kept = []

    class Keep:
        def on_gradients(self, state):
            kept.extend((x.grad, x.grad.clone()) for x in state.model.parameters())

    engine_for(mlp().double(), devices(2), loss=F.cross_entropy, hooks=[Keep()]).fit(labelled())
    assert len(kept) == 16
    assert all(torch.equal(grad, copy) for grad, copy in kept)


def test_a_buffer_that_forward_resizes_leaves_its_neighbours_alone(devices):
    class Growing(Scaled):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(1))
            self.register_buffer("offset", torch.arange(3.0))

        def forward(self, x):
            self.seen.resize_(200).fill_(7)
            return super().forward(x) + self.offset

    model, reference = twins(Growing)
    engine_for(model, devices(3), loss=F.cross_entropy).fit(labelled()[:6], epochs=2)
    plain_loop(reference, groups(labelled()[:6], 3) * 2, cross_entropy)
    assert_same_weights(model, reference)


@pytest.mark.parametrize("per_step", [3, 6])
def test_a_nan_mean_over_nothing_stays_out_of_the_gradient(devices, per_step):
    def step(model, batch):
        counts = batch[1] >= 0
        losses = F.cross_entropy(model(batch[0]), batch[1].clamp(min=0), reduction="none")
        return dp.Mean((losses * counts).sum() / counts.sum(), counts.sum())

    model, reference = twins(mlp)
    batches = labelled()[:6]
    batches[4][1].fill_(-100)
    engine_for(model, devices(3), step=step, batches_per_step=per_step).fit(batches, epochs=2)
    plain_loop(reference, groups(batches, per_step) * 2, cross_entropy)
    assert_same_weights(model, reference)


@pytest.mark.pretend
@pytest.mark.parametrize("wrapped", [False, True])
def test_every_collective_spans_all_the_gpus(monkeypatch, wrapped):
    spans = []
    for name in ("broadcast", "reduce"):
        real = getattr(torch.cuda.nccl, name)

        def noted(tensors, *args, real=real, **kwargs):
            spans.append(tuple(x.device.index for x in tensors))
            return real(tensors, *args, **kwargs)

        monkeypatch.setattr(torch.cuda.nccl, name, noted)
    model, reference = twins(Branching)
    if wrapped:  # some batches have fewer samples than there are GPUs
        dp.DataParallel(model.cuda(), [0, 1, 2, 3])(labelled()[0][0]).sum().backward()
    else:
        engine_for(model, [0, 1, 2, 3], loss=F.cross_entropy).fit(labelled(), epochs=2)
        plain_loop(reference, groups(labelled(), 4) * 2, in_sequence)
        assert_same_weights(model, reference)
    assert set(spans) == {(0, 1, 2, 3)}


def test_gradients_that_an_evaluation_leaves_stay_out_of_training(devices):
    def step(model, batch):
        with torch.enable_grad():
            (loss := cross_entropy(model, [batch])).backward()
        return loss

    model, reference = twins(mlp)
    hooks = [dp.hooks.Validation("1 step", step)]
    engine_for(model, devices(2), loss=F.cross_entropy, hooks=hooks).fit(labelled(), labelled())
    plain_loop(reference, groups(labelled(), 2), cross_entropy)
    assert_same_weights(model, reference)
