"""Random crops are rigid copies of a cloud's discs, and arrays of classes are scored."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import pdist
from sklearn import metrics
from torch.utils.data import DataLoader

import dpengine as dp
from dpengine import lidar
from tests.lidar.test_tiles import SURVEY, uniform


def numbered(positions, classes=None):
    """Each point's feature is its row."""
    rows = np.arange(len(positions))
    return positions, rows[:, None], rows % 3 if classes is None else classes


@pytest.mark.parametrize("sides", [(30, 8, 3), (8, 30, 3)])
def test_a_crop_is_a_whole_disc_turned_about_the_vertical(sides):
    positions = uniform(*sides, count=300) + SURVEY
    flat = np.linalg.norm(positions[:, None, :2] - positions[:, :2], axis=2)
    discs = [set(np.flatnonzero(row <= 3)) for row in flat]
    turns = []
    for crop in lidar.RandomCrops([numbered(positions)], 1e-4, 3, length=30):
        rows, found = crop["features"][:, 0].long().numpy(), crop["coordinates"].numpy() * 1e-4
        assert set(rows) in discs
        assert crop["labels"].tolist() == (rows % 3).tolist()
        np.testing.assert_allclose(pdist(found), pdist(positions[rows]), atol=2e-4)
        assert np.ptp(found[:, 2] - positions[rows, 2]) <= 1e-4
        before, after = (x[:, :2] - x[0, :2] for x in (positions[rows], found))
        turns.append(np.linalg.lstsq(before, after, rcond=None)[0])
    assert set(np.linalg.det(turns).round()) == {-1, 1}
    assert len({tuple(np.sign(turn[:, 0])) for turn in turns}) == 4


def test_crops_are_centred_on_each_labelled_point_and_on_no_other():
    apart = np.arange(12.0).reshape(4, 3) * 10
    apart[3, 0] = np.nan
    clouds = [
        numbered(apart, [lidar.IGNORED, 0, 1, 2]),
        numbered(apart, [lidar.IGNORED] * 4),
        numbered(apart[:0]),
        numbered(apart[:1], [3]),
    ]
    crops = lidar.RandomCrops(clouds, 1, 1, length=40)
    assert {tuple(crop["point_labels"].tolist()) for crop in crops} == {(0,), (1,), (3,)}


def test_a_resumed_run_gets_the_crops_of_an_unbroken_one():
    crops = lidar.RandomCrops([numbered(uniform(9, 9, 1, count=200))], 0.5, 2, length=6)

    def seen(run_dir, *legs):
        batches = []

        def step(model, batch):
            batches.append(batch["coordinates"].tolist())
            return model(batch["features"]).mean()

        for steps in legs:
            options = {"run_dir": run_dir, "hooks": [dp.hooks.Checkpoint()], "default_hooks": False}
            engine = dp.Engine(torch.nn.Linear(1, 1), "cpu", step=step, seed=1, **options)
            engine.fit(DataLoader(crops, 2, collate_fn=lidar.collate), steps=steps, resume=True)
        return batches

    unbroken = seen("unbroken", 5)
    assert seen("resumed", 2, 5) == unbroken
    assert len(set(map(str, unbroken))) == 5


XYZ = np.zeros((2, 3))


def test_rare_classes_weigh_more():
    clouds = [numbered(XYZ, classes) for classes in ([0, 0], [lidar.IGNORED, 0], [1, -100])]
    crops = lidar.RandomCrops(clouds, 1, 1)
    assert crops.class_weights(3, 1).tolist() == pytest.approx([1 / 0.77, 1 / 0.27, 1 / 0.02])
    with pytest.raises(dp.UsageError, match="hold 1, which is neither"):
        crops.class_weights(1)


@pytest.mark.parametrize(
    ("clouds", "radius", "message"),
    [
        ([], 1, "No point has a class"),
        ([numbered(XYZ)], 0, "above 0"),
        ([numbered(XYZ, [0, -1])], 1, "raw id that the label map lacks"),
        ([numbered(XYZ, [0])], 1, "A cloud needs"),
        ([numbered(XYZ, [0.0, 1.0])], 1, "one integer for each point"),
        ([(XYZ, [1, 2], [0, 0])], 1, "A cloud needs"),
        ([numbered(XYZ), (XYZ, XYZ, [0, 0])], 1, "same number of features"),
    ],
)
def test_wrong_clouds_are_named(clouds, radius, message):
    with pytest.raises(dp.UsageError, match=message):
        lidar.RandomCrops(clouds, 1, radius)


def test_scores_are_scikit_learns():
    truth, prediction = np.random.default_rng(0).choice([lidar.IGNORED, 0, 1, 2], (2, 200))
    scores = lidar.score_classes(truth, prediction, ["a", "b", "c", "absent"])
    truth, prediction = truth[truth >= 0], prediction[truth >= 0]
    ious = metrics.jaccard_score(truth, prediction, labels=range(4), average=None, zero_division=0)
    accuracy = metrics.accuracy_score(truth[prediction >= 0], prediction[prediction >= 0])
    assert list(scores.values()) == pytest.approx([ious.mean(), accuracy, *ious])
    assert lidar.score_table(scores).splitlines()[-2].split() == ["mIoU", f"{ious.mean():.4f}"]


@pytest.mark.parametrize(
    ("prediction", "message"),
    [([0], "2 true classes but 1"), ([0, 2], "hold 2, which is neither"), ([0, -7], "hold -7")],
)
def test_wrong_classes_are_not_scored(prediction, message):
    with pytest.raises(dp.UsageError, match=message):
        lidar.score_classes([0, 1], prediction, ["a", "b"])
