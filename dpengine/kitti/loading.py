"""Opens a recipe's splits, and fits its loaders and its precision to the machine."""

import os
from collections.abc import Sequence

import torch
from torch.utils.data import DataLoader, Dataset

from dpengine import _torch_compat as compat
from dpengine.distributed.cores import usable_cores
from dpengine.kitti.dataset import SemanticKitti
from dpengine.kitti.recipe import Recipe
from dpengine.lidar.steps import Views
from dpengine.log import logger
from dpengine.sparse.models.minkunet import PLANS
from dpengine.sparse.samples import collate

LocalDevices = Sequence[torch.device]
"""This process's devices."""


def open_split(recipe: Recipe, split: str, **options: bool) -> SemanticKitti:
    dataset = recipe.dataset(split, **options)
    logger.info(str(dataset.split))
    return dataset


class _Batches(Dataset[Views]):
    """Each scan as a batch of its own, or as its mirror images."""

    def __init__(self, dataset: SemanticKitti, tta: bool) -> None:
        self._dataset, self._tta = dataset, tta

    def __getitem__(self, index: int) -> Views:
        return self._dataset.mirrored(index) if self._tta else collate([self._dataset[index]])


def one_by_one(
    dataset: SemanticKitti, indices: Sequence[int], recipe: Recipe, devices: LocalDevices
) -> DataLoader[Views]:
    batches = _Batches(dataset, recipe.tta)
    return DataLoader(batches, None, sampler=indices, num_workers=worker_count(recipe, devices))


def worker_count(recipe: Recipe, devices: LocalDevices) -> int:
    gpus = sum(device.type != "cpu" for device in devices)  # CPU replicas need the cores themselves
    # The processes that torchrun starts on one machine share its cores.
    cores = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    suited = min(4 * gpus, cores // 2)
    return suited if recipe.workers is None else recipe.workers


def precision_for(recipe: Recipe, devices: LocalDevices) -> str:
    """Resolve "auto" to a precision that the hardware has, since emulation is far slower."""
    if recipe.precision != "auto":
        return recipe.precision
    if recipe.backend != "builtin" or recipe.model:  # the user's layers may lack half precision
        return "fp32"
    if all(device.type == "cuda" for device in devices):
        oldest = min(map(torch.cuda.get_device_capability, devices))
        return "bf16" if oldest >= (8, 0) else "fp16" if oldest >= (7, 0) else "fp32"
    # On a CPU each new shape of bf16 product compiles a kernel, which only wide layers repay.
    is_wide = max(PLANS[recipe.plan].widths) >= 256
    on_cpu = all(device.type == "cpu" for device in devices)
    return "bf16" if on_cpu and is_wide and compat.cpu_has_bf16() else "fp32"
