"""Losses that compare samples with each other."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dpengine as dp
from tests.oracle import (
    assert_close,
    assert_same_weights,
    engine_for,
    groups,
    joined,
    labelled,
    mlp,
    plain_loop,
    twins,
)


def dice(logits, labels):
    scores, truth = logits.softmax(1), labels[:, None] == torch.arange(3, device=labels.device)
    return 1 - (2 * (scores * truth).sum(0) / (scores + truth).sum(0)).mean()


def hardest_half(logits, labels):
    losses = F.cross_entropy(logits, labels, reduction="none")
    return losses.topk((len(losses) + 1) // 2).values.mean()


def contrastive(left, right, scale):
    return -(left @ right.T * scale).log_softmax(1).diagonal().mean()


@pytest.mark.parametrize("function", [dice, hardest_half])
@pytest.mark.parametrize(("replicas", "split"), [(1, False), (3, False), (3, True)])
def test_as_the_criterion(devices, function, replicas, split):
    def loss_of(model, batches):
        x, y = joined(batches)
        return function(model(x), y)

    model, reference = twins(mlp)
    engine = engine_for(model, devices(replicas), loss=dp.WholeBatch(function), split=split)
    history = engine.fit(labelled())
    losses = plain_loop(reference, groups(labelled(), 1 if split else replicas), loss_of)
    assert_same_weights(model, reference)
    assert history["train/loss"] == pytest.approx(losses, abs=1e-9)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = mlp(), nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3))
        self.log_scale = nn.Parameter(torch.tensor(0.5))


@pytest.mark.parametrize("scale_by", ["argument", "closure"])
@pytest.mark.parametrize("skip_first", [False, True])
def test_beside_other_terms_with_a_learnt_temperature(devices, scale_by, skip_first):
    def step(model, batch):
        if batch is None:
            return None
        left, right, scale = model.left(batch[0]), model.right(batch[0]), model.log_scale.exp()
        if scale_by == "argument":
            pairs = dp.WholeBatch(contrastive)(left, right, scale=scale)
        else:
            pairs = dp.WholeBatch(lambda a, b: contrastive(a, b, scale))(left, right)
        labels = dp.counted(F.cross_entropy, left * scale, batch[1])
        return {"loss": labels + 0.5 * pairs, "pairs": pairs}

    def loss_of(model, batches):
        x, y = joined(batches)
        left, scale = model.left(x), model.log_scale.exp()
        expected.append(contrastive(left, model.right(x), scale))
        return F.cross_entropy(left * scale, y) + 0.5 * expected[-1]

    (model, reference), expected = twins(Towers), []
    steps = groups(labelled()[:6], 3 - skip_first)
    batches = [batch for own in steps for batch in [None] * skip_first + own]
    history = engine_for(model, devices(3), step=step, sync_bn=True).fit(batches)
    plain_loop(reference, steps, loss_of)
    assert_same_weights(model, reference)
    assert history["train/pairs"] == pytest.approx([each.item() for each in expected], abs=1e-9)


def test_accumulation_averages_its_rounds_and_warns():
    def loss_of(model, batches):
        rounds = [(joined(own), len(own)) for own in groups(batches, 2)]
        return sum(dice(model(x), y) * count for (x, y), count in rounds) / len(batches)

    model, reference = twins(mlp)
    with pytest.warns(dp.InexactWarning, match="one accumulation round at a time"):
        engine_for(model, loss=dp.WholeBatch(dice), batches_per_step=5).fit(labelled())
    plain_loop(reference, groups(labelled(), 5), loss_of)
    assert_same_weights(model, reference)


def test_evaluation_and_hand_written_loops(devices):
    (model, reference), places, (x, y) = twins(mlp), devices(2), labelled()[1]
    criterion, expected = dp.WholeBatch(dice), dice(reference(x), y)
    scores = engine_for(model, places, loss=criterion, split=True).evaluate([(x, y)])
    assert scores["loss"] == pytest.approx(expected.item(), abs=1e-9)

    outputs = dp.parallel_apply(dp.replicate(model, places), dp.scatter(x, places))
    losses = [2 * criterion(*pair) for pair in zip(outputs, dp.scatter(y, places), strict=True)]
    dp.gather(losses, places[0]).value.backward()
    (2 * expected).backward()
    assert_close(model[0].weight.grad.cpu(), reference[0].weight.grad)


def test_mistakes_are_named():
    with pytest.raises(dp.UsageError, match="wraps a loss function"):
        dp.WholeBatch(torch.tensor(1.0))
    criterion = dp.WholeBatch(nn.CrossEntropyLoss(reduction="none"))
    with pytest.raises(dp.UsageError, match=r"one number, not shape \(14,\)"):
        engine_for(mlp().double(), loss=criterion).fit(labelled())
