"""How much each shard's loss counts towards a step."""

import math
from collections.abc import Sequence
from itertools import chain

import torch

from dpengine.parallel.device.transfer import read
from dpengine.parallel.world import World
from dpengine.training.losses.quantity import Quantity, Term, checked_count, require_same_terms


class Weighting:
    """Weighs the loss terms of one step, a round of shards at a time.

    After each round the accumulated gradient is that of the loss over all shards so far: a term
    is weighted by its share of the running count, and the earlier rounds' gradient shrinks to
    make room. So gradients keep their size, where raw sums would overflow half precision. There
    is one gradient, hence one factor to shrink it by, which is exact while all counts grow alike.
    """

    def __init__(self, rounds: int, device: torch.device, world: World) -> None:
        self._rounds = rounds
        self._device, self._world = device, world
        self.kinds: list[str] = []
        self._running: list[list[float]] = []  # each term's count, after each round

    def add_round(self, losses: Sequence[Quantity]) -> tuple[float, list[list[float]]]:
        """The factor for the gradient so far, and a weight for each term of each loss."""
        counts = iter(read([term.count for loss in losses for term in loss.terms], self._device))
        everyones = own = [
            [Term(term.kind, None, checked_count(next(counts))) for term in loss.terms]
            for loss in losses
        ]
        if self._world.sums_gradients:
            everyones = list(chain(*self._world.exchange("weighing losses", own)))
        if not everyones:
            self._rounds -= 1
            return 1.0, []
        self.kinds = self.kinds or [term.kind for term in everyones[0]]
        before = after = self._running[-1] if self._running else [0.0] * len(self.kinds)
        for terms in everyones:
            require_same_terms("loss", self.kinds, terms)
            after = [count + term.count for count, term in zip(after, terms, strict=True)]
        self._running.append(after)
        weights = [[self._weight(i, term.count) for i, term in enumerate(terms)] for terms in own]
        return (self._mass(before) / self._mass(after) if self._mass(before) else 1.0), weights

    @property
    def is_exact(self) -> bool:
        """Whether every term, once later rounds had shrunk it, ended with its right weight."""
        if len(self._running) < 2:
            return True
        final = self._running[-1]
        for done, counts in enumerate(self._running, start=1):
            shrunk_to = self._mass(counts) / self._mass(final) if self._mass(counts) else 1.0
            for kind, count, total in zip(self.kinds, counts, final, strict=True):
                if count:
                    wanted = 1 / self._sum_weight(counts, done) if kind == "Sum" else count / total
                    if not math.isclose(shrunk_to, wanted):
                        return False
        return True

    def _weight(self, term: int, count: float) -> float:
        running = self._running[-1]
        if self.kinds[term] == "Sum":
            return self._sum_weight(running, len(self._running))
        return count / running[term] if count else 0.0

    def _sum_weight(self, running: Sequence[float], done: int) -> float:
        # Beside means, a sum is shrunk with them, so it starts larger by the expected factor.
        return self._rounds / done if self._mass(running) else 1.0

    def _mass(self, counts: Sequence[float]) -> float:
        return sum(n for kind, n in zip(self.kinds, counts, strict=True) if kind != "Sum")
