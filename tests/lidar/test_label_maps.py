"""Reading label maps from YAML files."""

import random
from pathlib import Path

import numpy as np
import pytest

import dpengine as dp
from dpengine import kitti
from tests.kitti_files import (
    LABEL_MAP,
)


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
    ],
    ids=range(12),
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
