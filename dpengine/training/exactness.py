"""Where exactness ends: the ways in which a step differs from one device's on all its samples."""

from collections.abc import Iterator

from dpengine.parallel.replica import divergence
from dpengine.training.runner import ReplicaRunner
from dpengine.training.step import Outcome

_ONE_ROUND = "For the exact gradient, use one batch per device a step."


def departures(runner: ReplicaRunner, outcome: Outcome) -> Iterator[str]:
    norms = [layer for layer in runner.replicas.norms if layer.uses_batch_statistics]
    rounds = [shards for shards in outcome.rounds if shards]
    if any(len(shards) > 1 for shards in rounds) and not all(map(runner.is_synced, norms)):
        yield (
            "BatchNorm normalises each device's batch by itself, so results depend on the number "
            "of devices. To normalise over all of them, pass sync_bn=True."
        )
    if len(rounds) > 1 and norms:
        yield f"BatchNorm can't normalise across accumulation rounds. {_ONE_ROUND}"
    if len(rounds) > 1 and "WholeBatch" in outcome.weighting.kinds:
        yield f"A WholeBatch loss sees one accumulation round at a time. {_ONE_ROUND}"
    elif not outcome.weighting.is_exact:
        yield (
            "The loss has terms with different counts, and accumulation can't weight them all "
            f"exactly. {_ONE_ROUND}"
        )
    if outcome.diverged:
        yield divergence.describe(outcome.diverged)
