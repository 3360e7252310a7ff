"""Pictures of a scan."""

import io
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import dpengine as dp
from dpengine import kitti
from dpengine.kitti.classes import OFFICIAL
from dpengine.lidar import charts, drawing, page
from dpengine.lidar.dataset import ScanDataset
from dpengine.lidar.label_map import LabelMap
from tests.hooks.test_hooks import reader_of

RED = (255, 0, 0)
NAMES = ("дорога", "车辆", "two\nlines and " + "a very long name " * 9)
COLORS = ((0, 200, 0), (0, 0, 200), (200, 200, 0))
THREE = LabelMap.of(
    {name: n + 1 for n, name in enumerate(NAMES)}, colors=dict(zip(NAMES, COLORS, strict=True))
)


class ByHeight(torch.nn.Linear):
    """Calls everything class 0, except that high points are class 1."""

    def forward(self, features, coordinates):
        high = (coordinates[:, 3] > 0).long()
        return torch.eye(self.out_features)[high] + 0 * super().forward(features)


def where(picture, color):
    """The rows and the columns that have this colour."""
    return (np.array(picture) == color).all(axis=2).nonzero()


def ground(side=40):
    """An even grid from -1 to 1 with a remission, of which no point is at the sensor."""
    x, y = np.meshgrid(*[np.linspace(-1, 1, side)] * 2)
    return np.float32([x.ravel(), y.ravel(), -np.ones(side**2), abs(x.ravel())]).T.copy()


def logged_pictures(dataset, hook):
    classes = dataset.label_map.classes
    scoring = dp.hooks.Validation(step=partial(kitti.scoring_step, classes=classes))
    model, batches = ByHeight(4, len(classes)), [kitti.collate([dataset[0]])]
    engine = dp.Engine(model, "cpu", step=kitti.training_step, run_dir="run", hooks=[scoring, hook])
    engine.fit(batches, batches)
    reader = reader_of("run")
    files = {tag: reader.Images(tag)[0].encoded_image_string for tag in reader.Tags()["images"]}
    return reader, {tag: np.array(Image.open(io.BytesIO(png))) for tag, png in files.items()}


def test_the_top_view_shows_the_highest_point_and_every_error():
    points = np.float32([[10, 20, 5, 0], [10, 20, 0, 0], [-10, 0, 0, 0], [np.nan, 0, 0, 0]])
    truth, prediction = np.array([14, 8, 0, 0]), np.array([14, 10, 0, kitti.IGNORED])
    picture = drawing.top_view(points, truth, prediction, OFFICIAL, radius=32)

    def at(panel, x, y):
        return bytes(picture.getpixel((8 + 648 * panel + 320 + 10 * x, 340 - 10 * y))).hex()

    assert [at(panel, 10, 20) for panel in range(3)] == ["00af00", "00af00", "ff0000"]
    assert [at(panel, -10, 0) for panel in range(3)] == ["6496f5", "6496f5", "ffffff"]


@pytest.mark.parametrize(("scale", "shift"), [(2, 0), (150, 0), (25, 400)])
def test_a_card_is_filled_by_a_scan_of_any_range(scale, shift):
    points = ground()
    truth = np.where((points[:, 0] > 0) & (points[:, 1] > 0), 1, 0)
    points[:, :2] = points[:, :2] * scale + shift
    points[0, :2] = 990, -990
    cards = drawing.top_view_cards(points, truth, 0 * truth, THREE)
    for name, color in (("truth", COLORS[1]), ("errors", RED)):
        rows, columns = where(cards[name].crop((0, 0, 420, 420)), color)
        assert len(rows) == 4 * truth.sum()
        assert rows.min() < 42 < rows.max() <= 210 <= columns.min() < 378 < columns.max()
    assert not len(where(cards["prediction"], COLORS[1])[0])


def test_rows_without_a_return_change_no_picture():
    points, gaps = ground(), np.float32([[0, 0, 0, 0], [np.nan] * 4] * 900)
    truth, prediction = np.arange(1600) % 3, np.arange(1600) % 2
    padded = np.vstack([points, gaps]), np.r_[truth, [2] * 1800], np.r_[prediction, [-100] * 1800]
    for draw in (drawing.top_view, drawing.top_view_cards):
        assert draw(*padded, THREE) == draw(points, truth, prediction, THREE)


def test_names_fit_and_stay_apart():
    alike = [f"human.pedestrian.construction_worker.{n}" for n in (1, 2)]
    names = [*NAMES, *alike, "\U0010fffd", "car"]
    labels = [page.class_label(n, name, 180, 20) for n, name in enumerate(names)]
    assert labels[-2:] == ["class 5", "car"]  # no font has the first
    drawn = set()
    for label in [*labels, "\U0010fffd" * 2, "\U0010fffd" * 6]:
        sheet = page.Page(400, 60, 20)
        sheet.write(0, 30, label)
        assert len(where(sheet.image.crop((182, 0, 400, 60)), page.WHITE)[0]) == 218 * 60
        drawn.add(sheet.image.tobytes())
    assert len(drawn) == len(names) + 2  # and so none is a row of boxes


def test_the_charts_show_the_scores():
    bars = charts.iou_chart(dict(zip(NAMES, (1, 0.5, 0.25), strict=True)), COLORS)
    # The pixel at each end of a bar is blurred.
    full, half, quarter = (np.ptp(where(bars, color)[1]) + 2 for color in COLORS)
    assert full > 250
    assert (half, quarter) == pytest.approx((full / 2, full / 4), abs=1)

    def darkest(row, column):
        confusion = np.zeros((3, 4), dtype=np.int64)
        confusion[row, column] = 7
        return [x.min() for x in where(charts.confusion_chart(confusion, NAMES), (10, 60, 150))]

    (top, left), (same_top, right), (bottom, same_left) = (
        darkest(0, 0),
        darkest(0, 2),
        darkest(1, 0),
    )
    assert top == same_top < bottom
    assert left == same_left < right


def test_many_classes_keep_the_pictures_small():
    many = LabelMap.of({f"class number {n}": n for n in range(256)})
    classes = np.r_[np.arange(256), [255] * (1600 - 256)]
    card = drawing.top_view_cards(ground(), None, classes, many)["prediction"]
    assert card.size == (630, 422)
    assert len(where(card.crop((420, 0, 630, 422)), many.colors[255])[0])  # the most frequent
    confusion = np.eye(256, 257, dtype=np.int64)
    assert max(charts.confusion_chart(confusion, many.classes).size) < 3000


def test_the_hook_draws_a_five_column_scan_with_gaps():
    points = ground() * np.float32([50, 50, 1, 1])
    points[:400, 2], points[-100:-50], points[-50:] = 3, 0, np.nan
    scan = SimpleNamespace(points=Path("scan.bin"), labels=Path("scan.label"))
    np.c_[points, np.arange(1600) % 32].astype("<f4").tofile(scan.points)
    np.repeat([2, 3, 1], [400, 200, 1000]).astype("<u4").tofile(scan.labels)
    options = {"remission_max": 1, "augmenter": None, "features": "plain", "point_features": False}
    dataset = ScanDataset([scan], THREE, 0.5, columns=5, **options)
    reader, pictures = logged_pictures(dataset, kitti.Pictures(dataset))

    cards = [pictures.pop(f"overview/view/{name}") for name in ("truth", "prediction", "errors")]
    assert set(pictures) == {"val/top_view", "val/confusion", "val/iou_by_class"}
    assert np.array_equal(pictures["val/top_view"], np.vstack(cards))
    counts = [[len(where(card[:, :420], color)[0]) / 4 for color in COLORS] for card in cards[:2]]
    assert counts == [[900, 400, 200], [1100, 400, 0]]
    assert len(where(cards[2][:, :420], RED)[0]) / 4 == 200

    cloud, colors = (
        np.reshape(reader.Tensors(f"val/cloud_{n}")[0].tensor_proto.float_val, (-1, 3))
        for n in (1, 3)
    )
    assert np.array_equal(cloud, points[:1500, [0, 2, 1]] * [1, 1, -1])
    assert np.array_equal(colors, [COLORS[1]] * 400 + [COLORS[0]] * 1100)
    table = reader.Tensors("val/classes")[0].tensor_proto.string_val[0].decode()
    assert table.splitlines()[2].split() == ["1", "1.000", "车辆"]
