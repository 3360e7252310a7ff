"""Users' own clouds: voxelising, collating, mapping back, and the point-voxel network."""

import copy
import math
import random
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import dpengine as dp
from dpengine import sparse

TINY = sparse.Plan((1,) * 8, (4, 5, 6, 7, 6, 5, 4, 3), stem_width=4, stem_size=3)
INPUTS = ("features", "coordinates", "point_features", "point_voxel")


def random_cloud(rng):
    count = rng.choice([0, 1, 2, 30, 200])
    centre, spread = rng.choice([0, -3, 5e5]), rng.choice([0, 0.1, 2, 100])
    positions = centre + spread * torch.randn(count, 3, dtype=torch.float64)
    if rng.random() < 0.3:
        positions = positions.round()  # on the faces of voxels
    features = torch.randn(count, 2)
    for values in (positions, features):
        values[torch.rand(values.shape) < rng.choice([0, 0.05])] = rng.choice([math.nan, math.inf])
    return positions, features, torch.randint(-1, 3, (count,)) * rng.choice([1, 1000])


def grouped(positions, features, voxel_size):
    """In plain Python: the points of each cell."""
    cells = defaultdict(list)
    for index, (position, own) in enumerate(
        zip(positions.tolist(), features.tolist(), strict=True)
    ):
        if all(map(math.isfinite, position + own)):
            cells[tuple(math.floor(x / voxel_size) for x in position)].append(index)
    return cells


@pytest.mark.parametrize("seed", range(30))
def test_voxelising_collating_and_mapping_back(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    size, clouds = rng.choice([0.05, 0.5, 3]), [random_cloud(rng) for _ in range(rng.randint(1, 4))]
    batch = sparse.collate([sparse.make_sample(p, f, size, labels) for p, f, labels in clouds])
    rows = {tuple(row): index for index, row in enumerate(batch["coordinates"].tolist())}
    assert len(rows) == len(batch["coordinates"])
    sizes = batch["cloud_sizes"].tolist()
    mapped_back = sparse.to_points(torch.arange(len(rows)), batch["point_voxel"]).split(sizes)
    for number, (positions, features, labels) in enumerate(clouds):
        expected, own = [-100] * len(positions), batch["point_features"].split(sizes)[number]
        for cell, members in grouped(positions, features, size).items():
            row = rows.pop((number, *cell))
            for index in members:
                expected[index] = row
            votes = Counter(label for label in labels[members].tolist() if label >= 0)
            assert batch["labels"][row] == min(votes, key=lambda n: (-votes[n], n), default=-100)
            assert batch["points"][row] == len(members)
            offsets = 2 * (positions[members] / size - torch.tensor(cell)) - 1
            assert torch.allclose(batch["features"][row], features[members].mean(0), atol=1e-6)
            assert torch.equal(own[members], torch.cat([features[members], offsets.float()], 1))
        assert mapped_back[number].tolist() == expected
    assert not rows


def test_arrays_of_any_kind_are_taken():
    positions = np.float16([[2047, 0, 0], [2046, 0, 0]])[::-1]
    positions.flags.writeable = False
    sample = sparse.make_sample(positions, [[1], [2]], 0.01, np.uint8([3, 4]))
    assert sample["coordinates"][:, 0].tolist() == [204600, 204700]
    assert sample["labels"].tolist() == [3, 4]


@pytest.mark.parametrize(
    ("positions", "features", "labels", "message"),
    [
        ([[0, 0]], [[0]], None, r"shape \(n, 3\)"),
        ([[0, 0, 0]], [0], None, r"\(n, channels\)"),
        ([[0, 0, 0]], [[0]], [0.5], "one integer label"),
        ([[2.0**31, 0, 0]], [[0]], None, r"2\*\*31 voxels"),
        ([[-1e7] * 3, [1e7] * 3], [[0], [0]], None, "too many to index"),
    ],
)
def test_what_cannot_be_voxelised_is_refused(positions, features, labels, message):
    with pytest.raises(dp.UsageError, match=message):
        sparse.make_sample(positions, features, 1, labels)


def halves(count=300):
    """Points labelled by the half of their voxel that they lie in."""
    positions = (torch.rand(count, 3, dtype=torch.float64) - 0.5) * torch.tensor([40, 2, 2])
    labels = (positions[:, 2] % 1 > 0.5).long()
    return sparse.make_sample(positions, torch.randn(count, 1), 1, labels)


def outputs(model, batch):
    return model(*(batch[name] for name in INPUTS))


def step(model, batch):
    return dp.counted(F.cross_entropy, outputs(model, batch)["logits"], batch["point_labels"])


def test_points_in_one_voxel_get_their_own_labels():
    model = sparse.PointVoxelNet(1, 4, 2, TINY)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(25):
        optimizer.zero_grad()
        step(model, sparse.collate([halves()])).value.backward()
        optimizer.step()
    assert all(parameter.grad.any() for parameter in model.parameters())
    batch = sparse.collate([halves(3000)])
    right = outputs(model, batch)["logits"].argmax(1) == batch["point_labels"]
    assert right.float().mean() > 0.8  # a label for each voxel would get about 0.6


def test_a_points_output_depends_on_its_own_cloud_alone():
    model, sample = sparse.PointVoxelNet(1, 4, 2, TINY).eval(), halves()
    lost = sparse.make_sample([[math.nan, 0, 0], [1, 1, 1]], [[0], [0]], 1, [0, 0])
    alone, among = (outputs(model, sparse.collate(x)) for x in ([sample], [lost, halves(), sample]))
    for name in ("logits", "features"):
        torch.testing.assert_close(among[name][-300:], alone[name])
        assert not among[name][0].any()


def in_float64(samples):
    batch = sparse.collate(samples)
    return {name: x.double() if x.is_floating_point() else x for name, x in batch.items()}


def test_two_replicas_train_a_point_voxel_network_as_one_device_would(devices):
    model, samples = sparse.PointVoxelNet(1, 4, 2, TINY).double(), [halves(50), halves(200)]
    reference = copy.deepcopy(model)
    step(reference, in_float64(samples)).value.backward()
    torch.optim.SGD(reference.parameters(), 0.1).step()
    options = {"optimizer": torch.optim.SGD(model.parameters(), 0.1), "run_dir": False}
    engine = dp.Engine(model, devices(2), step=step, sync_bn=True, **options)
    engine.fit([in_float64([sample]) for sample in samples])
    torch.testing.assert_close(model.cpu().state_dict(), reference.state_dict(), rtol=0, atol=1e-9)


@pytest.mark.minkowski
def test_both_back_ends_agree(me):
    ours, theirs = (
        sparse.PointVoxelNet(1, 4, 2, TINY, n).double() for n in ("builtin", "minkowski")
    )
    theirs.load_state_dict(ours.state_dict())
    batch = in_float64([halves(), halves()])
    torch.testing.assert_close(outputs(theirs, batch), outputs(ours, batch))
    gradients = [torch.autograd.grad(step(m, batch).value, m.parameters()) for m in (theirs, ours)]
    torch.testing.assert_close(*gradients)
