"""Copying the next step's batches to the GPUs, while those still work on this step."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dpengine.errors import UsageError
from dpengine.parallel.batch.containers import map_leaves
from dpengine.parallel.batch.split import Shard
from dpengine.parallel.device.transfer import as_bytes, to_device
from dpengine.parallel.fast_path import FastPath
from dpengine.parallel.threads.pool import ReplicaThreadPool
from dpengine.training.data.sharder import Rounds, Sharder


class Stager:
    """Each replica's thread pins its own next shard, and copies it on a side stream."""

    def __init__(
        self, sharder: Sharder, pool: ReplicaThreadPool, devices: Sequence[torch.device]
    ) -> None:
        self._sharder, self._pool, self._devices = sharder, pool, devices
        self._path = FastPath("Copying batches ahead of their step", "DPENGINE_STAGING")
        self._streams: dict[int, torch.cuda.Stream] = {}
        self._checked: set[int] = set()
        self._staged: tuple[Sequence[Any], Rounds] | None = None

    def stage(self, batches: Sequence[Any]) -> None:
        """Start copying the first round of these batches."""
        if not batches or not self._path.is_on or (self._staged and self._staged[0] is batches):
            return
        # A fault in the batches, or a lack of memory, is for their own step to deal with.
        with suppress(UsageError, torch.OutOfMemoryError):
            first, *later = self._sharder.rounds(batches)
            own = [i for i, shard in enumerate(first) if shard.process == self._sharder.world.rank]
            jobs = [partial(self._copy, replica, first[i]) for replica, i in enumerate(own)]
            for index, shard in zip(own, self._pool.run(jobs, self._devices), strict=True):
                first[index] = shard
            self._staged = batches, [first, *later]

    def take(self, batches: Sequence[Any]) -> Rounds | None:
        """The rounds of these batches, if they are the ones that were staged."""
        staged, self._staged = self._staged, None
        return staged[1] if staged and staged[0] is batches else None

    def _copy(self, replica: int, shard: Shard) -> Shard:
        if (device := self._devices[replica]).type != "cuda":
            return shard
        if replica not in self._streams:
            self._streams[replica] = torch.cuda.Stream(device)
        pairs: list[tuple[Tensor, Tensor]] = []

        def copy(leaf: Any) -> Any:
            is_plain = type(leaf) is Tensor and leaf.layout == torch.strided
            if not is_plain or not leaf.is_cpu or leaf.requires_grad or leaf.is_quantized:
                return leaf
            pairs.append((leaf, to_device(leaf, device)))
            return pairs[-1][1]

        with torch.cuda.stream(self._streams[replica]):
            batch = map_leaves(copy, shard.batch)
            arrived = torch.cuda.current_stream().record_event()
        unused = [batch]
        return shard._replace(staged=partial(self._hand_over, replica, unused, pairs, arrived))

    def _hand_over(
        self,
        replica: int,
        unused: list[Any],
        pairs: list[tuple[Tensor, Tensor]],
        arrived: torch.cuda.Event,
    ) -> Any:
        """Give the copies only once. A step that is repeated may have edited them."""
        if not unused:
            return None
        stream = torch.cuda.current_stream()
        stream.wait_event(arrived)
        for _, copy in pairs:
            copy.record_stream(stream)
        if replica not in self._checked:
            self._checked.add(replica)
            if not all(torch.equal(as_bytes(x), as_bytes(copy).cpu()) for x, copy in pairs):
                self._path.fail("a batch arrived with other values")
        pairs.clear()
        batch = unused.pop()
        return batch if self._path.is_on else None
