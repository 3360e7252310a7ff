"""The aerial example runs, holds out whole tiles, and changes only their classes."""

import re
from pathlib import Path

import laspy
import numpy as np
import pytest
from sklearn import metrics

from dpengine import lidar
from examples import aerial_lidar


def write_tile(path, seed, count=400):
    """Sloping ground, where each class has a height of its own."""
    generator = np.random.default_rng(seed)
    tile = laspy.create(point_format=8, file_version="1.4")
    tile.header.scales, tile.header.offsets = [0.01] * 3, [770_000, 6_280_000, 0]
    x, y = generator.random((2, count)) * 5
    tile.classification = raw = generator.choice([2, 2, 2, 2, 1, 3, 4, 5, 6, 64], count)
    heights = np.array([0, 2, 0, 0.5, 1, 9, 5])[raw % 64]
    tile.x, tile.y, tile.z = 770_000 + 5 * seed + x, 6_280_000 + y, 100 * seed + x / 99 + heights
    tile.intensity, tile.gps_time = generator.integers(2000, size=(2, count))
    tile.return_number = tile.number_of_returns = generator.integers(1, 3, count)
    tile.write(path)


def run(*flags):
    aerial_lidar.main(aerial_lidar.parser.parse_args(["--devices", "cpu", "--data", ".", *flags]))


def test_the_held_out_tile_is_classified_and_scored(capsys, monkeypatch):
    for seed, name in enumerate(["a.las", "b.LAZ", "c.laz"]):
        write_tile(name, seed)
    Path("._a.laz").write_bytes(b"\0\5\26\7")
    trained, crops = [], lidar.RandomCrops
    monkeypatch.setattr(
        lidar, "RandomCrops", lambda x, *a, **k: trained.extend(x) or crops(x, *a, **k)
    )
    run("--steps", "2")
    assert [int(xyz[:, 2].min() // 100) for xyz, _, _ in trained] == [0, 1]

    (path,) = Path().glob("runs/*/*.laz")
    given, written = laspy.read("c.laz"), laspy.read(path)
    assert path.name == "c.laz"
    names = list(given.point_format.dimension_names)
    assert list(written.point_format.dimension_names) == [*names, "original_classification"]
    assert np.array_equal(written.original_classification, given.classification)
    assert [x for x in names if not np.array_equal(given[x], written[x])] == ["classification"]
    assert np.array_equal(given.xyz, written.xyz)

    scored = given.classification != 64
    truth, predicted = given.classification[scored], written.classification[scored]
    expected = metrics.jaccard_score(truth, predicted, average="macro")
    assert re.findall(r"mIoU +(\S+)", capsys.readouterr().out) == [f"{expected:.4f}", "1.0000"]


def test_too_few_tiles_are_refused():
    write_tile("a.laz", 0)
    with pytest.raises(SystemExit, match="3 or more"):
        run()
