"""One step's forward and backward passes, ending with the summed gradient on the master."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from dpengine.errors import UsageError
from dpengine.parallel import hazards
from dpengine.parallel.norm_layers import Layer
from dpengine.parallel.running_stats import merging_statistics
from dpengine.parallel.scatter import Shard
from dpengine.parallel.summing import gradients_of, summing
from dpengine.parallel.turns import Rerun
from dpengine.training import audit, finite
from dpengine.training.accumulation import Accumulation
from dpengine.training.console import say
from dpengine.training.executor import Executor
from dpengine.training.round import until_settled
from dpengine.training.steps import LearnerStep
from dpengine.training.weighting import Weighting


class Outcome(NamedTuple):
    values: dict[str, Any]
    """What the step reported, merged."""
    counted: bool
    """Whether anything counted towards the loss."""
    not_finite: list[int]
    """The replicas at fault if the loss or its gradient is not finite. The model is untouched."""
    diverged: list[str]
    """The state that forward left different between replicas, if this step was audited."""
    rounds: list[list[Shard]]
    weighting: Weighting


class Gradients:
    """Computes the gradient of the total loss over a step's batches."""

    def __init__(self, executor: Executor, step: LearnerStep) -> None:
        self._executor = executor
        self._replicas = executor.replicas
        self._step = step
        self.habits = executor.habits("training")
        self._computed = 0

    def compute(self, batches: Sequence[Any], place: Sequence[int]) -> Outcome:
        """`place`, such as the run's seed and step, fixes the random numbers."""
        rounds = list(self._executor.rounds(batches))
        # The habit is read before any rerun: it sets the threads, which change how sums round.
        attempt = partial(self._undone_on_error, rounds, place, self.habits.draws)
        outcome = until_settled(attempt, say)
        self._computed += 1
        return outcome

    def _undone_on_error(
        self, rounds: list[list[Shard]], place: Sequence[int], drew_before: bool
    ) -> Outcome:
        self._executor.refresh(self._step, [shard for shards in rounds for shard in shards])
        self._replicas.begin_step()
        is_due = audit.is_due(self._computed + 1) and len(self._replicas.devices) > 1
        inspection = audit.Audit(self._replicas, self._merged_norms()) if is_due else None
        try:
            return self._attempt(rounds, place, drew_before, inspection)
        except BaseException as error:
            self._undo(inspection, settings_too=isinstance(error, Rerun))
            raise

    def _attempt(
        self,
        rounds: list[list[Shard]],
        place: Sequence[int],
        drew_before: bool,
        inspection: audit.Audit | None,
    ) -> Outcome:
        executor, replicas = self._executor, self._replicas
        hazard = executor.hazard(self._step)
        look_for_strays = audit.is_due(self._computed + 1)
        total = Accumulation(replicas, len(rounds), look_for_strays)
        unsynced = [layer for layer in self._merged_norms() if not executor.is_synced(layer)]
        with (
            torch.enable_grad(),
            summing(replicas.trainable) as shares,
            merging_statistics(unsynced),
        ):
            for number, shards in enumerate(rounds):
                first = (*place, number * len(replicas.devices))
                all_cores = drew_before or hazard is not None
                with executor.round(self._step, shards, self.habits, first, all_cores) as round_:
                    total.add(round_)
        if total.losses and not total.has_gradient:
            raise UsageError(
                "The loss doesn't depend on any trainable parameter. Compute it from the model "
                "that the step is given, without .detach(), .item() or torch.no_grad()."
            )

        statistics = [x.master.running_var for x in replicas.norms if x.tracks_statistics]
        results = [*gradients_of(replicas.trainable[0]), *statistics]
        flags = inspection.flags(range(min(map(len, rounds)))) if inspection else []
        size, *flags = total.tally.flush([finite.size_of(results), *flags])
        values, at_fault, diverged = total.tally.results(), [], []
        loss = values.get("loss", 0.0)
        if not math.isfinite(size + loss) and not finite.are_finite([loss, results]):
            inputs = [(i, shard.batch) for shards in rounds for i, shard in enumerate(shards)]
            at_fault = finite.blame(inputs, total.losses, shares)
            self._undo(inspection)
        elif inspection:
            diverged = inspection.conclude(flags)
        return Outcome(values, bool(total.losses), at_fault, diverged, rounds, total.weighting)

    def _merged_norms(self) -> list[Layer]:
        """Those whose running statistics come from every replica."""
        if len(self._replicas.devices) == 1:
            return []
        # Stepping into a compiled model's layers would break its graph at each of them.
        is_compiled = self._executor.hazard(self._step) == hazards.COMPILED
        return [x for x in self._replicas.norms if not is_compiled or self._executor.is_synced(x)]

    def _undo(self, inspection: audit.Audit | None, settings_too: bool = False) -> None:
        self._replicas.undo_step(settings_too)
        if inspection:
            inspection.weights.restore()
