"""Recognises the names that data sets give to movable objects and to unlabelled points."""

import re

_MOVABLE = frozenset(
    """
    vehicle car truck pickup van bus minibus trailer caravan train tram machinery tractor forklift
    bicycle bike motorcycle motorbike moped scooter pedicab
    person people human pedestrian adult child rider cyclist bicyclist motorcyclist biker animal
    """.split()  # noqa: SIM905
)
# These make "bicycle rack" a place, and "ego vehicle" the one that carries the sensor.
_FIXED = frozenset(
    """
    ego non not static exhaust barrier bridge crossing gate island lane light marking park path
    rack road shelter sign signal stand station stop track walkway way zone area structure made
    """.split()  # noqa: SIM905
)
_UNLABELLED = re.compile(
    r"un ?(label+ed|label|annotated|classified|defined)|(no|not|never) (label(l?ed)?|classified)"
    r"|ignored?( (label|class|index))?|void|dont ?care"
)


def is_movable(name: str) -> bool:
    """Whether the name is that of a vehicle, a rider, a person or an animal."""
    words = set(_words(name))
    words |= {word.removesuffix(plural) for word in words for plural in ("s", "es")}
    return bool(words & _MOVABLE) and not words & _FIXED


def is_unlabelled(name: str) -> bool:
    """Whether the name says that its points have no label, as "unlabeled" and "void" do."""
    return bool(_UNLABELLED.fullmatch(" ".join(_words(name))))


def _words(name: str) -> list[str]:
    """Splits "otherVehicle", "other-vehicle" and "OTHER_VEHICLE" alike."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name.replace("'", ""))]
