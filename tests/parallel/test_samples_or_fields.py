"""Tuples and lists that may hold either samples or fields, and the attributes of joined tensors."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dpengine as dp
from tests.oracle import assert_close, assert_same_weights, engine_for, plain_loop, twins

TWO = ["cpu", "cpu"]


def images(count, ragged=True):
    return tuple(torch.rand(3, 4 + index * ragged, 4).double() for index in range(count))


def boxes(*counts):
    return tuple({"boxes": torch.rand(count, 4), "labels": torch.ones(count)} for count in counts)


def test_a_batch_of_tuples_of_samples_trains_as_on_one_device(devices):
    def step(model, batch):
        brightness = torch.stack([image.mean() for image in batch[0]])[:, None]
        return F.mse_loss(model(brightness)[:, 0], brightness.new_tensor(batch[1]))

    model, reference = twins(lambda: nn.Linear(1, 1))
    batches = [(images(count), tuple(range(count))) for count in (2, 7, 1, 3)]
    engine_for(model, devices(3), step=step, split=True).fit(batches)
    plain_loop(reference, batches, step)
    assert_same_weights(model, reference)


COLUMNS = {
    "labels": (images(2, ragged=False), (0, 1)),
    "0-d labels": [images(4), tuple(torch.arange(4))],
    "boxes": (images(2), boxes(5, 1)),
    "as many boxes as channels": (images(2), boxes(3, 3)),
    "masks": (images(2), (torch.ones(4, 4), torch.ones(5, 4))),
    "sequences": ((torch.ones(7), torch.ones(2)), (0.0, 1.0)),
    "many vectors": (tuple(torch.rand(6, 5)), tuple(range(6))),
    "arrays": (tuple(np.ones((2, 1, 4, 4))), (0, 1)),
    "beside a tensor": {"images": images(4), "labels": torch.arange(4)},
}


@pytest.mark.parametrize("name", COLUMNS)
def test_tuples_of_samples_are_split_by_sample(name):
    batch = COLUMNS[name]
    keys = list(batch) if isinstance(batch, dict) else range(len(batch))
    first, second = dp.scatter(batch, TWO)
    for key in keys:
        half = len(batch[key]) // 2
        assert_close((first[key], second[key]), (batch[key][:half], batch[key][half:]))


def test_tuples_of_fields_are_still_split_field_by_field():
    views, labels = (torch.rand(2, 3, 4, 4), torch.rand(2, 3, 2, 2)), torch.arange(2)
    halves = tuple(view[1:] for view in views)
    assert_close(dp.scatter((views, labels), TWO)[1], (halves, labels[1:]))
    assert_close(dp.scatter((views, views), TWO)[1], (halves, halves))
    assert_close(dp.scatter((views, labels, (224, 224)), TWO)[1], (halves, labels[1:], (224, 224)))
    with pytest.raises(dp.UsageError, match="another axis"):  # recurrent state, of three layers
        dp.scatter((torch.ones(2, 5), (torch.ones(5, 2, 4), torch.ones(5, 2, 4))), TWO)


@pytest.mark.parametrize(
    "batch",
    [
        (images(2), images(2)),
        (tuple(torch.rand(2, 6)), (0, 1)),
        [(image, 0) for image in images(2)],
        [{"image": image} for image in images(2)],
    ],
    ids=["pairs of images", "few vectors", "list of tuples", "list of dicts"],
)
def test_where_both_are_possible_a_warning_names_the_markers(batch):
    with pytest.warns(dp.InexactWarning, match=r"dp\.Samples.*dp\.Fields"):
        dp.scatter(batch, TWO)
    assert len(dp.scatter(dp.Fields(batch), TWO)) == 2


def predicted(function, x, devices=TWO):
    engine = engine_for(nn.Linear(1, 1), devices, split=True)
    (output,) = engine.predict([x], lambda _, batch: function(batch))
    return output


@pytest.mark.parametrize("samples", [1, 3, 4, 6])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: [{"boxes": each, "labels": each.argmax(1)} for each in x],
        lambda x: tuple({"boxes": each[: int(each[0, 0])]} for each in x),
        lambda x: [each[: 3 + int(each[0, 0])] for each in x],
        lambda x: [each.sum() for each in x],
        lambda x: [[int(each[0, 0])] for each in x],
        lambda x: (x, x + 1),
    ],
    ids=["dicts", "tuple of dicts", "tensors", "scores", "lists", "fields"],
)
def test_a_prediction_with_an_item_for_each_sample(devices, function, samples):
    x = torch.rand(samples, 9, 4) + torch.arange(samples)[:, None, None]
    assert_close(predicted(function, x, devices(3)), function(x))


def test_a_predicted_list_of_fields_stays_one():
    x = torch.rand(4, 5)
    assert_close(predicted(lambda x: [x, x, x], x), [x, x, x])
    with pytest.warns(dp.InexactWarning, match="look like fields"):
        assert_close(predicted(lambda x: [x, x[:, :2]], x), [x, x[:, :2]])


class Tagged(torch.Tensor):
    pass


def tagged(x, **attributes):
    result = x.as_subclass(Tagged)
    vars(result).update(attributes)
    return result


def test_a_prediction_keeps_the_metadata_of_every_sample(devices):
    def function(x):
        names = [f"scan {int(number)}" for number in x]
        meta = {"affine": x[:, None].cpu() * 2, "ids": x.cpu().numpy(), "space": "RAS"}
        return tagged(x, names=names, meta=meta, spacing=spacing)

    spacing, x = (0.5, 2.0), torch.arange(6.0)
    output, expected = predicted(function, x, devices(3)), function(x)
    assert (output.names, output.spacing) == (expected.names, spacing)
    assert (output.meta.pop("space"), expected.meta.pop("space")) == ("RAS", "RAS")
    assert_close(output.meta, expected.meta)


def test_metadata_that_cannot_be_joined_gets_a_warning():
    with pytest.warns(dp.InexactWarning, match=r"output\.peak differs"):
        dp.gather([tagged(torch.ones(2), peak=peak) for peak in (1, 2)], "cpu")
