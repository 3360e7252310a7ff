"""Checkpoints that leave the frozen weights out."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dpengine as dp
from dpengine.hooks import Checkpoint, Mirror, WeightAverage
from dpengine.parallel.batch.containers import leaves
from dpengine.training.checkpoint import checkpoint_file
from tests.hooks.test_hooks import hook
from tests.oracle import engine_for, labelled

FIXTURES = Path(__file__).parents[1] / "fixtures"
LAST = "run/checkpoints/last.pt"
FROZEN = {"base.weight", "base.bias"}


class Adapted(nn.Module):
    """A frozen layer with an adapter, a teacher, a layer that trains for a time, and statistics."""

    def __init__(self, width=16):
        super().__init__()
        self.base, self.early = nn.Linear(5, width), nn.Linear(5, 5)
        self.adapter, self.teacher = nn.Linear(5, 3), nn.Linear(5, 3)
        self.norm = nn.BatchNorm1d(5, affine=False)
        for layer in (self.base, self.early, self.teacher):
            layer.requires_grad_(False)
        with torch.no_grad():  # as from a file, so that no release of torch draws them otherwise
            for index, weight in enumerate(self.parameters()):
                weight.copy_((torch.arange(weight.numel()).view_as(weight) + index) % 7 / 8 - 0.5)

    def forward(self, x):
        x = self.early(self.norm(x))
        return self.base(x)[:, :3] + self.adapter(x) + self.teacher(x)


class Stages:
    def on_step_start(self, state):
        state.model.early.requires_grad_(state.step == 3)

    def on_step_end(self, state):
        state.model.teacher.weight.data.lerp_(state.model.adapter.weight.data, 0.1)


def engine(run_dir, *hooks, devices=("cpu", "cpu"), model=None, trainable_only=True):
    checkpoint = Checkpoint("1 step", keep=20, trainable_only=trainable_only)
    options = {"run_dir": run_dir, "hooks": [Stages(), WeightAverage(0.8), checkpoint, *hooks]}
    model = model or Adapted().double()
    return engine_for(model, devices, loss=F.cross_entropy, sync_bn=True, **options)


def fit(engine, **options):
    engine.fit(labelled([4] * 6), labelled([4]), epochs=2, **options)
    return engine


def weights_of(engine):
    engine.export("averaged.pt", "averaged")
    return engine.model.state_dict(), torch.load("averaged.pt")


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def test_only_what_never_changed_is_left_out_and_every_step_resumes_exactly(devices):
    unbroken = weights_of(fit(engine("full", devices=devices(2), trainable_only=False)))
    fit(engine("run", devices=devices(2)))
    saved = torch.load(LAST)
    assert unbroken[0].keys() - saved["model"].keys() == FROZEN | {"teacher.bias"}
    assert FROZEN.isdisjoint(saved["hooks"]["WeightAverage.0"])
    assert (saved["format_version"], torch.load("full/checkpoints/last.pt")["format_version"]) == (
        2,
        1,
    )
    for step in (2, 3, 5):
        source = f"run/checkpoints/step-{step:08}.pt"
        resumed = fit(engine(f"from-{step}", devices=devices(2)), resume=source)
        assert_equal(weights_of(resumed), unbroken)
        assert torch.load(f"from-{step}/checkpoints/last.pt")["frozen"] == saved["frozen"]


def test_what_trained_before_a_full_checkpoint_is_kept():
    fit(engine("full", trainable_only=False))
    fit(engine("run"), resume="full/checkpoints/step-00000005.pt")
    assert {"early.weight", "base.weight"} & torch.load(LAST)["model"].keys() == {"early.weight"}


def test_frozen_weights_are_not_copied_and_take_no_room(monkeypatch):
    def on_host(contents):
        sizes.append(sum(x.nbytes for x in leaves(contents) if isinstance(x, torch.Tensor)))
        return copy(contents)

    sizes, copy, model = [], checkpoint_file.on_host, Adapted(20_000).double()
    model.register_buffer("table", torch.ones(2**17))
    monkeypatch.setattr(checkpoint_file, "on_host", on_host)
    fit(engine("run", model=model))
    assert max(*sizes, Path(LAST).stat().st_size) < model.base.weight.nbytes / 10


def test_a_frozen_criterion_and_half_precision_averages_are_left_out():
    def run():
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(5, 5).requires_grad_(False), nn.Linear(5, 3)).bfloat16()
        loss = nn.MSELoss()
        loss.features = nn.Linear(3, 3).requires_grad_(False)
        hooks = [WeightAverage(0.5), Checkpoint(trainable_only=True)]
        return engine_for(model, loss=loss, hooks=hooks, run_dir="run")

    (first := run()).fit([(torch.ones(2, 5).bfloat16(), torch.ones(2, 3).bfloat16())] * 4)
    saved = torch.load(LAST)
    assert (list(saved["criterion"]), len(saved["hooks"]["WeightAverage.0"])) == ([], 2)
    (second := run()).load("last")
    assert_equal(weights_of(second), weights_of(first))


def test_other_frozen_weights_are_noticed_before_anything_is_loaded():
    fit(engine("run"))
    other = engine("run")
    other.model.base.weight.data[3, 2] += 1e-12
    with pytest.raises(dp.UsageError, match=r"other values in base\.weight\. Build"):
        fit(other, resume=True)
    assert_equal(other.model.adapter.weight, Adapted().double().adapter.weight)
    with pytest.warns(RuntimeWarning, match=r"other values in base\.weight\."):
        assert dp.load_weights(other.model, LAST).missing == ["base.weight"]


def test_the_best_a_mirror_and_load_weights(tmp_path):
    url = f"memory://{tmp_path}/mirror"
    first, full = fit(engine("run", Mirror(url))), fit(engine("full", trainable_only=False))
    assert_equal(weights_of(fit(engine("elsewhere", Mirror(url)), resume=True)), weights_of(first))
    fresh = Adapted().double()
    assert not dp.load_weights(fresh, LAST).missing
    assert_equal(fresh.state_dict(), first.model.state_dict())
    for name, each in [("first.pt", first), ("full.pt", full)]:
        each.export(name, "best")
        each.load("best")
    assert_equal(torch.load("first.pt"), torch.load("full.pt"))
    assert_equal(weights_of(first), weights_of(full))


def test_weights_that_a_hook_loads_or_freezes_at_the_start():
    def prepare(state):
        state.model.base.requires_grad_(False).bias.data.fill_(2)

    fit(engine("run", hook(on_fit_start=prepare), model=Adapted().double().requires_grad_()))
    assert FROZEN & torch.load(LAST)["model"].keys() == {"base.bias"}


def test_format_2_still_resumes():
    """The fixture is this file's run at step 2."""
    resumed = fit(engine("resumed"), resume=FIXTURES / "format-2.pt")
    torch.testing.assert_close(weights_of(resumed), weights_of(fit(engine("run"))))
