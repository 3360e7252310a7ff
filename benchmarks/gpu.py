"""The Engine on GPUs, against a plain loop and torch's DataParallel."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.timing import in_turn, speedup, summary
from benchmarks.workloads import engine_epoch, loader
from dpengine.kitti.recipe import PRESETS


def convnet():
    widths = [3, 64, 128, 128, 256, 256, 256]
    stages = [
        nn.Sequential(nn.Conv2d(incoming, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
        for incoming, width in pairwise(widths)
    ]
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10))


def plain_epoch(model, device, batches):
    optimizer = torch.optim.AdamW(model.to(device).parameters())

    def epoch():
        for images, labels in batches:
            optimizer.zero_grad()
            F.cross_entropy(model(images.to(device)), labels.to(device)).backward()
            optimizer.step()

    return epoch


def dense(devices, repeats, images=128):
    batches = [(torch.randn(images, 3, 64, 64), torch.randint(10, (images,))) for _ in range(10)]
    options = {"step": None, "loss": F.cross_entropy, "split": True}
    plain, one, theirs, two = in_turn(
        [
            plain_epoch(convnet(), devices[0], batches),
            engine_epoch(convnet(), devices[:1], batches, **options),
            plain_epoch(nn.DataParallel(convnet(), devices), devices[0], batches),
            engine_epoch(convnet(), devices, batches, **options),
        ],
        repeats,
    )
    yield f"convnet: {devices[:1]} over a plain loop", speedup(one, plain)
    yield f"convnet: {devices} over torch's DataParallel", speedup(two, theirs)


def sparse(devices, data, repeats, recipe=PRESETS["full"]):
    batches = list(loader(data, recipe.voxel_size, 8))
    layouts = [devices[:1], devices]
    contenders = [engine_epoch(recipe.model(), own, batches, precision="bf16") for own in layouts]
    for own, times in zip(layouts, in_turn(contenders, repeats), strict=True):
        rates = [len(batches) / seconds for seconds in times]
        yield f"MinkUNet34C at 5 cm in bf16: scans a second on {own}", summary(rates)
