"""Gathering and summing the replicas' tensors. Subclasses give the results their gradients."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import reduce
from itertools import accumulate
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from dpengine.errors import UsageError
from dpengine.parallel.collectives.call_sites import SAME_CALLS, CallSites
from dpengine.parallel.collectives.schedule import Collective, Contribution, Place, Schedule
from dpengine.parallel.device.transfer import to_device
from dpengine.parallel.threads.rendezvous import Member

Operation = Literal["dp.all_gather", "dp.all_sum"]

USER_CALLS: Place = (sys.maxsize,)
"""All calls of the two public functions share one place, so they are joined in their order."""

_SHAPE_RULES = {
    "dp.all_gather": "Only the first dimension may differ: pad the others.",
    "dp.all_sum": "The shapes must be equal: sum over the samples first.",
}


class Part(NamedTuple):
    """One replica's input. The tensor is on its process's first device."""

    tensor: Any
    """In a backward, it is None if the replica has no gradient to add."""
    operation: Operation
    site: str
    position: int
    """Of the replica's shard, among those of all processes."""
    is_grad_enabled: bool
    requires_grad: bool
    note: Any


class Result(NamedTuple):
    """What all replicas get. It is computed once, so that it is the same to the last bit."""

    collective: Collective
    tensor: Any
    stream: Any
    """The CUDA stream that made the tensor, or None."""
    rows: dict[int, slice]
    """Of a gather: those that came from each replica of this process."""
    requires_grad: bool
    notes: list[Any]


class TensorCollectives(ABC):
    """The gathers and sums of one round, or of one call of `parallel_apply`."""

    def __init__(self, schedule: Schedule, home: torch.device, warn: Callable[[str], None]) -> None:
        self.schedule, self._home, self._sites = schedule, home, CallSites(warn)
        self.positions: Sequence[int] = range(sys.maxsize)
        """Of each replica's shard, among those of all processes."""

    def collect(self, here: Member, operation: Operation, tensor: Tensor, site: str) -> Tensor:
        """Answer the user's call from the line `site`, on the thread of the replica `here`."""
        self._sites.check_call(here.replica, site)
        own = self._contribution(here.replica, operation, tensor, site)
        result = self._exchange(here, f"{operation} at {site}", own)
        return self._deliver(here.replica, result, tensor, tensor.device)

    @abstractmethod
    def _sent(self, tensor: Tensor) -> Tensor:
        """What travels in place of a replica's tensor."""

    @abstractmethod
    def _deliver(self, replica: int, result: Result, own: Any, device: torch.device) -> Tensor:
        """A differentiable copy of the result, for the replica that brought `own`."""

    def _exchange(self, here: Member, name: str, own: Contribution) -> Result:
        return self.schedule.exchange(here, USER_CALLS, name, own, self._combine_calls)

    def _contribution(
        self, replica: int, operation: Operation, tensor: Tensor | None, site: str, note: Any = None
    ) -> Contribution:
        is_enabled = torch.is_grad_enabled()
        requires_grad = is_enabled and tensor is not None and tensor.requires_grad
        if tensor is not None:
            tensor = to_device(self._sent(tensor) if requires_grad else tensor.detach(), self._home)
        position = self.positions[replica]
        part = Part(tensor, operation, site, position, is_enabled, requires_grad, note)
        return Contribution(part, _current_stream(self._home))

    def _combine_calls(
        self, collective: Collective, shards: dict[int, Contribution], parts: list[Part]
    ) -> Result:
        _require_alike(parts)
        own = {replica: each.part.site for replica, each in shards.items()}
        self._sites.note_collective(own, [part.site for part in parts])
        return self._combine(collective, shards, parts)

    def _combine(
        self, collective: Collective, shards: dict[int, Contribution], parts: list[Part]
    ) -> Result:
        for part, stream in shards.values():
            _take_over(part.tensor, stream)
        parts = sorted(parts, key=attrgetter("position"))
        tensors = [to_device(x.tensor, self._home) for x in parts if x.tensor is not None]
        is_gather, rows = parts[0].operation == "dp.all_gather", {}
        if is_gather:
            bounds = [0, *accumulate(map(len, tensors))]
            each = {x.position: slice(*bounds[i : i + 2]) for i, x in enumerate(parts)}
            rows = {replica: each[own.part.position] for replica, own in shards.items()}
        total = _joined(torch.cat if is_gather else _sum, tensors) if tensors else None
        # A replica without gradients has no backward, so the others must not wait for that.
        collective = collective._replace(
            replicas=[replica for replica, own in shards.items() if own.part.is_grad_enabled],
            size=sum(part.is_grad_enabled for part in parts),
        )
        requires_grad, notes = any(x.requires_grad for x in parts), [x.note for x in parts]
        return Result(collective, total, _current_stream(self._home), rows, requires_grad, notes)


def own_copy(result: Result, device: torch.device) -> Tensor:
    """The result in new memory, because a replica may edit it in place."""
    total: Tensor = result.tensor
    _take_over(total, result.stream)
    return total.clone() if total.device == device else to_device(total, device)


def _joined(join: Callable[[list[Tensor]], Tensor], tensors: list[Tensor]) -> Tensor:
    """One replica's thread does this for all, so its modes must not matter."""
    kind = tensors[0].device.type
    casts = torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else None
    with torch.enable_grad(), casts or nullcontext():
        return join(tensors)


def _sum(tensors: list[Tensor]) -> Tensor:
    dtype = reduce(torch.promote_types, (x.dtype for x in tensors))
    return torch.stack(tensors).sum(0, dtype=dtype)


def _require_alike(parts: Sequence[Part]) -> None:
    def describe(part: Part) -> str:
        return f"{part.operation} with shape {tuple(part.tensor.shape)} at {part.site}"

    first = parts[0]
    start = int(first.operation == "dp.all_gather")
    for other in parts[1:]:
        is_same_call = other.operation == first.operation
        if not is_same_call or other.tensor.shape[start:] != first.tensor.shape[start:]:
            rule = f"{_SHAPE_RULES[first.operation]} " if is_same_call else ""
            raise UsageError(
                f"Replica {first.position} calls {describe(first)}, but replica {other.position} "
                f"calls {describe(other)}. {rule}{SAME_CALLS}"
            )


def _current_stream(device: torch.device) -> Any:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def _take_over(tensor: Tensor | None, stream: Any) -> None:
    """Make a tensor from another thread's stream safe to use on this thread's."""
    if tensor is not None and stream != (own := _current_stream(tensor.device)):
        own.wait_stream(stream)
        tensor.record_stream(own)
