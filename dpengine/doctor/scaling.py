"""Timing a small convolutional network on more and more devices."""

import time
from collections.abc import Iterator, Sequence
from itertools import repeat

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dpengine.engine import Engine
from dpengine.parallel.device.current import current_device
from dpengine.training.state import State

_WARM_UP_STEPS = 4  # graphs are captured in these


class _Clock:
    """Times the steps after the warm-up, until `seconds` have passed."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._steps, self._start = seconds, -_WARM_UP_STEPS, 0.0
        self.steps_per_second = 0.0

    def tick(self) -> bool:
        """Call it after each step's wait for the devices. Returns whether the time is up."""
        self._steps += 1
        if self._steps <= 0:
            self._start = time.perf_counter()
            return False
        elapsed = time.perf_counter() - self._start
        self.steps_per_second = self._steps / elapsed
        return elapsed >= self._seconds

    def on_step_end(self, state: State) -> None:
        if self.tick():
            state.stop()


def rows(devices: Sequence[torch.device], batch_size: int, seconds: float) -> Iterator[list[str]]:
    """The plain loop's images a second, then the Engine's on 1, 2, 4 and so on of the devices."""
    batch = (torch.randn(batch_size, 3, 32, 32), torch.randint(10, (batch_size,)))
    with current_device(*devices):
        if devices[0].type == "cuda":
            batch = (batch[0].pin_memory(), batch[1].pin_memory())
        plain = batch_size * _plain_loop(devices[0], batch, _Clock(seconds))
    yield ["1, in a plain loop", f"{plain:.0f}", ""]
    counts = {2**power for power in range(len(devices).bit_length())} | {len(devices)}
    modes = (False, True) if all(device.type == "cuda" for device in devices) else (False,)
    for count in sorted(counts):
        steps = [_engine(devices[:count], batch, _Clock(seconds), graphed) for graphed in modes]
        rates = [count * batch_size * each for each in steps]
        cells = [f"{rate:.0f} ({rate / plain:.2f})" for rate in rates]
        yield [str(count), *cells, "not run"][:3]


def _plain_loop(device: torch.device, batch: tuple[Tensor, Tensor], clock: _Clock) -> float:
    model = _network().to(device)
    optimizer = _sgd(model)
    while True:
        images, labels = (tensor.to(device, non_blocking=True) for tensor in batch)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        loss.item()  # the Engine reads its loss at every step too
        if clock.tick():
            return clock.steps_per_second


def _engine(
    devices: Sequence[torch.device], batch: tuple[Tensor, Tensor], clock: _Clock, graphed: bool
) -> float:
    model = _network()
    Engine(
        model,
        devices,
        loss=F.cross_entropy,
        optimizer=_sgd(model),
        cuda_graphs=graphed,
        run_dir=False,
        hooks=[clock],
        default_hooks=False,
    ).fit(repeat(batch))
    return clock.steps_per_second


def _network() -> nn.Module:
    layers: list[nn.Module] = []
    channels = 3
    for width in (64, 128, 256, 512):
        for stride in (2, 1, 1):
            layers += [nn.Conv2d(channels, width, 3, stride, 1), nn.GroupNorm(8, width), nn.ReLU()]
            channels = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10))


def _sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
