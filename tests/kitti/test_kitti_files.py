"""Users' folders, damaged files and label maps, read by the data set, `check` and `score`."""

import csv
import os
import random
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import dpengine as dp
from dpengine import kitti
from dpengine.kitti.labels import OFFICIAL
from tests.kitti_files import (
    LABEL_MAP,
    LABELS,
    SCAN,
    error,
    five_floats,
    predictions_from,
    rewrite,
    run,
    scores,
)

PREDICTION = "sequences/08/predictions/000000.label"


@pytest.fixture
def data(synthetic_scans, tmp_path):
    return shutil.copytree(synthetic_scans, tmp_path / "mes données" / "dataset")


def validation(data, **options):
    return kitti.SemanticKitti(data, "val", 0.2, **options)


def score(data, predictions):
    return "score", "--data", data, "--predictions", predictions


# What the official evaluation script gives on sequence 08 of the sample.
@pytest.mark.parametrize(
    ("predict", "miou", "accuracy"),
    [
        (lambda raw: raw, 0.6842105, 1.0),
        (lambda raw: np.full_like(raw, 40), 0.0110728, 0.2103824),
        (lambda raw: np.where(np.arange(len(raw)) % 2, raw, 0), 0.3370769, 1.0),
        (lambda raw: np.roll(raw, 100), 0.1147349, 0.5493256),
    ],
)
def test_the_official_reference_scores(real_scans, tmp_path, capsys, predict, miou, accuracy):
    found = scores(capsys, *score(real_scans, predictions_from(real_scans, tmp_path, predict)))
    assert (found["miou"], found["accuracy"]) == pytest.approx((miou, accuracy), abs=5e-8)


def test_folders_as_users_keep_them(data, capsys):
    predictions_from(data, data, lambda raw: np.roll(raw, 3))
    sample, expected = validation(data)[0], scores(capsys, *score(data, data))
    for file in (SCAN, LABELS, PREDICTION):
        path = data / file
        for stray in (f"._{path.name}", "Thumbs.db", ".DS_Store", f"{path.name}.bak", "0 (1).bin"):
            path.with_name(stray).write_text("x")
        path.rename(path.with_name(f"0{path.suffix.upper()}"))
    (data / "sequences/08/voxels").mkdir()
    (data / "sequences/08/voxels/000000.bin").write_text("x")
    (data / "sequences/08").rename(data.parent / "elsewhere")
    (data / "sequences/8").symlink_to(data.parent / "elsewhere")
    (data.parent / "link").symlink_to(data)
    for root in (data, data / "sequences", data.parent, data.parent / "link"):
        assert len(validation(root)) == 2
        torch.testing.assert_close(validation(root)[0], sample)
        assert scores(capsys, *score(root, root)) == expected
        assert run("check", "--data", root) == 0


def test_labels_in_a_tree_of_their_own(data, capsys):
    scans, labels = (
        shutil.copytree(data, name, ignore=shutil.ignore_patterns(without))
        for name, without in [("scans", "labels"), ("labels/dataset", "velodyne")]
    )
    torch.testing.assert_close(validation(scans, labels="labels")[1], validation(data)[1])
    with pytest.raises(dp.UsageError, match=r"data_odometry_labels\.zip.*--labels"):
        validation(scans)
    with pytest.raises(dp.UsageError, match=r"data_odometry_velodyne\.zip"):
        validation(labels)
    predictions_from(data, Path("out"))
    assert scores(capsys, *score(scans, "out"), "--labels", labels)["accuracy"] == 1
    assert scores(capsys, *score(labels, "out"))["accuracy"] == 1


def test_what_is_missing_is_said(data, capsys):
    shutil.rmtree(data / "sequences/03")
    (data / "sequences/00/labels/000000.label").unlink()
    (data / "sequences/01/velodyne/000001.bin").unlink()
    said = str(kitti.SemanticKitti(data, "train").split)
    assert said.startswith("train: 16 synthetic scans")
    assert said.split("; ")[1:] == [
        "none from sequence 03",
        "1 scan without labels left out",
        "1 label file without scans left out",
    ]
    assert run("check", "--data", data) == 0
    missing = capsys.readouterr().out.split("Missing:")[1]
    for part in ("00/labels/000000.label", "01/velodyne/000001.bin", "sequence 03 (train)"):
        assert part in missing
    (data / "SYNTHETIC.txt").unlink()
    assert str(validation(data).split).startswith("val: 2 scans of SemanticKITTI's 4071")


def test_a_missing_prediction_is_named(data, capsys):
    (predictions_from(data, Path("out")) / PREDICTION).unlink()
    assert f"{Path('out', PREDICTION)} is missing" in error(capsys, *score(data, "out"))


def training_ids(raw):
    return (OFFICIAL.to_classes(raw).clip(-1) + 1).astype("u4")


DAMAGED_LABELS = [
    (lambda x: x[:0], "empty"),
    (lambda x: x[:-1], "cut short"),
    (lambda x: x.astype("i8"), "int64"),
    (lambda x: x.astype("u2"), "uint16"),
    (lambda x: x.astype("f4"), "float32"),
    (lambda x: x.astype(">u4"), "big-endian"),
    (training_ids, "training ids"),
    (lambda x: OFFICIAL.to_classes(x).astype("i4"), "training ids"),
    (lambda x: np.maximum(x, 300), "[300]"),
]
DAMAGED_SCANS = [
    (lambda x: x[:0], "empty"),
    (lambda x: x[:-1], "cut short"),
    (lambda x: x[:-4], "different scans"),
    (five_floats, "five floats"),
    (lambda x: x.reshape(-1, 4)[:, :3], "three floats"),
    (lambda x: x.astype("f8"), "float64"),
    (lambda x: x * np.nan, "no finite point"),
    (lambda x: x * 0, "only zeros"),
    (lambda x: x.reshape(-1, 4) * np.float32([1000, 1000, 1000, 1]), "limit of 1000 m"),
]


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [(LABELS, *case) for case in DAMAGED_LABELS] + [(SCAN, *case) for case in DAMAGED_SCANS],
)
def test_damaged_files_are_named(data, capsys, file, change, cause):
    rewrite(data / file, "f4" if file == SCAN else "u4", change)
    with pytest.raises(dp.UsageError) as raised:
        validation(data)[0]
    assert str(data / file) in str(raised.value)
    assert cause in str(raised.value)
    assert run("check", "--data", data) == 1
    assert str(raised.value) in capsys.readouterr().out


@pytest.mark.parametrize(("change", "cause"), DAMAGED_LABELS)
def test_damaged_predictions_are_named(synthetic_scans, capsys, change, cause):
    rewrite(predictions_from(synthetic_scans, Path("out")) / PREDICTION, "u4", change)
    said = error(capsys, *score(synthetic_scans, "out"))
    assert str(Path("out", PREDICTION)) in said
    assert cause in said


def test_training_ids_that_are_raw_ids_too_warn(synthetic_scans):
    predictions_from(synthetic_scans, Path("out"), lambda raw: np.full_like(raw, 15))
    with pytest.warns(UserWarning, match="training ids"):
        assert run(*score(synthetic_scans, "out")) == 0


@pytest.mark.parametrize("change", [lambda x: x, np.abs])
def test_five_floats_are_noticed_without_labels(data, change):
    rewrite(data / SCAN, "f4", lambda x: change(five_floats(x)[:400]))
    with pytest.raises(dp.UsageError, match="five floats"):
        validation(data, labels=False)[0]


def test_a_scan_past_the_limit_is_refused_unread(data, monkeypatch):
    os.truncate(data / SCAN, 16 * 10_000_001)
    monkeypatch.delattr(np, "fromfile")
    with pytest.raises(dp.UsageError, match="limit of 10,000,000 points"):
        validation(data)


def test_remission_up_to_255_warns_and_has_an_option(data, capsys):
    expected = validation(data)[0]
    with pytest.warns(UserWarning, match="--remission-max 1"):
        validation(data, remission_max=255)
    for path in data.glob("sequences/08/velodyne/*"):
        rewrite(path, "f4", lambda x: x.reshape(-1, 4) * np.float32([1, 1, 1, 255]))
    with pytest.warns(UserWarning, match="--remission-max 255") as caught:
        list(validation(data))
    assert len(caught) == 1
    torch.testing.assert_close(validation(data, remission_max=255)[0], expected)
    assert run("check", "--data", data) == 0
    assert "--remission-max 255" in capsys.readouterr().out


def test_check_reads_a_sample_of_a_large_folder_unless_asked(data, capsys):
    for frame in range(2, 250):
        for file in (SCAN, LABELS):
            shutil.copy(data / file, (data / file).with_stem(f"{frame:06}"))
    rewrite(data / "sequences/08/labels/000001.label", "u4", training_ids)
    assert run("check", "--data", data) == 0
    assert "sizes of 292 scans, and read 146 (--all" in capsys.readouterr().out
    assert run("check", "--data", data, "--all") == 1


def damage(contents, rng):
    start = rng.randrange(len(contents))
    stop = start + rng.choice([1, 4, 16, 160, len(contents)])
    filler = rng.choice([rng.randbytes, bytes, lambda size: b"\xff" * size])
    return rng.choice(
        [
            contents[:start],
            contents + filler(stop - start),
            (contents[:start] + filler(stop - start) + contents[stop:])[: len(contents)],
        ]
    )


def test_random_damage_is_refused_or_read_as_the_bytes_say(data):
    outcomes = set()
    for seed in range(300):
        rng = random.Random(seed)
        path = data / rng.choice([SCAN, LABELS])
        path.write_bytes(damage(intact := path.read_bytes(), rng))
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*remission above")
                sample = validation(data, features="surface", point_features=True)[0]
        except dp.UsageError as refusal:
            outcomes.add(path.name in str(refusal) and "refused")
        else:
            outcomes.add("read")
            points = torch.from_numpy(np.fromfile(data / SCAN, "<f4").reshape(-1, 4))
            seen = (points.abs() <= torch.tensor([1e3, 1e3, 1e3, 1e6])).all(1)
            assert torch.equal(sample["point_voxel"] >= 0, seen)
            cells = sample["coordinates"][sample["point_voxel"][seen]]
            assert torch.equal(cells, (points[seen, :3] / 0.2).floor().int())
            assert all(values.isfinite().all() for values in sample.values())
            ids = [
                OFFICIAL.raw_ids[n] if n >= 0 else (0, 1, 52, 99) for n in sample["point_labels"]
            ]
            raw = np.fromfile(data / LABELS, "<u2")[::2]
            assert all(one in own for one, own in zip(raw, ids, strict=True))
        path.write_bytes(intact)
    assert outcomes == {"refused", "read"}


def load(text, encoding="utf-8"):
    Path("map.yaml").write_bytes(text.encode(encoding))
    return kitti.LabelMap.load("map.yaml")


def test_a_label_map():
    own = load(LABEL_MAP)
    assert own.classes == ("=voiture, garée", "sol")
    assert own.colors == ((100, 150, 245), (20, 10, 0))
    assert (own.train, own.val, own.test) == ((0, 1), (10,), (8,))
    assert own.to_classes(np.uint32([18, 72, 30, 252])).tolist() == [0, 1, kitti.IGNORED, -1]
    assert own.to_raw_ids(np.array([1, 0, kitti.IGNORED])).tolist() == [40, 10, 0]
    for encoding in ("utf-8-sig", "utf-16"):
        assert load(LABEL_MAP.replace("\n", "\r\n"), encoding) == own
    least = load("labels: {7: no, 8: yes}\nlearning_map: {0: 0, 7: 5, 8: 2}")
    assert (least.classes, least.ignored_ids, least.val) == (("yes", "no"), (0,), (8,))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (LABEL_MAP, "", "empty"),
        (LABEL_MAP, "- " * 2000, "not valid YAML"),
        (LABEL_MAP, "#" * 100_001, "limit of 100,000 bytes"),
        ("  40: sol", "\t40: sol", "not valid YAML.*line 4"),
        ("learning_map:", "learning-map:", "no section `learning_map`"),
        ("  11: 0", "  10: 0", r"line 11 \('10'\), expected each key only once"),
        ("  11: 0", "  70000: 0", "from 0 to 65535"),
        ("  2: 40", "  2: 10", "needs `10: 2`"),
        ("  40: sol", "  41: sol", "a name for id 40"),
        ("sol", '"=voiture, garée"', "two classes"),
        ("False", "True", "scores 0 classes"),
        ("[0, 10, 20]", "[0, 10]", "colour"),
        ("valid", "dev", "train, valid or test"),
    ],
    ids=range(13),
)
def test_mistakes_in_a_label_map(old, new, message):
    with pytest.raises(dp.UsageError, match=rf"map\.yaml.*{message}"):
        load(LABEL_MAP.replace(old, new))


def test_random_damage_to_a_label_map_never_crashes():
    refused = 0
    for seed in range(150):
        rng = random.Random(seed)
        start = rng.randrange(len(LABEL_MAP))
        junk = "".join(rng.choices(" \n:-[]{}&*!#'0129x\0", k=rng.randint(0, 3)))
        try:
            own = load(LABEL_MAP[:start] + junk + LABEL_MAP[start + rng.randint(0, 30) :])
        except dp.UsageError:
            refused += 1
        else:
            classes = np.arange(len(own.classes))
            assert np.array_equal(own.to_classes(own.to_raw_ids(classes)), classes)
    assert 30 < refused < 150


def test_tables_keep_names_as_text_and_earlier_results(synthetic_scans, capsys):
    Path("map.yaml").write_text(LABEL_MAP.replace("010", "08"), "utf-8")
    arguments = [*score(synthetic_scans, "out"), "--label-map", "map.yaml"]
    predictions_from(synthetic_scans, Path("out"))
    for _ in range(2):
        assert scores(capsys, *arguments)["per_class_iou"] == {"=voiture, garée": 1, "sol": 1}
    rewrite(Path("out", PREDICTION), "u4", np.zeros_like)
    assert scores(capsys, *arguments)["miou"] < 1
    assert sorted(path.name for path in Path("out").glob("*.csv")) == ["scores-2.csv", "scores.csv"]
    rows = list(csv.reader(Path("out/scores.csv").read_text("utf-8-sig").splitlines()))
    assert rows[:2] == [["class", "IoU"], ["'=voiture, garée", "1.000000"]]
