"""One step's forward and backward passes, ending with the summed gradient on the master."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from dpengine.errors import UsageError
from dpengine.parallel import hazards
from dpengine.parallel.norm_layers import Layer
from dpengine.parallel.recurrent import layer_by_layer
from dpengine.parallel.running_stats import merging_statistics
from dpengine.parallel.scatter import Shard
from dpengine.parallel.turns import Rerun
from dpengine.training import audit, finite, memory
from dpengine.training.accumulation import Accumulation, Request
from dpengine.training.console import say
from dpengine.training.executor import Executor
from dpengine.training.forward_state import ForwardState
from dpengine.training.round import until_settled
from dpengine.training.steps import LearnerStep
from dpengine.training.weighting import Weighting

_Rounds = list[list[Shard]]


@dataclass
class Outcome:
    rounds: _Rounds
    weighting: Weighting
    values: dict[str, Any]
    """What the step reported, merged."""
    outputs: list[Any]
    counted: bool
    """Whether anything counted towards the loss."""
    grad_norm: float
    not_finite: list[int] = field(default_factory=list)
    """The replicas at fault if the loss or its gradient is not finite. The model is untouched."""
    overflowed: bool = False
    """Whether it was only the gradient."""
    diverged: list[str] = field(default_factory=list)
    """The state that forward left different between replicas, if this step was audited."""


class Gradients:
    """Computes the gradient of the total loss over a step's batches."""

    def __init__(self, executor: Executor, step: LearnerStep) -> None:
        self._executor = executor
        self._replicas, self._team = executor.replicas, executor.team
        self._forward_state = ForwardState(executor.replicas, executor.team)
        self._step = step
        self.habits = executor.habits("training")
        self._computed = 0

    def compute(self, batches: Sequence[Any], request: Request) -> Outcome:
        """Out of memory, it tries again with the batches in halves, then quarters, and so on."""
        rounds, pieces = list(self._executor.rounds(batches)), 1
        drew_before = self.habits.draws  # sets the threads, which change how sums round
        while True:
            try:
                attempt = partial(self._undone_on_error, rounds, request, drew_before)
                outcome = until_settled(attempt, self._team)
                self._computed += 1
                return outcome
            except (RuntimeError, MemoryError) as error:
                pieces *= 2
                if not memory.is_exhausted(error) or not (
                    finer := self._finer(batches, pieces, rounds)
                ):
                    raise
                rounds = finer
            # Only here has the error let go of the failed pass's activations.
            memory.release(self._replicas.devices, collect=True)
            say(f"Out of memory: running this step again, in {pieces} pieces a shard")

    def _finer(self, batches: Sequence[Any], pieces: int, rounds: _Rounds) -> _Rounds | None:
        if self._team.size > 1:
            return None
        try:
            finer = self._executor.rounds_in_pieces(batches, pieces)
        except UsageError:
            return None
        return finer if sum(map(len, finer)) > sum(map(len, rounds)) else None

    def _undone_on_error(self, rounds: _Rounds, request: Request, drew_before: bool) -> Outcome:
        self._executor.refresh(self._step, [shard for shards in rounds for shard in shards])
        self._replicas.begin_step()
        is_due = audit.is_due(self._computed + 1) and self._team.width > 1
        norms, is_alone = self._merged_norms() if is_due else [], self._team.size == 1
        inspection = audit.Audit(self._replicas, norms, is_alone) if is_due else None
        self._executor.stopwatch.lap("replicate")
        try:
            total, shares = self._accumulate(rounds, request, drew_before)
            return self._conclude(rounds, total, shares, inspection, request)
        except BaseException as error:
            will_repeat = isinstance(error, Rerun) or memory.is_exhausted(error)
            self._undo(inspection, settings_too=will_repeat)
            raise

    def _accumulate(
        self, rounds: _Rounds, request: Request, drew_before: bool
    ) -> tuple[Accumulation, list[list[torch.Tensor]]]:
        executor, replicas = self._executor, self._replicas
        all_cores = drew_before or executor.hazard(self._step) is not None
        look_for_strays = audit.is_due(self._computed + 1)
        total = Accumulation(executor, len(rounds), request, look_for_strays)
        unsynced = [layer for layer in self._merged_norms() if not executor.is_synced(layer)]
        with (
            torch.enable_grad(),
            replicas.summing.step(replicas.share, self._team, request.loss_scale) as shares,
            merging_statistics(unsynced, self._team) if unsynced else nullcontext(),
            layer_by_layer(replicas.rnns) if replicas.rnns else nullcontext(),
        ):
            for number, shards in enumerate(rounds):
                first = (*request.place, number * self._team.width)
                with executor.round(self._step, shards, self.habits, first, all_cores) as round_:
                    total.add(round_)
        if self._team.size > 1:
            merged = {layer.master for layer in self._merged_norms()}
            self._forward_state.share_buffers(_source(rounds), merged)
            total.has_gradient |= bool(replicas.summing.gradients(0))
        if total.losses and not total.has_gradient:
            raise UsageError(
                "The loss doesn't depend on any trainable parameter. Compute it from the model "
                "that the step is given, without .detach(), .item() or torch.no_grad()."
            )
        return total, shares

    def _conclude(
        self,
        rounds: _Rounds,
        total: Accumulation,
        shares: list[list[torch.Tensor]],
        inspection: audit.Audit | None,
        request: Request,
    ) -> Outcome:
        """Reads all that the host needs from the devices, in one go."""
        statistics = [x.master.running_var for x in self._replicas.norms if x.tracks_statistics]
        own = list(map(self._team.own, rounds))
        flags = inspection.flags(range(min(map(len, own)))) if inspection else []
        spread = finite.size_of(statistics) if statistics else 0.0
        sizes = self._replicas.share(self._measure)
        if request.meanwhile:
            request.meanwhile()
        spread, *read = total.tally.flush([spread, *sizes, *flags])
        norm, flags = math.hypot(*read[: len(sizes)]), read[len(sizes) :]
        values = total.tally.results()
        outcome = Outcome(rounds, total.weighting, values, total.outputs, "loss" in values, norm)
        loss = values.get("loss", 0.0)
        is_finite = math.isfinite(norm + spread + loss) or finite.are_finite(
            [loss, statistics, self._replicas.summing.gradients(0)]
        )
        if not self._team.sums_gradients:  # or all processes have the same numbers
            is_finite = not self._team.any("checking gradients", not is_finite)
        if is_finite:
            values |= total.tally.scores()
            outcome.diverged = inspection.conclude(flags) if inspection else []
            if self._team.sums_gradients:
                if inspection:
                    outcome.diverged += self._forward_state.notice(inspection.written)
                self._forward_state.share_weights(_source(rounds))
        else:
            inputs = [(i, shard.batch) for shards in own for i, shard in enumerate(shards)]
            # Gradients that were summed early or across processes don't tell whose they were.
            is_mixed = self._replicas.summing.early or self._team.size > 1
            unproven = list(range(self._team.width)) if is_mixed else [0]
            outcome.not_finite = finite.blame(inputs, total.losses, shares, self._team) or unproven
            outcome.overflowed = finite.are_finite([loss, statistics])
            self._undo(inspection)
        self._executor.stopwatch.lap("reduce")
        return outcome

    def _measure(self, part: slice) -> torch.Tensor | float:
        size = finite.size_of(self._replicas.summing.gradients(0, part))
        self._replicas.check_copies(part)  # while the devices work on that
        return size

    def _merged_norms(self) -> list[Layer]:
        """Those whose running statistics come from every replica."""
        if self._team.width == 1:
            return []
        # Stepping into a compiled model's layers would break its graph at each of them.
        is_compiled = self._executor.hazard(self._step) == hazards.COMPILED
        return [x for x in self._replicas.norms if not is_compiled or self._executor.is_synced(x)]

    def _undo(self, inspection: audit.Audit | None, settings_too: bool = False) -> None:
        self._replicas.undo_step(settings_too)
        if inspection:
            inspection.weights.restore()


def _source(rounds: _Rounds) -> int:
    """The process with the first shard."""
    return next((shards[0].process for shards in rounds if shards), 0)
