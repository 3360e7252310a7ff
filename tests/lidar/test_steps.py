"""The losses, the scores, and the steps that compute them."""

import gc
import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import dpengine as dp
from dpengine import kitti
from dpengine.lidar import scoring
from dpengine.lidar.lovasz import lovasz_softmax
from tests.kitti_files import SCAN, unscaled


def test_scores_of_a_worked_example(devices):
    truth = torch.tensor([0, 0, 0, 1, 1, kitti.IGNORED]).to(devices(2)[1])
    prediction = torch.tensor([0, 1, kitti.IGNORED, 1, 1, 0]).to(devices(2)[1])
    confusion = scoring.confusion_matrix(truth, prediction, 4).cpu()
    assert scoring.class_iou(confusion, "abcd") == {"a": 1 / 3, "b": 2 / 3, "c": 0, "d": 0}
    assert (scoring.mean_iou(confusion), scoring.accuracy(confusion)) == (1 / 4, 3 / 4)


def test_the_loss_over_points_with_class_weights(synthetic_scans):
    dataset = kitti.SemanticKitti(synthetic_scans, "val", 0.5)
    batch, weight = kitti.collate([dataset[0], dataset[1]]), dataset.class_weights(1)
    labels, road = batch["point_labels"], kitti.CLASSES.index("road")
    assert weight[road] == pytest.approx(1 / ((labels == road).sum() / (labels >= 0).sum() + 0.02))
    logits = torch.randn(len(batch["labels"]), 19)
    loss = kitti.training_step(lambda *_: logits, batch, weight, point_power=1)
    each_point = (x[batch["point_voxel"]] for x in (logits, batch["labels"]))
    torch.testing.assert_close(loss.value, F.cross_entropy(*each_point, weight))
    more = kitti.training_step(lambda *_: logits, batch, weight, point_power=1, lovasz=2)
    torch.testing.assert_close(more.value - loss.value, 2 * lovasz_softmax(logits, batch["labels"]))


def test_a_point_voxel_networks_loss_is_over_the_points(synthetic_scans):
    batch = kitti.collate([kitti.SemanticKitti(synthetic_scans, "val", 1, point_features=True)[0]])
    model = dp.sparse.PointVoxelNet(4, 7, 19, "narrow")
    output = model(
        *(batch[n] for n in ("features", "coordinates", "point_features", "point_voxel"))
    )
    expected = F.cross_entropy(output["logits"], batch["point_labels"])
    torch.testing.assert_close(kitti.training_step(model, batch, point_power=1).value, expected)


def test_the_lovasz_loss_is_the_integral_of_one_minus_iou_over_thresholds():
    logits, labels = torch.randn(12, 4, requires_grad=True), torch.tensor([0, 1, 3, -100] * 3)
    losses = []
    for label in (0, 1, 3):
        member = labels[labels >= 0] == label
        errors = (member.float() - logits[labels >= 0].softmax(1)[:, label]).abs()
        for low, high in itertools.pairwise([0, *sorted(errors)]):
            guess = member ^ (errors >= high)
            losses.append((high - low) * (1 - (guess & member).sum() / (guess | member).sum()))
    both = [lovasz_softmax(logits, labels), sum(losses) / 3]
    torch.testing.assert_close(*both)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in both))
    assert lovasz_softmax(logits, torch.full((12,), -100)) == 0


def test_mirror_images_are_averaged_point_by_point(synthetic_scans):
    def model(features, _):
        return (unscaled(features) @ weight).sin() * 3

    weight, dataset = torch.randn(4, 19), kitti.SemanticKitti(synthetic_scans, "val", 0.001)
    points = torch.from_numpy(np.fromfile(synthetic_scans / SCAN, "f4").reshape(-1, 4))
    mirrors = [torch.tensor([x, y, 1, 1]) for x in (1, -1) for y in (1, -1)]
    chances = sum(((points * mirror @ weight).sin() * 3).softmax(1) for mirror in mirrors)
    assert torch.equal(kitti.prediction_step(model, dataset.mirrored(0)), chances.argmax(1))


def test_evaluation_keeps_nothing_of_earlier_scans(synthetic_scans):
    sample, alive = kitti.SemanticKitti(synthetic_scans, "val", 1)[0], []

    def batches():
        for index in range(30):
            if index in (6, 28):
                gc.collect()
                alive.append(sum(type(each) is torch.Tensor for each in gc.get_objects()))
            yield kitti.collate([sample])

    model = dp.sparse.MinkUNet(4, 19, "narrow")
    dp.Engine(model, ["cpu", "cpu"], run_dir=False).evaluate(batches(), kitti.scoring_step)
    assert alive[1] <= alive[0]
