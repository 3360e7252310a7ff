"""The plain one-device loop that the Engine is compared with, and small models and data."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dpengine as dp

UNEVEN = (3, 11, 1, 7, 5, 2, 9)

unsynced = pytest.mark.filterwarnings("ignore:BatchNorm normalises each device's batch")


def sgd(model):
    # Unlike Adam, SGD shows a gradient that is wrong by a factor.
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def engine_for(model, devices=("cpu", "cpu"), **options):
    defaults = {"optimizer": sgd(model), "run_dir": False, "default_hooks": False}
    return dp.Engine(model, devices, **defaults | options)


def groups(batches, size):
    return [batches[start : start + size] for start in range(0, len(batches), size)]


def plain_loop(model, steps, loss_of, optimizer=None):
    """One update for each item of `steps`; returns the losses."""
    optimizer, losses = optimizer or sgd(model), []
    for step in steps:
        optimizer.zero_grad()
        loss = loss_of(model, step)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def joined(batches):
    return [torch.cat(column) for column in zip(*batches, strict=True)]


def cross_entropy(model, batches):
    inputs, targets = joined(batches)
    return F.cross_entropy(model(inputs), targets)


def in_sequence(model, batches):
    """The same loss, for a model that takes each batch by itself."""
    losses = [F.cross_entropy(model(x), y, reduction="sum") for x, y in batches]
    return sum(losses) / sum(len(y) for _, y in batches)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9, check_device=False)


def assert_same_weights(model, reference):
    assert_close({name: x.cpu() for name, x in model.state_dict().items()}, reference.state_dict())


def twins(make):
    """Two models with the same float64 weights. Deep copies fail for some models."""
    models = []
    for _ in range(2):
        torch.manual_seed(1)
        with torch.no_grad():  # simulated devices can't move weights that a graph refers to
            models.append(make().double())
    return models


def mlp():
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))


def labelled(sizes=UNEVEN):
    generator = torch.Generator().manual_seed(2)
    return [
        (
            torch.randn(size, 5, dtype=torch.float64, generator=generator),
            torch.randint(3, (size,), generator=generator),
        )
        for size in sizes
    ]


def cloud(points, extent=6, seed=0, channels=2):
    """Distinct coordinates, negative ones too, in no order; with features and labels."""
    generator = torch.Generator().manual_seed(seed)
    cells = torch.randperm((2 * extent) ** 3, generator=generator)[:points]
    coordinates = torch.stack(torch.unravel_index(cells, (2 * extent,) * 3), dim=1) - extent
    features = torch.randn(points, channels, dtype=torch.float64, generator=generator)
    return coordinates.int(), features, torch.randint(3, (points,), generator=generator)


def collated(clouds):
    coordinates, features, labels = zip(*clouds, strict=True)
    return dp.sparse.batch_coordinates(coordinates), torch.cat(features), torch.cat(labels)


def uneven_clouds():
    return [cloud(points, seed=seed) for seed, points in enumerate((150, 20, 300, 70, 40))]
