"""Builds a random street along the x axis, from solids of all 19 classes."""

from collections.abc import Iterator

import numpy as np

from dpengine.lidar.simulated_sensor import Solid, Triple

_GROUND = -1.73  # below the sensor, as on KITTI's car
_LENGTH = 90.0

_TRAFFIC: dict[str, Triple] = {
    "car": (4.2, 1.8, 1.5),
    "truck": (7.0, 2.4, 3.2),
    "other-vehicle": (11.0, 2.5, 2.6),
    "bicyclist": (1.7, 0.5, 1.8),
    "motorcyclist": (2.2, 0.9, 1.5),
}
_ON_THE_SIDEWALK: dict[str, Triple] = {
    "person": (0.5, 0.5, 1.75),
    "bicycle": (1.7, 0.25, 1.0),
    "motorcycle": (2.1, 0.7, 1.15),
}


def street(rng: np.random.Generator) -> list[Solid]:
    return [solid for side in (-1, 1) for solid in _Roadside(rng, side).solids()]


class _Roadside:
    """One half of the street, laid out in strips from the centre line."""

    def __init__(self, rng: np.random.Generator, side: int) -> None:
        self._rng, self._side = rng, side

    def solids(self) -> Iterator[Solid]:
        uniform = self._rng.uniform
        road = uniform(4, 5.5)
        parking = road + 2.2
        sidewalk = parking + uniform(2, 3)
        verge = sidewalk + uniform(3, 6)
        yield self._strip("road", 0, road, height=0)
        yield self._strip("parking", road, parking, height=0.03)
        yield self._strip("sidewalk", parking, sidewalk, height=0.15)
        yield self._strip("terrain", sidewalk, verge, height=0.25)
        yield self._strip("other-ground", verge, 40, height=0.1)

        for x in self._places(15, 35):
            label = str(self._rng.choice(list(_TRAFFIC)))
            yield self._standing(label, x, road - 1.3, _TRAFFIC[label])
        for x in self._places(6, 22):
            yield self._standing("car", x, road + 1.1, _TRAFFIC["car"])
        for x in self._places(5, 14):
            label = str(self._rng.choice(list(_ON_THE_SIDEWALK)))
            yield self._standing(label, x, parking + 1.2, _ON_THE_SIDEWALK[label], base=0.15)
        for x in self._places(12, 25):
            yield self._standing("pole", x, parking + 0.3, (0.15, 0.15, 5))
            if uniform() < 0.6:
                yield self._standing("traffic-sign", x, parking + 0.3, (0.2, 0.9, 0.8), base=1.6)
        for x in self._places(7, 16):
            crown, y = uniform(2.5, 4.5), sidewalk + 1.5
            yield self._standing("trunk", x, y, (0.45, 0.45, 2.6))
            yield self._standing("vegetation", x, y, (crown, crown, crown), base=1.8)
            yield self._standing("vegetation", x + 3, y, (uniform(1.5, 3), 1.8, 1.8), base=-0.3)
        for x in self._places(14, 30):
            yield self._standing("fence", x, verge, (uniform(5, 12), 0.1, 1.4))
        for x in self._places(14, 22):
            size = (uniform(9, 14), 8, uniform(5, 12))
            yield self._standing("building", x, verge + uniform(6, 9), size)

    def _places(self, least: float, most: float) -> Iterator[float]:
        x = -_LENGTH / 2
        while (x := x + self._rng.uniform(least, most)) < _LENGTH / 2:
            yield x

    def _strip(self, label: str, inner: float, outer: float, height: float) -> Solid:
        size = (2 * _LENGTH, outer - inner, 1 + height)
        return self._standing(label, 0, (inner + outer) / 2, size, base=-1)

    def _standing(self, label: str, x: float, y: float, size: Triple, base: float = 0) -> Solid:
        centre = (x, self._side * y, _GROUND + base + size[2] / 2)
        return Solid(label, centre, size, rounded=label == "vegetation")
