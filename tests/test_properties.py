"""Seeded random batches and runs."""

import random
from collections import OrderedDict, UserDict, namedtuple
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

import dpengine as dp
from tests.oracle import (
    assert_same_weights,
    engine_for,
    groups,
    joined,
    labelled,
    mlp,
    plain_loop,
    twins,
)

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Record:
    first: Any
    second: Any


class Tagged(dict):
    pass


def random_field(rng, samples, depth):
    def two():
        return [random_field(rng, samples, depth - 1) for _ in range(2)]

    def ragged():
        return [torch.randn(rng.randint(1, 4), 2) for _ in range(samples)]

    shape = [samples, *(rng.randint(0, 3) for _ in range(rng.randint(0, 2)))]
    makers = [
        lambda: (torch.randn(shape) * 9).to(rng.choice([torch.float64, torch.int64, torch.bool])),
        lambda: torch.randn(shape).numpy(),
        lambda: rng.choice([list, tuple])(f"file {n}" for n in range(samples)),
        lambda: [{"boxes": boxes, "id": rng.random()} for boxes in ragged()],
        lambda: pack_sequence(ragged(), enforce_sorted=False),
        ragged,
        lambda: None,
    ]
    if depth:
        makers += [
            lambda: rng.choice([dict, OrderedDict, UserDict, Tagged])(
                zip("ab", two(), strict=True)
            ),
            lambda: rng.choice([Pair, Record])(*two()),
            lambda: tuple(two()),
        ] * 2
    return rng.choice(makers)()


def assert_equal(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, PackedSequence):
        assert_equal(unpack_sequence(actual), unpack_sequence(expected))
    elif isinstance(expected, torch.Tensor | np.ndarray):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    elif isinstance(expected, dict | UserDict):
        assert_equal(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_equal(*pair)
    elif is_dataclass(expected):
        for field in fields(expected):
            assert_equal(getattr(actual, field.name), getattr(expected, field.name))
    else:
        assert actual == expected


def test_gather_undoes_scatter(devices):
    for seed in range(100):
        rng = random.Random(seed)
        samples = rng.randint(1, 9)
        own = [torch.arange(samples), *(random_field(rng, samples, 2) for _ in range(3))]
        batch = rng.choice([list, tuple, lambda own: dict(enumerate(own))])(own)
        assert_equal(dp.gather(dp.scatter(batch, devices(rng.randint(1, 5))), "cpu"), batch)


@pytest.mark.parametrize("seed", range(40))
def test_the_update_equals_the_oracles(seed):
    rng = random.Random(seed)
    replicas, split = rng.randint(1, 4), rng.random() < 0.3
    one_round = 1 if split else replicas
    per_step = rng.choice([one_round, rng.randint(1, 7)])
    # BatchNorm and a second count are exact within a round, and no further.
    within_a_round = per_step <= one_round
    batches = labelled([rng.randint(2, 12) for _ in range(rng.randint(1, 12))])
    for _, labels in batches:
        labels[torch.rand(len(labels)) < rng.choice([0, 0.5, 1])] = -100
    batches[0][1][0] = 0

    def make():
        return nn.Sequential(nn.BatchNorm1d(5) if within_a_round else nn.Identity(), mlp())

    def terms(model, x, y):
        logits = model(x)
        yield F.cross_entropy(logits, y), (y >= 0).sum()
        if within_a_round:
            yield (logits[:, 0] ** 2 * (y == 1)).sum() / (y == 1).sum(), (y == 1).sum()

    def step(model, batch):
        return sum(dp.Mean(*term) for term in terms(model, *batch))

    model, reference = twins(make)
    options = {"step": step, "split": split, "batches_per_step": per_step, "sync_bn": True}
    engine_for(model, ["cpu"] * replicas, **options).fit(batches)

    def counting_steps():
        for own in groups(batches, per_step):
            if counted := [value for value, count in terms(reference, *joined(own)) if count]:
                yield sum(counted)

    plain_loop(reference, counting_steps(), lambda _, loss: loss)
    assert_same_weights(model, reference)
