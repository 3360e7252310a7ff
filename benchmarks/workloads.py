"""What is trained. Every contender gets the same model, batches and optimizer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F

import dpengine as dp
from benchmarks.resnet import resnet50
from benchmarks.scans import batches_of_one


@dataclass(frozen=True)
class Workload:
    """Made of functions that can be pickled, so that DDP's processes can build it too."""

    name: str
    build: Callable[[], nn.Module]
    load: Callable[[int], list]
    """So many batches, each a tuple of the model's inputs and the class of each output row."""
    steps: int
    bf16: bool = False

    def model(self):
        torch.manual_seed(0)
        return self.build()

    def batches(self, replicas):
        torch.manual_seed(0)
        return self.load(self.steps * replicas)

    def optimizer(self, model):
        return torch.optim.AdamW(model.parameters(), 1e-4, fused=True)


def loss_of(model, batch):
    return F.cross_entropy(model(*batch[:-1]), batch[-1])


def _noise(shape, count):
    return [(torch.randn(shape), torch.randint(10, shape[:1])) for _ in range(count)]


def _convnet():
    widths = [3, 32, 32, 64, 64, 64, 64, 64]
    stages = [
        nn.Sequential(nn.Conv2d(incoming, width, 3, padding=1), nn.ReLU())
        for incoming, width in pairwise(widths)
    ]
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def _wide_layers():
    return nn.Sequential(*(nn.Sequential(nn.Linear(2048, 2048), nn.ReLU()) for _ in range(6)))


def _small_layers(count):
    blocks = ((nn.Linear(64, 64), nn.LayerNorm(64), nn.ReLU()) for _ in range(count))
    return nn.Sequential(*(layer for block in blocks for layer in block))


def small_layers(count, steps):
    build = partial(_small_layers, count)
    return Workload("launch-bound", build, partial(_noise, (16, 64)), steps)


def minkunet_for(device, data):
    """Whole scans, which differ in size. On a GPU, as in the `full` preset."""
    on_cpu = device.type == "cpu"
    plan, voxel_size, steps = ("14A", 0.2, 2) if on_cpu else ("34C", 0.05, 8)
    build = partial(dp.sparse.MinkUNet, 4, 19, plan)
    load = partial(batches_of_one, data, voxel_size)
    return Workload(f"MinkUNet{plan}", build, load, steps, bf16=not on_cpu)


ONE_LAYER = Workload("one layer", partial(nn.Linear, 32, 10), partial(_noise, (16, 32)), 1000)
COMPUTE_BOUND = Workload("compute-bound", _convnet, partial(_noise, (32, 3, 32, 32)), 4)
PARAMETER_HEAVY = Workload("parameter-heavy", _wide_layers, partial(_noise, (32, 2048)), 6)
LAUNCH_BOUND = small_layers(100, steps=40)
RESNET50 = Workload("ResNet-50", resnet50, partial(_noise, (128, 3, 224, 224)), 10, bf16=True)
