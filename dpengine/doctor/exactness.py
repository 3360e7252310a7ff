"""Training a small network on all devices, in each mode, against a plain loop on one."""

import copy
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dpengine.engine import Engine
from dpengine.training.losses.criteria import counted

_STEPS = 6
_WIDTH = 768  # large enough for the gradient to fill several buckets
_TOLERANCE = 1e-9

Batch = tuple[Tensor, Tensor]


class Result(NamedTuple):
    mode: str
    text: str
    has_failed: bool = False


def compare(devices: Sequence[torch.device]) -> Iterator[Result]:
    """A fast path that falls back gives the right weights, but counts as a failure here."""
    are_gpus = all(device.type == "cuda" for device in devices)
    with patch.dict(os.environ, DPENGINE_OVERLAP="0"):
        eager = _trial("Eager", devices)
    yield eager
    if are_gpus and len(devices) > 1:
        yield _trial("Overlapped", devices)
    else:
        yield Result("Overlapped", "not run: it needs several CUDA GPUs")
    if are_gpus:
        yield _trial("Graphed", devices, cuda_graphs=True)
    else:
        yield Result("Graphed", "not run: it needs CUDA GPUs")
    yield _trial("Synced BatchNorm", devices, sync_bn=True)


def _trial(mode: str, devices: Sequence[torch.device], **options: bool) -> Result:
    torch.manual_seed(0)
    model = _network(nn.BatchNorm1d if "sync_bn" in options else nn.LayerNorm)
    steps = [[_batch(3 + 2 * replica) for replica in range(len(devices))] for _ in range(_STEPS)]
    try:
        expected = _plain_loop(copy.deepcopy(model), steps, devices[0])
        with warnings.catch_warnings(record=True, action="always") as caught:
            was_replayed = _train(model, steps, devices, options)
    except Exception as error:
        return Result(mode, f"FAILED: {error!r}", True)
    pairs = zip(model.state_dict().values(), expected, strict=True)
    difference = torch.stack([(x - y).abs().max().double() for x, y in pairs]).max().item()
    if not difference <= _TOLERANCE:
        return Result(mode, f"FAILED: the weights differ by {difference:.0e}", True)
    if fallbacks := [str(each.message) for each in caught if each.category is RuntimeWarning]:
        return Result(mode, f"FAILED: {fallbacks[0]}", True)
    if "cuda_graphs" in options and not was_replayed:
        return Result(mode, "FAILED: the step ran eagerly", True)
    return Result(mode, f"ok: the weights differ by {difference:.0e}")


def _train(
    model: nn.Module, steps: list[list[Batch]], devices: Sequence[torch.device], options: Any
) -> bool:
    """Return whether the last step was made without a call of the step function."""
    calls: list[None] = []

    def step(replica: nn.Module, batch: Batch) -> Any:
        calls.append(None)
        return counted(F.cross_entropy, replica(batch[0]), batch[1])

    class Forget:
        def on_step_start(self, state: object) -> None:
            calls.clear()

    options = {"run_dir": False, "default_hooks": False, "hooks": [Forget()], **options}
    engine = Engine(model, devices, step=step, optimizer=_sgd(model), **options)
    engine.fit([batch for batches in steps for batch in batches])
    return not calls


def _plain_loop(model: nn.Module, steps: list[list[Batch]], device: torch.device) -> list[Tensor]:
    optimizer = _sgd(model.to(device))
    for batches in steps:
        inputs, labels = (torch.cat(column).to(device) for column in zip(*batches, strict=True))
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return list(model.state_dict().values())


def _network(norm: type[nn.Module]) -> nn.Module:
    widths = [16, _WIDTH, _WIDTH, _WIDTH]
    blocks = [nn.Sequential(nn.Linear(n, _WIDTH), norm(_WIDTH), nn.Tanh()) for n in widths]
    return nn.Sequential(*blocks, nn.Linear(_WIDTH, 4)).double()


def _batch(rows: int) -> Batch:
    return torch.randn(rows, 16, dtype=torch.float64), torch.randint(4, (rows,))


def _sgd(model: nn.Module) -> torch.optim.Optimizer:
    """Unlike Adam, it shows a gradient that is wrong by a factor."""
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
