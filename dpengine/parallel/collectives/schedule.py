"""Which of the replicas' calls form one collective, and in which order the collectives complete."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from dpengine.errors import UsageError
from dpengine.parallel.threads.rendezvous import Member, current_member

T = TypeVar("T")

Place = tuple[int, ...]
"""What is called, such as one layer. Lower places are expected to come first in a pass."""

Key = tuple[Place, int]
"""Names a collective: a place, and the number of the call."""

Precedence = set[tuple[Key, Key]]
"""Pairs of calls that were found to come in this order, unlike their places."""

INTERLEAVED_HOOKS = (
    "A forward hook can write to an object outside the model, and synced BatchNorm, dp.all_gather "
    "or dp.all_sum makes the replicas wait for each other in the middle of forward. If the loss "
    "reads that object, move it into the model."
)

_BACKWARD: Place = (-2,)


class Contribution(NamedTuple):
    """One replica's input to a collective. Only the `part` travels to other processes."""

    part: Any
    local: Any = None


class Collective(NamedTuple):
    name: str
    number: int
    """Its position in the order of completion, which is the same in every process."""
    replicas: Collection[int]
    """Those of this process that took part."""
    size: int
    """How many took part in all processes."""


Combine = Callable[[Collective, dict[int, Contribution], list[Any]], T]
"""Makes a collective's result, from this process's inputs and from the parts of all processes."""


class Schedule:
    """One round's collectives. A replica's nth call of a place joins the others' nth call."""

    def __init__(self, precedence: Precedence) -> None:
        self._precedence = precedence
        self._calls: dict[int, Counter[Place]] = defaultdict(Counter)
        self._attended: dict[int, list[tuple[Key, int]]] = defaultdict(list)
        self._first_numbers: dict[Key, int] = {}
        self._completed = 0
        self._handles: dict[int, dict[int, Tensor]] = defaultdict(dict)
        self.names: dict[Place, str] = {}
        """Of the places that are in use, in any process."""
        self.followers: dict[Place, Combine[object]] = {}
        """What to do about a collective in which only other processes take part."""
        self.misordered: str | None = None
        """A collective that completed before one of its replicas could come."""

    def exchange(
        self, here: Member, place: Place, name: str, own: Contribution, combine: Combine[T]
    ) -> T:
        """Wait for the other replicas. All that come get the result of one `combine`."""
        self.names[place], key = name, (place, self._calls[here.replica][place])
        self._calls[here.replica][place] += 1
        if key in self._first_numbers:
            self._learn_order(here.replica, key)
            self.misordered = name
        complete = partial(self._complete, key, name, combine)
        number, result = here.rendezvous.exchange(here.replica, key, own, complete)
        self._attended[here.replica].append((key, number))
        return result

    def exchange_in_backward(
        self, forward: Collective, own: Contribution, combine: Combine[T], keep_handle: bool = False
    ) -> tuple[int, T]:
        """For the backward of a collective. Return the calling replica, and the result."""

        def checked(backward: Collective, shards: dict[int, Contribution], parts: list[Any]) -> T:
            if backward.size < forward.size:
                absent = min(set(forward.replicas) - shards.keys(), default="of another process")
                raise UsageError(
                    f"Replica {absent} took part in {forward.name}, but its backward doesn't pass "
                    "through it. Use the same grad mode on every replica, and use_reentrant=False "
                    "for activation checkpointing."
                )
            return combine(backward, shards, parts)

        if (here := current_member()) is None:
            raise UsageError(f"The backward of {forward.name} must run inside the Engine's step.")
        if not keep_handle:
            self._handles[here.replica].pop(forward.number, None)
        key = (_BACKWARD, -forward.number)
        complete = partial(self._complete, key, forward.name, checked)
        return here.replica, here.rendezvous.exchange(here.replica, key, own, complete)[1]

    def choose(self, keys: Collection[Key]) -> Key:
        return earliest(keys, self._precedence)

    def choose_with_others(self, waiting: Mapping[Key, Mapping[int, Contribution]]) -> Key | None:
        """As `choose`, in a pass that every process makes."""
        return self.choose(waiting) if waiting else None

    def listening(self) -> AbstractContextManager[None]:
        """Inside, this process learns of collectives that only others need."""
        return nullcontext()

    def add_handle(self, replica: int, collective: Collective, handle: Tensor) -> None:
        """Other replicas' losses depend on a replica through a collective.

        So its backward must pass there even if its own loss doesn't. It starts from the handle.
        """
        self._handles[replica][collective.number] = handle

    def handles(self, replica: int) -> list[Tensor]:
        """What this replica's backward must start from, besides its loss."""
        return list(self._handles[replica].values())

    def is_ambiguous(self, place: Place) -> bool:
        """Whether replicas called it different numbers of times, so calls may be mispaired."""
        return len({own[place] for own in self._calls.values()} - {0}) > 1

    def release(self) -> None:
        """Break the reference cycles: the handles' graphs and the followers refer to this."""
        self._handles.clear()
        self.followers.clear()

    def _complete(
        self, key: Key, name: str, combine: Combine[T], shards: dict[int, Contribution]
    ) -> tuple[int, T]:
        parts = self._with_others([own.part for own in shards.values()])
        number, self._completed = self._completed, self._completed + 1
        self._first_numbers.setdefault(key, number)
        return number, combine(Collective(name, number, list(shards), len(parts)), shards, parts)

    def _with_others(self, parts: list[Any]) -> list[Any]:
        return parts

    def _learn_order(self, replica: int, key: Key) -> None:
        missed = self._first_numbers[key]
        detour = [earlier for earlier, number in self._attended[replica] if number > missed]
        self._precedence.difference_update((key, earlier) for earlier in detour)
        self._precedence.update((earlier, key) for earlier in detour)


def earliest(keys: Collection[Key], precedence: Precedence) -> Key:
    """Replicas wait at different places after a branch. The earliest of those goes first."""
    return min(keys, key=lambda key: (any((k, key) in precedence for k in keys), key))
