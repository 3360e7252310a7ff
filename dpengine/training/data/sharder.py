"""Dividing the loader's batches among the replicas."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from typing import Any

from dpengine.errors import UsageError
from dpengine.parallel.batch.split import Shard, split
from dpengine.parallel.world import World
from dpengine.training.data.loaders import shards_of

Rounds = list[list[Shard]]
"""For each round, the shards of all processes. A round has at most one for each replica."""


class Sharder:
    """A shard is a whole batch of the loader, or with `split` a part of one."""

    def __init__(self, world: World, split: bool, warn: Callable[[str], None]) -> None:
        self.world, self.split, self._warn = world, split, warn

    def loader(self, loader: Iterable[Any], training: bool = False) -> Iterable[Any]:
        """The loader as this process should read it."""
        if self.world.size == 1 and (shards := shards_of(loader)) > 1:
            self._warn(
                f"The loader's DistributedSampler gives one of {shards} parts of the data, and "
                "there is only this process. Leave it out: the Engine gives each device its "
                "batches."
            )
        return self.world.deal(loader, self.split, training)

    def rounds(self, batches: Iterable[Any]) -> Iterator[list[Shard]]:
        return map(self.world.split, batches) if self.split else self.world.rounds(batches)

    def ever_smaller_rounds(self, batches: Sequence[Any], usual: Rounds | None) -> Iterator[Rounds]:
        """The usual rounds, then those with each shard in 2, 4, 8 pieces, and so on."""
        yield (rounds := usual or list(self.rounds(batches)))
        width, shards = self.world.width, sum(map(len, rounds))
        for halvings in count(1) if self.world.size == 1 else ():
            try:
                parts = [part for batch in batches for part in self._pieces(batch, 2**halvings)]
            except UsageError:  # not every batch can be split
                return
            if len(parts) <= shards:
                return
            shards = len(parts)
            yield [parts[start : start + width] for start in range(0, shards, width)]

    def _pieces(self, batch: Any, pieces: int) -> list[Shard]:
        if self.split:
            return split(batch, self.world.width * pieces)
        parts = split(batch, pieces)
        samples = sum(part.weight for part in parts)
        return [part._replace(weight=part.weight / samples) for part in parts]
