"""The training loop."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

from dpengine.errors import UsageError
from dpengine.log import plural
from dpengine.parallel.batch.move import pinned
from dpengine.parallel.device.resolve import CPU
from dpengine.training import memory
from dpengine.training.accumulation import Request
from dpengine.training.commentary import Commentary
from dpengine.training.data.loaders import is_one_shot, length_of
from dpengine.training.run import Run
from dpengine.training.signals import CutShort, Interruption, workers_may_be_signalled
from dpengine.training.state import State, backstage


class Fit:
    """One call of `fit`. Making it checks the request; nothing is written until `execute`."""

    def __init__(
        self, run: Run, loader: Iterable[Any], epochs: int | None, steps: int | None
    ) -> None:
        loader = run.runner.deal(loader, training=True)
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
        self._commentary = Commentary(run)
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
    def is_at_its_end(self) -> bool:
        return self._run.step == self._steps or self._run.epoch == self._epochs

    def execute(self, val_loader: Iterable[Any] | None) -> None:
        run = self._run
        if len(set(run.world.exchange("starting a fit", (run.step, run.batches_per_step)))) > 1:
            raise UsageError(
                "The processes differ in the steps made, or in batches_per_step. Build their "
                "Engines alike; after an error, continue with resume=True."
            )
        run.world.align(run.learner)
        run.optimization.prepare(self._total_steps)
        run.cursor.use(self._loader)
        # A model in eval mode as a whole was just loaded. Single layers in it are meant to be.
        if not run.learner.model.training:
            run.learner.train()
        if not self.is_complete:
            self._commentary.announce(self._steps_per_epoch)
        state = State(run, val_loader, self._steps_per_epoch, self._total_steps)
        replicas = run.runner.replicas
        with Interruption(run.world).deferred():
            with run.own_randomness(), replicas.training(), state.cleanup:
                try:
                    self._loop(state)
                except BaseException as error:
                    error.add_note(f"The run had completed {plural(run.step, 'step')}.")
                    if memory.is_exhausted(error):
                        error.add_note(memory.ADVICE)
                    raise
            run.world.exchange("ending a fit", None)  # torchrun kills all once one has left

    def _loop(self, state: State) -> None:
        run, first_step = self._run, self._run.step
        ran_dry = False
        run.runner.stopwatch.lap("hooks")
        run.hooks.call("on_fit_start", state)
        for action in backstage(state).once_started:
            action(state)
        while not (self.is_complete or ran_dry or self._is_stopping(state)):
            try:
                batches, epoch_ended = self._take()
                if run.step == first_step:
                    run.world.require_same(batches)
                ran_dry = epoch_ended and not batches and not run.cursor.position
                if batches:
                    self._step(batches, state)
            except CutShort:
                break
            if epoch_ended and not ran_dry and not state.interrupted:
                run.cursor.end_epoch()
                run.epoch += 1
                run.hooks.call("on_epoch_end", state)
        state.ending = True
        if not ran_dry or run.step > first_step:  # what was learnt is saved before any error
            run.hooks.call("on_fit_end", state)
        if ran_dry:
            run.cursor.end_epoch()
            raise UsageError(
                f"The loader is empty in epoch {run.epoch + 1}. Check that its data set has "
                "samples. An iterator can be read only once: pass a DataLoader or a list."
            )

    def _is_stopping(self, state: State) -> bool:
        return (
            self._run.world.any("starting a step", backstage(state).stopping) or state.interrupted
        )

    def _take(self) -> tuple[list[Any], bool]:
        run = self._run
        run.runner.stopwatch.lap("hooks")
        try:
            return run.cursor.take(run.batches_per_step, run.epoch)
        except RuntimeError:
            with run.world.together(), workers_may_be_signalled(run.world):
                raise
        finally:
            run.runner.stopwatch.lap("data")

    def _read_ahead(self) -> None:
        run, device = self._run, self._run.runner.replicas.devices[0]
        run.runner.stopwatch.lap("reduce")
        run.cursor.read_ahead(run.batches_per_step, partial(pinned, device=device))
        run.runner.stopwatch.lap("read_ahead")

    def _step(self, batches: list[Any], state: State) -> None:
        run, stopwatch = self._run, self._run.runner.stopwatch
        state.batches, backstage(state).batches_taken = run.world.loaded(batches), len(batches)
        state.outputs, state.wants_outputs = [], False
        run.hooks.call("on_step_start", state)
        stopwatch.lap("hooks")
        state.loss_scale = run.loss_scale.value
        # CPU replicas leave the host no idle time.
        meanwhile = None if state.devices[0] == CPU else self._read_ahead
        request = Request((run.seed, run.step), state.loss_scale, state.wants_outputs, meanwhile)
        outcome = run.gradients.compute(batches, request)
        run.optimization.require_no_strays(run.runner.replicas.tensors)
        self._commentary.after(outcome)
        state.values, state.outputs = outcome.values, outcome.outputs
        state.grad_norm = outcome.grad_norm
        state.skipped = bool(outcome.not_finite or not outcome.counted)
        is_routine = outcome.overflowed and run.loss_scale.back_off()
        state.not_finite = [] if is_routine else outcome.not_finite
        if not state.skipped:
            run.hooks.call("on_gradients", state)
            replicas = run.runner.replicas
            run.optimization.update(replicas.share if replicas.shares_work else None)
            run.loss_scale.after_update()
        stopwatch.lap("optimizer")
        run.cursor.advance()
        run.step += 1
        state.log_all("train", state.values)
        run.hooks.call("on_step_end", state)
        state.batches, state.outputs = [], []
