"""The schedule of collectives that span several processes."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from dpengine.parallel.collectives.schedule import (
    Contribution,
    Key,
    Place,
    Precedence,
    Schedule,
    earliest,
)
from dpengine.parallel.world import World


class _News(NamedTuple):
    """One process's message: its waiting replicas' inputs, and what it knows of the order."""

    parts: dict[Key, list[Any]]
    names: dict[Place, str]
    precedence: Precedence


class ScheduleAcross(Schedule):
    """A collective completes once no replica of any process can go on, as within one."""

    def __init__(self, precedence: Precedence, world: World) -> None:
        super().__init__(precedence)
        self._world = world
        self._before: list[Any] = []
        self._after: list[Any] = []
        """What earlier and later processes bring to the present collective."""

    def choose_with_others(self, waiting: Mapping[Key, Mapping[int, Contribution]]) -> Key | None:
        """Choose the next collective. Return None once no replica of any process is waiting."""
        parts = {key: [x.part for _, x in sorted(each.items())] for key, each in waiting.items()}
        names = {place: self.names[place] for place, _ in waiting if place in self.names}
        while True:
            key = self._agree(self._world.meet(_News(parts, names, self._precedence)))
            if key is None or key in waiting:
                return key

    def listening(self) -> AbstractContextManager[None]:
        return self._world.listening(self._agree)

    def _agree(self, everyones: Sequence[_News | None]) -> Key | None:
        """Choose the next collective. If no replica here waits for it, only follow it."""
        rank, news = self._world.rank, [x or _News({}, {}, set()) for x in everyones]
        self._before = self._after = []
        if not (keys := {key for theirs in news for key in theirs.parts}):
            return None
        key = earliest(keys, {pair for theirs in news for pair in theirs.precedence})
        parts = [theirs.parts.get(key, []) for theirs in news]
        self._before = [part for each in parts[:rank] for part in each]
        self._after = [part for each in parts[rank + 1 :] for part in each]
        if not parts[rank]:
            for theirs in news:
                self.names.update(theirs.names)
            follow = self.followers.get(key[0], lambda *_: None)
            self._complete(key, self.names.get(key[0], ""), follow, {})
        return key

    def _with_others(self, parts: list[Any]) -> list[Any]:
        return [*self._before, *parts, *self._after]
