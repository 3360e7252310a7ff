"""What `fit` tells the user about the way that it trains."""

from dpengine.training.console import caution, plural, say
from dpengine.training.exactness import departures
from dpengine.training.gradients import Outcome
from dpengine.training.run import Run


class Commentary:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._said_why_in_turns = False

    def announce(self, per_epoch: int | None) -> None:
        run, devices = self._run, self._run.executor.replicas.devices
        batches = plural(run.batches_per_step, "batch", "es")
        where = ", ".join(map(str, devices))
        if run.team.size > 1:
            where = f"{run.team.width} devices of {run.team.size} processes (here: {where})"
        say(
            f"Training on {where} in {run.executor.precision.name}: "
            f"{batches} a step{', split over the devices' if run.executor.split else ''}, "
            f"{plural(per_epoch, 'step') if per_epoch else 'an unknown number of steps'} an epoch"
        )
        if not run.executor.split and run.batches_per_step < run.team.width:
            say(f"With {batches} a step some devices are idle: raise it, or pass split=True")
        if frozen := sum(not module.training for module in run.learner.model.modules()):
            say(f"Left in eval mode: {plural(frozen, 'module')}. Call model.train() to change that")
        if unclaimed := run.hooks.take_unclaimed():
            caution(
                f"This Engine lacks the hooks {unclaimed}. New checkpoints won't hold their state."
            )
        if run.directory:
            say(f"Run folder: {run.directory}")

    def after(self, outcome: Outcome) -> None:
        run, executor = self._run, self._run.executor
        for message in departures(executor, outcome):
            executor.warn(message)
        if not self._said_why_in_turns and len(executor.replicas.devices) > 1:
            draws = "they draw from a random generator that they share" * run.gradients.habits.draws
            if reason := executor.hazard(run.training_step) or draws:
                self._said_why_in_turns = True
                say(f"The replicas take turns: {reason}")
