"""One contract for all built-in hooks, and what each is for."""

import json
import threading
import warnings
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import swa_utils

import dpengine as dp
from dpengine import hooks
from dpengine.training.checkpoint import checkpoint_file
from tests.hooks.test_hooks import hook, run
from tests.oracle import (
    assert_close,
    assert_same_weights,
    cross_entropy,
    engine_for,
    groups,
    joined,
    labelled,
    mlp,
    plain_loop,
    sgd,
    twins,
)

ARGUMENTS = {
    "BatchNormMomentum": lambda optimizer: [lambda epoch: 0.1],
    "Mirror": lambda optimizer: [Path("mirror").absolute().as_uri()],
    "Profiler": lambda optimizer: [1, 1],
    "Schedule": lambda optimizer: [torch.optim.lr_scheduler.StepLR(optimizer, 99)],
}


@pytest.mark.parametrize("name", hooks.__all__)
def test_the_contract(name):
    """A hook leaves training alone, survives errors and resuming, and leaves no thread behind."""

    def engine(*others):
        model = twins(mlp)[0]
        optimizer = sgd(model)
        own = getattr(hooks, name)(*ARGUMENTS.get(name, lambda _: [])(optimizer))
        options = {"optimizer": optimizer, "run_dir": "run", "default_hooks": True}
        return engine_for(model, loss=F.cross_entropy, hooks=[own, *others], **options), own

    failing, own = engine(hook(on_step_end=lambda state: 1 / (state.step - 6)))
    with pytest.raises(ZeroDivisionError):
        failing.fit(labelled(), labelled(), epochs=2)
    if hasattr(own, "state_dict"):
        checkpoint_file.write(Path("state.pt"), checkpoint_file.on_host(own.state_dict()))
        (fresh := engine()[1]).load_state_dict(torch.load("state.pt", weights_only=True))
        assert repr(fresh.state_dict()) == repr(checkpoint_file.on_host(own.state_dict()))
    resumed, _ = engine()
    resumed.fit(labelled(), labelled(), epochs=2, resume=True)
    resumed.fit(labelled(), labelled())
    reference = twins(mlp)[0]
    plain_loop(reference, groups(labelled(), 2) * 3, cross_entropy)
    assert_same_weights(resumed.model, reference)
    for thread in threading.enumerate():
        if thread.name.startswith("dpengine") and "replica" not in thread.name:
            thread.join(10)
            assert not thread.is_alive()


def test_hooks_see_batches_and_outputs_if_they_ask():
    def step(model, batch):
        logits = model(batch[0])
        return {"loss": dp.counted(F.cross_entropy, logits, batch[1]), "logits": logits}

    seen = []
    spy = hook(
        on_step_start=lambda state: setattr(state, "wants_outputs", state.step == 0),
        on_step_end=lambda state: seen.append((state.batches, state.outputs)),
    )
    model, reference = twins(mlp)
    engine_for(model, step=step, hooks=[spy]).fit(labelled()[:4])
    assert_close([batches for batches, _ in seen], groups(labelled()[:4], 2))
    assert_close([each["logits"] for each in seen[0][1]], [reference(x) for x, _ in labelled()[:2]])
    assert (seen[0][1][0]["logits"].requires_grad, seen[1][1]) == (False, [])


def test_early_stopping_counts_across_a_resume():
    scores = iter([5.0, 4.0, 3.95, 9.0, 6.0, 0.0])

    def fit(**options):
        validation = hooks.Validation("2 steps", lambda model, batch: next(scores))
        engine = run("run", hooks.EarlyStopping(2, margin=0.1), validation)
        return engine.fit(labelled(), labelled()[:1], resume=True, **options).steps("val/loss")

    assert fit(steps=7) == [2, 4, 6, 7]  # the closing validation doesn't count
    assert fit(steps=99) == [2, 4, 6, 7, 8]


def test_the_weight_average_is_torchs_and_is_what_validation_scores():
    def make():
        return nn.Sequential(nn.BatchNorm1d(5), mlp())

    (model, reference), average = twins(make), hooks.WeightAverage(0.7)
    engine = engine_for(model, loss=F.cross_entropy, sync_bn=True, hooks=[average])
    history = engine.fit(labelled(), labelled())
    update = swa_utils.get_ema_multi_avg_fn(0.7)
    expected, optimizer = (
        swa_utils.AveragedModel(reference, None, None, update, True),
        sgd(reference),
    )
    for batches in groups(labelled(), 2):
        plain_loop(reference, [batches], cross_entropy, optimizer)
        expected.update_parameters(reference)
    assert history["val/loss"] == pytest.approx([cross_entropy(expected.eval(), labelled()).item()])
    with average.applied(model):
        assert_close(list(model.parameters()), list(expected.parameters()))
    assert_same_weights(model, reference)


def test_batch_norm_momentum_follows_the_epoch():
    seen = set()

    def step(model, batch):
        seen.add(model[0].momentum)
        return cross_entropy(model, [batch])

    model = nn.Sequential(nn.BatchNorm1d(5), mlp()).double()
    schedule = hooks.BatchNormMomentum(lambda epoch: 0.5 ** (epoch + 1))
    engine_for(model, step=step, sync_bn=True, hooks=[schedule]).fit(labelled(), epochs=2)
    assert seen == {0.5, 0.25}


def test_the_cache_is_released_at_the_interval(sim, monkeypatch):
    released = []
    monkeypatch.setattr(torch.sim, "empty_cache", lambda: released.append(None), raising=False)
    options = {"loss": F.cross_entropy, "hooks": [hooks.ReleaseCache("3 steps")]}
    engine_for(mlp().double(), [0, 1], **options).fit(labelled(), epochs=2)
    assert len(released) == 2


def test_the_trace_has_every_replicas_thread():
    run("run", hooks.Profiler(steps=2, skip=1)).fit(labelled())
    events = json.loads(Path("run/trace-2.json").read_text())["traceEvents"]
    threads = [event["tid"] for event in events if event.get("name") == "aten::tanh"]
    assert (len(threads), len(set(threads))) == (4, 2)


def test_a_stuck_replica_is_named_with_its_stack():
    warned, messages = threading.Event(), []

    def step(model, batch):
        if len(batch[0]) == 7:
            assert warned.wait(30), "this line is stuck"
        return cross_entropy(model, [batch])

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda text, *_: (
            messages.append(str(text)) or ("this line" in str(text) and warned.set())
        )
        options = {"step": step, "hooks": [hooks.Faults(stuck_after="0.2 s")]}
        engine_for(mlp().double(), **options).fit(labelled())
    assert any(text.startswith("Replica 1 on cpu") and "after step 1" in text for text in messages)


def test_metric_objects_in_training_and_evaluation():
    from torchmetrics.classification import MulticlassAUROC, MulticlassF1Score

    def step(model, batch):
        logits, labels = model(batch[0]), batch[1]
        loss = dp.counted(F.cross_entropy, logits, labels)
        return {
            "loss": loss,
            "f1": dp.Metric(f1, logits, target=labels),
            "auroc": dp.Metric(model.auroc, logits, labels),
        }

    def expected(batches):
        x, y = joined(batches)
        return [kind(3)(model(x), y).item() for kind in (MulticlassF1Score, MulticlassAUROC)]

    class Model(nn.Sequential):
        def forward(self, x):
            return self[2](self[1](self[0](x)))

    model, f1, batches = Model(*mlp()).double(), MulticlassF1Score(3), labelled([20, 31, 17])
    model.auroc = MulticlassAUROC(3)
    first_step = expected(batches[:2])
    history = engine_for(model, step=step).fit(batches, batches)
    assert [history["train/f1"][0], history["train/auroc"][0]] == pytest.approx(first_step)
    assert history["val/f1"] + history["val/auroc"] == pytest.approx(expected(batches))


def test_the_run_folder_has_a_log_the_configuration_and_the_history():
    settings = Namespace(data=Path("données"), depth=[1, 2], limit=float("inf"))
    not_a_number = hook(on_fit_end=lambda state: state.log("odd", float("nan")))
    history = run("run", hooks.Record(settings), not_a_number).fit(labelled(), labelled())

    def read(name):
        return json.loads(Path("run", name).read_text(), parse_constant=pytest.fail)

    assert read("config.json")["settings"] == {"data": "données", "depth": [1, 2], "limit": "inf"}
    assert read("config.json")["optimizers"][0]["momentum"] == 0.9
    assert read("config.json")["versions"]["torch"] == torch.__version__
    assert read("history.json")["train/loss"] == {
        "steps": [1, 2, 3, 4],
        "values": history["train/loss"],
    }
    assert read("history.json")["odd"]["values"] == [None]
    with pytest.raises(ZeroDivisionError):
        run("run", hook(on_step_end=lambda state: 1 / 0)).fit(labelled(), resume=True)
    log = Path("run/log.txt").read_text()
    for line in (
        "Training on cpu",
        "Validation at",
        "Finished at step 4",
        "Resuming from",
        "ZeroDiv",
    ):
        assert line in log


def test_a_stuck_loader_is_named_with_its_stack():
    warned, messages = threading.Event(), []

    def loader():
        yield from labelled()[:2]
        assert warned.wait(30), "this line is stuck"
        yield from labelled()[2:]

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda text, *_: (
            messages.append(str(text)) or ("this line" in str(text) and warned.set())
        )
        options = {"loss": F.cross_entropy, "hooks": [hooks.Faults(stuck_after="0.2 s")]}
        history = engine_for(mlp().double(), **options).fit(loader())
    assert any("which called fit" in text and "this line" in text for text in messages)
    assert history.steps("train/loss") == [1, 2, 3, 4]
