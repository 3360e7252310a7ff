"""From what `Engine.check` measured to what is wrong, and what to do about it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from dpengine.parallel.batch.containers import leaves
from dpengine.parallel.batch.move import move
from dpengine.parallel.device.resolve import CPU
from dpengine.parallel.replica import divergence
from dpengine.training.check.report import CheckReport
from dpengine.training.guards.inexact import inexactness
from dpengine.training.losses.tokens import IGNORED_LABEL
from dpengine.training.runner import ReplicaRunner
from dpengine.training.step_types import StepResult

_MOST_IMBALANCE = 1.25


@dataclass(frozen=True)
class Findings:
    report: CheckReport
    results: Sequence[StepResult]
    """One for each round that was tried."""
    unreached: Sequence[str]
    differs_in_sequence: bool
    differs_as_one_batch: bool
    """Whether the report's difference of that name is more than rounding explains."""

    def problems(self, runner: ReplicaRunner, batches_per_step: int) -> Iterator[tuple[str, str]]:
        first = self.results[0]
        if faulty := [replica for each in self.results for replica in each.faulty_replicas]:
            yield "not finite", f"Replica {faulty[0]} gives infinities or NaNs. Check its batch."
        elif self.unreached:
            yield (
                "no gradient",
                f"{divergence.listed(self.unreached)} got no gradient. If no batch uses them, "
                "connect them to the loss or freeze them with requires_grad_(False).",
            )
        if self.differs_in_sequence:
            yield (
                "replication",
                "Replicas don't compute what the model does. Look for state that one batch leaves "
                "for the next, or for a global or cached tensor that replicas share.",
            )
        if names := list(dict.fromkeys(name for each in self.results for name in each.diverged)):
            yield "state", divergence.describe(names)

        accumulates = batches_per_step > (
            1 if runner.sharder.split else len(runner.replicas.devices)
        )
        as_in_training = replace(first, rounds=first.rounds * (1 + accumulates), diverged=[])
        if inexact := list(inexactness(runner, as_in_training)):
            yield "inexact", " ".join(inexact)
        yield from self._uneven_shards()
        # This comes last, because the problems above are more specific causes of the same symptom.
        if self.differs_as_one_batch and not self.differs_in_sequence:
            yield (
                "sharding",
                "The gradient depends on how the samples are divided among the devices. Fix any "
                "problem above first. If this one remains, the loss compares samples (Dice, "
                "contrastive, mining): wrap it in dp.WholeBatch. A batch that holds row or cloud "
                "numbers can also be joined wrongly by this check, while training is right. Wrap "
                "coordinates in dp.Clouds.",
            )

    def _uneven_shards(self) -> Iterator[tuple[str, str]]:
        rounds = [each.rounds[0] for each in self.results if each.rounds[0]]
        kinds = {kind for each in self.results for kind in each.loss.weighting.kinds}
        agrees = self.report.as_one_batch is not None and not self.differs_as_one_batch
        per_weight = [{_size(s.batch, True) / s.weight for s in shards} for shards in rounds]
        if kinds == {"tensor"} and not agrees and any(len(sizes) > 1 for sizes in per_weight):
            yield (
                "counts",
                "The batches hold unequal numbers of items, but their losses are averaged as "
                "equals. Return dp.Mean(loss, count), with the count that the loss divided by.",
            )
        loads = [[_size(shard.batch, False) for shard in shards] for shards in rounds]
        even = sum(sum(own) / len(own) for own in loads)
        if even and (imbalance := sum(map(max, loads)) / even) > _MOST_IMBALANCE:
            yield (
                "load",
                f"The busiest device gets {imbalance:.1f} times an even share of the input, and "
                "the others wait for it. Group samples of similar size, or batch by size.",
            )


def _size(batch: Any, without_ignored: bool) -> int:
    """Count a batch's elements, to estimate both its work and the count of its loss."""
    size = 0
    for leaf in leaves(move(batch, CPU)):
        if callable(as_dict := getattr(leaf, "to_dict", None)):  # a batch of graphs
            size += _size(as_dict(), without_ignored)
        elif isinstance(values := getattr(leaf, "F", leaf), Tensor):
            size += int((values != IGNORED_LABEL).sum()) if without_ignored else values.numel()
    return size
