"""Dealing batches to the replicas, and setting up each round."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dpengine.errors import InexactWarning, UsageError
from dpengine.log import warn
from dpengine.parallel.batch.containers import leaves
from dpengine.parallel.batch.move import cloned, move
from dpengine.parallel.batch.split import Shard, split
from dpengine.parallel.batchnorm.across_processes import SyncedAcross
from dpengine.parallel.batchnorm.layers import Layer
from dpengine.parallel.batchnorm.synced import (
    UNSYNCED,
    Precedence,
    SyncedRound,
    watching_for_unsynced,
)
from dpengine.parallel.replica import hazards
from dpengine.parallel.replica.replicas import Replicas
from dpengine.parallel.threads.generators import derive_seed
from dpengine.parallel.threads.serial import ObservedBehavior, SerialPolicy
from dpengine.parallel.world import World
from dpengine.training.data.loaders import shards_of
from dpengine.training.optim.precision import Precision
from dpengine.training.round import Round
from dpengine.training.step_functions import Learner, LearnerStep
from dpengine.training.stopwatch import Stopwatch


class ReplicaRunner:
    """What training, evaluation and prediction share."""

    def __init__(
        self,
        replicas: Replicas[Learner],
        split: bool,
        precision: Precision,
        sync_bn: bool,
        world: World | None = None,
    ) -> None:
        if sync_bn:
            _require_python_norms(replicas.master.model)
        self.replicas = replicas
        self.world = world or World(len(replicas.devices))
        self.split = split
        self.precision = precision
        self.sync_bn = sync_bn
        self.stopwatch = Stopwatch()
        self._precedence: Precedence = set()
        self._behavior: dict[object, ObservedBehavior] = defaultdict(ObservedBehavior)
        self._warned: set[str] = set()

    def deal(self, loader: Iterable[Any], training: bool = False) -> Iterable[Any]:
        if self.world.size == 1 and (shards := shards_of(loader)) > 1:
            self.warn(
                f"The loader's DistributedSampler gives one of {shards} shards of the data, and "
                "there is only this process. Leave it out: the Engine deals the batches."
            )
        return self.world.deal(loader, self.split, training)

    def rounds(self, batches: Iterable[Any]) -> Iterator[list[Shard]]:
        """Each lists the shards of all processes."""
        return map(self.world.split, batches) if self.split else self.world.rounds(batches)

    def rounds_in_pieces(self, batches: Sequence[Any], pieces: int) -> list[list[Shard]]:
        """As `rounds`, with each shard cut further, to fit in less memory."""
        width = len(self.replicas.devices)
        if self.split:
            parts = [part for batch in batches for part in split(batch, width * pieces)]
        else:
            parts = [part for batch in batches for part in _pieces_of(batch, pieces)]
        return [parts[start : start + width] for start in range(0, len(parts), width)]

    def refresh(self, step: LearnerStep, shards: Sequence[Shard]) -> None:
        """Bring the replicas up to date. Lazy layers get their sizes from `shards`."""
        torch.clear_autocast_cache()  # a caller's autocast would keep casts of the old weights
        self.replicas.refresh(
            partial(self._call, step, ObservedBehavior(), 0, shard) for shard in shards
        )

    def behavior(self, activity: str) -> ObservedBehavior:
        return self._behavior[activity]

    def hazard(self, step: LearnerStep) -> str | None:
        """Why the replicas must always take turns at this step, if they must."""
        if self.world.width == 1:
            return None
        return hazards.COMPILED if hazards.is_compiled(step) else self.replicas.hazard

    def is_synced(self, layer: Layer) -> bool:
        return self.sync_bn or layer.asks_for_sync

    @contextmanager
    def round(
        self,
        step: LearnerStep,
        shards: Sequence[Shard],
        behavior: ObservedBehavior,
        place: Sequence[int],
        all_cores: bool = False,
    ) -> Iterator[Round]:
        """`place` fixes the shards' random numbers. It ends with the number of the first."""
        replicas, hazard = self.replicas, self.hazard(step)
        if hazard == hazards.COMPILED:
            hazards.prepare_compiler()
        own = [index for index, shard in enumerate(shards) if shard.process == self.world.rank]
        seeds = [derive_seed([*place[:-1], place[-1] + index]) for index in own]
        turns = SerialPolicy(
            replicas.pool,
            replicas.devices,
            behavior,
            seeds,
            forced=bool(hazard),
            all_cores=all_cores,
        )
        # Even a lone shard's statistics must reach the other processes.
        is_shared = len(shards) > 1 or self.world.size > 1
        layers = list(filter(self.is_synced, replicas.norms)) if is_shared else []
        if hazard == hazards.SHARED_BY_HOOKS and any(x.uses_batch_statistics for x in layers):
            self.warn(
                "A forward hook can write to an object outside the model, and synced BatchNorm "
                "interleaves the replicas. If the loss reads that object, move it into the model."
            )
        synced = self._synced(layers) if layers else UNSYNCED
        call = partial(self._call, step, behavior)
        if self.sync_bn and len(shards) > 1 and not behavior.has_run and hazard != hazards.COMPILED:
            call = partial(self._call_watched, call)
        round_ = Round(shards, self.world, replicas.devices, call, self._autocast, turns, synced)
        if not layers:
            with turns:
                yield round_
            return
        try:
            with turns, synced.installed(hazard == hazards.COMPILED):
                yield round_
            for name in synced.ambiguous():
                self.warn(
                    f"Replicas call {name} different numbers of times. Its nth calls are synced "
                    "with each other; if those don't belong together, use separate layers."
                )
        finally:
            synced.release()

    def warn(self, message: str) -> None:
        """Say once that the run is not exact."""
        if message not in self._warned:
            self._warned.add(message)
            warn(message, InexactWarning)

    def _synced(self, layers: Sequence[Layer]) -> SyncedRound:
        parts = (layers, self.replicas.devices[0], self._precedence)
        return SyncedAcross(*parts, self.world) if self.world.size > 1 else SyncedRound(*parts)

    def _call(
        self, step: LearnerStep, behavior: ObservedBehavior, replica: int, shard: Shard
    ) -> Any:
        device = self.replicas.devices[replica]
        batch, versions = move(shard.batch, device), []
        if behavior.edits_batches or not behavior.has_run:  # the step may have to be run again
            batch = cloned(batch)
            tensors = [x for x in leaves(batch) if isinstance(x, Tensor) and not x.is_inference()]
            versions = [(tensor, tensor._version) for tensor in tensors]
        try:
            with self._autocast(device):
                return step(self.replicas.modules[replica], batch)
        finally:
            if any(tensor._version != version for tensor, version in versions):
                behavior.edits_batches = True

    def _call_watched(self, call: Callable[[int, Shard], Any], replica: int, shard: Shard) -> Any:
        with watching_for_unsynced(self.warn):
            return call(replica, shard)

    def _autocast(self, device: torch.device) -> AbstractContextManager[Any]:
        dtype = self.precision.dtype
        # Threads share the cache of cast weights and clear it for each other, at random moments.
        alone = len(self.replicas.devices) == 1
        return torch.autocast(device.type, dtype, cache_enabled=alone) if dtype else nullcontext()


def _pieces_of(batch: Any, count: int) -> list[Shard]:
    pieces = split(batch, count)
    samples = sum(piece.weight for piece in pieces)
    return [piece._replace(weight=piece.weight / samples) for piece in pieces]


def _require_python_norms(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule) and "BatchNorm" in module.original_name:
            raise UsageError(
                f"{name} is a BatchNorm in TorchScript, which can't be synced. Pass the Python "
                "module, or leave sync_bn off."
            )
