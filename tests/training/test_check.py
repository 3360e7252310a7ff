"""`Engine.check` passes sound models, catches planted faults, and changes nothing."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import dpengine as dp
import dpengine.minkowski as ME
from tests.oracle import cross_entropy, engine_for, joined, labelled, mlp, twins
from tests.training.test_whole_batch import dice

EVEN = labelled([6, 7, 6, 7])


def normed():
    return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))


def problems(model, batches=EVEN, **options):
    options = options if "step" in options else {"loss": F.cross_entropy} | options
    return engine_for(model.double(), **options).check(batches).problems


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("loss", [F.cross_entropy, dp.WholeBatch(dice)])
def test_a_sound_model_passes(devices, split, loss, capsys):
    engine = engine_for(normed().double(), devices(2), loss=loss, sync_bn=True, split=split)
    report = engine.check(EVEN)
    assert report.ok, report
    assert max(report.in_sequence, report.as_one_batch) == report.gradient_difference < 1e-12
    assert "No problem found" in capsys.readouterr().err


def test_float32_rounding_is_no_problem():
    batches = [(x.float(), y) for x, y in EVEN]
    assert engine_for(normed(), loss=F.cross_entropy, sync_bn=True).check(batches).ok


def test_a_loss_that_compares_samples():
    assert "dp.WholeBatch" in problems(mlp(), labelled([6] * 4), loss=dice)["sharding"]


def test_unsynced_batch_norm():
    found = problems(normed())
    assert found.keys() == {"sharding", "inexact"}
    assert "sync_bn=True" in found["inexact"]


def test_accumulation_that_is_not_exact():
    found = problems(normed(), sync_bn=True, batches_per_step=4)
    assert "accumulation" in found.pop("inexact")
    assert not found


@pytest.mark.parametrize("how", ["sizes", "ignored labels"])
def test_unequal_batches_without_counts(how):
    batches = labelled([6, 7] if how == "sizes" else [6, 6])
    batches[0][1][: how != "sizes"] = -100
    found = problems(mlp(), batches, step=lambda model, batch: cross_entropy(model, [batch]))
    assert "dp.Mean" in found["counts"]


def test_a_parameter_without_a_gradient():
    model = mlp()
    model[0].spare = nn.Parameter(torch.ones(1))
    found = problems(model)
    assert found.pop("no gradient").startswith("0.spare got no gradient")
    assert not found


class Centred(nn.Linear):
    """Subtracts the mean of the batch before."""

    def __init__(self):
        super().__init__(5, 3)
        self.register_buffer("centre", torch.zeros(5))

    def forward(self, x):
        output = super().forward(x - self.centre)
        self.centre.copy_(x.mean(0))
        return output


def test_state_that_diverges_and_feeds_the_loss():
    found = problems(Centred())
    assert "in centre" in found["state"]
    assert "replication" in found


def test_unbalanced_load():
    assert problems(mlp(), labelled([2, 18])) == {
        "load": "The busiest device gets 1.8 times an even share of the input, and the others "
        "wait for it. Group samples of similar size, or batch by size."
    }


def test_an_infinite_input():
    batches = labelled([4, 4])
    batches[1][0][0, 0] = torch.inf
    assert problems(mlp(), batches)["not finite"].startswith("Replica 1")


def test_padded_batches_are_compared_in_sequence_only():
    batches = [(torch.randn(2, n, 5).double(),) for n in (4, 5)]
    engine = engine_for(mlp().double(), step=lambda model, batch: dp.Sum(model(batch[0]).sum()))
    report = engine.check(batches)
    assert (report.ok, report.as_one_batch, len(report.notes)) == (True, None, 1)
    assert report.in_sequence < 1e-12


def test_nothing_is_changed():
    def run(checked):
        model = twins(normed)[0]
        generator = torch.Generator().manual_seed(0)
        loader = DataLoader(TensorDataset(*joined(EVEN)), 5, shuffle=True, generator=generator)
        engine = engine_for(model, loss=F.cross_entropy, sync_bn=True, seed=0)
        random.seed(0)
        engine.fit(loader)
        model[2].eval()
        if checked:
            engine.check(loader)
        grads = copy.deepcopy([parameter.grad for parameter in model.parameters()])
        modes = [module.training for module in model.modules()]
        engine.fit(loader)
        return model.state_dict(), grads, modes, torch.rand(()), random.random()

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


def test_what_it_would_have_to_change_is_refused():
    with pytest.raises(dp.UsageError, match="use up"):
        problems(mlp(), iter(EVEN))
    with pytest.raises(dp.UsageError, match="lazy"):
        problems(nn.LazyLinear(3))


def deep():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.ReLU()) for _ in range(50)]
    return nn.Sequential(*blocks, nn.Linear(5, 3))


def test_rounding_that_a_deep_network_amplifies_is_no_problem(devices):
    batches = [(x.float(), y) for x, y in labelled([4, 7, 2, 5])]
    report = engine_for(deep(), devices(2), loss=F.cross_entropy, sync_bn=True).check(batches)
    assert report.ok, report
    assert report.gradient_difference > 5e-3
    assert "Rounding alone" in report.notes[0]


def test_a_fault_is_still_found_in_float32():
    batches = [(x.float(), y) for x, y in EVEN]
    assert "sharding" in engine_for(normed(), loss=F.cross_entropy).check(batches).problems


def test_tf32_is_off_inside_and_restored(request):
    torch.set_float32_matmul_precision("high")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    seen = set()

    def switches():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    def step(model, batch):
        seen.add(switches())
        return dp.counted(F.cross_entropy, model(batch[0]), batch[1])

    assert not problems(mlp(), step=step)
    assert (seen, switches()) == ({(False, False)}, (True, True))


def test_an_rnn_in_eval_mode_does_not_use_cudnn(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", True)
    seen = set()

    def step(model, batch):
        seen.add((model.training, torch.backends.cudnn.enabled))
        return dp.counted(F.cross_entropy, model(batch[0][None])[0][0], batch[1])

    assert not problems(nn.GRU(5, 3, num_layers=2, dropout=0.5), step=step)
    assert seen == {(True, True), (False, False)}
    assert torch.backends.cudnn.enabled


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_is_no_problem_in_a_step_that_draws_noise(norm):
    def step(model, batch):
        x, labels = batch
        return dp.counted(F.cross_entropy, model(x + torch.randn_like(x)), labels)

    model = nn.Sequential(norm(nn.Linear(5, 8)), nn.Linear(8, 3)).double()
    report = engine_for(model, step=step).check(EVEN)
    assert report.ok, report
    assert report.in_sequence < 1e-12
    assert "not compared as one" in " ".join(report.notes)
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("clouds", [(1, 1), (2, 1)])
def test_float_coordinates_of_a_single_cloud_are_joined_as_clouds(clouds):
    def batch(count):
        points = [torch.rand(40, 3) * 4 for _ in range(count)]
        coordinates = ME.utils.batched_coordinates(points, dtype=torch.float32)
        return coordinates, torch.randn(40 * count, 2).double(), torch.randint(3, (40 * count,))

    def step(model, batch):
        field = ME.TensorField(batch[1], batch[0])
        return dp.counted(F.cross_entropy, model(field.sparse()).slice(field).F, batch[2])

    model = ME.MinkowskiConvolution(2, 3, kernel_size=3, dimension=3).double()
    report = engine_for(model, step=step).check([batch(count) for count in clouds])
    assert report.ok, report
    assert report.as_one_batch < 1e-12
