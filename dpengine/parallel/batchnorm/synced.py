"""BatchNorm over all replicas' rows, for replicas that each run a backward of their own."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpengine import _torch_compat as compat
from dpengine.errors import InexactWarning
from dpengine.parallel.batchnorm.interception import Call, intercepted, plain_forward
from dpengine.parallel.batchnorm.layers import Layer
from dpengine.parallel.batchnorm.normalize import Normalize, moments, pooled, rows_of
from dpengine.parallel.batchnorm.pooling import require_several_rows, track
from dpengine.parallel.collectives.schedule import Collective, Contribution, Schedule
from dpengine.parallel.device.transfer import to_device
from dpengine.parallel.forward_override import forwards_replaced
from dpengine.parallel.threads.rendezvous import Member, current_member


class _Moments(NamedTuple):
    """One shard's part in a forward collective."""

    values: Tensor
    rows: int
    momentum: float | None
    """None if the call keeps no running statistics."""


@dataclass(eq=False)
class Pool:
    """What one forward collective found."""

    collective: Collective
    layer: Layer
    moments: dict[int, Tensor]
    rows: int
    statistics: Tensor = field(init=False)
    """The mean and the variance of all shards."""
    eps: float = field(init=False)


class SyncedRound:
    """One round's synced layers. The nth call of a layer is pooled with the others' nth call."""

    def __init__(self, layers: Sequence[Layer], home: torch.device, schedule: Schedule) -> None:
        self._layers, self._home, self._schedule = layers, home, schedule
        self._attended: dict[tuple[int, int], list[Pool]] = defaultdict(list)
        """By replica and layer."""
        for place, layer in enumerate(layers):
            schedule.names[place,] = layer.name
            # A process that doesn't reach a layer keeps its running statistics all the same.
            schedule.followers[place,] = partial(self._pool, layer)

    def installed(self, compiled: bool) -> AbstractContextManager[None]:
        wrap: Any = torch.compiler.disable if compiled else lambda forward: forward
        return forwards_replaced(
            (copy, wrap(partial(self._forward, place, _forward_of(copy))))
            for place, layer in enumerate(self._layers)
            for copy in layer.copies
        )

    def _forward(self, place: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        layer = self._layers[place]
        if here := current_member():
            normalize = partial(self._normalize, here, place)
            return intercepted(layer, normalize, forward, *args, **kwargs)
        if layer.uses_batch_statistics:
            warnings.warn(
                f"{layer.name} runs on a thread that the model started, so it "
                "can't be synced. Call it from the thread that calls forward.",
                InexactWarning,
                stacklevel=2,
            )
        return forward(*args, **kwargs)

    def _normalize(self, here: Member, place: int, call: Call) -> Tensor:
        is_recomputing = compat.is_in_backward()  # activation checkpointing
        pool = (self._recall if is_recomputing else self._exchange)(here, place, call)
        output, handle = self._apply(pool, here.replica, call)
        if handle.requires_grad and not is_recomputing:
            self._schedule.add_handle(here.replica, pool.collective, handle)
        return output

    def _exchange(self, here: Member, place: int, call: Call) -> Pool:
        layer, momentum = self._layers[place], None if call.running_mean is None else call.momentum
        own = Contribution(_Moments(self._moments(call), rows_of(call.input), momentum), call)
        pool = self._schedule.exchange(here, (place,), layer.name, own, partial(self._pool, layer))
        self._attended[here.replica, place].append(pool)
        return pool

    def _pool(
        self,
        layer: Layer,
        collective: Collective,
        shards: dict[int, Contribution],
        parts: list[_Moments],
    ) -> Pool:
        require_several_rows(layer.name, rows := sum(part.rows for part in parts))
        each = {replica: own.part.values for replica, own in shards.items()}
        self._combine(pool := Pool(collective, layer, each, rows), shards, parts)
        return pool

    def _moments(self, call: Call) -> Tensor:
        return to_device(moments(call.input), self._home)

    def _combine(self, pool: Pool, shards: dict[int, Contribution], parts: Sequence[Any]) -> None:
        pool.statistics = pooled([to_device(part.values, self._home) for part in parts])
        self._track(pool, shards[min(shards)].local if shards else None, parts[0].momentum)

    def _statistics(self, pool: Pool) -> Tensor:
        return pool.statistics

    def _apply(self, pool: Pool, replica: int, call: Call) -> tuple[Tensor, Tensor]:
        statistics = to_device(pool.statistics, call.input.device)
        outputs: tuple[Tensor, Tensor] = Normalize.apply(  # type: ignore[no-untyped-call]
            call.input, call.weight, call.bias, statistics, call.eps, partial(self._average, pool)
        )
        return outputs

    def _track(self, pool: Pool, call: Call | None, momentum: float | None) -> None:
        if momentum is not None and pool.rows:
            first = pool.layer.copies[min(pool.moments, default=0)]
            track(pool.layer.master, first, call, self._statistics(pool), pool.rows, momentum)

    def _recall(self, here: Member, place: int, call: Call) -> Pool:
        """The pool of the call that this one repeats. Other replicas may not be repeating it."""
        pools = list(self._attended[here.replica, place])
        if len(pools) > 1:
            own = self._moments(call)
            pools.sort(key=lambda pool: float((pool.moments[here.replica] - own).norm()))
        if here.replica == min(pools[0].moments):
            self._track(pools[0], call, call.momentum)  # one device would count it twice too
        return pools[0]

    def _average(self, pool: Pool, sums: Tensor | None) -> Tensor | None:
        def average(_: Collective, __: object, parts: list[Tensor | None]) -> Tensor | None:
            present = [to_device(part, self._home) for part in parts if part is not None]
            return torch.stack(present).sum(0) / pool.rows if present else None

        own = Contribution(None if sums is None else to_device(sums, self._home))
        return self._schedule.exchange_in_backward(pool.collective, own, average)[1]


def _forward_of(layer: torch.nn.Module) -> Callable[..., Any]:
    return vars(layer).get("forward") or plain_forward(layer)
