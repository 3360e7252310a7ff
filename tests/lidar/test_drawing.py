"""Pictures of a scan."""

import numpy as np

from dpengine import kitti
from dpengine.kitti.classes import OFFICIAL
from dpengine.lidar import drawing


def test_the_top_view_shows_the_highest_point_and_every_error():
    points = np.float32([[10, 20, 5, 0], [10, 20, 0, 0], [-10, 0, 0, 0], [np.nan, 0, 0, 0]])
    truth, prediction = np.array([14, 8, 0, 0]), np.array([14, 10, 0, kitti.IGNORED])
    picture = drawing.top_view(points, truth, prediction, OFFICIAL, radius=32)

    def at(panel, x, y):
        return bytes(picture.getpixel((8 + 648 * panel + 320 + 10 * x, 340 - 10 * y))).hex()

    assert [at(panel, 10, 20) for panel in range(3)] == ["00af00", "00af00", "ff0000"]
    assert [at(panel, -10, 0) for panel in range(3)] == ["6496f5", "6496f5", "ffffff"]
