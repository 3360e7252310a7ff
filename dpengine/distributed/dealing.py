"""Loaders that list all processes' batches in one order, and load only this one's.

Any other loader is read whole by every process, which then runs its part.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, cycle, islice, tee
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from tqdm import tqdm

from dpengine.errors import UsageError
from dpengine.parallel.generators import Generators, derive_seed
from dpengine.parallel.team import Owned, Team
from dpengine.training import loaders
from dpengine.training.loaders import Capped, Sharded, Wrapper


def dealt(
    loader: Iterable[Any], team: Team, owners: Sequence[int], split: bool, training: bool
) -> Iterable[Any]:
    """`owners` gives each replica's process."""
    deal = partial(dealt, team=team, owners=owners, split=split, training=training)
    if isinstance(loader, _Dealt | _Interleaved):
        return loader
    if isinstance(loader, Capped):
        return Capped(deal(loader.loader), loader.batches)
    if isinstance(loader, tqdm):
        bar: Any = loader
        bar.iterable = deal(bar.iterable)
        bar.total = loaders.length_of(bar.iterable)
        return loader
    if isinstance(loader, Sharded) or loaders.shards_of(loader) > 1:
        if split:
            raise UsageError(
                "split=True cuts each batch over all processes' devices, so they need the same "
                "batches. Leave out split, or the sharding."
            )
        if loaders.shards_of(loader) not in (1, team.size):
            raise UsageError(
                f"The DistributedSampler makes {loaders.shards_of(loader)} shards for {team.size} "
                "processes. Leave it out: the Engine deals the batches."
            )
        return _Interleaved(loader if training else _without_padding(loader), team, owners)
    is_indexed = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
    return _Dealt(loader, team, owners, training) if is_indexed and not split else loader


class _Dealt(Wrapper):
    """A DataLoader whose batches go to the replicas in turn."""

    def __init__(self, loader: Any, team: Team, owners: Sequence[int], training: bool) -> None:
        self._team, self._owners, self._training = team, owners, training
        self._length = loaders.length_of(loader)
        self.loader, self._indices = _with_other_indices(loader)
        start = partial(_start_worker, team.rank, loader.worker_init_fn)
        vars(self.loader).update(worker_init_fn=start, in_order=True)

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("The loader's sampler has no length.")
        return self._length

    def __iter__(self) -> Iterator[Owned]:
        rank, sampler, host = self._team.rank, self._indices.original, Generators([])
        # Training gives all processes the same random state to shuffle with.
        order = _lazily(sampler) if self._training else self._team.from_main(lambda: list(sampler))
        everyones, ahead = tee(zip(cycle(self._owners), order))
        self._indices.chosen = (indices for owner, indices in ahead if owner == rank)
        batches: Any = iter(self.loader)
        for number, (owner, indices) in enumerate(everyones):
            if not number:
                self._require_same(repr(indices))
            batch = None
            if owner == rank:
                with host.borrowed():  # or every process would augment its samples alike
                    host.seed(derive_seed([getattr(batches, "_base_seed", 0), number]))
                    batch = next(batches)
            yield Owned(owner, batch)
        next(batches, None)  # ends its workers

    def _require_same(self, first: str) -> None:
        if len(set(self._team.exchange("starting a pass", (first, self._length)))) > 1:
            raise UsageError(
                "The processes' loaders differ in length or order. If each has its own data, pass "
                "dp.Sharded(loader). Otherwise build them alike."
            )


class _Interleaved(Wrapper):
    """Each process's own loader, a round's batches at a time. They may end at different times."""

    def __init__(self, loader: Iterable[Any], team: Team, owners: Sequence[int]) -> None:
        self.loader, self._team, self._replicas = loader, team, owners.count(team.rank)
        self._lengths = team.exchange("measuring loaders", loaders.length_of(loader))

    def __len__(self) -> int:
        if None in self._lengths:
            raise TypeError("A process's loader has no length.")
        return sum(length or 0 for length in self._lengths)

    def __iter__(self) -> Iterator[Owned]:
        rank, host = self._team.rank, Generators([])
        seed = derive_seed([loaders.random_seed(), rank])
        with host.borrowed():  # a stream for each process, or all would augment alike
            host.seed(seed)
            batches, own_stream = iter(self.loader), host.capture()
        while True:
            with host.borrowed():
                host.restore(own_stream)
                own, own_stream = list(islice(batches, self._replicas)), host.capture()
            counts = self._team.exchange("reading its loader", len(own))
            if not any(counts):
                return
            for process, count in enumerate(counts):
                for place in range(count):
                    yield Owned(process, own[place] if process == rank else None)


class _Indices:
    """Stands in for a loader's sampler."""

    def __init__(self, original: Any) -> None:
        self.original = original
        self.chosen: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.chosen)

    def __len__(self) -> int:
        return len(self.chosen)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name in ("set_epoch", "generator", "sampler"):
            return getattr(self.original, name)
        raise AttributeError(name)


def _with_other_indices(loader: Any) -> tuple[Any, _Indices]:
    """A copy keeps what a subclass, such as torch_geometric's, was set up with."""
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    twin, indices = copy.copy(loader), _Indices(getattr(loader, name))
    vars(twin).update({name: indices, "_iterator": None})
    return twin, indices


def _without_padding(loader: Any) -> Iterable[Any]:
    """DistributedSampler repeats samples to even its shards out, which scores would count twice."""
    if isinstance(loader, Sharded):
        return _without_padding(loader.loader)
    shard = loaders.distributed_sampler(loader) if isinstance(loader, DataLoader) else None
    if not shard or shard.rank + (len(shard) - 1) * shard.num_replicas < len(shard.dataset):
        return loader  # type: ignore[no-any-return]
    twin, indices = _with_other_indices(loader)
    order = list(indices.original)
    if loader.batch_sampler is None:
        order.pop()
    elif sum(map(len, order)) == len(shard):  # or drop_last has taken it
        order = [batch for batch in (*order[:-1], order[-1][:-1]) if batch]
    indices.chosen = order
    return twin  # type: ignore[no-any-return]


def _lazily(sampler: Iterable[Any]) -> Iterator[Any]:
    """So that it draws after the loader has, as it would in one process."""
    return chain.from_iterable([sampler])


def _start_worker(rank: int, own_start: Callable[[int], None] | None, worker: int) -> None:
    info = get_worker_info()
    assert info is not None
    Generators([]).seed(derive_seed([info.seed, rank]))
    if own_start:
        own_start(worker)
