"""Time, loaders, schedules, seeds and continuing a run."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, SequentialSampler, TensorDataset

import dpengine as dp
from tests.oracle import (
    assert_same_weights,
    cross_entropy,
    engine_for,
    groups,
    joined,
    labelled,
    mlp,
    plain_loop,
    sgd,
    twins,
)


def classifier(model=None, **options):
    return engine_for(model or mlp().double(), loss=F.cross_entropy, **options)


class Stream:
    """A loader without a length."""

    def __iter__(self):
        return iter(labelled())


class WrongLength(Stream):
    def __len__(self):
        return 4


def test_the_complete_program(capsys, tmp_path):
    class Model(nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    history = dp.Engine(Model(2, 1), ["cpu", "cpu"]).fit([{"x": torch.ones(3, 2)}] * 5)
    assert history.steps("train/loss") == [1, 2, 3]
    assert history["train/loss"][2] < history["train/loss"][0]
    said = capsys.readouterr().err
    assert "AdamW" in said
    assert "cpu, cpu in fp32: 2 batches a step, 3 steps an epoch" in said
    assert len(list(tmp_path.glob("runs/*/checkpoints/last.pt"))) == 1


@pytest.mark.parametrize("loader", [labelled(), Stream(), WrongLength()])
def test_epochs_and_steps_are_totals(loader):
    model, reference = twins(mlp)
    engine = classifier(model)
    calls = [({"steps": 3}, 3), ({}, 4), ({"steps": 2}, 4), ({"epochs": 3, "steps": 9}, 9)]
    for options, total in [*calls, ({"epochs": 3}, 12), ({}, 16)]:
        assert len(engine.fit(loader, **options)["train/loss"]) == total
    plain_loop(reference, groups(labelled(), 2) * 4, cross_entropy)
    assert_same_weights(model, reference)


def test_a_one_shot_iterator_lasts_one_epoch():
    engine, batches = classifier(), iter(labelled())
    with pytest.raises(dp.UsageError, match="only once"):
        engine.fit(batches, epochs=2)
    engine.fit(batches, steps=1)
    assert len(engine.fit(batches)["train/loss"]) == 4
    with pytest.raises(dp.UsageError, match="empty in epoch 2"):
        engine.fit(batches)


def test_a_stream_that_runs_dry_is_saved_before_the_error(tmp_path):
    engine = classifier(run_dir=tmp_path, hooks=[dp.hooks.Checkpoint("100 steps")])
    with pytest.raises(dp.UsageError, match="only once"):
        engine.fit(iter(labelled()), steps=10)
    assert torch.load(tmp_path / "checkpoints/last.pt")["step"] == 4


def test_capped_epochs_and_set_epoch():
    class Sampler(SequentialSampler):
        def set_epoch(self, epoch):
            epochs.append(epoch)

    epochs, dataset = [], TensorDataset(*joined(labelled()))
    loader = dp.Capped(DataLoader(dataset, batch_size=2, sampler=Sampler(dataset)), 3)
    assert len(classifier().fit(loader, epochs=3)["train/loss"]) == 6
    assert epochs == [0, 1, 2]


def test_a_skipped_step_uses_its_number_but_not_the_schedule():
    batches = labelled()
    for _, target in batches[2:4]:
        target.fill_(-100)
    model = mlp().double()
    optimizer = sgd(model)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    history = classifier(model, optimizer=optimizer, scheduler=scheduler).fit(batches)
    assert history.steps("train/loss") == [1, 3, 4]
    assert scheduler.get_last_lr() == [0.1 * 0.5**3]


def test_a_scheduler_function_gets_the_total_and_follows_a_longer_run():
    class Rates:
        def on_gradients(self, state):
            rates.append(state.optimizers[0].param_groups[0]["lr"])

    def linear(optimizer, total_steps):
        return lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total_steps)

    rates = []
    engine = classifier(scheduler=linear, hooks=[Rates()])
    engine.fit(labelled())
    engine.fit(labelled(), epochs=2)
    assert rates == pytest.approx([0.1, 0.075, 0.05, 0.025, 0.05, 0.0375, 0.025, 0.0125])


class Noisy(Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + torch.rand(5, dtype=torch.float64)
        return noise + index, index % 3


def noisy_run(**options):
    torch.manual_seed(1)
    model = nn.Sequential(nn.Dropout(0.3), nn.BatchNorm1d(5), mlp()).double()

    def cosine(optimizer, total_steps):
        return lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 10))

    return classifier(model, **{"devices": ["cpu"], "seed": 7, "scheduler": cosine} | options)


def noisy_loader():
    return DataLoader(Noisy(), batch_size=4, shuffle=True)


def test_the_seed_decides_and_the_callers_generators_are_left_alone():
    def draws():
        return random.random(), np.random.rand(), torch.rand(1).item()

    def reseed():
        random.seed(3), np.random.seed(3), torch.manual_seed(3)

    engine = noisy_run()
    reseed()
    history = engine.fit(noisy_loader(), epochs=2)
    after_fit = draws()
    reseed()
    assert after_fit == draws()
    validated = noisy_run().fit(noisy_loader(), noisy_loader(), epochs=2)
    assert validated["train/loss"] == history["train/loss"]
    assert noisy_run(seed=8).fit(noisy_loader(), epochs=2) != history


@pytest.mark.parametrize("stop", range(1, 7))
def test_a_resumed_run_ends_like_the_unbroken_one(tmp_path, stop):
    unbroken = noisy_run()
    expected = unbroken.fit(noisy_loader(), steps=7)
    options = {"run_dir": tmp_path, "hooks": [dp.hooks.Checkpoint()]}
    noisy_run(**options).fit(noisy_loader(), steps=stop, resume=True)
    resumed = noisy_run(**options, seed=None)
    assert resumed.fit(noisy_loader(), steps=7, resume=True) == expected
    torch.testing.assert_close(
        resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0
    )


def test_resuming_keeps_the_batches_per_step(devices, tmp_path):
    model, reference = twins(mlp)
    first = classifier(model, devices=devices(3), run_dir=tmp_path, default_hooks=True)
    first.fit(labelled(), steps=2)
    second = classifier(devices=devices(2), run_dir=tmp_path)
    second.fit(labelled(), epochs=2, resume=True)
    plain_loop(reference, groups(labelled(), 3) * 2, cross_entropy)
    assert_same_weights(second.model, reference)
