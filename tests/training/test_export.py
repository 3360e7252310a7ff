"""`Engine.export`, `History.to_csv`, and the weights that come back."""

import csv
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dpengine as dp
from dpengine.hooks import Checkpoint, WeightAverage
from tests.hooks.test_hooks import hook
from tests.oracle import assert_close, engine_for, labelled, mlp
from tests.training.test_checkpoints import files_limited_to, scoring


def trained(*hooks, devices=("cpu", "cpu")):
    """For three epochs, of which the second has the best score."""
    hooks = [*hooks, scoring(3.0, 1.0, 2.0), Checkpoint()]
    engine = engine_for(mlp().double(), devices, loss=F.cross_entropy, hooks=hooks, run_dir="run")
    engine.fit(labelled(), [0], epochs=3)
    return engine


def copy_of(model):
    return {name: x.clone() for name, x in model.state_dict().items()}


@pytest.mark.parametrize("validate", [False, True])
def test_the_best_weights_are_those_that_were_scored_and_the_run_stays(devices, validate):
    def note(state):
        with state.evaluating():
            scored.append(copy_of(state.model))

    scored, average = [], WeightAverage(0.8, validate=validate)
    engine = trained(average, hook(on_evaluation=note), devices=devices(2))
    current = copy_of(engine.model)
    for which in ("best", "averaged", "current"):
        engine.export(f"{which}.pt", which)
    assert_close(torch.load("best.pt"), scored[1])
    assert_close(torch.load("current.pt"), current)
    with average.applied(engine.model):
        assert_close(torch.load("averaged.pt"), engine.model.state_dict())
    assert len(engine.fit(labelled())["train/loss"]) == 16


def test_the_weights_of_an_optimizers_eval_mode_lie_over_the_models():
    engine, path = trained(), "run/checkpoints/best.pt"
    saved, evaluated = torch.load(path), {"0.bias": torch.ones(8).double()}
    torch.save(saved | {"evaluated_model": evaluated}, path)
    engine.export("best.pt", "best")
    dp.load_weights(engine.model, path)
    for weights in (torch.load("best.pt"), engine.model.state_dict()):
        assert_close(weights, saved["model"] | evaluated)


@pytest.mark.parametrize(
    ("hooks", "which", "cause"),
    [
        ([], "last", "must be"),
        ([], "best", "when a validation score improves"),
        ([], "averaged", "need one dp.hooks.WeightAverage"),
        ([WeightAverage()], "averaged", "no average yet"),
    ],
)
def test_weights_that_do_not_exist_are_refused(hooks, which, cause):
    with pytest.raises(dp.UsageError, match=cause):
        engine_for(mlp(), hooks=hooks, run_dir="run").export("weights.pt", which)


class Compiled(nn.Module):
    """Has the keys of `torch.compile`'s wrapper, which takes seconds to import."""

    def __init__(self, module):
        super().__init__()
        self._orig_mod = module


def nested(inner=lambda x: x, outer=lambda x: x):
    return outer(nn.Sequential(nn.Sequential(inner(nn.BatchNorm1d(3))), nn.Linear(3, 3)))


FORMS = [{}, {"inner": Compiled}, {"inner": Compiled, "outer": Compiled}]
FORMS += [{"inner": Compiled, "outer": lambda x: dp.DataParallel(Compiled(x), "cpu")}]


@pytest.mark.parametrize("saved", FORMS)
def test_compiled_modules_match_at_any_depth_either_way(saved):
    source = nested(**saved)
    for form in FORMS:
        report = dp.load_weights(model := nested(**form), source.state_dict())
        assert report.loaded == list(model.state_dict())
        assert_close(list(model.parameters()), list(source.parameters()))


def test_plain_keys_fit_a_model_that_is_not_compiled():
    engine, plain = engine_for(nested(Compiled, Compiled)), nested().state_dict()
    engine.export("plain.pt", plain_keys=True)
    engine.export("own.pt")
    assert list(torch.load("own.pt")) == list(engine.model.state_dict())
    saved = torch.load("plain.pt")
    assert (list(saved), saved._metadata) == (list(plain), plain._metadata)


def test_safetensors_hold_tied_and_strided_weights(devices):
    from safetensors.torch import load_file

    def make():
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Conv2d(2, 2, 2))
        model[1].weight = model[0].weight
        model.register_buffer("view", model[0].weight.detach()[:, 1])
        return model.to(memory_format=torch.channels_last)

    engine = engine_for(make(), devices(1))
    engine.export("model.safetensors")
    engine.export("model.pt")
    assert_close(load_file("model.safetensors"), engine.model.state_dict())
    assert Path("model.safetensors").stat().st_mode == Path("model.pt").stat().st_mode
    other = make()
    assert not dp.load_weights(other, "model.safetensors").missing
    assert_close(other.state_dict(), engine.model.state_dict())


def test_a_failed_export_to_safetensors_leaves_the_earlier_file(monkeypatch):
    engine = engine_for(nn.Linear(30, 30))
    engine.export(path := Path("model.safetensors"))
    before = path.read_bytes()
    with pytest.raises(OSError, match="could not be saved"), files_limited_to(1000):
        engine.export(path)
    for buffer in (torch.eye(2).to_sparse(), torch.ones(1, dtype=torch.complex128)):
        engine.model.register_buffer("odd", buffer)
        with pytest.raises(dp.UsageError, match=r"Export to a \.pt file"):
            engine.export(path)
    with pytest.raises(dp.UsageError, match=r"weights alone\. Use dp\.load_weights"):
        engine.load(path)
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(dp.UsageError, match="pip install safetensors"):
        engine.export(path)
    assert (list(Path().iterdir()), path.read_bytes()) == ([path], before)


def test_a_checkpoint_is_not_saved_under_the_name_of_safetensors():
    saver = hook(on_fit_start=lambda state: state.save("run.safetensors"))
    engine = engine_for(mlp(), hooks=[saver])
    for save in (lambda: engine.save("run.SafeTensors"), lambda: engine.fit([0])):
        with pytest.raises(dp.UsageError, match=r"engine\.export"):
            save()
    assert not list(Path().iterdir())


def test_the_average_warms_up():
    seen, average = [], WeightAverage(0.4, warmup=True, validate=False)
    trained(average, hook(on_step_end=lambda state: seen.append(state.model[0].bias.clone())))
    expected = seen[0]
    for step, bias in enumerate(seen[1:], start=2):
        expected = bias.lerp(expected, min(0.4, (1 + step) / (10 + step)))
    assert_close(average.state_dict()["0.bias"], expected)
    with pytest.raises(dp.UsageError, match="True or False"):
        WeightAverage(warmup=100)


def test_a_history_as_csv():
    history = dp.History()
    history.to_csv("empty.csv")
    assert Path("empty.csv").read_bytes() == b"step\r\n"
    for tag, step, value in [("loss", 2, 5), ("loss", 2, 1 / 3), ("=1+1", 1, -1), ('é,"x', 2, 0)]:
        history.record(tag, step, value)
    history.to_csv("new/history.csv")
    with Path("new/history.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file)) == [
            ["step", "loss", "'=1+1", 'é,"x'],
            ["1", "", "-1.0", ""],
            ["2", repr(1 / 3), "", "0.0"],
        ]
