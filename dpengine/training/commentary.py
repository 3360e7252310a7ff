"""What `fit` tells the user about the way that it trains."""

from dpengine.log import logger, plural, warn
from dpengine.training.exactness import departures
from dpengine.training.run import Run
from dpengine.training.step import Outcome


class Commentary:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._said_why_in_turns = False

    def announce(self, per_epoch: int | None) -> None:
        run, devices = self._run, self._run.runner.replicas.devices
        batches = plural(run.batches_per_step, "batch", "es")
        where = ", ".join(map(str, devices))
        if run.world.size > 1:
            where = f"{run.world.width} devices of {run.world.size} processes (here: {where})"
        logger.info(
            f"Training on {where} in {run.runner.precision.name}: "
            f"{batches} a step{', split over the devices' if run.runner.split else ''}, "
            f"{plural(per_epoch, 'step') if per_epoch else 'an unknown number of steps'} an epoch"
        )
        if not run.runner.split and run.batches_per_step < run.world.width:
            logger.info(
                f"With {batches} a step some devices are idle: raise it, or pass split=True"
            )
        if frozen := sum(not module.training for module in run.learner.model.modules()):
            logger.info(
                f"Left in eval mode: {plural(frozen, 'module')}. Call model.train() to change that"
            )
        if unclaimed := run.hooks.take_unclaimed():
            warn(
                f"This Engine lacks the hooks {unclaimed}. New checkpoints won't hold their state."
            )
        if run.directory:
            logger.info(f"Run folder: {run.directory}")

    def after(self, outcome: Outcome) -> None:
        run, runner = self._run, self._run.runner
        for message in departures(runner, outcome):
            runner.warn(message)
        if not self._said_why_in_turns and len(runner.replicas.devices) > 1:
            draws = (
                "they draw from a random generator that they share" * run.gradients.behavior.draws
            )
            if reason := runner.hazard(run.training_step) or draws:
                self._said_why_in_turns = True
                logger.info(f"The replicas take turns: {reason}")
