"""`evaluate` and `predict`."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dpengine as dp
from tests.oracle import assert_close, engine_for, joined, labelled, mlp, twins, unsynced

layouts = pytest.mark.parametrize(("replicas", "split"), [(1, False), (3, False), (2, True)])


def with_dropout():
    return nn.Sequential(nn.Dropout(), nn.BatchNorm1d(5), mlp())


@layouts
def test_evaluation_counts_every_sample_once(devices, replicas, split):
    def step(model, batch):
        logits, labels = model(batch[0]), batch[1]
        seen = F.one_hot(labels, 3).sum(0)
        return {
            "loss": dp.counted(F.cross_entropy, logits, labels),
            "samples": dp.Sum(len(labels)),
            "seen": dp.Sum(seen),
            "first": dp.Sum(seen, finish=lambda total: {"share": total[0].double() / total.sum()}),
            "nested": {"centre": dp.Mean(logits.mean(0), len(labels))},
            "never": dp.Mean(float("nan"), 0),
            "logits": logits,
            "name": "ignored",
        }

    model, reference = twins(with_dropout)
    scores = engine_for(model, devices(replicas), split=split).evaluate(iter(labelled()), step)
    x, y = joined(labelled())
    logits = reference.eval()(x)
    expected = {
        "loss": F.cross_entropy(logits, y).item(),
        "samples": 38,
        "seen": y.bincount(),
        "first/share": (y == 0).sum().item() / 38,
        "nested/centre": logits.mean(0),
    }
    assert_close(scores, expected)
    assert model.training


def test_long_sums_keep_their_digits(devices):
    def step(model, x):
        return {"big": dp.Sum(x.long().sum() * (2**55 + 1)), "ones": dp.Sum(x.bfloat16().sum())}

    scores = engine_for(mlp(), devices(2)).evaluate([torch.ones(1)] + [torch.ones(3)] * 20, step)
    assert scores == {"big": 61 * (2**55 + 1), "ones": 61}


@layouts
def test_predictions_come_one_per_batch_in_order(devices, replicas, split):
    model, reference = twins(with_dropout)
    engine = engine_for(model, devices(replicas), split=split, step=lambda *_: 1 / 0)
    for output, (x, _) in zip(engine.predict(labelled()), labelled(), strict=True):
        assert model.training
        assert torch.is_grad_enabled()
        assert output.is_cpu
        assert not output.requires_grad
        assert_close(output, reference.eval()(x))


def test_prediction_is_lazy_and_calls_the_model_by_the_batchs_form():
    engine, x = engine_for(nn.Linear(2, 2)), torch.ones(1, 2)
    batches = iter([x, [x], {"input": x}, x, x])
    outputs = engine.predict(batches)
    assert_close([next(outputs) for _ in range(3)], [engine.model(x)] * 3)
    assert len(list(batches)) == 1


@unsynced
def test_training_works_after_an_evaluation_in_inference_mode():
    engine = engine_for(with_dropout().double(), loss=F.cross_entropy)
    with torch.inference_mode():
        engine.evaluate(labelled())
    assert len(engine.fit(labelled([4] * 4))["train/loss"]) == 2


def test_evaluate_defaults_to_the_validation_hooks_step():
    hook = dp.hooks.Validation(step=lambda model, batch: {"seen": dp.Sum(len(batch[0]))})
    engine = engine_for(mlp().double(), loss=F.cross_entropy, hooks=[hook])
    assert engine.evaluate(labelled((3, 4))) == {"seen": 7}
