"""SemanticKITTI's 19 classes, with their raw ids and their colours."""

from dpengine.lidar.label_map import LabelMap

_OFFICIAL = {
    "car": ((10, 252), "6496F5"),
    "bicycle": ((11,), "64E6F5"),
    "motorcycle": ((15,), "1E3C96"),
    "truck": ((18, 258), "501EB4"),
    "other-vehicle": ((20, 13, 16, 256, 257, 259), "0000FF"),
    "person": ((30, 254), "FF1E1E"),
    "bicyclist": ((31, 253), "FF28C8"),
    "motorcyclist": ((32, 255), "961E5A"),
    "road": ((40, 60), "FF00FF"),
    "parking": ((44,), "FF96FF"),
    "sidewalk": ((48,), "4B004B"),
    "other-ground": ((49,), "AF004B"),
    "building": ((50,), "FFC800"),
    "fence": ((51,), "FF7832"),
    "vegetation": ((70,), "00AF00"),
    "trunk": ((71,), "873C00"),
    "terrain": ((72,), "96F050"),
    "pole": ((80,), "FFF096"),
    "traffic-sign": ((81,), "FF0000"),
}

OFFICIAL = LabelMap.of(
    {name: ids for name, (ids, _) in _OFFICIAL.items()},
    ignored=(0, 1, 52, 99),
    colors={name: color for name, (_, color) in _OFFICIAL.items()},
)
CLASSES = OFFICIAL.classes
"""The names of SemanticKITTI's 19 classes, in the order of a network's outputs."""
