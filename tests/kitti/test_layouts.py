"""Other data sets' names, folders and list files."""

import logging
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import dpengine as dp
from dpengine import kitti
from dpengine.kitti.checking import examine
from dpengine.kitti.folders import find_prediction, find_scan, find_split, shared_scans
from dpengine.kitti.list_files import MAX_LIST_BYTES
from dpengine.kitti.predictions import score_files

DATA, DRIVE = Path("data"), "2013_05_28_drive_0000_sync"
CAR, ROAD = 10, 40
TRUTH = np.array([CAR, CAR, ROAD, ROAD], "<u4")
POINTS = np.array([[5, -1, -1, 0.2], [-6, 2, -1, 0.4], [7, -3, -2, 0.6], [-8, 4, 1, 0.8]], "<f4")


def write(*names, root=DATA):
    for path in (root / name for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        (POINTS if path.suffix.lower() == ".bin" else TRUTH).tofile(path)


def write_pairs(sequence, *frames, scans="velodyne", labels="labels"):
    for frame in frames:
        write(f"{sequence}/{scans}/{frame}.bin", f"{sequence}/{labels}/{frame}.label")


def splits(train=(), val=(), test=(), **extra):
    classes = kitti.LabelMap.of({"car": CAR, "road": ROAD}, ignored=0)
    return replace(classes, train=train, val=val, test=test, extra_splits=tuple(extra.items()))


def lists(**texts):
    for name, text in texts.items():
        (DATA / f"{name}.lst").write_bytes(text.encode())
    return splits(**{name: (f"{name}.lst",) for name in texts})


def pairs(split):
    return [
        tuple(path and path.relative_to(DATA).as_posix() for path in scan[1:])
        for scan in split.scans
    ]


def check(label_map, **options):
    return examine(DATA, None, label_map, 1, True, **options)


def accuracy(name, label_map, predict=lambda scan: TRUTH, **options):
    """Writes a split's predictions, and scores them."""
    for scan in find_split(DATA, name, None, label_map, **options).scans:
        path = Path("out", scan.prediction_name)
        path.parent.mkdir(parents=True, exist_ok=True)
        predict(scan).tofile(path)
    return float(score_files(DATA, None, Path("out"), name, label_map, **options)["accuracy"])


@pytest.mark.parametrize(
    "names",
    [
        ["9", "000010", "0000000012"],
        ["scan_2", "scan_9", "scan_12"],
        ["000012", "000012_0", "000012_2", "000012_10", "000013"],
        ["999.9", "1541962107.100030", "1541962107.2"],
        ["a.pcd", "é 1", "é 2"],
        ["scan (1)", "scan (2)", "scan (10)"],
    ],
)
def test_scans_of_any_name_are_ordered_predicted_and_scored(names):
    write_pairs(f"sequences/{DRIVE}", *reversed(names))
    label_map = splits(val=(DRIVE,))
    split = find_split(DATA, "val", DATA, label_map)
    assert [(s.points.stem, s.labels.stem) for s in split.scans] == [(n, n) for n in names]
    assert str(split) == f"val: {len(names)} scans from sequence {DRIVE}"

    def first_is_wrong(scan):
        return TRUTH[::-1] if scan.points.stem == names[0] else TRUTH

    assert accuracy("val", label_map, first_is_wrong) == pytest.approx(1 - 1 / len(names))
    for name in names:
        scan = find_scan(DATA, DATA, DRIVE, name)
        expected = Path(f"out/sequences/{DRIVE}/predictions/{name}.label")
        assert find_prediction("out", scan) == expected


def test_numbers_pair_whatever_their_zeros():
    write("sequences/8/velodyne/12.bin", "sequences/8/labels/000012.label")
    write("sequences/08/predictions/0012.label", root=Path("out"))
    scan = find_scan(DATA, DATA, "008/012")
    assert (scan.labels.name, find_prediction("out", scan).name) == ("000012.label", "0012.label")
    assert scan.prediction_name == "sequences/08/predictions/12.label"
    write("sequences/8/velodyne/012.bin")
    with pytest.raises(dp.UsageError, match="same number"):
        find_split(DATA, "val", None)


def test_what_is_left_out_is_said_but_not_what_systems_leave():
    write_pairs("sequences/08", "0", "0 copy")
    write_pairs("sequences/spare", "0")
    write("sequences/08/velodyne/alone.bin", "sequences/08/labels/stray.label")
    write("sequences/08/velodyne/old/0.bin", "sequences/08/voxels/0.bin")
    write("sequences/08/velodyne/._0.bin", "sequences/__MACOSX/0.bin", "sequences/.Trash/0.bin")
    label_map = splits(val=(8,))
    split, report = find_split(DATA, "val", DATA, label_map), str(check(label_map))
    assert pairs(split) == [("sequences/08/velodyne/0.bin", "sequences/08/labels/0.label")]
    assert (split.unlabelled, split.unpaired) == (1, 1)
    for said in (str(split), report):
        assert all(word in said for word in ("0 copy.bin", "sequence spare", "velodyne/old/"))
        assert not any(word in said for word in ("._0", "MACOSX", "Trash", "voxels"))
    assert all(word in report for word in ("alone.label", "stray.bin", label_map.describe()))


def test_a_sequence_of_no_split_is_named_when_nothing_is_found():
    write_pairs(f"sequences/{DRIVE}", "0")
    for find in (lambda: check(splits((0,))), lambda: find_split(DATA, "val", None)):
        with pytest.raises(dp.UsageError, match=f"{DRIVE}.*--label-map"):
            find()


@pytest.mark.parametrize(
    ("scans", "labels"),
    [("os1_cloud_node_kitti_bin", "os1_label_id"), ("velodyne_points/data", "ids"), (".", ".")],
)
def test_the_only_folder_is_used_and_said(scans, labels):
    write_pairs(DRIVE, "0", scans=scans, labels=labels)
    write(f"{DRIVE}/voxels/0.label", f"{DRIVE}/voxels/0.bin", f"{DRIVE}/predictions/0.label")
    label_map = splits(val=(DRIVE,))
    split = kitti.SemanticKitti(DATA, "val", label_map=label_map).split
    assert split.scans[0][1:] == (DATA / DRIVE / scans / "0.bin", DATA / DRIVE / labels / "0.label")
    assert split.notes == (f"scans from {scans}/", f"labels from {labels}/")
    assert accuracy("val", label_map) == 1


def test_voxels_and_predictions_are_never_labels():
    write(*(f"08/{x}" for x in ["velodyne/0.bin", "voxels/0.label", "predictions/0.label"]))
    with pytest.raises(dp.UsageError, match="has no labels"):
        find_split(DATA, "val", DATA)


def test_several_folders_need_a_choice():
    for sensor in ("os1", "vel"):
        write_pairs("00000", "0", scans=f"{sensor}_bin", labels=f"{sensor}_id")
    label_map = splits(val=(0,))
    with pytest.raises(dp.UsageError, match=r"os1_bin, vel_bin.*--scan-folder"):
        check(label_map)
    with pytest.raises(dp.UsageError, match=r"os1_id, vel_id.*--label-folder"):
        find_split(DATA, "val", DATA, label_map, scan_folder="vel_bin")
    with pytest.raises(dp.UsageError, match=r"expected typo/.*os1_bin/, vel_bin/"):
        find_split(DATA, "val", None, label_map, scan_folder="typo")
    chosen = {"scan_folder": "vel_bin/", "label_folder": "vel_id"}
    split = kitti.SemanticKitti(DATA, "val", label_map=label_map, **chosen).split
    assert pairs(split) == [("00000/vel_bin/0.bin", "00000/vel_id/0.label")]
    assert find_scan(DATA, DATA, label_map=label_map, **chosen) == split.scans[0]
    assert accuracy("val", label_map, **chosen) == check(label_map, **chosen).read == 1


def test_scribbles_train_and_full_labels_validate():
    write_pairs("00", "0")
    write_pairs("08", "0")
    write("00/scribbles/0.label")
    assert "scribbles/ not used" in str(find_split(DATA, "train", DATA))
    split = find_split(DATA, "train+val", DATA, label_folder="scribbles")
    assert [labels for _, labels in pairs(split)] == ["00/scribbles/0.label", "08/labels/0.label"]
    assert "labels from labels/, as there is no scribbles/" in str(split)
    with pytest.raises(dp.UsageError, match="expected scribles/"):
        find_split(DATA, "train", DATA, label_folder="scribles")


@pytest.mark.parametrize(
    "text",
    [
        "{a} {b}\n{c} {d}\n",
        "\ufeff{a}\t{b}\r\n\r\n{c}\t{d}",
        "{a},{b},\r,,\r{c}, {d}\r",
        "scan;labels\n\"{a}\";\"{b}\"\n# a remark\n  '{c}'   '{d}'  \n",
        "labels,scan,weather\n{b},{a},light rain\n{d},{c},0.5",
        "./{a}\n{c}\n{a}\n",
    ],
)
@pytest.mark.parametrize("slash", ["/", "\\"])
def test_a_list_gives_the_same_however_it_is_saved(text, slash):
    write_pairs("day 1, été", "b 2", "a", scans="my clouds", labels="ids")
    expected = [
        (f"day 1, été/my clouds/{x}.bin", f"day 1, été/ids/{x}.label") for x in ("b 2", "a")
    ]
    (a, b), (c, d) = expected
    label_map = lists(val=text.format(a=a, b=b, c=c, d=d).replace("/", slash))
    assert pairs(find_split(DATA, "val", DATA, label_map)) == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("0/s/1", "line 3: expected"),
        ("0/s/1.bin 0/l/1.png", "line 3: expected"),
        ("0/s/1.bin 0/s/0.bin 0/l/1.label", "line 3: expected"),
        ("0/s/2.bin 0/l/1.label", "line 3: there is no .*2.bin"),
        ("0/s/1.bin 0/l/2.label", "line 3: there is no .*2.label"),
        ("0/s/0.bin 0/l/1.label", "line 3: .* both given"),
    ],
)
def test_a_wrong_line_is_named(line, cause):
    write_pairs("0", "0", "1", scans="s", labels="l")
    with pytest.raises(dp.UsageError, match=rf"val\.lst, {cause}"):
        find_split(DATA, "val", DATA, lists(val=f"0/s/0.bin 0/l/0.label\n\n{line}"))


def test_a_list_that_cannot_be_read_is_refused():
    write_pairs("0", "0")
    label_map, path = lists(train="0/velodyne/0.bin", val=""), DATA / "val.lst"
    damages = {
        "names none": lambda: None,
        "UTF-8": lambda: path.write_text("0/velodyne/0.bin", "utf-16"),
        "limit of 50,000,000": lambda: os.truncate(path, MAX_LIST_BYTES + 1),
        "not a file": path.unlink,
    }
    for cause, damage in damages.items():
        damage()
        with pytest.raises(dp.UsageError, match=cause):
            find_split(DATA, "val", DATA, label_map)
        assert len(find_split(DATA, "train", DATA, label_map).scans) == 1
    assert "val.lst" in check(label_map).missing[0]


def test_lists_share_a_sequence_in_every_command(caplog):
    write_pairs("00000", *"0123", scans="s", labels="l")
    label_map = lists(train="00000/s/0.bin\n00000/s/1.bin", val="00000/s/2.bin 00000/l/2.label")
    unlisted = f"no list has {DATA / '00000/s/3.bin'}"
    assert str(find_split(DATA, "val", DATA, label_map)) == f"val: 1 scan from val.lst; {unlisted}"
    report = check(label_map)
    assert report.table == [("00", "train", "2", "2"), ("00", "val", "1", "1")]
    assert not report.missing
    assert "3.bin" in report.doubtful[0]
    for name in (None, "0/2", "00000/s/2.bin", r"00000\s\2", "2.bin"):
        assert find_scan(DATA, DATA, name, label_map=label_map).labels == DATA / "00000/l/2.label"
    assert accuracy("train+val", label_map) == 1
    (DATA / "00000/s/2.bin").unlink()
    with caplog.at_level(logging.INFO, "dpengine"):
        assert score_files(DATA, None, Path("out"), "val", label_map)["accuracy"] == 1
    assert "left out" not in caplog.text
    assert "val.lst, line 1" in check(label_map).missing[0]


@pytest.mark.parametrize(
    "folders",
    [
        ("00/os1", "00/vel"),
        ("lidar/train", "lidar/val"),
        ("a/sequences/00/velodyne", "b/sequences/00/velodyne"),
        (".", "../outside"),
    ],
)
def test_two_scans_never_have_one_prediction(folders):
    for folder in folders:
        write(f"{folder}/0.bin", f"{folder}/0.label")
    label_map = lists(train=f"{folders[0]}/0.bin", val=f"{folders[1]}/0.bin")
    assert accuracy("train", label_map) == 1
    assert accuracy("val", label_map, lambda scan: TRUTH[::-1]) == 0
    assert len(list(Path("out").rglob("*.label"))) == 2
    assert score_files(DATA, None, Path("out"), "train+val", label_map)["accuracy"] == 0.5


def test_joined_splits_have_each_scan_once_and_overlap_is_found():
    write_pairs("sequences/00", "0")
    write_pairs("sequences/08", "0", "1")
    write("sequences/08/rear/1.bin")
    (DATA / "val.lst").write_text("sequences/08/velodyne/1.bin\nsequences/08/rear/1.bin")
    label_map = splits(train=(8, 0), val=("val.lst",), debug=(0,))
    train, val, joined = (
        find_split(DATA, name, None, label_map).scans
        for name in ("train", "val", "debug+train+val")
    )
    assert joined == [train[2], *train[:2], val[1]]
    assert len({scan.prediction_name for scan in joined}) == 4
    assert find_split(DATA, "val", DATA, label_map).unlabelled == 1  # labels/ is velodyne's
    assert shared_scans(train, val) == [val[0]]
    assert "train and val splits overlap" in str(check(label_map))
    with pytest.raises(dp.UsageError, match=r"'debug'\], or several"):
        find_split(DATA, "train+vall", None, label_map)


def test_the_val_split_may_be_empty():
    write_pairs("00", "5")
    label_map = splits(train=(0,))
    with pytest.raises(dp.UsageError, match="no val sequences"):
        find_split(DATA, "val", DATA, label_map)
    (scan,) = find_split(DATA, "train+val", DATA, label_map).scans
    assert find_scan(DATA, DATA, label_map=label_map) == scan
    assert not check(label_map).missing


def test_like_doubts_are_summed_up():
    write_pairs("08", *"012")
    for frame in range(3):
        np.r_[POINTS, np.zeros((frame + 1, 4), "f4")].tofile(DATA / f"08/velodyne/{frame}.bin")
        np.zeros(5 + frame, "u4").tofile(DATA / f"08/labels/{frame}.label")
    (doubt,) = check(splits(val=(8,))).doubtful
    assert "without a return" in doubt
    assert "2 more" in doubt
