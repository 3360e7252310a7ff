"""BatchNorm over all replicas' rows: which calls belong together, and their exchange."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from dpengine import _torch_compat as compat
from dpengine.errors import InexactWarning, UsageError
from dpengine.parallel.batchnorm.layers import Layer
from dpengine.parallel.batchnorm.normalize import Normalize, moments, pooled, rows_of
from dpengine.parallel.device.transfer import to_device
from dpengine.parallel.forward_override import forwards_replaced
from dpengine.parallel.threads.rendezvous import Member, current_member

T = TypeVar("T")

Key = tuple[int, int]
"""Names a collective: in forward, the layer's place and its call's number. Backward's are lower."""

Precedence = set[tuple[Key, Key]]
"""Pairs of calls that were found to come in this order, unlike their layers' definitions."""


class Call(NamedTuple):
    """The arguments of `F.batch_norm`."""

    input: Tensor
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5


class _Moments(NamedTuple):
    """One shard's part in a forward collective."""

    values: Tensor
    rows: int
    momentum: float | None
    """None if the call keeps no running statistics."""


class Contribution(NamedTuple):
    """One replica's input to a collective. Only the `part` travels to other processes."""

    part: Any
    call: Call | None = None


@dataclass(eq=False)
class Pool:
    """What one forward collective found."""

    number: int
    layer: Layer
    moments: dict[int, Tensor]
    shards: int
    rows: int
    statistics: Tensor = field(init=False)
    """The mean and the variance of all shards."""
    eps: float = field(init=False)


class SyncedRound:
    """One round's synced layers. The nth call of a layer is pooled with the others' nth call."""

    def __init__(self, layers: Sequence[Layer], home: torch.device, precedence: Precedence) -> None:
        self._layers, self._home, self._precedence = layers, home, precedence
        self._pools: list[Pool] = []
        self._first_pool: dict[Key, Pool] = {}
        self._calls: dict[int, Counter[int]] = defaultdict(Counter)
        self._attended: dict[int, list[tuple[Key, Pool]]] = defaultdict(list)
        self._handles: dict[int, dict[Pool, Tensor]] = defaultdict(dict)
        self.misordered: str | None = None
        """A layer whose collective completed before one of its replicas could come."""

    def installed(self, compiled: bool) -> AbstractContextManager[None]:
        wrap: Any = torch.compiler.disable if compiled else lambda forward: forward
        return forwards_replaced(
            (copy, wrap(partial(self._forward, place, copy.forward)))
            for place, layer in enumerate(self._layers)
            for copy in layer.copies
        )

    def choose(self, keys: Collection[Key]) -> Key:
        return earliest(keys, self._precedence)

    def choose_with_others(self, waiting: Mapping[Key, Mapping[int, Any]]) -> Key | None:
        """As `choose`, in a pass that every process makes."""
        return self.choose(waiting) if waiting else None

    def handles(self, replica: int) -> list[Tensor]:
        """What this replica's backward must start from, besides its loss."""
        return list(self._handles[replica].values())

    def ambiguous(self) -> list[str]:
        """Layers that replicas called different numbers of times: their calls may be mispaired."""
        counts = list(self._calls.values())
        return [
            layer.name
            for place, layer in enumerate(self._layers)
            if len({own[place] for own in counts} - {0}) > 1
        ]

    def release(self) -> None:
        self._handles.clear()  # their graphs refer back to this object

    def _forward(self, place: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (here := current_member()) is None:
            if self._layers[place].uses_batch_statistics:
                warnings.warn(
                    f"{self._layers[place].name} runs on a thread that the model started, so it "
                    "can't be synced. Call it from the thread that calls forward.",
                    InexactWarning,
                    stacklevel=2,
                )
            return forward(*args, **kwargs)
        with _Interception(partial(self._normalize, here, place)) as interception:
            output = forward(*args, **kwargs)
        if not interception.seen and self._layers[place].uses_batch_statistics:
            warnings.warn(
                f"{self._layers[place].name} doesn't call F.batch_norm, so it can't be synced. "
                "If it takes statistics of the batch, leave that to its parent class's forward.",
                InexactWarning,
                stacklevel=2,
            )
        return output

    def _normalize(self, here: Member, place: int, call: Call) -> Tensor:
        is_recomputing = compat.is_in_backward()  # activation checkpointing
        pool = (self._recall if is_recomputing else self._exchange)(here, place, call)
        output, handle = self._apply(pool, here.replica, call)
        if handle.requires_grad and not is_recomputing:
            self._handles[here.replica][pool] = handle
        return output

    def _exchange(self, here: Member, place: int, call: Call) -> Pool:
        key = (place, self._calls[here.replica][place])
        self._calls[here.replica][place] += 1
        if key in self._first_pool:
            self._learn_order(here.replica, key)
        momentum = None if call.running_mean is None else call.momentum
        own = _Moments(self._moments(call), rows_of(call.input), momentum)
        pool = here.rendezvous.exchange(
            here.replica, key, Contribution(own, call), partial(self._pool, key)
        )
        self._attended[here.replica].append((key, pool))
        return pool

    def _pool(self, key: Key, shards: dict[int, Contribution]) -> Pool:
        layer = self._layers[key[0]]
        parts: list[_Moments] = self._with_others([own.part for own in shards.values()])
        rows = sum(part.rows for part in parts)
        if rows == 1:
            raise ValueError(f"{layer.name} needs more than 1 value per channel when training.")
        each = {replica: own.part.values for replica, own in shards.items()}
        pool = Pool(len(self._pools), layer, each, len(parts), rows)
        self._pools.append(pool)
        self._first_pool.setdefault(key, pool)
        self._combine(pool, shards, parts)
        return pool

    def _moments(self, call: Call) -> Tensor:
        return to_device(moments(call.input), self._home)

    def _combine(self, pool: Pool, shards: dict[int, Contribution], parts: Sequence[Any]) -> None:
        pool.statistics = pooled([to_device(part.values, self._home) for part in parts])
        self._track(pool, shards[min(shards)].call if shards else None, parts[0].momentum)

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
            _track(pool, self._statistics(pool), call, momentum)

    def _with_others(self, parts: list[T]) -> list[T]:
        return parts

    def _recall(self, here: Member, place: int, call: Call) -> Pool:
        """The pool of the call that this one repeats. Other replicas may not be repeating it."""
        pools = [pool for key, pool in self._attended[here.replica] if key[0] == place]
        if len(pools) > 1:
            own = self._moments(call)
            pools.sort(key=lambda pool: float((pool.moments[here.replica] - own).norm()))
        if here.replica == min(pools[0].moments):
            self._track(pools[0], call, call.momentum)  # one device would count it twice too
        return pools[0]

    def _learn_order(self, replica: int, key: Key) -> None:
        missed = self._first_pool[key]
        detour = [
            earlier for earlier, pool in self._attended[replica] if pool.number > missed.number
        ]
        self._precedence.difference_update((key, earlier) for earlier in detour)
        self._precedence.update((earlier, key) for earlier in detour)
        self.misordered = missed.layer.name

    def _average(self, pool: Pool, sums: Tensor | None) -> Tensor | None:
        def average(parts: dict[int, Any]) -> Tensor | None:
            everyones = self._with_others(list(parts.values()))
            present = [to_device(part, self._home) for part in everyones if part is not None]
            return torch.stack(present).sum(0) / pool.rows if present else None

        own = None if sums is None else to_device(sums, self._home)
        return self._exchange_in_backward(pool, own, average)[1]

    def _exchange_in_backward(
        self, pool: Pool, own: Any, combine: Callable[[dict[int, Any]], T]
    ) -> tuple[int, T]:
        """Return the calling replica, and what `combine` makes of all replicas' values."""

        def checked(shards: dict[int, Contribution]) -> T:
            if len(self._with_others(list(shards))) < pool.shards:
                absent = min(pool.moments.keys() - shards.keys(), default="of another process")
                raise UsageError(
                    f"Replica {absent} took part in {pool.layer.name}'s statistics, but its "
                    "backward doesn't pass that layer. Use the same grad mode on every replica, "
                    "and use_reentrant=False for activation checkpointing."
                )
            return combine({replica: each.part for replica, each in shards.items()})

        here = current_member()
        if here is None:
            raise UsageError("A synced BatchNorm's backward must run inside the Engine's step.")
        self._handles[here.replica].pop(pool, None)
        key = (-1, -pool.number)
        return here.replica, here.rendezvous.exchange(here.replica, key, Contribution(own), checked)


def earliest(keys: Collection[Key], precedence: Precedence) -> Key:
    """Replicas wait at different layers after a branch. The earliest of those goes first."""
    return min(keys, key=lambda key: (any((k, key) in precedence for k in keys), key))


def _track(pool: Pool, statistics: Tensor, call: Call | None, momentum: float) -> None:
    """Update the master's running statistics, given the call of the pool's first replica here."""
    master, first = pool.layer.master, pool.layer.copies[min(pool.moments, default=0)]
    mean, variance = (call or master).running_mean, (call or master).running_var
    if mean is None or variance is None:
        return
    if not call or (first is not master and mean is first.running_mean):
        mean, variance = master.running_mean, master.running_var
        if master.num_batches_tracked is not None:
            master.num_batches_tracked.add_(1)
    new_mean, biased = to_device(statistics, mean.device)
    mean.data.lerp_(new_mean.to(mean.dtype), momentum)
    variance.data.lerp_((biased * (pool.rows / (pool.rows - 1))).to(mean.dtype), momentum)


def watching_for_unsynced(warn: Callable[[str], None]) -> AbstractContextManager[Any]:
    """Around a whole forward: notices batch statistics that are taken outside the synced layers."""

    def normalize(call: Call) -> Tensor:
        warn("F.batch_norm is called outside a BatchNorm layer, where it can't be synced.")
        return F.batch_norm(*call)

    return _Interception(normalize)


class _Interception(TorchFunctionMode):
    """Replaces `F.batch_norm` in this thread, which leaves a subclass the rest of its forward."""

    def __init__(self, normalize: Callable[[Call], Tensor]) -> None:
        self._normalize = normalize
        self.seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm:
            self.seen = True
            if (call := Call(*args, **kwargs or {})).training:
                return self._normalize(call)
        return func(*args, **kwargs or {})
