"""BatchNorm across replicas, synced and not, against one device with all the rows."""

import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import dpengine as dp
from dpengine import sparse
from dpengine.parallel.threads import serial
from tests.oracle import (
    assert_close,
    assert_same_weights,
    collated,
    cross_entropy,
    engine_for,
    groups,
    joined,
    labelled,
    plain_loop,
    twins,
    uneven_clouds,
    unsynced,
)
from tests.sparse.test_sparse import OneLevel, loss_on_clouds, plain_step

SIZES = (3, 11, 1, 7, 0, 2, 9, 4)


def around(*middle, shape=(4,)):
    width = torch.Size(shape).numel()
    ends = nn.Linear(5, width), nn.Unflatten(1, shape), nn.Flatten(), nn.Linear(width, 3)
    return nn.Sequential(*ends[:2], *middle, *ends[2:])


class Gated(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.tanh()).relu_() * 2


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)

    def forward(self, x):
        return self.norm(self.norm(x).sin() * 3 + 1)


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.inner = nn.Sequential(Twice(), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh())
        self.reentrant = reentrant

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)


LAYERS = {
    "1d": lambda: around(nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.BatchNorm1d(4)),
    "1d with length": lambda: around(nn.BatchNorm1d(2), shape=(2, 3)),
    "2d": lambda: around(nn.BatchNorm2d(2, momentum=0.3, eps=0.1), shape=(2, 3, 2)),
    "3d": lambda: around(nn.BatchNorm3d(2), shape=(2, 1, 2, 2)),
    "bare": lambda: around(nn.BatchNorm1d(4, affine=False, track_running_stats=False)),
    "cumulative": lambda: around(nn.BatchNorm1d(4, momentum=None)),
    "first": lambda: nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 3)),
    "subclass": lambda: around(Gated(4)),
    "twice": lambda: around(Twice()),
    "checkpointed": lambda: around(Checkpointed(reentrant=False)),
}


def check_against_one_device(make, places, batches, **options):
    model, reference = twins(make)
    types = [type(module) for module in model.modules()]
    options = {"loss": F.cross_entropy, "sync_bn": True} | options
    history = engine_for(model, places, **options).fit(batches)
    losses = plain_loop(reference, groups(batches, len(places)), cross_entropy)
    assert_same_weights(model, reference)
    assert history["train/loss"] == pytest.approx(losses, abs=1e-9)
    assert [type(module) for module in model.modules()] == types
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("name", LAYERS)
def test_synced_layers_equal_the_whole_batchs(devices, name):
    check_against_one_device(LAYERS[name], devices(3), labelled(SIZES))


def test_reentrant_checkpointing(devices):
    check_against_one_device(lambda: around(Checkpointed(True)), devices(2), labelled()[:6])


def test_torchs_sync_batch_norm_is_synced_unasked():
    def make():
        return nn.SyncBatchNorm.convert_sync_batchnorm(LAYERS["2d"]())

    check_against_one_device(make, ["cpu"] * 2, labelled(), sync_bn=False)


def test_sparse_layers(devices):
    model, reference = twins(OneLevel)
    batches = [collated([each]) for each in uneven_clouds()]
    engine_for(model, devices(3), step=plain_step, sync_bn=True).fit(batches)
    plain_loop(reference, groups(uneven_clouds(), 3), loss_on_clouds)
    assert_same_weights(model, reference)


@pytest.mark.minkowski
@pytest.mark.parametrize("convert", [False, True])
def test_minkowskis_layers(me, convert):
    def make():
        model = sparse.MinkUNet(2, 3, sparse.Plan((1,) * 8, (3,) * 8, 3, 3), "minkowski")
        return me.MinkowskiSyncBatchNorm.convert_sync_batchnorm(model) if convert else model

    model, reference = twins(make)
    batches = [collated([each]) for each in uneven_clouds()[:3]]
    engine_for(model, ["cpu"] * 3, step=plain_step, sync_bn=not convert).fit(batches)
    plain_loop(reference, [uneven_clouds()[:3]], loss_on_clouds)
    assert_same_weights(model, reference)


def test_gradients_reach_the_inputs():
    model, reference = twins(LAYERS["first"])
    ours, theirs = ([(x.requires_grad_(), y) for x, y in labelled()[:2]] for _ in range(2))
    engine_for(model, loss=F.cross_entropy, sync_bn=True).fit(ours)
    cross_entropy(reference, theirs).backward()
    assert_close([x.grad for x, _ in ours], [x.grad for x, _ in theirs])


@pytest.mark.parametrize("idle", [0, 1])
@pytest.mark.parametrize("name", ["1d", "checkpointed"])
@pytest.mark.parametrize("how", ["ignored", "skipped after forward"])
def test_a_shard_without_a_loss_still_shapes_the_statistics(devices, idle, name, how):
    def step(model, batch):
        loss = dp.counted(F.cross_entropy, model(batch[0]), batch[1])
        return None if how != "ignored" and batch[1].max() < 0 else loss

    batches = labelled()[:4]
    batches[2 + idle][1].fill_(-100)
    check_against_one_device(LAYERS[name], devices(2), batches, loss=None, step=step)


@pytest.mark.parametrize("skipped", [0, 1])
def test_a_batch_that_is_skipped_before_forward(devices, skipped):
    def step(model, batch):
        return None if batch is None else dp.counted(F.cross_entropy, model(batch[0]), batch[1])

    model, reference = twins(LAYERS["1d"])
    batches = labelled()[:2]
    batches.insert(skipped, None)
    engine_for(model, devices(3), step=step, sync_bn=True).fit(batches)
    plain_loop(reference, [labelled()[:2]], cross_entropy)
    assert_same_weights(model, reference)


class Branching(nn.Module):
    """Rows from batches of more than four take a detour."""

    def __init__(self, order):
        super().__init__()
        for name in order:
            self.add_module(name, nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Tanh()))

    def forward(self, *batches):
        x = self.stem(torch.cat(batches))
        rare = torch.tensor([len(own) > 4 for own in batches for _ in own])
        if rare.all():
            x = self.detour(x)
        elif rare.any():
            x = x.index_put([rare], self.detour(x[rare]))
        return self.head(x)


@pytest.mark.parametrize("order", ["stem detour head", "head stem detour"])
def test_a_branch_that_only_some_shards_take(devices, order):
    def loss_of(model, batches):
        return F.cross_entropy(model(*(x for x, _ in batches)), joined(batches)[1])

    batches = labelled([3, 4, 2, 3, 11, 2, 7, 2, 9])
    model, reference = twins(lambda: Branching(order.split()))
    engine_for(model, devices(3), loss=F.cross_entropy, sync_bn=True).fit(batches)
    plain_loop(reference, groups(batches, 3), loss_of)
    assert_same_weights(model, reference)


def fit_in_orders(*orders, replicas=2):
    def step(model, order):
        return nn.Sequential(*(model[name] for name in order))(torch.eye(3)).square().mean()

    model = nn.ModuleDict({name: nn.BatchNorm1d(3) for name in "abc"})
    return engine_for(model, ["cpu"] * replicas, step=step, sync_bn=True).fit(list(orders))


@pytest.mark.parametrize("orders", [("ab", "ba"), ("ab", "bc", "ca")])
def test_layers_called_in_crossed_orders_are_an_error(orders):
    with pytest.raises(dp.UsageError, match="different orders"):
        fit_in_orders(*orders, replicas=len(orders))


def test_the_order_may_change_from_step_to_step():
    assert len(fit_in_orders("ba", "a", "ab", "b")["train/loss"]) == 2


def test_unequal_numbers_of_calls_warn():
    with pytest.warns(dp.InexactWarning, match="different numbers of times"):
        fit_in_orders("aa", "a")


def test_a_lock_held_across_a_layer_ends_in_an_error(monkeypatch):
    def step(model, batch, lock=threading.Lock()):  # noqa: B008
        with lock:
            return cross_entropy(model, [batch])

    monkeypatch.setattr(serial, "RENDEZVOUS_TIMEOUT_SECONDS", 0.2)
    with pytest.raises(TimeoutError, match="with lock"):
        engine_for(LAYERS["1d"]().double(), step=step, sync_bn=True).fit(labelled())


def test_a_layer_in_a_plain_list_is_synced_and_a_bare_function_warns():
    class Hidden(nn.Module):
        def __init__(self, norm):
            super().__init__()
            self.norms = [norm]

        def forward(self, x):
            return self.norms[0](x)

    def make():
        return around(Hidden(nn.BatchNorm1d(4, affine=False).double()))

    check_against_one_device(make, ["cpu"] * 2, labelled())
    model = around(Hidden(lambda x: F.batch_norm(x, None, None, training=True))).double()
    with pytest.warns(dp.InexactWarning, match="outside a BatchNorm layer"):
        engine_for(model, loss=F.cross_entropy, sync_bn=True).fit(labelled()[:2])


def test_double_backward_is_an_error():
    def step(model, batch):
        x = batch[0].requires_grad_()
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().sum()

    with pytest.raises(dp.UsageError, match="no double backward"):
        engine_for(nn.BatchNorm1d(5).double(), step=step, sync_bn=True).fit(labelled())


@pytest.mark.parametrize("failing", [0, 1, 2])
def test_an_error_in_forward_is_raised_and_changes_nothing(devices, failing):
    check_an_error_between_layers(devices(3), failing, "forward")


@pytest.mark.parametrize("failing", [0, 1, 2])
def test_an_error_in_backward_is_raised_and_changes_nothing(failing):
    check_an_error_between_layers(["cpu"] * 3, failing, "backward")


def check_an_error_between_layers(places, failing, when):
    batches, pending = labelled([3, 4, 5] * 2), [None, ZeroDivisionError()]

    def fail(*_):
        if error := pending.pop(0) if pending else None:
            raise error

    def step(model, batch):
        hidden = model[:4](batch[0])
        if len(hidden) == 3 + failing:
            fail() if when == "forward" else hidden.register_hook(fail)
        return dp.counted(F.cross_entropy, model[4:](hidden), batch[1])

    model, reference = twins(LAYERS["1d"])
    engine = engine_for(model, places, step=step, sync_bn=True)
    with pytest.raises(ZeroDivisionError):
        engine.fit(batches)
    engine.fit(batches)
    plain_loop(reference, groups(batches, 3), cross_entropy)
    assert_same_weights(model, reference)


def test_a_backward_that_cannot_pass_a_layer_is_an_error():
    batches = labelled()[:2]
    batches[1][1].fill_(-100)
    engine = engine_for(around(Checkpointed(True)).double(), loss=F.cross_entropy, sync_bn=True)
    with pytest.raises(dp.UsageError, match="use_reentrant=False"):
        engine.fit(batches)


def test_a_gradient_can_be_taken_inside_the_step():
    def loss_of(model, batches):
        x, y = joined(batches)
        x.requires_grad_()
        (slope,) = torch.autograd.grad(F.cross_entropy(model(x), y, reduction="sum"), x)
        return F.cross_entropy(model(x.detach() + slope), y)

    def step(model, batch):
        return dp.Mean(loss_of(model, [batch]), len(batch[0]))

    model, reference = twins(LAYERS["1d"])
    engine_for(model, step=step, sync_bn=True).fit(labelled()[:4])
    plain_loop(reference, groups(labelled()[:4], 2), loss_of)
    assert_same_weights(model, reference)


def test_a_large_offset_costs_no_digits():
    shards = [torch.randn(rows, 2) + 1e4 for rows in (300, 500)]
    model = nn.BatchNorm1d(2, momentum=1)
    engine_for(model, step=lambda model, x: model(x).sum(), sync_bn=True).fit(shards)
    exact = torch.cat(shards).double().var(0).float()
    torch.testing.assert_close(model.running_var, exact, rtol=1e-2, atol=0)


def test_under_autocast():
    def loss_of(model, batches):
        with torch.autocast("cpu", torch.bfloat16):
            return cross_entropy(model, batches)

    model, reference = (each.float() for each in twins(LAYERS["2d"]))
    batches = [(x.float(), y) for x, y in labelled()]
    engine_for(model, loss=F.cross_entropy, sync_bn=True, precision="bf16").fit(batches)
    plain_loop(reference, groups(batches, 2), loss_of)
    # bf16 has 8 bits.
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=2**-7)


def test_a_subclass_with_its_own_arithmetic_warns():
    class ByHand(nn.BatchNorm1d):
        def forward(self, x):
            return x - x.mean(0)

    with pytest.warns(dp.InexactWarning, match="can't be synced"):
        engine_for(around(ByHand(4)).double(), loss=F.cross_entropy, sync_bn=True).fit(labelled())


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("through", ["Engine", "DataParallel"])
def test_unsynced_running_statistics_are_those_of_all_rows(devices, momentum, through):
    model, reference = twins(lambda: nn.BatchNorm1d(2, momentum=momentum))
    shards = [torch.zeros(3, 2).double(), 10 + torch.randn(9, 2).double()]
    if through == "Engine":
        engine = engine_for(model, devices(2), step=lambda model, x: model(x).sum())
        with pytest.warns(dp.InexactWarning, match="sync_bn=True"):
            engine.fit(shards, epochs=3)
    for _ in range(3):
        reference(torch.cat(shards))
        if through == "DataParallel":
            wrapped = dp.DataParallel(model.to(devices(1)[0]), devices(2))
            wrapped(torch.cat(shards)).sum().backward()
    assert_close([x.cpu() for x in model.buffers()], list(reference.buffers()))


@unsynced
def test_unsynced_statistics_arrive_from_a_replica_that_ran_alone():
    model, reference = twins(lambda: nn.BatchNorm1d(5))
    x = labelled()[0][0]
    engine_for(model, step=lambda model, x: None if x is None else model(x).sum()).fit([None, x])
    reference(x)
    assert_close(list(model.buffers()), list(reference.buffers()))


def test_one_row_unsynced_names_the_fix():
    with pytest.raises(ValueError, match="sync_bn=True"):
        engine_for(LAYERS["1d"]().double(), loss=F.cross_entropy).fit(labelled([3, 1]))


def test_accumulation_warns():
    engine = engine_for(LAYERS["1d"]().double(), ["cpu"], loss=F.cross_entropy, batches_per_step=2)
    with pytest.warns(dp.InexactWarning, match="across accumulation rounds"):
        engine.fit(labelled([3, 4]))
