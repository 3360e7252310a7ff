"""`dpengine kitti predict` on one file or a flat folder, saved by each format's own library."""

import shutil
from pathlib import Path

import laspy
import numpy as np
import plyfile
import pypcd4
import pytest

from tests.kitti_files import error, run

SURVEY = np.array([770_000, 6_280_000, 300])


@pytest.fixture(scope="module")
def trained(synthetic_scans, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("trained")
    assert run("train", "--data", synthetic_scans, "--run-dir", run_dir, "--steps", 12) == 0
    return run_dir


@pytest.fixture
def predict(trained):
    return "predict", "--run-dir", trained, "--devices", "cpu,cpu"


@pytest.fixture
def points(synthetic_scans):
    """Rounded to what LAS holds: 1/1024 m, and 8 bits of intensity."""
    rows = np.fromfile(synthetic_scans / "sequences/11/velodyne/000000.bin", "<f4").reshape(-1, 4)
    steps = np.array([1024, 1024, 1024, 255], "f4")
    return (rows * steps).round() / steps


def save(path, points, origin=(0, 0, 0)):
    path = Path(path)
    path.parent.mkdir(exist_ok=True, parents=True)
    if path.suffix == ".bin":
        points.tofile(path)
    elif path.suffix == ".ply":
        names = ["x", "y", "z", "intensity"][: points.shape[1]]
        vertices = np.rec.fromarrays(points.T, names=names)
        plyfile.PlyData([plyfile.PlyElement.describe(vertices, "vertex")]).write(path)
    elif path.suffix == ".pcd":
        pypcd4.PointCloud.from_xyzi_points(points).save(path)
    else:
        header = laspy.LasHeader(point_format=6, version="1.4")
        header.scales, header.offsets = [1 / 1024] * 3, origin
        las = laspy.LasData(header)
        las.x, las.y, las.z = (points[:, :3].astype("f8") + origin).T
        las.intensity = (points[:, 3] * 255).round()
        las.write(path)
    return path


def labels(path):
    return np.fromfile(path, "<u4")


def test_every_format_gets_the_labels_of_the_data_sets_scan(predict, points):
    save("data/sequences/11/velodyne/000000.bin", points)
    assert run(*predict, "--data", "data", "--out", "split") == 0
    expected = labels("split/sequences/11/predictions/000000.label")
    assert len(set(expected)) > 2
    suffixes = ("bin", "ply", "pcd", "las", "laz")
    for suffix in suffixes:
        save(f"flat/scan 1.5.{suffix}", points)
    save("flat/other.laz", points)
    assert run(*predict, "--data", "flat", "--out", "out") == 0
    names = {"other.label", *(f"scan 1.5.{suffix}.label" for suffix in suffixes)}
    assert {path.name for path in Path("out").iterdir()} == names
    for name in names:
        assert np.array_equal(labels(f"out/{name}"), expected), name

    assert run(*predict, "--data", "flat/other.laz", "--out", "out/one.ply") == 0
    assert run(*predict, "--data", "data", "--out", "split", "--format", "ply") == 0
    for path in ("out/one.ply", "split/sequences/11/predictions/000000.ply"):
        vertices = plyfile.PlyData.read(path)["vertex"]
        assert np.array_equal(vertices["x"], points[:, 0])
        assert np.array_equal(vertices["label"], expected)


def test_a_survey_keeps_its_coordinates_and_is_labelled_alike_wherever_it_lies(predict, points):
    cloud = np.concatenate([points + np.float32([48 * n, 0, 0, 0]) for n in range(3)])
    found = []
    for name, origin in {"here": SURVEY, "there": np.add(SURVEY, [6400, -3200, 50])}.items():
        source = save(f"{name}.laz", cloud, origin)
        options = ("--format", "laz", "--tile-points", 2000)
        assert run(*predict, "--data", source, "--out", "out", *options) == 0
        before, after = laspy.read(source), laspy.read(f"out/{name}.laz")
        assert np.array_equal(before.xyz, after.xyz)
        found.append(np.array(after.classification))
    assert found[0].all()
    assert len(set(found[0])) > 2
    assert np.mean(found[0] == found[1]) > 0.999


def test_nothing_is_skipped_or_replaced_in_silence(predict, points, capsys):
    points[::7, :3] = 0
    for name in ("a.bin", "b.ply", "c.bin"):
        save(f"flat/{name}", points)
    Path("flat/b.ply").write_bytes(Path("flat/b.ply").read_bytes()[:-9])
    Path("flat/notes.txt").touch()
    assert run(*predict, "--data", "flat", "--out", "out") == 1
    said = capsys.readouterr().err
    assert all(words in said for words in ("notes.txt", "without a return", "error: flat/b.ply"))
    for name in ("a", "c"):
        assert np.array_equal(labels(f"out/{name}.label") == 0, np.arange(len(points)) % 7 == 0)

    shutil.move(save("d.ply", points), "flat/b.ply")
    for arguments, message in [
        (("flat", "--out", "out"), "--overwrite"),
        (("flat", "--out", "flat", "--format", "ply", "--overwrite"), "is an input"),
        (("flat", "--out", "all.ply"), "Give a folder"),
        (("flat", "--zip"), "needs sequences/"),
        (("flat/notes.txt", "--out", "out"), ".laz"),
        (("absent.ply", "--out", "out"), "absent.ply"),
    ]:
        assert message in error(capsys, *predict, "--data", *arguments)


def test_intensity_that_is_absent_or_on_another_scale(predict, points):
    with pytest.warns(UserWarning, match="has no intensity"):
        assert run(*predict, "--data", save("bare.ply", points[:, :3]), "--out", "out") == 0
    assert labels("out/bare.label").all()
    bright = save("bright.ply", points * np.float32([1, 1, 1, 256]))
    with pytest.warns(UserWarning, match="--remission-max 255"):
        assert run(*predict, "--data", bright, "--out", "unscaled") == 0
    assert run(*predict, "--data", bright, "--out", "out", "--remission-max", 256) == 0
    assert run(*predict, "--data", save("usual.ply", points), "--out", "out") == 0
    assert np.array_equal(labels("out/bright.label"), labels("out/usual.label"))


def test_many_files_get_a_few_messages_and_an_output_each(predict, points, capsys):
    points = points[:60, :3]
    points[0] = np.nan
    for number in range(8):
        save(f"flat/{number}.ply", points)
        Path(f"flat/empty{number}.ply").touch()
    with pytest.warns(UserWarning, match="has no intensity") as caught:
        assert run(*predict, "--data", "flat", "--out", "out") == 1
    said = capsys.readouterr().err
    assert (len(caught), said.count("without a return"), said.count("flat/empty")) == (3, 4, 3)
    assert said.count("5 more messages of this kind: flat/7.ply") == 2
    assert "8 files in all can't be read" in said
    assert len(list(Path("out").iterdir())) == 8


def test_no_two_inputs_share_an_output(predict, points):
    sizes = {"a.bin": 1000, "a.pcd": 1001, "a.pcd.bin": 1002}
    for name, size in sizes.items():
        save(f"08/velodyne/{name}", points[:size])
    assert run(*predict, "--data", "08", "--out", "out") == 0
    assert {path.stem: len(labels(path)) for path in Path("out").iterdir()} == sizes


@pytest.mark.parametrize("name", ["far.bin", "far.ply"])
def test_survey_coordinates_in_float32_get_a_warning(predict, points, name):
    source = save(name, points + np.float32([*SURVEY, 0]))
    with pytest.warns(UserWarning, match="rounded them to 0.5 m"):
        assert run(*predict, "--data", source, "--out", "out") == 0
    assert labels("out/far.label").all()


@pytest.mark.filterwarnings("ignore:.* has no remission")
def test_a_flat_data_set_without_remission_or_an_ignored_id(points, capsys):
    points[:, 3], points[0] = 0, np.nan
    for split in ("train", "test"):
        save(f"data/{split}.bin", points)
        np.where(points[:, 2] > -1.5, 10, 40).astype("<u4").tofile(f"data/{split}.label")
        Path(f"{split}.lst").write_text(f"{split}.bin {split}.label")
    Path("map.yaml").write_text(
        "labels: {10: car, 40: road}\nlearning_map: {10: 0, 40: 1}\nlearning_ignore: {0: no}\n"
        "split: {train: train.lst, valid: [], test: test.lst}"
    )
    small = "--model", "torch.nn:Linear", "--steps", 1, "--val-split", "valid"
    assert (
        run("train", "--data", "data", "--run-dir", "run", "--label-map", "map.yaml", *small) == 0
    )
    predict = "predict", "--run-dir", "run", "--data"
    assert run(*predict, "data", "--out", "split") == 0
    assert run(*predict, shutil.copytree("data", "copy"), "--out", "same", "--split", "train") == 0
    (expected,), (same,) = (Path(out).rglob("*.label") for out in ("split", "same"))
    assert len(set(labels(expected))) == 2
    assert np.array_equal(labels(same), labels(expected))
    for source in ("data/test.bin", save("bare.ply", points[:, :3])):
        assert run(*predict, source, "--out", "one.label", "--overwrite") == 0
        assert np.array_equal(labels("one.label"), labels(expected))
    assert "written as car, because" in capsys.readouterr().err
