"""The LiDAR scans that benchmarks run on."""

import tempfile
from contextlib import contextmanager

from dpengine import kitti


@contextmanager
def scans(data):
    """The given data folder, or synthetic scans of a real scan's resolution; and which it is."""
    if data:
        yield data, "real scans"
    else:
        with tempfile.TemporaryDirectory() as folder:
            kitti.write_synthetic(folder, scans=1, beams=64, columns=2048)
            yield folder, "synthetic scans"


def batches_of_one(data, voxel_size, count):
    """Whole scans, from all over the training split, as a tuple for each: inputs, then labels."""
    dataset = kitti.SemanticKitti(data, "train", voxel_size, augment=False)
    batches = [kitti.collate([dataset[7 * number % len(dataset)]]) for number in range(count)]
    return [(batch["features"], batch["coordinates"], batch["labels"]) for batch in batches]
