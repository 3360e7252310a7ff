"""Reading label maps from YAML files."""

import json
import pickle
import random
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import yaml

import dpengine as dp
from dpengine import kitti
from dpengine.kitti.classes import OFFICIAL
from dpengine.kitti.recipe import Recipe
from dpengine.lidar.label_map import is_list_file
from tests.kitti_files import LABEL_MAP

NAMES = "labels: {0: unlabeled, 10: car, 40: road}\n"
USUAL = NAMES + "learning_map: {0: 0, 10: 1, 40: 2}\n"
OTHER = "labels: {0: other, 10: car, 40: road}\n"
OTHER_LAST = OTHER + "learning_map: {0: 2, 10: 0, 40: 1}\n"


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
        ("  40: sol", "\t40: sol", "not valid YAML.*line 4.*tab"),
        ("learning_map:", "learning-map:", "no section `learning_map`"),
        ("  11: 0", "  10: 0", r"line 11 \('10'\), expected each key only once"),
        ("  11: 0", "  70000: 0", "from 0 to 65535"),
        ("valid:", "val: [3]\n  valid:", "`valid` gives the val split a second time"),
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


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (USUAL, "class 0 (unlabeled) is ignored, because its name"),
        (NAMES, "class 0 (unlabeled) is ignored"),
        (USUAL.replace("unlabeled", "noise"), "class 0 usually is"),
        (USUAL.replace("0: unlabeled, ", ""), "class 0 usually is"),
        (USUAL + "learning_ignore: {1: False}", "class 0 (unlabeled) is ignored"),
        (USUAL + "ignore_label: 255", "class 0 (unlabeled) is ignored"),
        (OTHER + "learning_map: {0: 255, 10: 0, 40: 1}", "class 255 (other) is ignored"),
        (OTHER + "learning_map: {0: -1, 10: 0, 40: 1}", "class -1 (other) is ignored"),
        (OTHER + "learning_map: {0: -100, 10: 1, 40: 2}", "class -100 (other) is ignored"),
        (OTHER + "learning_map: {0: 255, 10: 0, 40: 1}\nlearning_ignore: {0: no}", "class 255"),
        (NAMES + "learning_map: {0: 2, 10: 0, 40: 1}", "class 2 (unlabeled) is ignored"),
        (OTHER_LAST + "ignore_index: 2", "ignore_index says so"),
        (OTHER_LAST + "ignore_label: [2]", "ignore_label says so"),
        (OTHER_LAST + "learning_ignore: {2: True}", "learning_ignore says so"),
        (OTHER_LAST + "learning_ignore: [2]", "learning_ignore says so"),
        (OTHER_LAST + "learning_ignore: [False, False, True]", "learning_ignore says so"),
        (USUAL + "learning_map_inv: {1: 10, 2: 10}", "class 2 is written as 40, because the 10"),
        (USUAL + "learning_map_inv: {0: 0, 1: 1, 2: 2}", "class 1 is written as 10"),
        (USUAL + "learning_map_inv: {3: 0}", "without raw ids are left out: 3"),
        (USUAL.replace("road", "road, 50: wall"), "raw ids that have no class: 50"),
        (USUAL.replace(NAMES, "labels: {0: void, 1: car, 2: road}\n"), "read as classes"),
        (USUAL.replace(NAMES, "labels: [void, car, road]\n"), "read as classes"),
        ("labels: [car, road]\nlearning_map: {0: -1, 10: 0, 40: 1}", "read as classes"),
        ("class_names: [car, road]\nlearning_map: {0: 255, 10: 0, 40: 1}", "from `class_names`"),
        (USUAL.replace("car", "a.b") + "labels_2: {0: noise, 1: car, 2: road}", "from `labels_2`"),
        (USUAL + "class_names: [road, car]", "`class_names` is not used"),
    ],
    ids=range(26),
)
def test_conventions_for_one_map(text, said):
    own = load(text)
    assert own == kitti.LabelMap.of({"car": 10, "road": 40}, ignored=0)
    assert own.describe().startswith("Classes: car (10), road (40).\nIgnored raw ids: 0.\n")
    assert said in own.describe()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (NAMES + "learning_map: {10: 0, 40: 1}", r"class 0 \(car\).*learning_ignore.*`0: False`"),
        ("labels: [ground, car]", r"whether class 0 \(ground\) is a real class"),
        ("labels: [noise, car, x]\nlearning_map: [0, 1, 255]", r"whether class 0 \(noise\)"),
        ("labels: {0: void, 1: car, 255: rider}", r"whether class 255 \(rider\)"),
        (USUAL + "ignore_label: 1\nlearning_ignore: {1: False}", "Remove one of them"),
        (USUAL + "ignore_label: 40", r"class 40, or the raw id 40 of class 2 \(road\)"),
        (NAMES + "learning_map: {0: 255, 10: 0, 40: 1}\nignore_label: 0", "may mean class 0"),
        (NAMES + "learning_map: {0: -1, 10: 0, 40: 1}\nlearning_ignore: [0]", "may mean class 0"),
        (USUAL + "learning_ignore: {0: True, 10: False, 40: True}", "or the raw id 40"),
        (USUAL + "learning_ignore: [1, 0, 0]", "line 3.*without repeats"),
        ("labels: [void, a, b]\nlearning_map: [0, 2, 1, 1]", "class 1 is either 'b' or 'a'"),
        (NAMES + "learning_map_inv: {1: 10}", "`learning_map_inv` but no section `learning_map`"),
        ("learning_map: {0: 0, 10: 1}", "a name for id 10"),
        ("name: kitti", "no section `labels`"),
        (USUAL + "split: {train: &a [1, *a]}", "aliases.*50 levels"),
    ],
    ids=range(15),
)
def test_what_is_ambiguous_is_refused(text, message):
    with pytest.raises(dp.UsageError, match=message):
        load(text)


@pytest.mark.parametrize("name", ["background", "non étiqueté"])
def test_class_0_of_an_unknown_name_is_still_ignored_but_not_in_silence(name):
    with pytest.warns(UserWarning, match=rf"class 0 \({name}\) is ignored.*`0: False`"):
        assert load(USUAL.replace("unlabeled", name)).classes == ("car", "road")


def test_learning_ignore_overrules_every_convention():
    own = load("labels: {0: unlabeled, 255: rider}\nlearning_ignore: {0: False, 255: False}")
    assert (own.classes, own.ignored_ids) == (("unlabeled", "rider"), ())
    assert load("labels: [ground, car]\nlearning_ignore: {}").classes == ("ground", "car")
    assert len(load(f"labels: {[f'c{n}' for n in range(256)]}\nignore_index: -1").classes) == 256


def test_names_and_colours_follow_raw_ids_or_classes():
    permuted = "labels: [void, a, b]\nlearning_map: [0, 2, 1]"
    assert load(permuted).classes == ("b", "a")
    by_class = "labels: [void, a, b]\nlearning_map: {0: 0, 2: 1, 7: 2}\ncolor_map: "
    for colors in ("{1: [3, 2, 1], 2: '#040506'}", "{2: [3, 2, 1], 7: [6, 5, 4]}"):
        assert load(by_class + colors).colors == ((1, 2, 3), (4, 5, 6))
    own = load(
        "labels: [void, female, male, road]\nlearning_map: [255, 0, 0, 1]\n"
        "reverse_label_name_mapping: {person: 2, road: 3}"
    )
    assert (own.classes, own.raw_ids) == (("person", "road"), ((2, 1), (3,)))


def test_an_id_for_predictions_only_and_a_negative_id():
    own = load(
        "labels: {0: void, 9: static, 40: road}\nlearning_map: {-1: 0, 0: 0, 40: 1}\n"
        "learning_map_inv: {1: 9}"
    )
    assert (own.classes, own.raw_ids) == (("static",), ((9, 40),))
    assert own.to_classes(np.int32([-1, 9]).view(np.uint32)).tolist() == [kitti.IGNORED, 0]


def test_any_inverse_map_reads_back():
    rng = random.Random(0)
    for _ in range(40):
        learnt = {0: 0, 10: 1} | {raw: rng.randrange(5) for raw in range(11, 16)}
        inverse = {number: rng.choice([0, *range(10, 18)]) for number in range(6)}
        labels = {raw: f"id {raw}" for raw in range(10, 18)} | {0: "void"}
        sections = {"labels": labels, "learning_map": learnt, "learning_map_inv": inverse}
        own = load(json.dumps(sections | {"learning_ignore": {0: True}}))
        numbers = sorted(set(learnt.values()) - {0})
        expected = [numbers.index(n) if n else kitti.IGNORED for n in learnt.values()]
        assert own.to_classes(np.uint32(list(learnt))).tolist() == expected
        assert own.to_classes(own.to_raw_ids(np.array(expected))).tolist() == expected


def test_splits():
    Path("near.LST").touch()
    own = load(
        USUAL + "split:\n  Training: &a [drive_b, '07', drive_a, 3]\n  validation: near.LST\n"
        "  test: None\n  debug: 2, 01\n  all: [*a, far.txt]"
    )
    assert {name: own.sequences(name) for name in own.splits} == {
        "train": (3, 7, "drive_a", "drive_b"),
        "val": (str(Path("near.LST").absolute()),),
        "test": (),
        "debug": (1, 2),
        "all": (3, 7, "drive_a", "drive_b", "far.txt"),
    }
    assert own.splits == ("train", "val", "test", "debug", "all")
    assert list(filter(is_list_file, own.sequences("all"))) == ["far.txt"]


def test_merge_keys_are_read_as_pyyaml_reads_them():
    text = NAMES + (
        "a: &a {0: 0, 10: 2, 40: 2}\nb: &b {<<: *a, 10: 1, 11: 1}\nc: &c {11: 2, 12: 2, 13: 2}\n"
        "learning_map: {13: 1, <<: [*b, *c]}\nlearning_map_inv: {2: 40}"
    )
    assert load(text) == load(json.dumps(yaml.safe_load(text)))
    assert load(text).raw_ids == ((10, 11, 13), (40, 12))


@pytest.mark.timeout(10)
def test_aliases_that_multiply():
    lines = [f"m{n + 1}: &m{n + 1} {{<<: [{f'*m{n}, ' * 50}]}}" for n in range(10)]
    with pytest.raises(dp.UsageError, match="over 100,000 values"):
        load("\n".join([NAMES, "m0: &m0 {0: 0}", *lines, "learning_map: *m10"]))


def test_class_0_is_ignored_if_it_holds_the_unlabelled_points():
    own = load(NAMES + "learning_map: {0: 0, 10: 1, 40: 0}\nlearning_map_inv: {0: 40}")
    assert (own.classes, own.ignored_ids) == (("car",), (40, 0))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (": ", ":\t"),
        (": ", ":\xa0"),
        ("  ", "\t"),
        ("\n", " \t\n\t\n"),
        ("\n", "\r"),
        ("  40: 2", "  '40' : \"2\""),
        ("  40: 2", "  040: 2.0"),
        ("  40: 2", "  40: 2\n  40: 2"),
        ("True", "'TRUE'"),
    ],
)
def test_ways_of_typing_a_map(old, new):
    assert load(LABEL_MAP.replace(old, new)) == load(LABEL_MAP)


def test_movable_classes():
    movable = ["Pickup Truck", "human.pedestrian.adult", "2+ person", "riders", "otherVehicle"]
    movable += ["BUS", "construction_vehicle", "moving-on-rails", "light truck"]
    fixed = ["vehicle.ego", "bicycle_rack", "Bus stop", "trunk", "terrain", "bush", "carpet"]
    own = kitti.LabelMap.of({name: raw for raw, name in enumerate(fixed + movable)})
    assert own.movable == tuple(movable)
    assert OFFICIAL.movable == OFFICIAL.classes[:8]


def test_a_record_keeps_what_its_run_pasted():
    own = load("labels: [void, car, bus]\nsplit: {train: [a], debug: [1]}")
    Recipe(label_map=own).save(Path())
    assert asdict(Recipe.load(Path()).label_map) == asdict(own)
    assert own.movable == ("car", "bus")

    record = json.loads(Path("recipe.json").read_text())
    for added in ("extra_splits", "movable", "notes"):
        del record["label_map"][added], vars(own)[added]
    Path("recipe.json").write_text(json.dumps(record))
    for old in (Recipe.load(Path()).label_map, pickle.loads(pickle.dumps(own))):
        assert (old.movable, old.splits) == (("car",), ("train", "val", "test"))
        assert old == load("labels: [void, car, bus]\nsplit: {train: [a]}")


def test_a_map_without_a_file():
    classes = {"ground": np.uint8(2), "plants": range(3, 6), "roof": [9, 6]}
    own = kitti.LabelMap.of(
        classes, ignored=(0, 1), colors={"ground": "#0A0B0C", "roof": (1, 2, 3)}
    )
    assert own.colors[::2] == ((10, 11, 12), (1, 2, 3))
    assert own.describe() == (
        "Classes: ground (2), plants (3, 4, 5), roof (9, 6).\nIgnored raw ids: 0, 1."
    )


@pytest.mark.parametrize(
    ("classes", "options", "message"),
    [
        ({}, {}, "0 classes"),
        ({"a": ()}, {}, "'a' needs a raw id"),
        ({"a": 1}, {"ignored": 1}, "1 is given twice"),
        ({"a": 2**16}, {}, "from 0 to 65535"),
        ({2: "ground"}, {}, "whole numbers"),
        ({"a": 1}, {"colors": {"b": "#000000"}}, "'b' isn't one"),
        ({"a": 1}, {"colors": {"a": (0.1, 0.2, 0.3)}}, "from 0 to 255"),
    ],
)
def test_mistakes_in_a_map_without_a_file(classes, options, message):
    with pytest.raises(dp.UsageError, match=message):
        kitti.LabelMap.of(classes, **options)
