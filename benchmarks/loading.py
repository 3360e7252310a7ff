"""Finding, checking and loading SemanticKITTI's scans, and evaluating many."""

import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from dataclasses import replace
from io import StringIO
from multiprocessing import get_context
from pathlib import Path

import torch

import dpengine as dp
from benchmarks.timing import in_turn, summary
from dpengine import kitti
from dpengine.kitti.checking import examine
from dpengine.kitti.classes import OFFICIAL
from dpengine.kitti.folders import OFFICIAL_SCANS
from dpengine.kitti.recipe import PRESETS
from dpengine.lidar.label_map import SPLITS


def loading(data, repeats):
    yield from _samples(data, repeats)
    with tempfile.TemporaryDirectory() as folder:
        tree = _whole_tree(data, Path(folder))
        yield from _finding(tree, repeats)
        # In a new process, whose heap holds nothing from other benchmarks.
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            yield process.submit(_evaluation_memory, tree).result()


def _samples(data, repeats, count=40):
    def loader(preset):
        dataset = replace(PRESETS[preset], data=str(data)).dataset("train", augment=True)

        def load():
            for index in range(count):
                kitti.collate([dataset[index % len(dataset)]])

        return load

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    times = in_turn([loader("full"), loader("quick")], repeats)
    torch.set_num_threads(threads)
    names = (
        "full preset: scans loaded, mixed and voxelised",
        "quick preset: slices loaded and voxelised",
    )
    for name, own in zip(names, times, strict=True):
        yield f"{name} per second, on one core", summary([count / seconds for seconds in own])


def _whole_tree(data, root):
    """As many files as the data set has: links to the given scans."""
    scans = kitti.SemanticKitti(data, "train").split.scans
    for sequence, frames in enumerate(OFFICIAL_SCANS):
        for kind, field in [("velodyne", "points"), ("labels", "labels")]:
            if kind == "velodyne" or sequence not in OFFICIAL.test:
                folder = root / "sequences" / f"{sequence:02}" / kind
                folder.mkdir(parents=True)
                for frame in range(frames):
                    source = getattr(scans[frame % len(scans)], field).absolute()
                    (folder / f"{frame:06}{source.suffix}").symlink_to(source)
    return root


def _finding(tree, repeats):
    def open_splits():
        return [kitti.SemanticKitti(tree, split) for split in SPLITS]

    def check():
        return examine(tree, None, OFFICIAL, remission_max=1, read_all=False)

    names = "opening the three splits", "`dpengine kitti check`"
    for name, times in zip(names, in_turn([open_splits, check], repeats), strict=True):
        yield f"{sum(OFFICIAL_SCANS)} scans: seconds for {name}", summary(times)


def _evaluation_memory(tree, early=40, late=200):
    recipe = replace(PRESETS["quick"], data=str(tree))
    dataset, pages = recipe.dataset("val"), []

    def batches():
        for index in range(late):
            pages.append(int(Path("/proc/self/statm").read_text().split()[1]))
            yield kitti.collate([dataset[index]])

    with redirect_stderr(StringIO()):
        dp.Engine(recipe.build_model(), ["cpu"], run_dir=False).evaluate(
            batches(), kitti.scoring_step
        )
    peaks = [max(pages[:n]) * os.sysconf("SC_PAGE_SIZE") / 1e6 for n in (early, late)]
    return (
        f"evaluation: peak resident MB after {early} scans, and after {late}",
        "{:.0f}, {:.0f}".format(*peaks),
    )
