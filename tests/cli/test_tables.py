"""The CSV files in which the commands save their scores."""

import csv
from pathlib import Path

import numpy as np

from tests.kitti_files import (
    LABEL_MAP,
    PREDICTION,
    predictions_from,
    rewrite,
    score,
    scores,
)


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
