"""N replicas give the weights of a plain loop over the same samples."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dpengine as dp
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
    twins,
)

replica_counts = pytest.mark.parametrize("replicas", [1, 2, 3])


@replica_counts
@pytest.mark.parametrize("per_step", [None, 3, 5])
def test_dense_model(devices, replicas, per_step):
    model, reference = twins(mlp)
    engine = engine_for(
        model, devices(replicas), loss=nn.CrossEntropyLoss(), batches_per_step=per_step
    )
    history = engine.fit(labelled(), epochs=2)
    losses = plain_loop(reference, groups(labelled(), per_step or replicas) * 2, cross_entropy)
    assert_same_weights(model, reference)
    assert history["train/loss"] == pytest.approx(losses, abs=1e-9)


@replica_counts
@pytest.mark.parametrize("per_step", [1, 2])
@pytest.mark.parametrize("how", ["criterion", "plain tensor"])
def test_split_batches(devices, replicas, per_step, how):
    model, reference = twins(mlp)
    plain = {"step": lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])}
    options = plain if how == "plain tensor" else {"loss": F.cross_entropy}
    engine = engine_for(model, devices(replicas), split=True, batches_per_step=per_step, **options)
    engine.fit(labelled())
    plain_loop(reference, groups(labelled(), per_step), cross_entropy)
    assert_same_weights(model, reference)


class TwoHeads(nn.Module):
    """Returns a dict with a loss whose two terms have different counts."""

    def __init__(self):
        super().__init__()
        self.classes, self.boxes = mlp(), nn.Linear(5, 1)

    def terms(self, x, y):
        logits, has_box = self.classes(x), y == 0
        box = (self.boxes(x).squeeze(1) ** 2 * has_box).sum() / has_box.sum()  # NaN without boxes
        return logits, F.cross_entropy(logits, y), box, has_box.sum()

    def forward(self, x, y):
        logits, classes, box, boxes = self.terms(x, y)
        return {"loss": dp.Mean(classes, len(y)) + 0.4 * dp.Mean(box, boxes), "logits": logits}


@replica_counts
def test_dict_output_with_two_counts(devices, replicas):
    def loss_of(model, batches):
        _, classes, box, boxes = model.terms(*joined(batches))
        return classes + 0.4 * box if boxes else classes

    batches = labelled()
    batches[1][1].clamp_(min=1)
    model, reference = twins(TwoHeads)
    history = engine_for(model, devices(replicas)).fit([{"x": x, "y": y} for x, y in batches])
    losses = plain_loop(reference, groups(batches, replicas), loss_of)
    assert_same_weights(model, reference)
    assert set(history) == {"train/loss", "vitals/lr", "vitals/grad_norm"}
    assert history["train/loss"] == pytest.approx(losses, abs=1e-9)


def test_two_counts_across_rounds_warn():
    engine = engine_for(TwoHeads().double(), batches_per_step=4)
    with pytest.warns(UserWarning, match="different counts"):
        engine.fit([{"x": x, "y": y} for x, y in labelled()])


@pytest.mark.parametrize("per_step", [2, 5])
def test_plain_tensors_weigh_batches_equally(per_step):
    model, reference = twins(mlp)
    engine = engine_for(
        model, step=lambda model, batch: cross_entropy(model, [batch]), batches_per_step=per_step
    )
    engine.fit(labelled())
    plain_loop(
        reference,
        groups(labelled(), per_step),
        lambda model, batches: sum(cross_entropy(model, [b]) for b in batches) / len(batches),
    )
    assert_same_weights(model, reference)


@pytest.mark.parametrize("per_step", [2, 6])
def test_sums_means_and_tensors_mix(per_step):
    """With batches of one size all counts grow alike, so accumulation stays exact."""

    def step(model, batch):
        output = model(batch[0])
        mean = dp.Mean(F.cross_entropy(output, batch[1]), len(output))
        return sum([mean, dp.Sum(output.abs().sum()) / 100, -model[0].bias.sum()]) - 1

    def loss_of(model, batches):
        total = model(joined(batches)[0]).abs().sum()
        return cross_entropy(model, batches) + total / 100 - model[0].bias.sum() - 1

    model, reference = twins(mlp)
    batches = labelled([4] * 12)
    history = engine_for(model, step=step, batches_per_step=per_step).fit(batches)
    losses = plain_loop(reference, groups(batches, per_step), loss_of)
    assert_same_weights(model, reference)
    assert history["train/loss"] == pytest.approx(losses, abs=1e-9)


WEIGHT = torch.tensor([0.2, 1.0, 3.0], dtype=torch.float64)
CRITERIA = {
    "ignored": (lambda: nn.CrossEntropyLoss(ignore_index=1), lambda x, y: y),
    "weighted": (lambda: nn.CrossEntropyLoss(WEIGHT, ignore_index=0), lambda x, y: y),
    "smoothed": (lambda: nn.CrossEntropyLoss(WEIGHT, label_smoothing=0.1), lambda x, y: y),
    "soft": (lambda: nn.CrossEntropyLoss(WEIGHT), lambda x, y: x[:, :3].softmax(1)),
    "summed": (lambda: nn.CrossEntropyLoss(reduction="sum"), lambda x, y: y),
    "partial": (lambda: partial(F.nll_loss, ignore_index=2), lambda x, y: y),
    "mse": (nn.MSELoss, lambda x, y: x[:, :3]),
    "bce": (lambda: nn.BCEWithLogitsLoss(pos_weight=WEIGHT), lambda x, y: x[:, :3].sigmoid()),
    "kl": (lambda: nn.KLDivLoss(reduction="batchmean"), lambda x, y: x[:, :3].softmax(1)),
    "margin": (nn.MultiMarginLoss, lambda x, y: y),
}


@pytest.mark.parametrize("name", CRITERIA)
def test_torch_criteria_are_counted(devices, name):
    make, target_of = CRITERIA[name]

    def loss_of(model, batches):
        inputs, targets = joined(batches)
        return make()(model(inputs), targets)

    model, reference = twins(mlp)
    batches = [(x, target_of(x, y)) for x, y in labelled()]
    engine_for(model, devices(2), loss=make(), batches_per_step=4).fit(batches)
    plain_loop(reference, groups(batches, 4), loss_of)
    assert_same_weights(model, reference)


@pytest.mark.parametrize("empty", [[0], [1], [0, 1], [2, 3]])
@pytest.mark.parametrize("how", ["ignored", "skipped"])
def test_batches_that_count_nothing_are_left_out(devices, empty, how):
    def step(model, batch):
        if how == "skipped" and batch[1].max() < 0:
            return None
        return dp.counted(F.cross_entropy, model(batch[0]), batch[1])

    batches = labelled()[:5]
    for index in empty:
        batches[index][1].fill_(-100)
    model, reference = twins(mlp)
    engine_for(model, devices(2), step=step, batches_per_step=5).fit(batches)
    plain_loop(reference, [batches], cross_entropy)
    assert_same_weights(model, reference)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.common, self.rare, self.never = mlp(), nn.Linear(5, 3), nn.Linear(5, 3)

    def forward(self, x):
        return self.rare(x) if len(x) in (11, 1) else self.common(x)


def test_unused_parameters_get_no_gradient(devices):
    def loss_of(model, batches):
        return F.cross_entropy(torch.cat([model(x) for x, _ in batches]), joined(batches)[1])

    model, reference = twins(Branches)
    engine_for(model, devices(3), loss=F.cross_entropy).fit(labelled())
    plain_loop(reference, groups(labelled(), 3), loss_of)
    assert_same_weights(model, reference)
    assert model.never.weight.grad is None


def test_clipping_sees_the_summed_gradient(devices):
    model, reference = twins(mlp)
    engine_for(model, devices(2), loss=F.cross_entropy, clip_norm=0.05).fit(labelled()[:2])
    cross_entropy(reference, labelled()[:2]).backward()
    assert nn.utils.clip_grad_norm_(reference.parameters(), 0.05) > 0.05
    assert_close(model[0].weight.grad.cpu(), reference[0].weight.grad)


def test_sparse_gradients_stay_sparse_and_are_clipped():
    model, reference = twins(lambda: nn.Embedding(9, 3, sparse=True))
    reference.sparse = False
    batches = [(torch.tensor(rows), torch.tensor(rows) % 3) for rows in ([1, 1, 2], [2, 7])]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    engine_for(model, loss=F.cross_entropy, optimizer=optimizer, clip_norm=0.05).fit(batches)
    cross_entropy(reference, batches).backward()
    nn.utils.clip_grad_norm_(reference.parameters(), 0.05)
    assert model.weight.grad.is_sparse
    assert_close(model.weight.grad.to_dense(), reference.weight.grad)


def test_bf16_runs_the_step_under_autocast_and_tracks_fp32():
    dtypes = []

    def step(model, batch):
        output = model(batch[0])
        dtypes.append(output.dtype)
        return dp.counted(F.cross_entropy, output, batch[1])

    model, reference = (model.float() for model in twins(mlp))
    batches = [(x.float(), y) for x, y in labelled()]
    history = engine_for(model, step=step, precision="bf16").fit(batches, epochs=3)
    losses = plain_loop(reference, groups(batches, 2) * 3, cross_entropy)
    assert set(dtypes) == {torch.bfloat16}
    assert model[0].weight.dtype == torch.float32
    assert history["train/loss"] == pytest.approx(losses, rel=0.02)  # bf16 has 8 bits
