"""The training loop."""

import math
from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

from dpengine.errors import UsageError
from dpengine.log import plural
from dpengine.parallel.device import memory
from dpengine.parallel.device.resolve import CPU
from dpengine.parallel.replica.hazards import generators_in
from dpengine.training.configuration import announce, configuration_of
from dpengine.training.data.loaders import is_one_shot, length_of
from dpengine.training.data.sharder import Rounds
from dpengine.training.optim.schedule_length import RunLength
from dpengine.training.run import Run
from dpengine.training.signals import CutShort, Interruption, workers_may_be_signalled
from dpengine.training.state import State
from dpengine.training.step import TrainStep
from dpengine.training.step_types import StepOptions, StepResult
from dpengine.training.watchdog import watching


class Fit:
    """One call of `fit`. Making it checks the request; nothing is written until `execute`."""

    def __init__(
        self, run: Run, loader: Iterable[Any], epochs: int | None, steps: int | None
    ) -> None:
        self._given_loader, loader = loader, run.runner.sharder.loader(loader, training=True)
        if epochs is None and steps is None:
            epochs = run.epoch + 1
        if epochs is not None and epochs - run.epoch > 1 and is_one_shot(loader):
            raise UsageError(
                "The loader is an iterator, which can be read only once, so it can't last "
                f"{epochs} epochs. Pass a DataLoader or a list."
            )
        self._run, self._loader = run, loader
        self._epochs = math.inf if epochs is None else epochs
        self._steps = math.inf if steps is None else steps
        self._steps_per_epoch: int | None = None
        self._total_steps = steps
        if (length := length_of(loader)) is not None:
            self._steps_per_epoch = math.ceil(length / run.batches_per_step)
            if epochs is not None:
                this_epoch = math.ceil(max(0, length - run.cursor.position) / run.batches_per_step)
                left = this_epoch + (epochs - run.epoch - 1) * self._steps_per_epoch
                self._total_steps = int(min(self._steps, run.step + left))

    @property
    def is_complete(self) -> bool:
        return self._run.step >= self._steps or self._run.epoch >= self._epochs

    @property
    def is_exactly_at_limit(self) -> bool:
        return self._run.step == self._steps or self._run.epoch == self._epochs

    def execute(self, val_loader: Iterable[Any] | None) -> None:
        run = self._run
        if len(set(run.world.exchange("starting a fit", (run.step, run.batches_per_step)))) > 1:
            raise UsageError(
                "The processes differ in the steps made, or in batches_per_step. Build their "
                "Engines alike; after an error, continue with resume=True."
            )
        run.world.align(run.learner)
        run.updates.prepare(self._total_steps, run.epoch)
        run.cursor.use(self._loader)
        run.own_generators.use(generators_in((run.learner, *(x.function for x in run.updates))))
        run.runner.has_own_generators = bool(run.own_generators.generators)
        run.unsaved.note_start()
        # Switch to train mode only if the root is in eval mode. Single layers may be on purpose.
        if not run.learner.model.training:
            run.learner.train()
        if not self.is_complete:
            announce(run, self._steps_per_epoch)
            self._check_schedules()
        run.is_stopping = False
        state = State(run, val_loader, self._steps_per_epoch, self._total_steps)
        replicas = run.runner.replicas
        with Interruption(run.world).deferred():
            with run.own_randomness(), replicas.training(), watching(run), state.cleanup:
                run.updates.is_training = True
                state.cleanup.callback(setattr, run.updates, "is_training", False)
                for update in run.updates:
                    state.cleanup.callback(update.graphs.release)
                state.cleanup.callback(run.runner.stager.take, ())
                try:
                    self._loop(state)
                except BaseException as error:
                    error.add_note(f"The run had completed {plural(run.step, 'step')}.")
                    if memory.is_exhausted(error):
                        error.add_note(memory.ADVICE)
                    raise
            run.world.exchange("ending a fit", None)  # torchrun kills all once one has left

    def _check_schedules(self) -> None:
        run, length = self._run, length_of(self._loader)
        # A user who gives `steps`, or who trains in several calls, has a length in mind.
        if length and self._total_steps and self._steps == math.inf and not run.step:
            epochs = int(self._epochs)
            for update in run.updates:
                steps, batches = self._total_steps // update.every, length * epochs // update.every
                lengths = RunLength(
                    steps, batches, epochs, self._given_loader, run.batches_per_step
                )
                for advice in update.optimization.advice_on_schedules(lengths):
                    run.runner.warn(advice)

    def _loop(self, state: State) -> None:
        run, first_step = self._run, self._run.step
        ran_dry = False
        run.runner.stopwatch.lap("hooks")
        settings = {x.optimization: x.optimization.group_values() for x in run.updates}
        run.hooks.call("on_fit_start", state)
        edits = [optimization.note_edits(before) for optimization, before in settings.items()]
        if any(edits):
            state.config["optimizers"] = configuration_of(run)["optimizers"]
        for action in state.once_started:
            action(state)
        while not (self.is_complete or ran_dry or state.interrupted):
            try:
                if run.is_stopping:
                    with run.world.together():  # the others hear of it at their next message
                        raise CutShort
                if not run.has_begun_epoch:
                    self._start_epoch(state)
                    continue  # a hook may have asked to stop
                batches, epoch_ended = self._take()
                if run.step == first_step:
                    run.world.require_same(batches)
                ran_dry = epoch_ended and not batches and not run.cursor.position
                if batches:
                    self._step(batches, state)
                else:
                    run.world.exchange("ending an epoch", None)
            except CutShort:
                break
            if epoch_ended and not ran_dry and not state.interrupted:
                run.cursor.end_epoch()
                run.epoch, run.has_begun_epoch = run.epoch + 1, False
                for update in run.updates:
                    update.optimization.end_epoch(run.epoch)
                run.finish_event("on_epoch_end", state)
        state.ending = True
        if not ran_dry or run.step > first_step:  # what was learnt is saved before any error
            run.finish_event("on_fit_end", state)
        if ran_dry:
            run.cursor.end_epoch()
            raise UsageError(
                f"The loader is empty in epoch {run.epoch + 1}. Check that its data set has "
                "samples. An iterator can be read only once: pass a DataLoader or a list."
            )

    def _start_epoch(self, state: State) -> None:
        """After a resume in mid-epoch, hooks set up again what a checkpoint doesn't hold."""
        run = self._run
        with run.as_loaded() if run.was_loaded_in_epoch else nullcontext():
            run.hooks.call("on_epoch_start", state)
        run.has_begun_epoch, run.was_loaded_in_epoch = True, False

    def _take(self) -> tuple[list[Any], bool]:
        run = self._run
        run.runner.stopwatch.lap("hooks")
        try:
            return run.cursor.take(run.batches_per_step, run.epoch)
        except Exception:
            with run.world.together(), workers_may_be_signalled(run.world):
                raise
        finally:
            run.runner.stopwatch.lap("data")

    def _step(self, batches: list[Any], state: State) -> None:
        run = self._run
        state.batches, state.outputs, state.wants_outputs = run.world.loaded(batches), [], False
        run.hooks.call("on_step_start", state)
        staged = run.runner.stager.take(batches)
        if state._batches_were_read:  # a hook may have edited them
            staged = None
        run.runner.stopwatch.lap("hooks")
        state.not_finite, state.faulty_updates = [], []
        if not (due := run.updates.due(run.step + 1)):
            run.world.exchange("passing a step", None)  # signals travel with messages
        try:
            for update in due:
                self._update(update, batches, staged, state)
        finally:  # once the last update is made, the step counts even if its scheduler fails
            if not due or run.updates.has_passed(due[-1]):
                self._end_step(len(batches), state)
        state.batches, state.outputs = [], []

    def _update(
        self, update: TrainStep, batches: list[Any], staged: Rounds | None, state: State
    ) -> None:
        run, generators = self._run, self._run.own_generators
        state.update, state.loss_scale = update.name, update.loss_scale.value
        seed = (run.seed, run.step, *(update.name or "").encode())
        rewind = partial(
            generators.restore, generators.state_dict() if generators.generators else []
        )
        earlier_outputs = state.outputs

        def on_gradient(result: StepResult) -> None:
            state.values = run.updates.values | update.tagged(result.values)
            state.outputs = earlier_outputs + result.outputs
            state.grad_norm, state.skipped = result.grad_norm, False
            run.hooks.call("on_gradients", state)

        options = StepOptions(
            seed, state.wants_outputs, staged, self._prefetch, rewind, on_gradient
        )
        try:
            result = update(batches, options)
        except BaseException:
            rewind()
            raise
        state.outputs, state.grad_norm = earlier_outputs + result.outputs, result.grad_norm
        state.not_finite = sorted({*state.not_finite, *result.faulty_replicas})
        state.faulty_updates += [update.name] * bool(result.faulty_replicas)
        run.updates.record(update, result)
        if result.is_usable:
            update.optimization.step_schedulers()
        run.runner.stopwatch.lap("optimizer")

    def _end_step(self, batches: int, state: State) -> None:
        run, vitals = self._run, self._run.updates.vitals
        state.values, state.skipped = run.updates.values, not run.updates.has_updated
        state.update = None
        run.updates.end_step()
        run.cursor.advance()
        run.step += 1
        run.batches_taken += batches
        state._log_groups({"train": state.values, "vitals": vitals})
        run.finish_event("on_step_end", state)

    def _prefetch(self) -> None:
        run = self._run
        if run.runner.devices[0] != CPU:  # CPU replicas leave the host no idle time
            run.runner.stopwatch.lap("reduce")
            run.runner.stager.stage(run.cursor.read_ahead(run.batches_per_step))
            run.runner.stopwatch.lap("read_ahead")
