"""Loaders that list all processes' batches in one order, and load only this one's.

Any other loader is read whole by every process, which then runs its part.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, cycle, islice, tee
from typing import Any
from zlib import crc32

from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, get_worker_info
from tqdm import tqdm

from dpengine import _torch_compat as compat
from dpengine.errors import UsageError
from dpengine.parallel.threads.generators import Generators, derive_seed
from dpengine.parallel.world import Owned, World
from dpengine.training.data import loaders
from dpengine.training.data.loaders import Capped, Sharded, Wrapper
from dpengine.training.data.zipping import Zip

_CHUNK = 1024  # batches


def dealt(
    loader: Iterable[Any], world: World, owners: Sequence[int], split: bool, training: bool
) -> Iterable[Any]:
    """`owners` gives each replica's process."""
    deal = partial(dealt, world=world, owners=owners, split=split, training=training)
    if isinstance(loader, _Dealt | _DealtZip | _Interleaved):
        return loader
    if isinstance(loader, Capped):
        return Capped(deal(loader.loader), loader.batches)
    if isinstance(loader, tqdm):
        bar: Any = loader
        bar.iterable = deal(bar.iterable)
        bar.total = loaders.length_of(bar.iterable)
        return loader
    if _is_sharded(loader):
        if split:
            raise UsageError(
                "split=True cuts each batch over all processes' devices, so they need the same "
                "batches. Leave out split, or the sharding."
            )
        if loaders.shards_of(loader) not in (1, world.size):
            raise UsageError(
                f"The DistributedSampler makes {loaders.shards_of(loader)} parts for {world.size} "
                "processes. Leave it out: the Engine gives each device its batches."
            )
        return _Interleaved(loader if training else _without_padding(loader), world, owners)
    if isinstance(loader, Zip) and not split:
        return _DealtZip(loader, world, owners, training)
    return _Dealt(loader, world, owners, training) if _is_indexed(loader) and not split else loader


def _is_sharded(loader: Any) -> bool:
    if isinstance(loader, Capped):
        return _is_sharded(loader.loader)
    if not isinstance(loader, Zip):
        return isinstance(loader, Sharded) or loaders.shards_of(loader) > 1
    if len(answers := set(map(_is_sharded, loader.parts))) > 1:
        raise UsageError(
            "Some of Zip's loaders give each process its own data, and some don't. Shard all of "
            "them or none. To let each process read the others whole, pass dp.Sharded(dp.Zip(...))."
        )
    return answers.pop()


def _is_indexed(loader: Any) -> bool:
    """A subclass that has begun to iterate by itself would take no notice of other indices."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    return not any(
        isinstance(x, Iterator)
        for name, x in vars(loader).items()
        if name != compat.LOADER_ITERATOR
    )


class _Dealt(Wrapper):
    """A DataLoader whose batches go to the replicas in turn."""

    def __init__(self, loader: Any, world: World, owners: Sequence[int], training: bool) -> None:
        self._world, self._owners, self._training = world, owners, training
        self.loader, self._indices = _with_other_indices(loader)
        self._dataset = loader.dataset
        start = partial(_start_worker, world.rank, loader.worker_init_fn)
        vars(self.loader).update(worker_init_fn=start, in_order=True)

    def __len__(self) -> int:
        return len(self._indices.original)

    def __iter__(self) -> Iterator[Any]:
        return self._pass_from(0)

    def _pass_from(self, position: int) -> Iterator[Owned]:
        """`position` is that of its first batch in the epoch, which decides whose turn it is."""
        rank, host = self._world.rank, Generators([])
        owners = islice(cycle(self._owners), position % len(self._owners), None)
        order = _undisturbed(self._indices.original) if self._training else self._listed()
        everyones, ahead = tee(zip(owners, order, strict=False))
        self._indices.chosen = (indices for owner, indices in ahead if owner == rank)
        batches: Any = iter(self.loader)
        for number, (owner, indices) in enumerate(everyones):
            if not number and not position:  # a later pass may be read ahead, amid a step
                self._require_same(indices if self._training else order)
            batch = None
            if owner == rank:
                with host.borrowed():  # or every process would augment its samples alike
                    host.seed(derive_seed([compat.base_seed(batches), number]))
                    batch = next(batches)
            yield Owned(owner, batch)
        next(batches, None)  # ends its workers

    def _listed(self) -> list[Any]:
        """Only training gives all processes the same random state to shuffle with."""
        host, seed = Generators([]), loaders.shared_seed(self._world)
        with host.borrowed():
            host.seed(seed)
            return list(self._indices.original)

    def _require_same(self, indices: Any) -> None:
        traits = (indices, loaders.length_of(self), list(_subsets(self._dataset)))
        if len(set(self._world.exchange("starting a pass", crc32(repr(traits).encode())))) > 1:
            raise UsageError(
                "The processes' loaders differ in length, order or samples. If each has its own "
                "data, pass dp.Sharded(loader). Otherwise build them alike: call "
                "torch.manual_seed before any random_split."
            )


@dataclass
class _Place:
    position: int = 0


class _DealtPart(_Dealt):
    """In a `Zip`, it gives None in place of other processes' batches."""

    place: _Place

    def __iter__(self) -> Iterator[Any]:
        return (owned.batch for owned in self._pass_from(self.place.position))


class _DealtZip(Wrapper):
    """A `Zip` whose batches go to the replicas in turn, however its parts' passes fall."""

    def __init__(self, loader: Zip, world: World, owners: Sequence[int], training: bool) -> None:
        self._world, self._owners, self._training = world, owners, training
        self._place = _Place()
        self.loader = self._with_dealt_parts(loader)

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Owned]:
        self._place.position = 0
        for owner, batch in zip(cycle(self._owners), self.loader):
            if not self._place.position and self._training:  # the parts that all processes read
                self._world.require_same(self._undealt(self.loader, batch))
            self._place.position += 1
            yield Owned(owner, batch if owner == self._world.rank else None)

    def _with_dealt_parts(self, loader: Iterable[Any]) -> Iterable[Any]:
        if isinstance(loader, Capped):
            return Capped(self._with_dealt_parts(loader.loader), loader.batches)
        if isinstance(loader, Zip):
            twin = copy.copy(loader)
            twin.parts = list(map(self._with_dealt_parts, loader.parts))
            return twin
        if not _is_indexed(loader) or loaders.is_stateful(loader):  # its state is that of all
            return loader
        part = _DealtPart(loader, self._world, self._owners, self._training)
        part.place = self._place
        return part

    def _undealt(self, loader: Any, batch: Any) -> list[Any]:
        if isinstance(loader, Capped):
            return self._undealt(loader.loader, batch)
        if isinstance(loader, Zip):
            items = batch.values() if isinstance(batch, dict) else batch
            return list(map(self._undealt, loader.parts, items))
        return [] if isinstance(loader, _DealtPart) else [batch]


class _Interleaved(Wrapper):
    """Each process's own loader, a round's batches at a time. They may end at different times."""

    is_own = True

    def __init__(self, loader: Iterable[Any], world: World, owners: Sequence[int]) -> None:
        self.loader, self._world, self._replicas = loader, world, owners.count(world.rank)
        self._lengths = world.exchange("measuring loaders", loaders.length_of(loader))

    def __len__(self) -> int:
        if None in self._lengths:
            raise TypeError("A process's loader has no length.")
        return sum(length or 0 for length in self._lengths)

    def __iter__(self) -> Iterator[Owned]:
        rank, host = self._world.rank, Generators([])
        seed = derive_seed([loaders.shared_seed(self._world), rank])
        with host.borrowed():  # a stream for each process, or all would augment alike
            host.seed(seed)
            batches, own_stream = iter(self.loader), host.capture()
        while True:
            with host.borrowed():
                host.restore(own_stream)
                own, own_stream = list(islice(batches, self._replicas)), host.capture()
            counts = self._world.exchange("reading its loader", len(own))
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
    vars(twin).update({name: indices, compat.LOADER_ITERATOR: None})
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


def _undisturbed(sampler: Iterable[Any]) -> Iterator[Any]:
    """It begins with the draws that one process would make, and goes on from those alone.

    Processes ask for the later ones at different moments, amid other draws.
    """
    host, indices = Generators([]), iter(sampler)
    chunk, stream = list(islice(indices, _CHUNK)), host.capture()
    while chunk:
        yield from chunk
        with host.borrowed():
            host.restore(stream)
            chunk, stream = list(islice(indices, _CHUNK)), host.capture()


def _subsets(dataset: Any) -> Iterator[list[int]]:
    if isinstance(dataset, Subset):
        yield list(map(int, dataset.indices))
        yield from _subsets(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        yield from chain.from_iterable(map(_subsets, dataset.datasets))


def _start_worker(rank: int, own_start: Callable[[int], None] | None, worker: int) -> None:
    info = get_worker_info()
    assert info is not None
    Generators([]).seed(derive_seed([info.seed, rank]))
    if own_start:
        own_start(worker)
