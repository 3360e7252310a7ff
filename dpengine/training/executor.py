"""Dealing batches to the replicas, and calling a step on each."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import torch

from dpengine.errors import UsageError
from dpengine.parallel.move import move
from dpengine.parallel.replicas import Replicas
from dpengine.parallel.scatter import Shard, split
from dpengine.training.steps import Learner, LearnerStep

T = TypeVar("T")

_AUTOCAST_DTYPES = {"fp32": None, "bf16": torch.bfloat16}


class Executor:
    """What training, evaluation and prediction share. A round is at most one shard per replica."""

    def __init__(self, replicas: Replicas[Learner], split: bool, precision: str) -> None:
        if precision not in _AUTOCAST_DTYPES:
            raise UsageError(
                f"precision must be one of {list(_AUTOCAST_DTYPES)}, not {precision!r}."
            )
        self.replicas = replicas
        self.split = split
        self.precision = precision

    def rounds(self, batches: Iterable[Any]) -> Iterator[list[Shard]]:
        width = len(self.replicas.devices)
        if self.split:
            for batch in batches:
                yield split(batch, width)
        else:
            remaining = iter(batches)
            while shards := [Shard(batch, 1) for batch in islice(remaining, width)]:
                yield shards

    def forward(
        self, step: LearnerStep, shards: Sequence[Shard], digest: Callable[[Any, Shard], T]
    ) -> list[T]:
        """On each replica's thread: move its shard, call the step, and `digest` the output."""

        def job(index: int, shard: Shard) -> T:
            device = self.replicas.devices[index]
            batch = move(shard.batch, device)
            dtype = _AUTOCAST_DTYPES[self.precision]
            with torch.autocast(device.type, dtype) if dtype else nullcontext():
                output = step(self.replicas.modules[index], batch)
            return digest(output, shard)

        return self.replicas.run([partial(job, *numbered) for numbered in enumerate(shards)])
