"""Random numbers belong to the shard, not to the device or the thread schedule."""

import random
import threading
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import dpengine as dp
from dpengine.parallel.threads.generators import Generators
from tests.oracle import (
    assert_close,
    assert_same_weights,
    cross_entropy,
    engine_for,
    joined,
    labelled,
    mlp,
    twins,
)


class Noisy(nn.Module):
    """Draws from its device's generator, and from all three of the host's."""

    def __init__(self, recompute=None, norm=nn.Identity):
        super().__init__()
        self.stem, self.head = nn.Linear(5, 8), nn.Linear(8, 3)
        self.body = nn.Sequential(nn.Dropout(), nn.Linear(8, 8), norm(8), nn.Dropout())
        self.recompute = recompute

    def forward(self, x):
        x = self.stem(x) * (random.random() + np.random.rand() + torch.rand(()).item())
        if self.recompute is None:
            return self.head(self.body(x))
        return self.head(checkpoint(self.body, x, use_reentrant=self.recompute))


def trained(make, places, batches=None, **options):
    model, _ = twins(make)
    options = {"loss": F.cross_entropy, "seed": 3, "batches_per_step": 4} | options
    engine_for(model, places, **options).fit(batches or labelled(), epochs=2)
    return model.cpu()


def assert_identical(model, reference):
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)


def test_a_seed_repeats_bit_for_bit_and_another_does_not(devices):
    def run(seed):
        loader = DataLoader(TensorDataset(*joined(labelled())), batch_size=5, shuffle=True)
        return trained(Noisy, devices(2), loader, seed=seed)

    first = run(1)
    assert_identical(run(1), first)
    assert not torch.equal(run(2).head.weight, first.head.weight)


@pytest.mark.parametrize("replicas", [2, 4])
def test_the_number_of_devices_does_not_matter(devices, replicas):
    # Another type of device draws other numbers from the same seed.
    alike = [device for device in devices(replicas) if device.type == devices(1)[0].type]
    assert_same_weights(trained(Noisy, alike), trained(Noisy, devices(1)))


def test_separate_generators_need_no_turns(sim):
    def make():
        return nn.Sequential(nn.Linear(5, 3), nn.Dropout())

    meeting = threading.Barrier(2, timeout=20)

    def step(model, batch):
        meeting.wait()
        return dp.counted(F.cross_entropy, model(batch[0]), batch[1])

    batches = labelled()[:4]
    side_by_side = trained(make, [0, 1], batches, loss=None, step=step)
    assert_same_weights(side_by_side, trained(make, [2], batches))


def test_every_shard_of_every_step_gets_other_numbers(devices):
    draws = []

    def step(model, batch):
        draws.append(torch.rand((), device=batch[0].device).item())
        return cross_entropy(model, [batch])

    trained(Noisy, devices(2), loss=None, step=step)
    assert len(set(draws)) == len(draws) == 14


def test_the_models_draws_leave_the_loaders_alone():
    def order(make):
        seen = []

        class Loader:
            def __iter__(self):
                for batch in labelled():
                    seen.append((random.random(), np.random.randn(), torch.rand(()).item()))
                    yield batch

        trained(make, ["cpu"] * 2, Loader())
        return seen

    draws = order(Noisy)
    assert draws == order(lambda: nn.Linear(5, 3))
    assert [normal for _, normal, _ in draws] == np.random.RandomState(3).randn(14).tolist()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm1d])
def test_activation_checkpointing_recomputes_the_same_masks(devices, reentrant, norm):
    options = {"sync_bn": True, "batches_per_step": 3, "batches": labelled()[:6]}
    model = trained(lambda: Noisy(reentrant, norm), devices(3), **options)
    reference = trained(lambda: Noisy(None, norm), devices(3), **options)
    assert_close(list(model.parameters()), list(reference.parameters()))


class LateDrawer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.calls = nn.Linear(5, 3), 0
        self.register_buffer("calls_too", torch.tensor(0))

    def forward(self, x):
        self.calls += 1
        self.calls_too += 1
        x /= 2
        return self.layer(x) * (random.random() if len(x) == 9 else 1)


def test_a_first_draw_late_in_the_run_is_exact_too(devices, capsys):
    sizes = [3, 4, 5, 6, 7, 8, 9, 9]
    model, reference = (trained(LateDrawer, devices(n), labelled(sizes)) for n in (2, 1))
    assert capsys.readouterr().err.count("Running this step again") == 1
    assert_close(list(model.parameters()), list(reference.parameters()))
    assert model.calls == model.calls_too == 8


def test_a_generator_in_the_model_is_drawn_from_in_order():
    class Model(nn.Linear):
        def __init__(self):
            super().__init__(5, 3)
            self.generator = random.Random(0)

        def forward(self, x):
            time.sleep(0.02 * (len(x) in (1, 5)))  # the second replica would get there first
            return super().forward(x) * self.generator.random()

    assert_same_weights(trained(Model, ["cpu"] * 2), trained(Model, ["cpu"]))


def test_bf16_repeats_bit_for_bit_when_a_weight_is_used_often():
    def make():
        return nn.Sequential(*[nn.Linear(5, 5), nn.Tanh()] * 30)

    def run():
        model = twins(make)[0].float()
        batches = [(x.float(), y) for x, y in labelled()]
        engine_for(model, loss=F.cross_entropy, precision="bf16").fit(batches, epochs=5)
        return model

    assert_identical(run(), run())


def test_resuming_repeats_dropout_bit_for_bit():
    def engine(run_dir):
        model = twins(Noisy)[0]
        return engine_for(model, loss=F.cross_entropy, run_dir=run_dir, default_hooks=True, seed=0)

    unbroken, resumed = engine("unbroken"), engine("broken")
    unbroken.fit(labelled(), steps=6)
    engine("broken").fit(labelled(), steps=3)
    resumed.fit(labelled(), steps=6, resume=True)
    assert_identical(resumed.model, unbroken.model)


def test_random_evaluation_and_prediction_do_not_depend_on_the_devices(devices):
    def results(count):
        engine = engine_for(twins(Noisy)[0], devices(count), loss=F.cross_entropy, seed=0)
        torch.manual_seed(0)
        return engine.evaluate(labelled()), *(list(engine.predict(labelled())) for _ in range(2))

    scores, first, second = results(3)
    assert_close((scores, first, second), results(1))
    assert not torch.equal(first[0], second[0])


@pytest.mark.parametrize("recompute", [None, False])
def test_hand_written_loops_draw_in_replica_order(recompute):
    def gradients(apply):
        model = twins(lambda: Noisy(recompute))[0]
        random.seed(0), np.random.seed(0)
        for x, _ in labelled([12] * 3):
            apply(model, x).square().sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    in_parallel = gradients(lambda model, x: dp.DataParallel(model, ["cpu"] * 3)(x))
    assert_close(in_parallel, gradients(lambda model, x: torch.cat(list(map(model, x.chunk(3))))))


def test_a_hand_written_loop_that_begins_to_draw_is_warned_once():
    model = dp.DataParallel(nn.Dropout(0.0), ["cpu"] * 2)
    model(torch.ones(4))
    model.module.p = 0.5
    with pytest.warns(dp.InexactWarning, match="one at a time from now on"):
        model(torch.ones(4))
    model(torch.ones(4))


def test_a_step_that_is_run_again_leaves_the_order_of_hooks():
    def step(model, batch):
        inputs = F.dropout(batch[0]) if len(batch[0]) == 5 else batch[0]
        return F.cross_entropy(model(inputs), batch[1])

    model = mlp().double()
    model.register_forward_hook(lambda module, args, output: output + 1)
    model.register_forward_hook(lambda module, args, output: output * 2, prepend=True)
    hooks = list(model._forward_hooks.items())
    engine_for(model, step=step).fit(labelled())
    assert list(model._forward_hooks.items()) == hooks


def test_numpys_spare_normal_number_is_captured_after_a_restore():
    generators = Generators([])
    np.random.seed(0)
    np.random.randn()
    with_spare, expected = generators.capture(), np.random.randn()
    generators.capture()
    generators.restore(with_spare)
    generators.restore(generators.capture())
    assert np.random.randn() == expected
