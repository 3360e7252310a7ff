"""Synced BatchNorm's collectives, when they span several processes."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch

from dpengine.parallel.batchnorm.layers import Layer
from dpengine.parallel.batchnorm.synced import Key, Precedence, SyncedRound, earliest
from dpengine.parallel.world import World

T = TypeVar("T")


class SyncedAcross(SyncedRound):
    """A collective completes once no replica of any process can go on, as within one."""

    def __init__(
        self, layers: Sequence[Layer], home: torch.device, precedence: Precedence, world: World
    ) -> None:
        super().__init__(layers, home, precedence)
        self._world = world
        self._before: list[Any] = []
        self._after: list[Any] = []
        """What earlier and later processes bring to the present collective."""

    def choose_with_others(self, waiting: Mapping[Key, Mapping[int, Any]]) -> Key | None:
        """With nobody `waiting`, it returns once that is so in every process."""
        rank = self._world.rank
        own = {key: [x.part for _, x in sorted(each.items())] for key, each in waiting.items()}
        while True:
            news = self._world.exchange("synced BatchNorm", (own, self._precedence))
            self._before = self._after = []
            if not (keys := {key for theirs, _ in news for key in theirs}):
                return None
            key = earliest(keys, {pair for _, pairs in news for pair in pairs})
            parts = [theirs.get(key, []) for theirs, _ in news]
            self._before = [part for each in parts[:rank] for part in each]
            self._after = [part for each in parts[rank + 1 :] for part in each]
            if key in waiting:
                return key
            if key[0] >= 0:  # this process keeps the running statistics all the same
                self._pool(key, {})

    def _with_others(self, parts: list[T]) -> list[T]:
        return [*self._before, *parts, *self._after]
