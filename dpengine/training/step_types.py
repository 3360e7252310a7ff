"""What a training step is told, and what it returns."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from dpengine.training.data.sharder import Rounds
from dpengine.training.losses.meters import Meters
from dpengine.training.losses.report import Report
from dpengine.training.optim.optimization import Optimization
from dpengine.training.step_functions import LearnerStep
from dpengine.training.total_loss import TotalLoss


class UpdatePlan(NamedTuple):
    """A `dp.Update`, or the Engine's own step and optimizers, in the form that a run uses."""

    function: LearnerStep
    optimization: Optimization
    name: str | None = None
    every: int = 1


@dataclass
class StepResult:
    rounds: Rounds
    loss: TotalLoss
    meters: Meters
    loss_scale: float
    outputs: list[Any] = field(default_factory=list)
    """What the step function returned for each shard, if that was asked for."""
    values: dict[str, Any] = field(default_factory=dict)
    """What it reported, merged over the shards."""
    grad_norm: float = math.nan
    is_finite: bool = True
    """If the loss or its gradient is not finite, the model is left as it was."""
    faulty_replicas: list[int] = field(default_factory=list)
    """Those that are to blame for that."""
    overflowed: bool = False
    """Whether only the gradient was not finite."""
    written: Sequence[Tensor] = ()
    """The master's tensors that any replica has edited in place, apart from BatchNorm's."""
    diverged: list[str] = field(default_factory=list)
    """The state that forward left different between replicas."""
    written_weights: list[str] = field(default_factory=list)
    """The weights that forward wrote in any process, if this step looked for them."""

    @property
    def is_usable(self) -> bool:
        """Whether the gradient is finite, and anything counted towards the loss."""
        return self.is_finite and "loss" in self.values

    def add(self, outputs: Sequence[tuple[Report, list[Any]]], is_last: bool) -> None:
        """Take one round's outputs."""
        for report, kept in outputs:
            self.meters.add(report)
            self.outputs += kept
        if is_last:
            self.meters.share()


class StepOptions(NamedTuple):
    seed: Sequence[int]
    """Numbers that fix the step's random draws, such as the run's seed and the step's number."""
    keep_outputs: bool = False
    staged: Rounds | None = None
    """The batches as rounds, if they have been copied ahead."""
    while_devices_work: Callable[[], object] = lambda: None
    """Work for the host, once the devices have been given all of theirs."""
    rewind_generators: Callable[[], object] = lambda: None
    """Puts back the generators that the model and the step hold, so that a closure draws alike."""
    on_gradient: Callable[[StepResult], object] = lambda result: None
    """Called with each usable gradient, before it is clipped. A closure computes several."""
