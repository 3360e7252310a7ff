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
    """Make a learning rate schedule with a linear warm-up and then a decay.

    The rate rises to the optimizer's own rate, and then decays until the end of the run. So the
    Engine must know the run's length: use a loader with a length, or pass `steps=` to `fit`.

    Args:
        decay: The shape of the decay. `"polynomial"` and `"cosine"` end at a rate of 0.
        warmup: The number of warm-up steps. A value below 1 is a fraction of the run.
        power: The exponent of the polynomial decay.
        final: The rate at which the exponential decay ends, as a fraction of the highest rate.

    Returns:
        A function `(optimizer, total_steps)` that builds the scheduler. Pass it as `scheduler=`.

    Raises:
        UsageError: If `decay` is unknown, or a number is out of its range.

    Example:
        ```python
        import torch

        import dpengine as dp

        batches = [(torch.randn(4, 8), torch.randn(4, 1)) for _ in range(10)]
        schedule = dp.warmup_and_decay("cosine", warmup=0.2)
        dp.Engine(torch.nn.Linear(8, 1), loss=torch.nn.MSELoss(), scheduler=schedule).fit(batches)
        ```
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
