"""How much each shard's loss counts towards a step."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from dpengine.parallel.device.transfer import read, to_device
from dpengine.parallel.world import World
from dpengine.training.losses.quantity import (
    Number,
    Quantity,
    Term,
    checked_count,
    require_same_terms,
)

_Counts = list[float] | Tensor
"""Of one term in one round, for each shard. They are a tensor while they are still on a GPU."""


class Weighting:
    """Weighs the loss terms of one step, one round at a time.

    After each round, the accumulated gradient is that of the loss over all shards so far. A term
    is weighted by its share of the running count, and the earlier gradient shrinks to make room.
    So gradients keep their size, where raw sums would overflow half precision. One factor shrinks
    all terms, which is exact as long as their counts grow alike.

    Unless it must `wait_for_counts`, counts that are on a GPU stay there, and their weights are
    tensors. That assumes that none of them is zero, which `confirm` checks later.
    """

    def __init__(
        self, rounds: int, scale: float, device: torch.device, world: World, wait_for_counts: bool
    ) -> None:
        self._rounds, self._scale, self._device, self._world = rounds, scale, device, world
        self._may_stay_on_gpu = device.type == "cuda" and world.size == 1 and not wait_for_counts
        self.kinds: list[str] = []
        self._counts: list[list[_Counts]] = []  # by round and term
        self._totals: list[list[Any]] = []  # each term's running count, after each round

    def share_counts(self, losses: Sequence[Quantity]) -> None:
        """Take a round's counts. They travel with the processes' next message."""
        counts = [term.count for loss in losses for term in loss.terms]
        if not (self._may_stay_on_gpu and any(getattr(x, "is_cuda", False) for x in counts)):
            counts = read(counts, self._device)
        remaining = iter(counts)
        own = [[Term(term.kind, None, next(remaining)) for term in loss.terms] for loss in losses]
        is_shared = self._world.sums_gradients
        self._by_process = self._world.post("weighing losses", own) if is_shared else lambda: [own]

    def add_round(self) -> tuple[Number | None, Sequence[Sequence[Number]]]:
        """Return any factor for the gradient so far, and a weight for each term of each loss."""
        by_process = self._by_process()
        rank, everyones = self._world.rank * (len(by_process) > 1), list(chain(*by_process))
        if not everyones:
            self._rounds -= 1
            return None, []
        self.kinds = self.kinds or [term.kind for term in everyones[0]]
        for terms in everyones:
            require_same_terms("loss", self.kinds, terms)
        self._counts.append([self._joined(column) for column in zip(*everyones, strict=True)])
        self._add_totals(self._counts[-1])
        weights = zip(*map(self._weights, range(len(self.kinds))), strict=True)
        first = sum(map(len, by_process[:rank]))
        return self._shrink(), list(weights)[first : first + len(by_process[rank])]

    def unread(self) -> list[Tensor]:
        return [counts for each in self._counts for counts in each if isinstance(counts, Tensor)]

    def confirm(self, values: Sequence[Tensor], is_gradient_finite: bool) -> bool:
        """Given `unread()` on the host, return whether the weights were right."""
        if not values:
            return True
        arrived, has_zero, self._totals = iter(values), False, []
        for each in self._counts:
            on_gpu = [term for term, counts in enumerate(each) if isinstance(counts, Tensor)]
            for term in on_gpu:
                each[term] = list(map(checked_count, next(arrived).tolist()))
            self._add_totals(each)
            if not all(self._totals[-1][term] for term in on_gpu):  # a weight was 0 / 0
                return False
            has_zero |= not all(count for term in on_gpu for count in each[term])
        # A mean over nothing is NaN, and a weight of zero doesn't keep that out of the gradient.
        return is_gradient_finite or not has_zero

    @property
    def is_exact(self) -> bool:
        """Whether every term, once later rounds had shrunk it, ended with its right weight."""
        if len(self._totals) < 2:
            return True
        final = self._totals[-1]
        for done, totals in enumerate(self._totals, start=1):
            shrunk_to = (
                self._count_of_means(totals) / self._count_of_means(final)
                if self._count_of_means(totals)
                else 1.0
            )
            for kind, count, total in zip(self.kinds, totals, final, strict=True):
                if count:
                    wanted = 1 / self._sum_weight(totals, done) if kind == "Sum" else count / total
                    if not math.isclose(shrunk_to, wanted):
                        return False
        return True

    def _joined(self, terms: Sequence[Term]) -> _Counts:
        if not self._may_stay_on_gpu or not any(isinstance(x.count, Tensor) for x in terms):
            return [checked_count(term.count) for term in terms]
        counts = [
            to_device(count, self._device)
            if isinstance(count, Tensor)
            else torch.full((), count, dtype=torch.float64, device=self._device)
            for _, _, count in terms
        ]
        return torch.stack(counts)

    def _add_totals(self, counts: Sequence[_Counts]) -> None:
        totals = [x.sum(dtype=torch.float64) if isinstance(x, Tensor) else sum(x) for x in counts]
        if self._totals:
            totals = [before + now for before, now in zip(self._totals[-1], totals, strict=True)]
        self._totals.append(totals)

    def _weights(self, term: int) -> Sequence[Number]:
        counts, total = self._counts[-1][term], self._totals[-1][term]
        if self.kinds[term] == "Sum":
            weight = self._sum_weight(self._totals[-1], len(self._totals))
            return [weight * self._scale] * len(counts)
        if isinstance(counts, Tensor):
            shares = counts.double() / total
            return list(shares if self._scale == 1 else shares * self._scale)
        return [count / total * self._scale if count else 0.0 for count in counts]

    def _shrink(self) -> Number | None:
        if len(self._totals) < 2 or _is_zero(before := self._count_of_means(self._totals[-2])):
            return None
        factor = before / self._count_of_means(self._totals[-1])
        # After 0 / 0 the step is repeated, but a NaN would stay in the gaps of the flat buffers.
        return factor.nan_to_num() if isinstance(factor, Tensor) else factor

    def _sum_weight(self, totals: Sequence[Number], done: int) -> float:
        # Beside means, a sum is shrunk with them, so it starts larger by the expected factor.
        return 1.0 if _is_zero(self._count_of_means(totals)) else self._rounds / done

    def _count_of_means(self, totals: Sequence[Number]) -> Number:
        return sum(n for kind, n in zip(self.kinds, totals, strict=True) if kind != "Sum")


def _is_zero(count: Number) -> bool:
    return not isinstance(count, Tensor) and not count
