"""A cloud in tiles gets the classes of one whole pass, and no tile is ever too large."""

import numpy as np
import pytest
import torch
from scipy.spatial import KDTree
from torch import nn

import dpengine as dp
from dpengine import lidar
from dpengine.lidar.tiles import _Cores, predict_clouds
from dpengine.sparse import Convolution, SparseTensor

SURVEY = np.array([770_000, 6_280_000, 20.0])
N = 3000


def uniform(*sides, count=N):
    return np.random.default_rng(count).random((count, 3)) * sides


def terrestrial():
    """Most points lie at the scanner's foot."""
    bearing, spread, z = uniform(2 * np.pi, 1, 0.1).T
    reach = 0.01 * 5000**spread
    return np.column_stack([reach * np.cos(bearing), reach * np.sin(bearing), z])


SHAPES = {
    "field": uniform(60, 60, 2) + SURVEY,
    "corridor": uniform(1, 2000, 1),
    "stack": uniform(0.01, 0.01, 900),
    "terrestrial": terrestrial(),
    "one place": np.zeros((N, 3)),
    "three places": np.tile(np.eye(3), (N // 3, 1)),
    "strays": np.vstack([uniform(60, 60, 2), [[0, 0, 1e30], [-1e308, 0, 0], [1e308, 0, 0]]]),
    "float32": uniform(60, 60, 2).astype(np.float32),
    "integers": uniform(60, 60, 2).astype(np.uint16),
}


def engine_of(model=None, devices="cpu,cpu"):
    return dp.Engine(model or nn.Linear(1, 1), devices, run_dir=False)


def tiles_of(positions, **options):
    """The rows of each tile, and the result of a step that answers with each point's row."""
    tiles = []

    def encode(rows):
        tiles.append(rows)
        return torch.from_numpy(rows)

    found = lidar.predict_cloud(engine_of(), positions, encode, step=lambda _, x: x, **options)
    return tiles, found


class Local(nn.Module):
    """Looks two voxels far. In float64, the order of its sums cannot change a class."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(Convolution(2, 8, 3), Convolution(8, 5, 3)).double()

    def forward(self, features, coordinates):
        return self.layers(SparseTensor(features.double(), coordinates)).F


def test_tiles_give_the_classes_of_one_whole_pass(devices):
    positions = uniform(25, 25, 1) + SURVEY
    positions[::50, 1] = np.nan
    features = np.random.default_rng(1).normal(size=(N, 2))
    model = Local()

    def encode(rows):
        return lidar.collate([lidar.make_sample(positions[rows], features[rows], 0.5)])

    expected = lidar.prediction_step(model, encode(np.arange(N))).tolist()
    engine = engine_of(model, devices(2))
    tiled = lidar.predict_cloud(engine, positions, encode, max_points=1000, margin=1.5)
    assert (tiled.dtype, tiled.tolist()) == (np.int64, expected)
    bare = lidar.predict_cloud(engine, positions, encode, max_points=1000, margin=0)
    assert bare.tolist() != expected


@pytest.mark.parametrize("shape", SHAPES)
def test_every_point_gets_its_own_answer_from_few_bounded_tiles(shape):
    positions = SHAPES[shape]
    tiles, found = tiles_of(positions, max_points=400)
    assert found.tolist() == list(range(len(positions)))
    assert max(map(len, tiles)) <= 400
    assert len(tiles) == -(-len(positions) // 200)
    assert all((np.diff(rows) > 0).all() for rows in tiles)


@pytest.mark.parametrize("shape", ["field", "corridor", "stack", "float32", "integers"])
def test_a_point_is_classified_with_all_of_its_neighbours(shape, capsys):
    positions = SHAPES[shape]

    def neighbours(xyz):
        return KDTree(xyz).query_ball_point(xyz, 2, p=np.inf, return_length=True)

    found = lidar.predict_cloud(
        engine_of(),
        positions,
        lambda rows: torch.from_numpy(neighbours(positions[rows])),
        step=lambda _, counts: counts,
        max_points=600,
        margin=2,
    )
    assert found.tolist() == neighbours(positions).tolist()
    assert "thinned" not in capsys.readouterr().err


def test_a_full_margin_keeps_its_nearest_points_and_a_sample_of_the_rest(capsys):
    positions = uniform(10, 10, 0)
    cores = _Cores(positions, np.arange(N), 100)
    for index, core in enumerate(cores.rows):
        low, high = positions[core].min(axis=0), positions[core].max(axis=0)
        distances = abs(positions - positions.clip(low, high)).max(axis=1)
        distances[core] = np.inf
        rows, is_whole = cores.around(index, 4, 100)
        assert (len(set(rows)), is_whole) == (100, False)
        assert set(distances.argsort()[:50]) <= set(rows)
        assert 3 < distances[rows].max() <= 4
    tiles_of(positions, max_points=200, margin=4)
    assert capsys.readouterr().err.count("thinned") == 1


def test_a_dense_cloud_is_not_read_again_for_each_tile(monkeypatch):
    read, columns = [], _Cores._columns
    monkeypatch.setattr(_Cores, "_columns", lambda *x: read.append(len(x[1])) or columns(*x))
    tiles, _ = tiles_of(uniform(1, 1, 0, count=100_000), max_points=2000)
    assert len(tiles) == 100
    assert sum(read) < 15 * 100_000


def test_tiles_are_encoded_only_as_the_devices_need_them():
    encoded, ahead = [], []

    def encode(rows):
        encoded.append(rows)
        return torch.from_numpy(rows)

    def step(model, rows):
        ahead.append(len(encoded) - len(ahead))
        return rows

    lidar.predict_cloud(engine_of(None, "cpu"), SHAPES["field"], encode, step=step, max_points=400)
    assert len(ahead) == 15
    assert max(ahead) <= 2


@pytest.mark.parametrize("max_points", [1, 2, 5, 9, 10])
def test_points_that_are_nowhere_are_ignored(max_points):
    positions = uniform(1, 1, 1, count=10)
    positions[[0, 4, 9], [0, 1, 2]] = np.nan, np.inf, -np.inf
    tiles, found = tiles_of(positions, max_points=max_points)
    assert found.tolist() == [-100, 1, 2, 3, -100, 5, 6, 7, 8, -100]
    assert max(map(len, tiles)) <= max_points


def test_a_cloud_that_fits_is_one_pass_and_an_empty_one_is_none():
    (rows,), _ = tiles_of(SHAPES["field"], max_points=N)
    assert rows.tolist() == list(range(N))
    for count in (0, 3):
        tiles, found = tiles_of(np.full((count, 3), np.nan), max_points=2)
        assert (tiles, found.tolist()) == ([], [-100] * count)


def test_several_clouds_share_the_devices_and_keep_their_own_classes():
    def job(count):
        return count, uniform(9, 9, 1, count=count), lambda rows: torch.from_numpy(rows + count)

    jobs = map(job, [5, 90, 0, 1, 41])
    results = predict_clouds(engine_of(), jobs, step=lambda _, x: x, max_points=40)
    expected = [(count, list(range(count, 2 * count))) for count in (5, 90, 1, 41, 0)]
    assert [(count, classes.tolist()) for count, classes in results] == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"positions": np.zeros((5, 4))}, r"\(n, 3\), not \(5, 4\)"),
        ({"max_points": 0}, "max_points must be"),
        ({"max_points": None}, "max_points must be"),
        ({"margin": -1}, "margin must be"),
        ({"margin": np.nan}, "margin must be"),
        ({"step": lambda _, x: x[1:]}, "keep every row"),
        ({"step": lambda _, x: x.float()}, "integer class"),
        ({"step": lambda _, x: {"classes": x}}, "integer class"),
    ],
)
def test_mistakes_are_named(change, message):
    usual = {"positions": np.zeros((5, 3)), "encode": torch.from_numpy, "step": lambda _, x: x}
    with pytest.raises(dp.UsageError, match=message):
        lidar.predict_cloud(engine_of(), **usual | change)
