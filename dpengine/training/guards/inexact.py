"""Telling the user how a step differs from that of one device on all its samples."""

from collections.abc import Iterator, Sequence
from typing import Any

from dpengine.log import logger
from dpengine.parallel.batch.split import are_in_proportion
from dpengine.parallel.replica import divergence
from dpengine.training.guards.guard import Guard
from dpengine.training.runner import ReplicaRunner
from dpengine.training.step_functions import LearnerStep
from dpengine.training.step_types import StepResult

_SHARED_GENERATOR = "they draw from a random generator that they share"
_SWITCH = "the step function changes a setting of torch's that holds for the whole process"
_ONE_ROUND = "For the exact gradient, use one batch per device in each step."


class InexactStep(Guard):
    def check(self, result: StepResult, measured: Sequence[Any]) -> None:
        if self._runner.world.width > 1 or len(result.rounds) > 1:
            for message in inexactness(self._runner, result):
                self._runner.warn(message)


class SerialReplicas(Guard):
    """Says once why the replicas run one at a time, if they do."""

    def __init__(self, runner: ReplicaRunner, step: LearnerStep) -> None:
        super().__init__(runner)
        self._step = step
        self._may_say = True

    def check(self, result: StepResult, measured: Sequence[Any]) -> None:
        if self._may_say:
            behavior = self._runner.behavior("training")
            seen = (behavior.draws and _SHARED_GENERATOR) or (behavior.flips_switches and _SWITCH)
            if reason := self._runner.hazard(self._step) or seen:
                self._may_say = False
                logger.info(f"The replicas run one at a time: {reason}")


def inexactness(runner: ReplicaRunner, result: StepResult) -> Iterator[str]:
    """A message for each way in which the step is not exact."""
    norms = [layer for layer in runner.replicas.norms if layer.uses_batch_statistics]
    rounds = [shards for shards in result.rounds if shards]
    if any(len(shards) > 1 for shards in rounds) and not all(map(runner.sync_bn.is_synced, norms)):
        yield (
            "BatchNorm normalises each device's batch by itself, so results depend on the number "
            "of devices. To normalise over all of them, pass sync_bn=True."
        )
    if len(rounds) > 1 and norms:
        yield f"BatchNorm can't normalise across accumulation rounds. {_ONE_ROUND}"
    if len(rounds) > 1 and runner.has_called_collectives:
        yield (
            "dp.all_gather and dp.all_sum see one round at a time, and this step has several: it "
            f"accumulates gradients, or was cut in pieces to fit in memory. {_ONE_ROUND}"
        )
    if len(rounds) > 1 and "WholeBatch" in result.loss.weighting.kinds:
        yield f"A WholeBatch loss sees one accumulation round at a time. {_ONE_ROUND}"
    elif not result.loss.weighting.is_exact:
        yield (
            "The loss has terms with different counts, and accumulation can't weight them all "
            f"exactly. {_ONE_ROUND}"
        )
    if "tensor" in result.loss.weighting.kinds and not are_in_proportion(rounds):
        yield (
            "The devices have unequal shares of a Zip's parts, which a loss without counts can't "
            "weight correctly. Return a dp.Mean(loss, count) for each part, and add those."
        )
    if result.diverged:
        yield divergence.describe(result.diverged)
