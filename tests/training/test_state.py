"""State that forward writes, and steps that go wrong."""

import signal
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dpengine as dp
from dpengine.training.checkpoint import checkpoint_file
from tests.oracle import (
    assert_same_weights,
    cross_entropy,
    engine_for,
    groups,
    joined,
    labelled,
    mlp,
    plain_loop,
    twins,
    unsynced,
)


class Writing(nn.Linear):
    def __init__(self, write):
        super().__init__(5, 3)
        self.register_buffer("total", torch.zeros(()))
        self.rows, self.write = 0, write

    def forward(self, x):
        self.write(self, x)
        return super().forward(x)


WRITES = {
    "total": lambda self, x: self.total.add_(len(x)),
    "total, through data": lambda self, x: self.total.data.add_(len(x)),
    "total, rebound": lambda self, x: setattr(self, "total", self.total + len(x)),
    "rows": lambda self, x: setattr(self, "rows", self.rows + len(x)),
    "bias": lambda self, x: self.bias.data.add_(len(x)),
}


@pytest.mark.parametrize("name", WRITES)
def test_the_first_replicas_state_is_kept_and_what_diverged_is_named(devices, name):
    model, reference = twins(lambda: Writing(WRITES[name]))
    standstill = torch.optim.SGD(model.parameters(), lr=0)
    with pytest.warns(dp.InexactWarning, match=f"in {name.split(',')[0]}[.]") as caught:
        engine_for(model, devices(2), loss=F.cross_entropy, optimizer=standstill).fit(labelled())
    for x, _ in labelled()[::2]:
        reference(x)
    assert len(caught) == 1
    assert model.rows == reference.rows
    assert_same_weights(model, reference)


def test_a_weight_that_every_replica_edits_alike_is_edited_once(devices):
    model, reference = twins(lambda: Writing(lambda self, x: self.weight.data.mul_(0.9)))
    engine_for(model, devices(3), loss=F.cross_entropy).fit(labelled(), epochs=2)
    plain_loop(reference, groups(labelled(), 3) * 2, cross_entropy)
    assert_same_weights(model, reference)


def test_a_shared_weight_that_is_first_written_later_is_named():
    model = Writing(lambda self, x: len(x) == 7 and self.bias.data.mul_(0.9)).double()
    with pytest.warns(dp.InexactWarning, match="in bias"):
        engine_for(model, loss=F.cross_entropy).fit(labelled())


FEATURES = {}


def keep_globally(module, args, output):
    remember(output)


def remember(feature):
    FEATURES["hidden"] = feature


@pytest.mark.parametrize("where", ["closure", "global", "variable"])
def test_a_feature_that_a_hook_keeps_outside_the_model(devices, where):
    features, variable = FEATURES if where == "global" else {}, None
    last_wrote = threading.Event()

    def keep_in_variable(module, args, output):
        nonlocal variable
        variable = output

    def loss_of(model, batches):
        loss = cross_entropy(model, batches)
        rows = len(joined(batches)[0])
        # Given the chance, the second replica would overwrite the first's feature.
        last_wrote.set() if rows == 7 else last_wrote.wait(0.2 * (rows == 1))
        return loss + features.pop("hidden", variable).square().mean()

    def step(model, batch):
        return dp.Mean(loss_of(model, [batch]), len(batch[0]))

    hooks = {"global": keep_globally, "variable": keep_in_variable}
    model, reference = twins(mlp)
    for each in (model, reference):
        each[1].register_forward_hook(hooks.get(where, lambda m, a, x: features.update(hidden=x)))
    engine_for(model, devices(2), step=step).fit(labelled())
    plain_loop(reference, groups(labelled(), 2), loss_of)
    assert_same_weights(model, reference)


def test_an_optimized_tensor_outside_the_model_is_an_error():
    model, scale = mlp().double(), torch.ones((), requires_grad=True)
    optimizer = torch.optim.SGD([*model.parameters(), scale], lr=0.1)
    engine = engine_for(model, optimizer=optimizer, step=lambda m, b: scale * cross_entropy(m, [b]))
    with pytest.raises(dp.UsageError, match="from outside the model"):
        engine.fit(labelled())


def normed():
    return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


@unsynced
@pytest.mark.parametrize("replica", [0, 1, 2])
@pytest.mark.parametrize(("make", "sync_bn"), [(mlp, False), (normed, False), (normed, True)])
def test_an_infinite_input_changes_nothing_and_its_replica_is_named(
    devices, replica, make, sync_bn
):
    model, reference = twins(make)
    batches = labelled([3, 4, 5] * 3)
    batches[3 + replica][0][0, 0] = torch.inf
    options = {"loss": F.cross_entropy, "sync_bn": sync_bn, "clip_norm": 1}
    with pytest.warns(RuntimeWarning, match=rf"Step 2 .* from replica {replica} on [^,]*$"):
        engine_for(model, devices(3), **options).fit(batches)
    engine_for(reference, ["cpu"] * 3, **options).fit(batches[:3] + batches[6:])
    assert_same_weights(model, reference)


@pytest.mark.parametrize("replica", [0, 1])
def test_a_gradient_that_is_not_finite_is_traced_and_a_streak_is_an_error(replica):
    def step(model, batch):
        return (model(batch[0]).square().sum() * (len(batch[0]) - 3 - replica) ** 2).sqrt()

    model, reference = twins(mlp)
    with (
        pytest.warns(RuntimeWarning),
        pytest.raises(FloatingPointError, match=f"Step 20 .* from replica {replica} on cpu. That"),
    ):
        engine_for(model, step=step).fit(labelled([3, 4]), steps=30)
    assert_same_weights(model, reference)


def signal_main_thread(number):
    signal.pthread_kill(threading.main_thread().ident, number)


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
@pytest.mark.parametrize("when", ["forward", "barrier", "save"])
def test_a_signal_stops_the_run_between_steps(number, error, when, monkeypatch):
    pending, save = [number], checkpoint_file.on_host

    def interrupt(now):
        if now and pending:
            signal_main_thread(pending.pop())

    def step(model, batch):
        interrupt(when == "barrier" and len(batch[0]) == 7)  # replica 0 gets there first
        output = model(batch[0])
        interrupt(when == "forward" and len(batch[0]) == 7)
        return dp.counted(F.cross_entropy, output, batch[1])

    def engine(model):
        hooks = [dp.hooks.Checkpoint("2 steps" if when == "save" else "9 steps")]
        return engine_for(model, step=step, sync_bn=True, run_dir="run", hooks=hooks)

    def copy_for_saving(contents):
        interrupt(when == "save" and contents["step"])
        return save(contents)

    monkeypatch.setattr(checkpoint_file, "on_host", copy_for_saving)
    (model, reference), before = twins(normed), signal.getsignal(number)
    with pytest.raises(error):
        engine(twins(normed)[0]).fit(labelled())
    assert signal.getsignal(number) is before
    assert torch.load("run/checkpoints/last.pt")["step"] == 2
    engine(model).fit(labelled(), resume=True)
    plain_loop(reference, groups(labelled(), 2), cross_entropy)
    assert_same_weights(model, reference)


def test_a_second_ctrl_c_does_not_wait_for_a_stuck_replica():
    release, states = threading.Event(), []

    class Spy:
        def on_fit_start(self, state):
            states.append(state)

    def step(model, batch):
        if len(batch[0]) == 7 and not release.is_set():
            signal_main_thread(signal.SIGINT)
            while not states[0].interrupted:
                release.wait(0.001)
            signal_main_thread(signal.SIGINT)
            assert release.wait(60)
        return dp.counted(F.cross_entropy, model(batch[0]), batch[1])

    model, reference = twins(mlp)
    engine = engine_for(model, step=step, hooks=[Spy()])
    with pytest.raises(KeyboardInterrupt):
        engine.fit(labelled())
    release.set()
    engine.fit(labelled())
    plain_loop(reference, groups(labelled(), 2), cross_entropy)
    assert_same_weights(model, reference)


def test_fit_works_off_the_main_thread():
    model, reference = twins(mlp)
    thread = threading.Thread(target=engine_for(model, loss=F.cross_entropy).fit, args=[labelled()])
    thread.start()
    thread.join()
    plain_loop(reference, groups(labelled(), 2), cross_entropy)
    assert_same_weights(model, reference)
