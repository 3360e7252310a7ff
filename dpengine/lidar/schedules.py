"""The learning-rate schedules that a training recipe can choose by name."""

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, MultiStepLR, OneCycleLR


def _drops(optimizer: Optimizer, total_steps: int) -> LRScheduler:
    """A schedule that drops twice: in a run of 36 epochs, after the 24th and the 32nd."""
    return MultiStepLR(optimizer, [-(-total_steps * n // 36) for n in (24, 32)], gamma=0.1)


def _one_cycle(optimizer: Optimizer, total_steps: int) -> LRScheduler:
    peak = optimizer.defaults["lr"]
    # OneCycleLR divides by zero if its warm-up lasts exactly one step.
    return OneCycleLR(optimizer, peak, total_steps, pct_start=0.11 if total_steps == 10 else 0.1)


SCHEDULES = {"drops": _drops, "one-cycle": _one_cycle}
