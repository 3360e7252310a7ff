"""`dp.Zip`, and FixMatch on a labelled and an unlabelled loader."""

import json
from contextlib import nullcontext
from itertools import cycle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import dpengine as dp
from dpengine.distributed.dealing import dealt
from dpengine.parallel.world import World
from tests.launching import python
from tests.oracle import (
    assert_close,
    assert_same_weights,
    engine_for,
    groups,
    joined,
    labelled,
    mlp,
    plain_loop,
    twins,
)
from tests.recipes import fixmatch

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:'set_vital' is deprecated"),
]


def unlabelled(sizes=(13, 4, 20, 8, 2, 11, 7)):
    return [(3 * x, 3 * x + x.flip(1)) for x, _ in labelled(sizes)]


def plain_loss(model, batch):
    supervised, consistency, mask = fixmatch.losses(model, batch)
    return supervised.mean() + (consistency * mask).mean()


def plain_fixmatch(model, few, many, batches_per_step):
    steps = groups(list(zip(cycle(few), many)), batches_per_step)
    return plain_loop(model, [map(joined, zip(*x, strict=True)) for x in steps * 2], plain_loss)


@pytest.mark.parametrize("split", [False, True])
def test_fixmatch_matches_a_plain_loop(devices, split):
    (model, reference), few, many = twins(mlp), labelled((4, 7)), unlabelled()
    loader = dp.Zip(*(DataLoader(batches, None) for batches in (few, many)))
    history = engine_for(model, devices(3), step=fixmatch.step, split=split).fit(loader, epochs=2)
    assert_close(history["train/loss"], plain_fixmatch(reference, few, many, 1 if split else 3))
    assert_same_weights(model, reference)
    assert any(0 < share < 1 for share in history["train/confident"])


def test_loaders_with_workers_are_read_ahead_on_gpus(devices):
    def note(state):
        given.append(few.given)

    class Counted(list):
        num_workers, given = 1, 0

        def __iter__(self):
            for batch in super().__iter__():
                self.given += 1
                yield batch

    (model, reference), few, given = twins(mlp), Counted(labelled((4, 7))), []
    hooks = [type("Note", (), {"on_gradients": staticmethod(note)})()]
    engine = engine_for(model, devices(3), step=fixmatch.step, hooks=hooks)
    engine.fit(dp.Zip(few, Counted(unlabelled())), epochs=2)
    assert given[:3] == ([3, 6, 7] if engine.devices[0].type == "cpu" else [6, 7, 7])
    plain_fixmatch(reference, labelled((4, 7)), unlabelled(), 3)
    assert_same_weights(model, reference)


@pytest.mark.timeout(240)
@pytest.mark.parametrize("names", ["cpu,cpu,cpu", pytest.param("0,1,2", marks=pytest.mark.pretend)])
def test_fixmatch_resumes_bit_for_bit_after_a_kill(names):
    output, _ = python("-m", "tests.recipes.fixmatch", names)
    assert json.loads(output.splitlines()[-1]) == [0, -9, -9, -9, 0], output
    assert output.count("Resuming from step") == 3
    endings = [torch.load(Path(name, "checkpoints/last.pt")) for name in ("killed", "unbroken")]
    assert endings[0]["step"] == 9
    torch.testing.assert_close(*((x["model"], x["history"]) for x in endings), rtol=0, atol=0)


def test_an_epoch_lasts_as_long_as_the_longest_or_the_shortest():
    few, many = ["a", "b"], [1, 2, 3, 4, 5]
    expected = list(zip("ababa", many, strict=True))
    assert (list(dp.Zip(few, many)), len(dp.Zip(few, many))) == (expected, 5)
    shortest = dp.Zip(few, many, shortest=True)
    assert (list(shortest), len(shortest)) == (expected[:2], 2)
    assert list(dp.Zip(few=few, many=many))[2] == {"few": "a", "many": 3}
    assert list(dp.Capped(dp.Zip(dp.Capped(few, 1), many), 2)) == [("a", 1), ("a", 2)]


class Stream:
    def __init__(self, size):
        self.size, self.epochs = size, []

    def set_epoch(self, epoch):
        self.epochs.append(epoch)

    def __iter__(self):
        return iter(torch.randperm(self.size).float())


class Sized(Stream):
    def __len__(self):
        return self.size


def recorded(loader, *hooks, **fit):
    """The batches that a run trains on."""

    class Record:
        def on_step_end(self, state):
            seen.extend(torch.hstack(list(batch)).tolist() for batch in state.batches)

    seen, model = [], nn.Linear(1, 1)
    options = {"step": lambda model, _: model.weight.sum(), "hooks": [Record(), *hooks]}
    engine_for(model, ["cpu"], batches_per_step=2, seed=5, **options).fit(loader, **fit)
    return seen


@pytest.mark.parametrize("kind", [Sized, Stream])
def test_every_pass_has_a_new_shuffle_and_a_new_number(kind):
    few, many = kind(8), kind(20)
    seen = [row[0] for row in recorded(dp.Zip(few, many), epochs=2)]
    passes = [tuple(seen[start : start + 8]) for start in (0, 8, 20, 28)]
    assert (len(seen), len(set(passes))) == (40, 4)
    assert all(sorted(each) == list(range(8)) for each in passes)
    assert (len(set(few.epochs)), len(set(many.epochs))) == (6, 2)
    if kind is Sized:
        assert (few.epochs, many.epochs) == ([0, 1, 2, 3, 4, 5], [0, 1])


def shuffled(size, **options):
    return DataLoader(range(size), shuffle=True, collate_fn=noisy, **options)


def noisy(indices):
    return torch.tensor(indices) + torch.rand(()) / 2


def stateful(size):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(range(size), shuffle=True, collate_fn=noisy)


class Counter:
    """Goes on from where it was, and can't be replayed."""

    taken = 0

    def __iter__(self):
        for _ in range(3):
            self.taken += 1
            yield torch.tensor(self.taken)

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.taken = state["taken"]


def sharing_a_generator():
    generator = torch.Generator().manual_seed(3)
    return dp.Zip(shuffled(3, generator=generator), shuffled(8, generator=generator))


LOADERS = {
    "one generator": sharing_a_generator,
    "workers": lambda: dp.Zip(shuffled(5, num_workers=1), shuffled(8)),
    "torchdata": lambda: dp.Zip(stateful(3), stateful(8)),
    "torchdata, shortest": lambda: dp.Zip(stateful(8), stateful(11), shortest=True),
    "own state, capped": lambda: dp.Capped(dp.Zip(Counter(), shuffled(20)), 8),
    "no length": lambda: dp.Zip(Stream(3), Stream(8)),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_resume_gives_the_batches_of_the_unbroken_run(name):
    class Save:
        def on_step_start(self, state):
            torch.rand(state.step)
            state.save(f"start-{state.step}.pt")

        def on_step_end(self, state):
            state.save(f"end-{state.step}.pt")

    class Draw:
        def on_step_start(self, state):
            torch.rand(state.step)

    steps = 6 if name == "workers" else 10
    unbroken = recorded(LOADERS[name](), Save(), steps=steps)
    assert len(unbroken) == 2 * steps
    for step in [3] if name == "workers" else [1, 4, 6, 8]:
        for when in ("start", "end"):
            resumed = recorded(LOADERS[name](), Draw(), steps=steps, resume=f"{when}-{step}.pt")
            assert resumed == unbroken[2 * step :], (when, step)


def test_a_stateful_loader_finishes_the_pass_that_an_epoch_cut_short():
    seen = recorded(dp.Zip(stateful(6), stateful(8)), epochs=3)
    few, many = ([int(row[part]) for row in seen] for part in (0, 1))
    for passes in (groups(few, 6), groups(many, 8)):
        assert all(sorted(each) == list(range(len(passes[0]))) for each in passes)
        assert len(set(map(tuple, passes))) == len(passes)


@pytest.mark.parametrize(("sizes", "is_exact"), [((4, 28), True), ((4, 7), False)])
def test_a_split_loss_without_counts_is_exact_or_gets_a_warning(sizes, is_exact):
    (model, reference), few, many = twins(mlp), labelled(sizes[:1]), unlabelled(sizes[1:])
    engine = engine_for(model, ["cpu"] * 3, step=plain_loss, split=True)
    with nullcontext() if is_exact else pytest.warns(dp.InexactWarning, match="unequal shares"):
        engine.fit(dp.Zip(few, many), epochs=2)
    if is_exact:
        plain_fixmatch(reference, few, many, 1)
        assert_same_weights(model, reference)


def test_each_part_is_split_by_itself_and_arrives_in_a_plain_container():
    (batch,) = dp.Zip(few=[[torch.arange(2)]], many=[{"x": torch.arange(5), "ids": list("abcde")}])
    first, second = dp.scatter(batch, ["cpu"] * 3)
    assert type(first) is dict
    assert (second["few"][0].tolist(), second["many"]["ids"]) == ([1], ["d", "e"])


@pytest.mark.parametrize("split", [False, True])
def test_check_compares_a_zip_as_one_batch(split):
    loader = dp.Zip(*(DataLoader(x, None) for x in (labelled((4, 4)), unlabelled([7] * 4))))
    report = engine_for(mlp().double(), step=fixmatch.step, split=split).check(loader)
    assert (report.problems, report.notes) == ({}, [])
    assert max(report.in_sequence, report.as_one_batch) < 1e-9


class ReadOnce:
    def __init__(self):
        self.batches = iter([1])

    def __iter__(self):
        return self.batches


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: dp.Zip(), "all by position"),
        (lambda: dp.Zip([1], many=[1]), "all by position"),
        (lambda: dp.Zip([1], []), "loader 1 is empty"),
        (lambda: dp.Zip(few=cycle([1]), many=[1]), "loader 'few' is an iterator"),
        (lambda: dp.Zip(dp.Capped(iter([1]), 1)), "is an iterator"),
        (lambda: list(dp.Zip([1], Stream(0))), "loader 1 gave no batches in pass 1"),
        (lambda: list(dp.Zip(ReadOnce(), [1, 2])), "in pass 2.*more than once"),
        (lambda: dp.scatter(*dp.Zip([torch.ones(0)], [torch.ones(2)]), "cpu"), r"\[0, 2\] samples"),
        (lambda: dp.scatter(*dp.Zip([torch.ones(1)], [None]), "cpu"), "nothing to split"),
    ],
)
def test_mistakes_are_named(make, cause):
    with pytest.raises(dp.UsageError, match=cause):
        make()


def test_processes_must_shard_all_parts_or_none():
    sharded = DataLoader(range(8), sampler=DistributedSampler(range(8), 2, 0))
    with pytest.raises(dp.UsageError, match="Shard all"):
        dealt(dp.Zip([1], sharded), World(2), [0, 1], split=False, training=True)
