"""A round: at most one shard for each replica."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from dpengine.errors import UsageError
from dpengine.log import logger
from dpengine.parallel.batch.split import Shard
from dpengine.parallel.batchnorm.synced import SyncedRound
from dpengine.parallel.threads.rendezvous import Choice
from dpengine.parallel.threads.serial import RetryStep, SerialPolicy
from dpengine.parallel.world import World
from dpengine.training.losses.report import Report
from dpengine.training.losses.whole_batch import Gathering

T = TypeVar("T")

_MOST_RERUNS = 8


class Round:
    def __init__(
        self,
        shards: Sequence[Shard],
        world: World,
        devices: Sequence[torch.device],
        call: Callable[[int, Shard], Any],
        autocast: Callable[[torch.device], AbstractContextManager[Any]],
        turns: SerialPolicy,
        synced: SyncedRound,
    ) -> None:
        self.all_shards, self.shards, self._world = shards, world.own(shards), world
        self._devices, self._call, self._autocast = devices, call, autocast
        self._turns, self._synced = turns, synced

    def run(self, jobs: Sequence[Callable[[], T]], everywhere: bool = False) -> list[T]:
        """Run job i on replica i's thread; `everywhere` if every process makes this pass."""
        synced = self._synced
        choose: Choice | None = None
        if synced:
            choose = synced.choose_with_others if everywhere else synced.choose
        results = self._turns.run([partial(_on_this_thread, job) for job in jobs], choose)
        if choose and everywhere:
            choose({})  # other processes may have layers to go
        if self._turns.raced:
            raise RetryStep("the replicas began to draw from a random generator that they share")
        if self._synced.misordered:
            raise RetryStep(
                f"replicas reached {self._synced.misordered} and other layers in different orders"
            )
        return results

    def run_on(self, replica: int, job: Callable[[], object]) -> None:
        self.run([*[lambda: None] * replica, job])

    def forward(self, digest: Callable[[Any, Shard], T]) -> list[T]:
        """On each replica's thread: move its shard, call the step, and `digest` the output."""
        return self.run(
            [partial(self._forward, digest, i) for i in range(len(self.shards))], everywhere=True
        )

    def gather(self, reports: Sequence[Report]) -> Gathering:
        """Compute the reports' whole-batch terms, in place."""
        gathering = Gathering(reports, self._world)
        if (host := gathering.host) is not None:
            self.run_on(host, partial(self._resolve, gathering, self._devices[host]))
        return gathering

    def handles(self, replica: int) -> list[Tensor]:
        """Where the replica's backward must start, for the sake of other replicas' losses."""
        return self._synced.handles(replica)

    def _resolve(self, gathering: Gathering, device: torch.device) -> None:
        with self._autocast(device):
            gathering.resolve(device)

    def _forward(self, digest: Callable[[Any, Shard], T], index: int) -> T:
        return digest(self._call(index, self.shards[index]), self.shards[index])


def _on_this_thread(job: Callable[[], T]) -> T:
    # Otherwise autograd would hand any backward to its one thread per device.
    with torch.autograd.set_multithreading_enabled(False):
        return job()


def until_settled(attempt: Callable[[], T], world: World) -> T:
    for _ in range(_MOST_RERUNS):
        try:
            with world.together():
                return attempt()
        except RetryStep as error:
            reason = str(error)
        logger.info(f"Running this step again: {reason}")
    raise UsageError(f"In {_MOST_RERUNS} tries, {reason}. Call those layers in one order.")
