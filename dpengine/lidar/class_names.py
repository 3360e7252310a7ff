"""Recognises the names that data sets give to movable objects and to points without a label."""

import re

_MOVABLE = re.compile(
    r"\b(vehicle|car|truck|lorry|pick ?up|van|(mini)?bus|trailer|caravan|train|tram|trolley"
    r"|on rails|machinery|tractor|forklift|(bi|tri|motor)cycle|(motor)?biker?|moped|scooter"
    r"|(two|three) wheeler|(bi|motor)?cyclist|rider|person|people|human|pedestrian|adult|child"
    r"|kid|(fe)?male|crowd|animal)(s|es)?\b"
)
# The ego vehicle carries the sensor, and the last word makes "bicycle rack" a place.
_FIXED = re.compile(
    r"\b(ego|non|not)\b|\b(area|barrier|bridge|crossing|exhaust|gate|island|lane|light|made|marking"
    r"|park|parking|path|rack|road|shelter|sign|signal|stand|station|stop|track|(walk)?way|zone)s?$"
)
_SCENERY = re.compile(
    r"\b(road|street|sidewalk|parking|ground|terrain|floor|ceiling|wall|building|fence|barrier"
    r"|vegetation|tree|trunk|bush|grass|dirt|water|pole|sign|static)s?\b"
)
_UNLABELLED = re.compile(
    r"(un|no|non|not) ?(label(l?ed)?|lable[d]?|annotated|defined)( points?)?|void|do ?n[o ]?t ?care"
    r"|ignored?( (label|class|index))?"
)
_VAGUE = re.compile(
    r"(noise|outlier|invalid|unknown?|empty|none|null|n a|nothing|(un|.*never |not )classified)s?"
)


def is_movable(name: str) -> bool:
    """Whether the name is that of a vehicle, a rider, a person or an animal."""
    return bool(_MOVABLE.search(_words(name))) and not _FIXED.search(_words(name))


def is_common_class(name: str) -> bool:
    """Whether the name is that of an object or a surface that data sets label."""
    return is_movable(name) or bool(_SCENERY.search(_words(name)))


def is_unlabelled(name: str) -> bool:
    """Whether the name says that its points have no label, as "unlabeled" and "void" do."""
    return bool(_UNLABELLED.fullmatch(_words(name)))


def is_vague(name: str) -> bool:
    """Whether most data sets ignore a class of this name while some learn it, as with "noise"."""
    words = _words(name)
    return bool(_VAGUE.fullmatch(words) or re.search(rf"\b({_UNLABELLED.pattern})\b", words))


def _words(name: str) -> str:
    """Makes "otherVehicle", "other-vehicle" and "OTHER_VEHICLE" alike."""
    return " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)).lower()
