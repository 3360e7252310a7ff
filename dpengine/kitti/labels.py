"""The official map between the raw ids in label files and the 19 classes that are scored."""

import numpy as np
from numpy.typing import NDArray

# In the official order. Predictions are written with each class's first id.
RAW_IDS = {
    "car": (10, 252),
    "bicycle": (11,),
    "motorcycle": (15,),
    "truck": (18, 258),
    "other-vehicle": (20, 13, 16, 256, 257, 259),
    "person": (30, 254),
    "bicyclist": (31, 253),
    "motorcyclist": (32, 255),
    "road": (40, 60),
    "parking": (44,),
    "sidewalk": (48,),
    "other-ground": (49,),
    "building": (50,),
    "fence": (51,),
    "vegetation": (70,),
    "trunk": (71,),
    "terrain": (72,),
    "pole": (80,),
    "traffic-sign": (81,),
}
_IGNORED_RAW_IDS = (0, 1, 52, 99)

CLASSES = tuple(RAW_IDS)
IGNORED = -100
"""The class of unlabelled points: what torch's criteria ignore by default."""
UNKNOWN = -1
"""The class of a raw id that the data set doesn't define."""

_CLASS_OF = np.full(2**16, UNKNOWN, dtype=np.int8)
_CLASS_OF[list(_IGNORED_RAW_IDS)] = IGNORED
for _index, _ids in enumerate(RAW_IDS.values()):
    _CLASS_OF[list(_ids)] = _index
_RAW_ID_OF = np.array([*(ids[0] for ids in RAW_IDS.values()), 0], dtype="<u4")


def to_classes(raw: NDArray[np.uint32]) -> NDArray[np.int64]:
    return _CLASS_OF.take(raw & 0xFFFF).astype(np.int64)  # the high half is the instance


def to_raw_ids(classes: NDArray[np.int64]) -> NDArray[np.uint32]:
    return _RAW_ID_OF[np.where(classes == IGNORED, len(CLASSES), classes)]
