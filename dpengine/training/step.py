"""One step's forward and backward passes, ending with the summed gradient on the master."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from dpengine.errors import UsageError
from dpengine.log import logger
from dpengine.parallel.batch.split import Shard
from dpengine.parallel.batchnorm.layers import Layer
from dpengine.parallel.batchnorm.running_stats import merging_statistics
from dpengine.parallel.replica import hazards
from dpengine.parallel.replica.recurrent import layer_by_layer
from dpengine.parallel.threads.serial import RetryStep
from dpengine.training import audit, finite, memory
from dpengine.training.accumulation import Accumulation, Request
from dpengine.training.forward_state import ForwardState
from dpengine.training.losses.weighting import Weighting
from dpengine.training.round import until_settled
from dpengine.training.runner import ReplicaRunner
from dpengine.training.step_functions import LearnerStep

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

    def __init__(self, runner: ReplicaRunner, step: LearnerStep) -> None:
        self._runner = runner
        self._replicas, self._world = runner.replicas, runner.world
        self._forward_state = ForwardState(runner.replicas, runner.world)
        self._step = step
        self.behavior = runner.behavior("training")
        self._computed = 0

    def compute(self, batches: Sequence[Any], request: Request) -> Outcome:
        """Out of memory, it tries again with the batches in halves, then quarters, and so on."""
        rounds, pieces = list(self._runner.rounds(batches)), 1
        drew_before = self.behavior.draws  # sets the threads, which change how sums round
        while True:
            try:
                attempt = partial(self._undone_on_error, rounds, request, drew_before)
                outcome = until_settled(attempt, self._world)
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
            logger.info(f"Out of memory: running this step again, in {pieces} pieces a shard")

    def _finer(self, batches: Sequence[Any], pieces: int, rounds: _Rounds) -> _Rounds | None:
        if self._world.size > 1:
            return None
        try:
            finer = self._runner.rounds_in_pieces(batches, pieces)
        except UsageError:
            return None
        return finer if sum(map(len, finer)) > sum(map(len, rounds)) else None

    def _undone_on_error(self, rounds: _Rounds, request: Request, drew_before: bool) -> Outcome:
        self._runner.refresh(self._step, [shard for shards in rounds for shard in shards])
        self._replicas.begin_step()
        is_due = audit.is_due(self._computed + 1) and self._world.width > 1
        norms, is_alone = self._merged_norms() if is_due else [], self._world.size == 1
        inspection = audit.Audit(self._replicas, norms, is_alone) if is_due else None
        self._runner.stopwatch.lap("replicate")
        try:
            total, shares = self._accumulate(rounds, request, drew_before)
            return self._conclude(rounds, total, shares, inspection, request)
        except BaseException as error:
            will_repeat = isinstance(error, RetryStep) or memory.is_exhausted(error)
            self._undo(inspection, settings_too=will_repeat)
            raise

    def _accumulate(
        self, rounds: _Rounds, request: Request, drew_before: bool
    ) -> tuple[Accumulation, list[list[torch.Tensor]]]:
        runner, replicas = self._runner, self._replicas
        all_cores = drew_before or runner.hazard(self._step) is not None
        look_for_strays = audit.is_due(self._computed + 1)
        total = Accumulation(runner, len(rounds), request, look_for_strays)
        unsynced = [layer for layer in self._merged_norms() if not runner.is_synced(layer)]
        with (
            torch.enable_grad(),
            replicas.reducer.step(replicas.share, self._world, request.loss_scale) as shares,
            merging_statistics(unsynced, self._world) if unsynced else nullcontext(),
            layer_by_layer(replicas.rnns) if replicas.rnns else nullcontext(),
        ):
            for number, shards in enumerate(rounds):
                first = (*request.place, number * self._world.width)
                with runner.round(self._step, shards, self.behavior, first, all_cores) as round_:
                    total.add(round_)
        if self._world.size > 1:
            merged = {layer.master for layer in self._merged_norms()}
            self._forward_state.share_buffers(_source(rounds), merged)
            total.has_gradient |= bool(replicas.reducer.gradients(0))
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
        own = list(map(self._world.own, rounds))
        flags = inspection.flags(range(min(map(len, own)))) if inspection else []
        spread = finite.size_of(statistics) if statistics else 0.0
        sizes = self._replicas.share(self._measure)
        if request.meanwhile:
            request.meanwhile()
        spread, *read = total.meters.flush([spread, *sizes, *flags])
        norm, flags = math.hypot(*read[: len(sizes)]), read[len(sizes) :]
        values = total.meters.results()
        outcome = Outcome(rounds, total.weighting, values, total.outputs, "loss" in values, norm)
        loss = values.get("loss", 0.0)
        is_finite = math.isfinite(norm + spread + loss) or finite.are_finite(
            [loss, statistics, self._replicas.reducer.gradients(0)]
        )
        if not self._world.sums_gradients:  # or all processes have the same numbers
            is_finite = not self._world.any("checking gradients", not is_finite)
        if is_finite:
            values |= total.meters.scores()
            outcome.diverged = inspection.conclude(flags) if inspection else []
            if self._world.sums_gradients:
                if inspection:
                    outcome.diverged += self._forward_state.notice(inspection.written)
                self._forward_state.share_weights(_source(rounds))
        else:
            inputs = [(i, shard.batch) for shards in own for i, shard in enumerate(shards)]
            # Gradients that were summed early or across processes don't tell whose they were.
            is_mixed = self._replicas.reducer.early or self._world.size > 1
            unproven = list(range(self._world.width)) if is_mixed else [0]
            outcome.not_finite = finite.blame(inputs, total.losses, shares, self._world) or unproven
            outcome.overflowed = finite.are_finite([loss, statistics])
            self._undo(inspection)
        self._runner.stopwatch.lap("reduce")
        return outcome

    def _measure(self, part: slice) -> torch.Tensor | float:
        size = finite.size_of(self._replicas.reducer.gradients(0, part))
        self._replicas.check_copies(part)  # while the devices work on that
        return size

    def _merged_norms(self) -> list[Layer]:
        """Those whose running statistics come from every replica."""
        if self._world.width == 1:
            return []
        # Stepping into a compiled model's layers would break its graph at each of them.
        is_compiled = self._runner.hazard(self._step) == hazards.COMPILED
        return [x for x in self._replicas.norms if not is_compiled or self._runner.is_synced(x)]

    def _undo(self, inspection: audit.Audit | None, settings_too: bool = False) -> None:
        self._replicas.undo_step(settings_too)
        if inspection:
            inspection.weights.restore()


def _source(rounds: _Rounds) -> int:
    """The process with the first shard."""
    return next((shards[0].process for shards in rounds if shards), 0)
