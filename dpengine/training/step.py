"""One training step: replicate, parallel_apply, gather the losses, backward, reduce and update.

The step does what the public functions of those names do, but on replicas that last the run.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from dpengine.parallel.device.transfer import read_lists
from dpengine.parallel.replica.writes import is_periodic_check_due
from dpengine.parallel.threads.serial import RetryStep
from dpengine.training.data.sharder import Rounds
from dpengine.training.forward_state import ForwardState
from dpengine.training.graphs.graphed_step import GraphedStep
from dpengine.training.guards.guard import ActiveGuards, Guard
from dpengine.training.losses.meters import Meters
from dpengine.training.losses.report import read_training_output
from dpengine.training.optim.norm import norm_of
from dpengine.training.optim.precision import LossScale
from dpengine.training.recovery import Recovery
from dpengine.training.runner import ReplicaRunner
from dpengine.training.step_types import StepOptions, StepResult, UpdatePlan
from dpengine.training.total_loss import TotalLoss

T = TypeVar("T")

# After a count of zero has made a step repeat, this many steps read their counts before backward.
_CAUTIOUS_STEPS = 100


class _UnusableGradient(Exception):  # noqa: N818
    """Ends an optimizer's step from inside its closure."""


class TrainStep:
    """Makes one update from a step's batches. A run with several updates has one for each.

    A shard is the input of one replica. A round has at most one shard for each replica, so a step
    has several rounds when it accumulates gradients. A loss is a sum of terms, and the count of
    a term is the number of things that it averages over.
    """

    def __init__(
        self,
        runner: ReplicaRunner,
        plan: UpdatePlan,
        guards: Sequence[Guard],
        cuda_graphs: bool = False,
    ) -> None:
        self.function, self.optimization, self.name, self.every = plan
        self._runner, self._replicas = runner, runner.replicas
        self._guards = {thorough: ActiveGuards(guards, thorough) for thorough in (False, True)}
        is_own = self.optimization.owns_its_gradients
        self._reducer = runner.replicas.add_reducer() if is_own else runner.replicas.reducer
        self._recovery = Recovery(runner)
        self._forward_state = ForwardState(runner, self.function)
        self.graphs = GraphedStep(
            runner, self._reducer, self.function, self._forward_state, cuda_graphs
        )
        self.loss_scale = LossScale(runner.precision)
        self.is_half_made = False
        """From the optimizer's start until the update is recorded. An error leaves it set."""
        self._behavior = runner.behavior("training")
        self._steps_made = self._cautious_until = 0

    def __call__(self, batches: Sequence[Any], options: StepOptions) -> StepResult:
        result = self.gradient(batches, options)
        if not result.is_usable:
            return result
        self.is_half_made = True
        self.optimization.clip()
        if self.optimization.takes_closure:
            return self._step_with_closure(batches, options, result)
        self.optimization.step()
        self.loss_scale.after_update()
        return result

    def gradient(self, batches: Sequence[Any], options: StepOptions) -> StepResult:
        """Leave the gradient of the batches' loss in the master's `.grad`."""
        if self.optimization.owns_its_gradients:
            self._replicas.use(self._reducer)
            self._reducer.restrict(self.optimization.parameters())
        if not self._steps_made:  # what other updates have shown says nothing of this one
            self._behavior.has_run = False
        # Fixed before any retry, because the number of threads changes how sums are rounded.
        all_cores = self._behavior.draws
        attempt = partial(self._forward_backward, options, all_cores)
        choices = self._runner.sharder.ever_smaller_rounds(batches, options.staged)
        result = self._recovery.run(attempt, choices)
        self._steps_made += 1
        if result.overflowed and self.loss_scale.back_off():
            result.faulty_replicas = []  # the scale was too large, which is routine
        if result.is_usable:
            try:
                options.on_gradient(result)
            except BaseException:
                self._replicas.roll_back_committed()
                raise
        return result

    def tagged(self, values: dict[str, T]) -> dict[str, T]:
        """The values, with this update's name in front of theirs."""
        return {f"{self.name}/{key}": x for key, x in values.items()} if self.name else values

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimization": self.optimization.state_dict(),
            "loss_scale": self.loss_scale.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimization.load_state_dict(state["optimization"])
        self.loss_scale.load_state_dict(state["loss_scale"])
        self.is_half_made = False

    def _step_with_closure(
        self, batches: Sequence[Any], options: StepOptions, first: StepResult
    ) -> StepResult:
        """If any call fails, or its gradient is not finite, the whole update is undone."""

        def compute() -> float:
            options.rewind_generators()
            if not (result := self.gradient(batches, options)).is_usable:
                raise _UnusableGradient(result)
            self.optimization.clip()
            return float(result.values["loss"])

        buffers = self._replicas.keep_rollback()
        try:
            self.optimization.step_with_closure(first.values["loss"], compute)
        except BaseException as error:
            buffers.restore()
            self.is_half_made = False
            if not isinstance(error, _UnusableGradient):
                raise
            return cast(StepResult, error.args[0])
        self.loss_scale.after_update()
        return first

    def _forward_backward(
        self, options: StepOptions, all_cores: bool, rounds: Rounds
    ) -> StepResult:
        runner, reducer, scale = self._runner, self._reducer, self.loss_scale.value
        is_thorough = is_periodic_check_due(self._steps_made + 1)  # it then takes no shortcuts
        guards = self._guards[is_thorough]

        runner.sync(self.function, rounds, not is_thorough)  # replicate: the master's weights
        self._replicas.save_for_rollback()
        for guard in guards.before_forward:
            guard.before_forward(self._steps_made + 1)

        with (
            torch.enable_grad(),
            reducer.step(observe=is_thorough, may_overlap=not self.graphs.has_graphs),
            self._forward_state.tracking(),
            self.graphs.step(options.keep_outputs) as function,  # eager, or a graph's replay
        ):
            runner.stopwatch.lap("replicate")
            loss = TotalLoss(runner, len(rounds), scale, self._must_wait_for_counts())
            result = StepResult(rounds, loss, Meters(runner.devices[0], runner.world), scale)
            read_output = partial(read_training_output, options.keep_outputs)
            for number, shards in enumerate(rounds):
                seed = (*options.seed, number * runner.world.width)
                with runner.round(function, shards, self._behavior, seed, all_cores):
                    outputs = runner.forward(read_output)  # parallel_apply
                    reports = [report for report, _ in outputs]
                    plan = loss.add(reports)  # gather, and weigh by the counts, on device 0
                    result.add(outputs, plan.is_last)
                    runner.stopwatch.lap("forward")
                    runner.backward(plan, guards.before_backward)  # on each replica's own thread
                    runner.stopwatch.lap("backward")
            self._forward_state.share()
            gradient = reducer.finish(scale)  # the sum is now in the master's .grad
        self._forward_state.merge(rounds)

        self._read_and_check(result, gradient, guards, options)
        runner.stopwatch.lap("reduce")
        return result

    def _read_and_check(
        self,
        result: StepResult,
        gradient: Sequence[Tensor],
        guards: ActiveGuards,
        options: StepOptions,
    ) -> None:
        """Copy the results to the host, in the step's one wait, and then run the guards."""
        weighting, meters = result.loss.weighting, result.meters
        wanted: list[Sequence[Any]] = [[norm_of(gradient)], weighting.unread(), meters.unread()]
        self._replicas.check_clones()  # until the read, the host works while the devices are busy
        wanted += [guard.measure(result) for guard in guards.measure]
        options.while_devices_work()
        (result.grad_norm,), counts, reported, *measured = read_lists(
            wanted, self._runner.devices[0]
        )

        if not weighting.confirm(counts, math.isfinite(result.grad_norm)):
            self._cautious_until = self._steps_made + _CAUTIOUS_STEPS
            raise RetryStep("a term of the loss has a count of 0")
        meters.receive(reported)
        result.values = meters.results()
        by_guard = dict(zip(guards.measure, measured, strict=True))
        for guard in guards.check:
            guard.check(result, by_guard.get(guard, ()))
        if result.is_finite:
            result.values |= meters.scores()
            self._forward_state.share_written_weights(result)
        else:
            self._replicas.roll_back()

    def _must_wait_for_counts(self) -> bool:
        """Whether to read the counts before backward. If not, a 0 can give NaNs and a retry."""
        gradients_are_watched = self._reducer.has_user_hooks or torch.is_anomaly_enabled()
        return gradients_are_watched or self._steps_made < self._cautious_until
