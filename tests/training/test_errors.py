"""Bad input gets an error that names the cause and the fix."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import dpengine as dp
from dpengine.training.run_dir import holds_a_run
from tests.hooks.test_hooks import hook
from tests.oracle import cross_entropy, engine_for, labelled, mlp, sgd


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": [99]}, "cuda:99 is not available.*'cpu'"),
        ({"devices": "gpu0"}, "'gpu0' is not a device"),
        ({"devices": [-1]}, "-1 is not a device"),
        ({"devices": []}, "empty"),
        ({"devices": 2}, "index or a count"),
        ({"precision": "int8"}, "'fp32', 'bf16'"),
        ({"batches_per_step": 0}, "batches_per_step must be"),
        ({"clip_norm": -1}, "clip_norm must be"),
        ({"loss": nn.MSELoss}, r"such as torch.nn.MSELoss\(\)"),
        ({"loss": F.mse_loss, "step": print}, "not both"),
        ({"optimizer": torch.optim.SGD}, "must be an instance"),
        ({"scheduler": torch.optim.lr_scheduler.StepLR(sgd(mlp()), 1)}, "not a scheduler of"),
        ({"hooks": [dp.hooks.Checkpoint]}, r"Pass Checkpoint\(\)"),
        ({"hooks": dp.hooks.Checkpoint()}, "must be a list"),
        ({"hooks": [print]}, "not a hook"),
        ({"hooks": [hook(on_step_ended=print)]}, "Did you mean on_step_end"),
        ({"hooks": [hook(on_step_end=lambda: None)]}, "one argument"),
    ],
)
def test_arguments(options, message):
    with pytest.raises(dp.UsageError, match=message):
        engine_for(mlp(), **options)


@pytest.mark.parametrize("every", ["often", "0 steps", "1.5 epochs", 500])
def test_intervals(every):
    with pytest.raises(dp.UsageError, match="500 steps"):
        dp.hooks.Checkpoint(every)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"loader": []}, "is empty"),
        ({"loader": iter([])}, "is empty"),
        ({"loader": TensorDataset(torch.ones(3))}, "DataLoader"),
        ({"loader": {"x": 1}}, r"\[batch\]"),
        ({"val_loader": []}, "val_loader is empty"),
        ({"val_loader": iter(labelled())}, "read many times"),
        ({"epochs": 0.5}, "epochs must be"),
        ({"resume": "nowhere.pt"}, "no checkpoint at"),
        ({"loader": [(1, 2, 3)]}, r"needs \(input, target\)"),
    ],
)
def test_a_refused_fit_leaves_the_folder_free(tmp_path, arguments, message):
    options = {"loss": F.cross_entropy, "run_dir": tmp_path, "default_hooks": True}
    with pytest.raises(dp.UsageError, match=message):
        engine_for(mlp().double(), **options).fit(**{"loader": labelled()} | arguments)
    assert not holds_a_run(tmp_path)


outsider = nn.Linear(3, 3).double()


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (None, "without loss= or step="),
        (lambda m, b: m(b[0]), r"no loss.*shape \(3, 3\)"),
        (lambda m, b: {"logits": m(b[0])}, r"no loss.*keys \['logits'\]"),
        (lambda m, b: {"loss": None}, '"loss" is None'),
        (lambda m, b: dp.Mean(m(b[0]), 3), "must be one number"),
        (lambda m, b: dp.Mean(m(b[0]).sum(), b[1]), "count must be one number"),
        (lambda m, b: dp.Mean(m(b[0]).sum(), -1), "not negative"),
        (lambda m, b: m(b[0]).sum().detach(), "doesn't depend on any trainable"),
        (lambda m, b: outsider(m(b[0])).sum(), "from outside the model"),
        (lambda m, b: dp.Sum(m(b[0]).sum()) if len(b[0]) > 3 else m(b[0]).sum(), "same terms"),
    ],
)
def test_a_bad_step_changes_no_weight(step, message):
    model = mlp().double()
    before = model[0].weight.clone()
    with pytest.raises(dp.UsageError, match=message):
        engine_for(model, step=step).fit(labelled())
    assert torch.equal(model[0].weight, before)


def test_a_step_that_uses_the_master():
    model = mlp().double()
    with pytest.raises(dp.UsageError, match="original model's"):
        engine_for(model, step=lambda _, batch: cross_entropy(model, [batch])).fit(labelled())


def test_an_optimizer_of_another_model():
    with pytest.raises(dp.UsageError, match="not the model's"):
        engine_for(mlp(), loss=F.cross_entropy, optimizer=sgd(mlp())).fit(labelled())


def test_evaluating_a_step_that_reports_nothing():
    with pytest.raises(dp.UsageError, match=r"use predict\(\)"):
        engine_for(mlp().double()).evaluate(labelled(), lambda model, batch: model(batch[0]))


def test_run_folders(tmp_path):
    def engine(run_dir):
        return engine_for(mlp().double(), loss=F.cross_entropy, run_dir=run_dir, default_hooks=True)

    engine(tmp_path).fit(labelled())
    with pytest.raises(dp.UsageError, match=r"already holds a run.*resume=True"):
        engine(tmp_path).fit(labelled())
    with pytest.raises(dp.UsageError, match="Pass run_dir="):
        engine(None).fit(labelled(), resume=True)
    with pytest.raises(dp.UsageError, match="can't be created"):
        engine(tmp_path / "checkpoints/last.pt").fit(labelled())


def test_checkpoint_files(tmp_path):
    engine, path = engine_for(mlp()), tmp_path / "file.pt"
    engine.save(path)
    with pytest.raises(dp.UsageError, match="doesn't fit this model"):
        engine_for(nn.Linear(1, 1)).load(path)
    for write, message in [
        (lambda: path.write_bytes(path.read_bytes()[:500]), "damaged"),
        (lambda: torch.save(mlp().state_dict(), path), "plain weights"),
        (lambda: torch.save({"format_version": 99}, path), "Upgrade"),
    ]:
        write()
        with pytest.raises(dp.UsageError, match=message):
            engine.load(path)


def test_state_that_could_not_be_loaded_is_refused_when_saved(tmp_path):
    stateful = hook(on_fit_end=print, state_dict=lambda: {"folder": tmp_path})
    with pytest.raises(dp.UsageError, match="Path"):
        engine_for(mlp(), hooks=[stateful]).save(tmp_path / "file.pt")
