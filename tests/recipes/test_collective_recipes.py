"""Queues, codebooks and Sinkhorn steps, against a plain loop on one device."""

import json
from pathlib import Path

import pytest
import torch

import dpengine as dp
from tests.launching import python
from tests.oracle import assert_same_weights, engine_for, groups, labelled, plain_loop, twins
from tests.recipes.collective_models import MoCo, MoCoThroughData, Sinkhorn, VqVae, step

pytestmark = pytest.mark.timeout(240)

every_recipe = pytest.mark.parametrize("make", [MoCo, MoCoThroughData, VqVae, Sinkhorn])


def batches():
    """With three replicas, two are idle in the last step."""
    return [x for x, _ in labelled()]


def reference_losses(model, epochs):
    return plain_loop(model, groups(batches(), 3) * epochs, lambda model, xs: model(torch.cat(xs)))


@every_recipe
def test_the_engine_gets_one_devices_weights_and_state_without_a_warning(devices, make):
    model, reference = twins(make)
    history = engine_for(model, devices(3), step=step).fit(batches(), epochs=3)
    assert history["train/loss"] == pytest.approx(reference_losses(reference, 3), abs=1e-9)
    assert_same_weights(model, reference)


@every_recipe
def test_so_does_data_parallel(devices, make):
    def loss_of(model, xs):
        x = torch.cat(xs)
        sizes = torch.tensor([len(shard) for shard in x.chunk(3)], device=places[0])
        return (dp.data_parallel(model, x, places) * sizes).sum() / len(x)

    (model, reference), places = twins(make), devices(3)
    plain_loop(model.to(places[0]), groups(batches(), 3) * 2, loss_of)
    reference_losses(reference, 2)
    assert_same_weights(model, reference)


@every_recipe
def test_check_finds_no_fault(devices, make):
    report = engine_for(make().double(), devices(3), step=step).check(batches())
    assert report.ok, report
    assert report.as_one_batch < 1e-9


def test_a_replica_that_returns_early_misses_the_write_and_a_warning_says_so():
    engine = engine_for(VqVae().double(), step=lambda m, x: None if x is None else step(m, x))
    with pytest.warns(dp.InexactWarning, match="different values on each replica in sums"):
        engine.fit([None, batches()[0]])


def ending(run_dir):
    contents = torch.load(Path(run_dir, "checkpoints/last.pt"), weights_only=True)
    momenta = [each["state"] for each in contents["optimization"]["optimizers"]]
    return contents["model"], momenta, contents["history"], contents["step"]


@pytest.mark.parametrize("names", ["cpu,cpu,cpu", pytest.param("0,1,2", marks=pytest.mark.pretend)])
def test_killed_and_resumed_bit_for_bit(names):
    output, status = python("-m", "tests.recipes.collective_models", names)
    assert status == 0, output[-3000:]
    statuses = json.loads(output.splitlines()[-1])
    assert statuses == {"MoCo": [0, -9, 0], "VqVae": [0, -9, 0]}, output[-3000:]
    assert "Resum" in output
    for name in statuses:
        endings = ending(f"{name}-killed"), ending(f"{name}-unbroken")
        torch.testing.assert_close(*endings, rtol=0, atol=0)
