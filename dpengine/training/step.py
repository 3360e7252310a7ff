"""One training step: replicate, parallel_apply, gather the losses, backward, reduce and update.

The step does what the public functions of those names do, but on replicas that last the run.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dpengine.parallel.device.transfer import read_lists
from dpengine.parallel.replica.writes import is_periodic_check_due
from dpengine.parallel.threads.serial import RetryStep
from dpengine.training.data.sharder import Rounds
from dpengine.training.forward_state import ForwardState
from dpengine.training.graphs.graphed_step import GraphedStep
from dpengine.training.guards.guard import Guard
from dpengine.training.losses.meters import Meters
from dpengine.training.losses.report import read_training_output
from dpengine.training.optim.norm import norm_of
from dpengine.training.optim.optimization import Optimization
from dpengine.training.optim.precision import LossScale
from dpengine.training.recovery import Recovery
from dpengine.training.runner import ReplicaRunner
from dpengine.training.step_functions import LearnerStep
from dpengine.training.step_types import StepOptions, StepResult
from dpengine.training.total_loss import TotalLoss

# After a count of zero has made a step repeat, this many steps read their counts before backward.
_CAUTIOUS_STEPS = 100


class TrainStep:
    """Makes one update from a step's batches. Without an `optimization`, it stops at the gradient.

    A shard is the input of one replica. A round has at most one shard for each replica, so a step
    has several rounds when it accumulates gradients. A loss is a sum of terms, and the count of
    a term is the number of things that it averages over.
    """

    def __init__(
        self,
        runner: ReplicaRunner,
        function: LearnerStep,
        guards: Sequence[Guard],
        optimization: Optimization | None = None,
        cuda_graphs: bool = False,
    ) -> None:
        self._runner, self._function, self._guards = runner, function, guards
        self._replicas, self._optimization = runner.replicas, optimization
        self._recovery = Recovery(runner)
        self._forward_state = ForwardState(runner, function)
        self.graphs = GraphedStep(runner, function, self._forward_state, cuda_graphs)
        self.behavior = runner.behavior("training")
        self.loss_scale = LossScale(runner.precision)
        self._steps_made = self._cautious_until = 0

    def __call__(self, batches: Sequence[Any], options: StepOptions) -> StepResult:
        # Fixed before any retry, because the number of threads changes how sums are rounded.
        all_cores = self.behavior.draws
        attempt = partial(self._forward_backward, options, all_cores)
        choices = self._runner.sharder.ever_smaller_rounds(batches, options.staged)
        result = self._recovery.run(attempt, choices)
        self._steps_made += 1
        if result.overflowed and self.loss_scale.back_off():
            result.faulty_replicas = []  # the scale was too large, which is routine
        try:
            options.before_update(result)
        except BaseException:
            self._replicas.roll_back_committed()
            raise
        if result.is_usable and self._optimization:
            self._optimization.update()  # clip, and step the optimizers
            self.loss_scale.after_update()
        return result

    def _forward_backward(
        self, options: StepOptions, all_cores: bool, rounds: Rounds
    ) -> StepResult:
        runner, reducer, scale = self._runner, self._replicas.reducer, self.loss_scale.value
        is_thorough = is_periodic_check_due(self._steps_made + 1)  # it then takes no shortcuts

        runner.sync(self._function, rounds, not is_thorough)  # replicate: the master's weights
        self._replicas.save_for_rollback()
        for guard in self._guards:
            guard.before_forward(self._steps_made + 1)

        with (
            torch.enable_grad(),
            reducer.step(observe=is_thorough, may_overlap=not self.graphs.has_graphs),
            self._forward_state.tracking(),
            self.graphs.step(options.keep_outputs) as function,  # eager, or a graph's replay
        ):
            runner.stopwatch.lap("replicate")
            loss = TotalLoss(runner, len(rounds), scale, self._must_wait_for_counts())
            result = StepResult(rounds, loss, Meters(runner.devices[0], runner.world))
            read_output = partial(read_training_output, options.keep_outputs)
            for number, shards in enumerate(rounds):
                seed = (*options.seed, number * runner.world.width)
                with runner.round(function, shards, self.behavior, seed, all_cores):
                    outputs = runner.forward(read_output)  # parallel_apply
                    reports = [report for report, _ in outputs]
                    plan = loss.add(reports)  # gather, and weigh by the counts, on device 0
                    result.add(outputs, plan.is_last)
                    runner.stopwatch.lap("forward")
                    runner.backward(plan, self._guards)  # on each replica's own thread
                    runner.stopwatch.lap("backward")
            self._forward_state.share()
            gradient = reducer.finish(scale)  # the sum is now in the master's .grad
        self._forward_state.merge(rounds)

        self._read_and_check(result, gradient, options)
        runner.stopwatch.lap("reduce")
        return result

    def _read_and_check(
        self, result: StepResult, gradient: Sequence[Tensor], options: StepOptions
    ) -> None:
        """Copy the results to the host, in the step's one wait, and then run the guards."""
        weighting, meters = result.loss.weighting, result.meters
        wanted: list[Sequence[Any]] = [[norm_of(gradient)], weighting.unread(), meters.unread()]
        self._replicas.check_clones()  # until the read, the host works while the devices are busy
        wanted += [guard.measure(result) for guard in self._guards]
        options.while_devices_work()
        (result.grad_norm,), counts, reported, *measured = read_lists(
            wanted, self._runner.devices[0]
        )

        if not weighting.confirm(counts, math.isfinite(result.grad_norm)):
            self._cautious_until = self._steps_made + _CAUTIOUS_STEPS
            raise RetryStep("a term of the loss has a count of 0")
        meters.receive(reported)
        result.values = meters.results()
        for guard, its_values in zip(self._guards, measured, strict=True):
            guard.check(result, its_values)
        if result.is_finite:
            result.values |= meters.scores()
            self._forward_state.share_written_weights(result)
        else:
            self._replicas.roll_back()

    def _must_wait_for_counts(self) -> bool:
        """Without that wait, a count of 0 can give NaN gradients, and the step is repeated."""
        gradients_are_watched = self._replicas.reducer.has_user_hooks or torch.is_anomaly_enabled()
        return gradients_are_watched or self._steps_made < self._cautious_until
