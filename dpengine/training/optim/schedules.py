"""Warm-up and decay, put together from torch's schedulers."""

from collections.abc import Callable
from typing import Literal

from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from dpengine.errors import UsageError

_DECAYS = ("polynomial", "cosine", "exponential")


def warmup_and_decay(
    decay: Literal["polynomial", "cosine", "exponential"],
    warmup: float = 0,
    *,
    power: float = 0.9,
    final: float = 0.01,
) -> Callable[[Optimizer, int], LRScheduler]:
    """For `scheduler=`: the rate rises in a line to the optimizer's own, then decays to the end.

    `warmup` is a number of steps, or below 1 a fraction of the run. Polynomial decay has the given
    `power`; it and the cosine end at 0. Exponential decay ends at `final` times the peak.
    """
    if decay not in _DECAYS:
        raise UsageError(f"decay must be one of {list(_DECAYS)}, not {decay!r}.")
    if not (warmup >= 0 and power > 0 and 0 < final <= 1):
        raise UsageError(
            f"warmup must be 0 or more, power above 0, and final in (0, 1]; not {warmup}, {power} "
            f"and {final}."
        )

    def make(optimizer: Optimizer, total_steps: int) -> LRScheduler:
        rising = round(warmup * total_steps if warmup < 1 else warmup)
        falling = max(1, total_steps - rising)
        decaying: LRScheduler
        if decay == "polynomial":
            decaying = lr_scheduler.PolynomialLR(optimizer, falling, power)
        elif decay == "cosine":
            decaying = lr_scheduler.CosineAnnealingLR(optimizer, falling)
        else:
            decaying = lr_scheduler.ExponentialLR(optimizer, final ** (1 / falling))
        if not rising:
            return decaying
        line = lr_scheduler.LinearLR(optimizer, 1 / (rising + 1), total_iters=rising)
        return lr_scheduler.SequentialLR(optimizer, [line, decaying], [rising])

    return make
