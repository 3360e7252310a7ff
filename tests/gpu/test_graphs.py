"""`cuda_graphs=True` gives the eager step's results, or says why it runs eagerly."""

import random
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import dpengine as dp
from dpengine.training.graphs import graph, graphed_step
from tests.oracle import (
    assert_close,
    assert_same_weights,
    cross_entropy,
    engine_for,
    groups,
    labelled,
    mlp,
    plain_loop,
    twins,
    unsynced,
)

pytestmark = pytest.mark.gpu

SIZES = (3, 11, 2)


@pytest.fixture
def replays(monkeypatch):
    """The graphs that training steps have replayed, once for each time."""
    seen, replay = [], graphed_step.GraphedStep._replay

    def noted(self, replica, graph, batch):
        seen.append(graph)
        return replay(self, replica, graph, batch)

    monkeypatch.setattr(graphed_step.GraphedStep, "_replay", noted)
    return seen


def gpus(count=3):
    return [index % torch.cuda.device_count() for index in range(count)]


def counted(model, batch):
    return dp.counted(F.cross_entropy, model(batch[0]), batch[1])


def trained(make, batches, cuda_graphs, places=None, val=None, **options):
    model = twins(make)[0]
    options = {"step": counted, "seed": 0, "cuda_graphs": cuda_graphs} | options
    history = engine_for(model, places or gpus(), **options).fit(batches, val)
    return {name: x.cpu() for name, x in model.state_dict().items()}, dict(history)


def assert_as_eager(make, batches, **options):
    eager, graphed = (trained(make, batches, each, **options) for each in (False, True))
    # One GPU has buckets only for its graphs, so it sums the norm in another order.
    norms = [history.pop("vitals/grad_norm") for _, history in (graphed, eager)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-12)
    torch.testing.assert_close(graphed, eager, rtol=0, atol=0)


def noisy():
    return nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Dropout(), mlp())


def replays_due(steps, places):
    """A GPU replays a shape that it has had twice in earlier steps."""
    seen, due = Counter(), 0
    for step in steps:
        dealt = [(i % len(places), len(x)) for i, (x, _) in enumerate(step)]
        due += sum(seen[i, size] >= 2 for i, size in dealt if places[i].type == "cuda")
        seen.update(dealt)
    return due


@pytest.mark.parametrize("per_step", [3, 6, 5])
def test_uneven_batches_give_the_plain_loops_weights(devices, replays, per_step):
    model, reference = twins(mlp)
    batches = labelled(SIZES * 12 + (7,))
    batches[-5][1].fill_(-100)  # a count of 0, which only the device knows of
    options = {"loss": F.cross_entropy, "batches_per_step": per_step, "cuda_graphs": True}
    history = engine_for(model, devices(3), **options).fit(batches)
    assert_close(
        history["train/loss"], plain_loop(reference, groups(batches, per_step), cross_entropy)
    )
    assert_same_weights(model, reference)
    assert len(replays) == replays_due(groups(batches, per_step), devices(3))


@unsynced
@pytest.mark.filterwarnings("ignore:BatchNorm can't normalise across")
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("rounds", [1, 2])
def test_dropout_and_batch_norm_are_the_same_bit_for_bit(replays, count, rounds):
    batches = labelled(SIZES * 8 + (4,))
    assert_as_eager(noisy, batches, places=gpus(count), batches_per_step=count * rounds)
    assert len(replays) >= 12


@unsynced
def test_replicas_on_one_gpu_draw_what_they_would_eagerly(replays):
    assert_as_eager(noisy, labelled(SIZES * 6), places=[0, 0, 0])
    assert len(replays) == 12


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_autocast_and_loss_scaling(replays, precision):
    class Single(nn.Sequential):
        def double(self):
            return self

    batches = [(x.float(), y) for x, y in labelled(SIZES * 8)]
    assert_as_eager(lambda: Single(*mlp()), batches, precision=precision)
    assert len(replays) == 18


@unsynced
def test_checkpointing_unused_weights_several_terms_and_metrics(replays):
    class Hits:
        def reset(self):
            self.hits = 0

        def update(self, logits, labels):
            self.hits += int((logits.argmax(1) == labels).sum())

        def compute(self):
            return self.hits

    def make():
        return nn.ModuleList([nn.Linear(5, 5), nn.BatchNorm1d(5), mlp(), nn.Linear(2, 2)])

    def step(model, batch):
        options = {"use_reentrant": False, "preserve_rng_state": False}
        logits = model[2](checkpoint(model[1], model[0](batch[0]), **options))
        loss = dp.counted(F.cross_entropy, logits, batch[1]) + dp.Sum(logits.square().sum() / 50)
        loss += logits.mean() + dp.Mean(logits.sum() * torch.nan, 0)
        return {"loss": loss, "hits": dp.Metric(hits, logits, batch[1]), "rows": len(logits)}

    hits = Hits()
    assert_as_eager(make, labelled(SIZES * 6), step=step)
    assert len(replays) == 12


def test_a_term_that_counts_nothing_is_left_out_although_the_graph_has_it(replays):
    def step(model, batch):
        logits, counts = model(batch[0]), batch[1] > 0
        return counted(model, batch) + dp.Mean(
            (logits[:, 0] * counts).sum() / counts.sum(), counts.sum()
        )

    batches = labelled((9, 11, 8) * 8)
    for index in (13, 19):
        batches[index][1].zero_()
    assert_as_eager(mlp, batches, step=step)
    assert replays


@unsynced
def test_changes_to_the_model_are_seen_and_a_validation_is_none(replays):
    class Change:
        def on_step_end(self, state):
            model = state.model
            if state.step == 8:
                model[2].p = 0.1
            elif state.step == 16:
                model[0].requires_grad_(False)
            elif state.step == 24:
                model[3][0].weight.data = model[3][0].weight.data * 0.5
            elif state.step == 32:
                model[3][1] = nn.Sigmoid()

    hooks = [Change(), dp.hooks.Validation("3 steps")]
    assert_as_eager(noisy, labelled(SIZES * 40), hooks=hooks, val=labelled(SIZES))
    assert len(set(replays)) == 5 * 3


def test_the_number_of_graphs_is_bounded(replays):
    sizes = [size for size in range(1, 13) for _ in range(4)]
    assert_as_eager(mlp, labelled(sizes), places=gpus(1))
    assert len(set(replays)) == graphed_step.MOST_GRAPHS


def test_a_prepared_step_captures_only_its_second_part(replays):
    def prepare(model, batch):
        keep = batch["y"].nonzero()[:, 0]  # waits for the GPU
        padding = 12 - len(keep)
        x, y = batch["x"][keep], batch["y"][keep]
        return F.pad(x, (0, 0, 0, padding)), F.pad(y, (0, padding), value=-100)

    model, reference = twins(mlp)
    pairs = labelled([12, 7, 9, 10, 11, 8, 12, 6] * 3)
    batches = [{"x": x, "y": y, "file": str(i)} for i, (x, y) in enumerate(pairs)]
    engine = engine_for(model, gpus(), step=dp.PreparedStep(prepare, counted), cuda_graphs=True)
    engine.fit(batches, batches)
    plain_loop(reference, groups([(x[y > 0], y[y > 0]) for x, y in pairs], 3), cross_entropy)
    assert_same_weights(model, reference)
    assert len(replays) == 18


def test_outputs_and_kept_gradients_are_not_overwritten(replays):
    kept = []

    class Keep:
        def on_step_start(self, state):
            state.wants_outputs = state.step == 4

        def on_gradients(self, state):
            assert len(state.outputs) == (state.step == 4)
            kept.append((grad := state.model[0].weight.grad, grad.clone()))

    trained(mlp, labelled([4] * 8), True, gpus(1), hooks=[Keep()])
    assert len(replays) == 5
    assert all(torch.equal(*pair) for pair in kept)


@unsynced
def test_a_resumed_run_is_the_unbroken_one_bit_for_bit(replays):
    def legs(run_dir, *stops):
        for steps in stops:
            model = twins(noisy)[0]
            options = {"run_dir": run_dir, "default_hooks": True, "seed": 0, "cuda_graphs": True}
            engine = engine_for(model, gpus(), loss=F.cross_entropy, **options)
            engine.fit(labelled(SIZES * 5), steps=steps, resume=True)
        return model.state_dict()

    torch.testing.assert_close(legs("broken", 4, 7, 12), legs("whole", 12), rtol=0, atol=0)
    assert len(replays) == 3 * (6 + 10)


def reads_the_loss(model, batch):
    loss = counted(model, batch)
    assert loss.value.item() > 0
    return loss


def draws_on_the_host(model, batch):
    return counted(model, batch) * random.random()


def counts_its_calls(model, batch):
    model.calls = getattr(model, "calls", 0) + 1
    return counted(model, batch)


def leaves_the_device(model, batch):
    if torch.cuda.is_current_stream_capturing():
        torch.cuda.current_stream().synchronize()  # this spoils the capture itself
    return counted(model, batch)


def whole_batch(model, batch):
    return dp.WholeBatch(F.cross_entropy)(model(batch[0]), batch[1])


@unsynced
@pytest.mark.parametrize(
    ("options", "sizes", "reason"),
    [
        ({"step": reads_the_loss}, SIZES * 5, "assert loss.value.item() > 0"),
        ({"step": draws_on_the_host}, SIZES * 5, "draws random numbers on the CPU"),
        ({"step": counts_its_calls}, SIZES * 5, "forward assigns to an attribute of model"),
        ({"step": leaves_the_device}, SIZES * 5, "this spoils the capture itself"),
        ({"step": whole_batch}, SIZES * 5, "dp.WholeBatch"),
        ({"sync_bn": True}, SIZES * 5, "synced BatchNorm"),
        ({}, range(2, 62), "batch[0] keeps changing"),
    ],
)
def test_what_cannot_be_captured_runs_eagerly_and_says_why(replays, capsys, options, sizes, reason):
    assert_as_eager(noisy, labelled(sizes), **options)
    said = capsys.readouterr().err
    assert said.count("The step runs eagerly") == 1
    assert reason in said
    assert not replays


def test_a_model_that_changes_at_every_step_is_not_captured_for_ever(replays, capsys):
    class Anneal:
        def on_step_end(self, state):
            state.model[0].p = 1 / (1 + state.step)

    assert_as_eager(
        lambda: nn.Sequential(nn.Dropout(), mlp()), labelled(SIZES * 16), hooks=[Anneal()]
    )
    assert "the model changes every few steps" in capsys.readouterr().err
    assert len(replays) <= 4 * 3


@unsynced
@pytest.mark.parametrize(
    ("wrong", "part"), [("_forward", "'loss'"), ("_backward", "gradient"), (None, "model's state")]
)
def test_a_wrong_replay_is_caught_before_it_is_used(replays, monkeypatch, wrong, part):
    class Faulty:
        def __init__(self, real, spoil):
            self.replay = lambda: (real.replay(), spoil())

    def capture(self, replica, batch):
        real_capture(self, replica, batch)
        spoilt = {
            "_forward": self._report["loss"].terms[0].value,
            "_backward": self._gradients[0].flat,
            None: replica.module.model[1].running_var,
        }[wrong]
        name = wrong or "_backward"
        setattr(self, name, Faulty(getattr(self, name), lambda: spoilt.mul_(1.001)))

    real_capture = graph.StepGraph.__init__
    monkeypatch.setattr(graph.StepGraph, "__init__", capture)
    with pytest.warns(RuntimeWarning, match=f"gave another {part} than an eager run") as caught:
        assert_as_eager(noisy, labelled(SIZES * 5))
    assert sum(each.category is RuntimeWarning for each in caught) == 1
    assert not replays


def test_a_global_that_changes_is_caught_by_a_later_check():
    weight = [1.0]

    class Anneal:
        def on_step_end(self, state):
            weight[0] *= 0.99

    def step(model, batch):
        return counted(model, batch) * weight[0]

    with pytest.warns(RuntimeWarning, match="such as a global"):
        trained(mlp, labelled([4] * 70), True, gpus(1), step=step, hooks=[Anneal()])


def test_running_out_of_memory_frees_the_graphs(replays, capsys):
    def step(model, batch):
        if len(batch[0]) == 7 and not failed:
            failed.append(None)
            raise torch.OutOfMemoryError
        return counted(model, batch)

    model, reference = twins(mlp)
    batches, failed = labelled(SIZES * 4 + (7, 3, 3) + SIZES), []
    engine_for(model, gpus(), step=step, cuda_graphs=True).fit(batches)
    plain_loop(reference, groups(batches, 3), cross_entropy)
    assert_same_weights(model, reference)
    assert "the graphs leave too little memory" in capsys.readouterr().err


def test_a_step_that_edits_its_batch_is_captured_from_the_unedited_one(replays):
    def step(model, batch):
        return counted(model, (batch["x"].mul_(2), batch["y"])) * batch.pop("weight", 1.0)

    assert_as_eager(
        mlp, [{"x": x, "y": y, "weight": 0.1} for x, y in labelled(SIZES * 5)], step=step
    )
    assert replays
