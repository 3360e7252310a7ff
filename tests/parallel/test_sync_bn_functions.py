"""SyncBatchNorm under `DataParallel` and `parallel_apply`, against one device with all the rows."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dpengine as dp
from tests.oracle import (
    assert_close,
    assert_same_weights,
    cross_entropy,
    groups,
    joined,
    labelled,
    plain_loop,
    twins,
)
from tests.parallel.test_collectives import with_penalty
from tests.parallel.test_sync_bn import LAYERS, SIZES, Branching, Checkpointed, around

pytestmark = pytest.mark.timeout(120)

CPUS = ["cpu"] * 3


class Gated(nn.SyncBatchNorm):
    def forward(self, x):
        return super().forward(x.tanh()).relu_() * 2


MODELS = LAYERS | {"subclass": lambda: around(Gated(4))}


def synced_twins(make):
    model, reference = twins(make)
    if not any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    return model, reference


def by_hand(places):
    """The loss of MinkowskiEngine's example: replicate, parallel_apply and gather."""

    def loss_of(model, batches):
        inputs = [x.to(place) for (x, _), place in zip(batches, places, strict=False)]
        outputs = dp.parallel_apply(dp.replicate(model, places), inputs, devices=places)
        return F.cross_entropy(dp.gather(outputs, places[0]), joined(batches)[1].to(places[0]))

    return loss_of


def wrapped(places):
    def loss_of(model, batches):
        inputs, labels = joined(batches)
        return F.cross_entropy(dp.data_parallel(model, inputs, places), labels.to(places[0]))

    return loss_of


@pytest.mark.parametrize("way", [by_hand, wrapped])
@pytest.mark.parametrize("name", MODELS)
def test_weights_and_running_statistics_are_one_devices(devices, way, name):
    (model, reference), places = synced_twins(MODELS[name]), devices(3)
    steps = groups(labelled(SIZES), 3)
    losses = plain_loop(model.to(places[0]), steps, way(places))
    assert losses == pytest.approx(plain_loop(reference, steps, cross_entropy), abs=1e-9)
    assert_same_weights(model, reference)
    assert not any("forward" in vars(module) for module in model.modules())
    losses = way(places)(model.eval(), steps[0]), cross_entropy(reference.eval(), steps[0])
    assert_close(*losses)


def test_a_gradient_penalty(devices):
    (model, reference), places, (x, y) = synced_twins(MODELS["2d"]), devices(3), labelled()[1]
    parallel = dp.DataParallel(model.to(places[0]), places)
    with_penalty(parallel, x.to(places[0]), y.to(places[0])).backward()
    with_penalty(reference, x, y).backward()
    assert_close(*([x.grad for x in each.parameters()] for each in (model, reference)))


def test_a_branch_that_the_first_replica_skips(devices):
    def loss_of(model, batches):
        return F.cross_entropy(model(*(x for x, _ in batches)), joined(batches)[1])

    model, reference = synced_twins(lambda: Branching(["stem", "detour", "head"]))
    places, steps = devices(3), groups(labelled([3, 11, 2, 2, 7, 9]), 3)
    plain_loop(model.to(places[0]), steps, by_hand(places))
    plain_loop(reference, steps, loss_of)
    assert_same_weights(model, reference)


def test_layers_that_are_met_out_of_order_warn_in_the_first_call():
    model, reference = synced_twins(lambda: Branching(["head", "stem", "detour"]))
    inputs = [x for x, _ in labelled([3, 11, 2])]
    with pytest.warns(dp.InexactWarning, match="not synced"):
        dp.parallel_apply(dp.replicate(model, CPUS), inputs)
    outputs = dp.parallel_apply(dp.replicate(model, CPUS), inputs)
    assert_close(torch.cat(outputs), reference(*inputs))


def test_unequal_numbers_of_calls_warn():
    def repeated(layer, times):
        return nn.Sequential(*[layer] * times)(torch.eye(3))

    replicas = dp.replicate(nn.SyncBatchNorm(3), CPUS[:2])
    with pytest.warns(dp.InexactWarning, match="different numbers of times"):
        dp.parallel_apply(repeated, list(zip(replicas, [1, 2], strict=True)))


def test_the_layers_of_two_models_stay_apart():
    first, second = (dp.replicate(nn.SyncBatchNorm(5).double(), CPUS[:2]) for _ in range(2))
    inputs = [x for x, _ in labelled([3, 4])]
    outputs = dp.parallel_apply([first[0], second[1]], inputs)
    assert_close(outputs, [F.batch_norm(x, None, None, training=True) for x in inputs])


def test_copies_of_replicas_use_their_own_weights():
    model, x = nn.SyncBatchNorm(5).double(), labelled()[1][0]
    replicas = dp.replicate(model, CPUS[:2], detach=True)
    copies = copy.deepcopy(replicas)
    for layer in copies:
        nn.init.constant_(layer.weight, 2)
    assert_close(torch.cat(dp.parallel_apply(copies, x.chunk(2))), 2 * model(x))
    assert_close(dp.data_parallel(copies[1], x, CPUS), 2 * model(x))


def test_under_autocast(devices):
    places, (x, y) = devices(3), labelled([20])[0]
    if len({place.type for place in places}) > 1:
        places = [places[0]] * 3  # each type of device has an autocast of its own
    model, reference = (each.float().to(places[0]) for each in synced_twins(MODELS["2d"]))
    for each in dp.DataParallel(model, places), reference:
        with torch.autocast(places[0].type, torch.bfloat16):
            loss = F.cross_entropy(each(x.float().to(places[0])), y.to(places[0]))
        loss.backward()
    grads = ([x.grad for x in each.parameters()] for each in (model, reference))
    torch.testing.assert_close(*grads, rtol=0, atol=2**-7)  # bf16 has 8 bits


def test_what_cannot_be_synced_is_refused():
    model, x = nn.SyncBatchNorm(5).double(), labelled()[1][0]
    replica = dp.replicate(model, CPUS)[1]
    with pytest.raises(dp.UsageError, match=r"dp\.parallel_apply"):
        replica(x)
    assert_close(replica.eval()(x), copy.deepcopy(model).eval()(x))
    with pytest.raises(ValueError, match="more than 1 value"):
        dp.data_parallel(model, x[:1], CPUS)
    reentrant, _ = synced_twins(lambda: around(Checkpointed(reentrant=True)))
    with pytest.raises(dp.UsageError, match="use_reentrant=False"):
        dp.data_parallel(reentrant, x, CPUS)
