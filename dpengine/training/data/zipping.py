"""`Zip`: several loaders as one."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice
from typing import Any

import torch

from dpengine.errors import UsageError
from dpengine.parallel.batch.markers import ZippedDict, ZippedTuple
from dpengine.parallel.threads.generators import Generators, derive_seed
from dpengine.training.data import loaders

_END = object()  # follows a part's first pass
_MOST_PASSES = 2**16  # that an epoch of unknown length numbers apart from the next epoch's


class Zip(loaders.Joined):
    """Joins several loaders into one, whose batches hold one batch from each loader.

    An epoch lasts as long as the longest loader. A shorter loader starts again, with a new shuffle
    and a new number for its sampler's `set_epoch`.

    The parts of a batch may differ in size, so give each term of the loss its own count with
    `dp.Mean`.

    Args:
        *loaders: The loaders, by position. Each batch is then a tuple.
        shortest: Whether the epoch ends as soon as one loader ends.
        **named: The loaders, by name. Each batch is then a dict with these keys.

    Raises:
        UsageError: If loaders are given both by position and by name, or if one is empty or is an
            iterator that can be read only once.

    Example:
        ```python
        import torch

        import dpengine as dp

        labelled = [(torch.randn(4, 8), torch.randint(3, (4,))) for _ in range(2)]
        unlabelled = [torch.randn(16, 8) for _ in range(6)]
        loader = dp.Zip(labelled=labelled, unlabelled=unlabelled)
        assert len(loader) == 6
        assert next(iter(loader))["unlabelled"].shape == (16, 8)
        ```
    """

    def __init__(
        self, *loaders: Iterable[Any], shortest: bool = False, **named: Iterable[Any]
    ) -> None:
        if bool(loaders) == bool(named):
            raise UsageError(
                "Zip takes its loaders all by position, for tuples, or all by name, for dicts: "
                "dp.Zip(labelled, unlabelled)."
            )
        if not isinstance(shortest, bool):
            raise UsageError("shortest must be True or False. Give a loader another name.")
        self.parts = [*loaders, *named.values()]
        self._names, self._shortest, self._epoch = list(named), shortest, 0
        for index, part in enumerate(self.parts):
            _require_repeatable(part, self._name(index))

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return (min if self._shortest else max)(map(len, self.parts))  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        # The only draw from the global generators. A resume can then repeat a restart in mid-epoch,
        # whatever else had drawn by then.
        seed = int(torch.randint(2**62, (), device="cpu"))
        return self._zipped([self._cycle(index, seed) for index in range(len(self.parts))])

    def _zipped(self, cycles: list[Iterator[Any]]) -> Iterator[Any]:
        unfinished = cycles
        while True:
            taken = {cycle: next(cycle) for cycle in unfinished}
            unfinished = [cycle for cycle in unfinished if taken[cycle] is not _END]
            if not unfinished or (self._shortest and unfinished != cycles):
                return
            row = [taken[cycle] if cycle in unfinished else next(cycle) for cycle in cycles]
            yield (
                ZippedDict(zip(self._names, row, strict=True)) if self._names else ZippedTuple(row)
            )

    def _cycle(self, index: int, seed: int) -> Iterator[Any]:
        """A part's batches for one pass, then `_END`, and then its batches without end."""
        part, passes = self.parts[index], self._passes(index, seed)
        endless = chain.from_iterable(passes)
        # A stateful part may begin the epoch in the middle of a pass.
        length = loaders.length_of(part) if _has_state(part) else None
        yield from islice(endless, length) if length else next(passes)
        yield _END
        yield from endless

    def _passes(self, index: int, seed: int) -> Iterator[Iterator[Any]]:
        part, first_number = self.parts[index], self._epoch * self._passes_an_epoch(index)
        for number in count():
            loaders.set_epoch(part, first_number + number)
            batches = _with_own_randomness(part, derive_seed([seed, index, number]))
            if first := list(islice(batches, 1)):
                yield chain(first, batches)
            elif number or not _has_state(part):
                raise UsageError(
                    f"{self._name(index)} gave no batches in pass {number + 1} of this epoch. "
                    "Check that its data set has samples, and that it can be read more than once."
                )

    def _passes_an_epoch(self, index: int) -> int:
        part = self.parts[index]
        total, own = loaders.length_of(self), loaders.length_of(part)
        return math.ceil(total / own) + _has_state(part) if total and own else _MOST_PASSES

    def _name(self, index: int) -> str:
        return f"Zip's loader {self._names[index] if self._names else index!r}"


def _require_repeatable(part: Iterable[Any], name: str) -> None:
    loaders.require_loader(part, name)
    if any(map(loaders.is_one_shot, loaders.sources(part))):
        raise UsageError(
            f"{name} is an iterator, which can be read only once. Pass the DataLoader or the list "
            "itself, without iter() or cycle(): Zip starts the shorter ones again."
        )


def _has_state(part: Iterable[Any]) -> bool:
    return any(map(loaders.is_stateful, loaders.sources(part)))


def _with_own_randomness(loader: Iterable[Any], seed: int) -> Iterator[Any]:
    """One pass, whose draws from the global generators come from a stream of their own."""
    host = Generators([])
    with host.borrowed():
        host.seed(seed)
        batches, stream = iter(loader), host.capture()
    while True:
        with host.borrowed():
            host.restore(stream)
            taken, stream = list(islice(batches, 1)), host.capture()
        if not taken:
            return
        yield taken.pop()
