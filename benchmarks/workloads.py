"""Training on LiDAR scans, as functions to time."""

import tempfile
from contextlib import contextmanager, redirect_stderr
from io import StringIO

import torch
from torch.utils.data import DataLoader

import dpengine as dp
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


def loader(data, voxel_size, count, features="plain"):
    dataset = kitti.SemanticKitti(data, "train", voxel_size, features=features)
    shuffled = DataLoader(dataset, shuffle=True, collate_fn=kitti.collate)
    return dp.Capped(shuffled, count)


def engine_epoch(model, devices, batches, threads=None, **options):
    """A function that trains for one pass over `batches`, with this many intra-op threads."""
    options = {"step": kitti.training_step, "run_dir": False, "default_hooks": False} | options
    engine = dp.Engine(model, devices, optimizer=torch.optim.AdamW(model.parameters()), **options)

    def epoch():
        before = torch.get_num_threads()
        torch.set_num_threads(threads or before)
        with redirect_stderr(StringIO()):  # its messages and warnings
            engine.fit(batches)
        torch.set_num_threads(before)

    return epoch
