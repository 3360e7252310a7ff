"""What can be asked of a loader, which may be any iterable of batches."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Generator, Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from dpengine.errors import UsageError, require_positive
from dpengine.parallel.batch.containers import leaves
from dpengine.parallel.replica.hazards import generators_in
from dpengine.parallel.world import Owned, World

# Each makes all its draws from the global generator before its first index.
_PLAIN_SAMPLERS = {BatchSampler, DistributedSampler, RandomSampler, SequentialSampler}
_PLAIN_SAMPLERS |= {SubsetRandomSampler, WeightedRandomSampler}


class Wrapper:
    """A loader that passes on another's batches."""

    loader: Iterable[Any]
    is_own = False
    """Whether `loader` is this process's alone, so that reading it waits for the others."""

    def set_epoch(self, epoch: int) -> None:
        set_epoch(self.loader, epoch)


class Capped(Wrapper):
    """A loader whose every pass ends after at most `batches` batches."""

    def __init__(self, loader: Iterable[Any], batches: int) -> None:
        require_loader(loader, "loader")
        require_positive("batches", batches)
        self.loader = loader
        self.batches = batches

    def __iter__(self) -> Iterator[Any]:
        return islice(self.loader, self.batches)

    def __len__(self) -> int:
        """For a loader without a length, the most that a pass can have."""
        length = length_of(self.loader)
        return self.batches if length is None else min(length, self.batches)


class Sharded(Wrapper):
    """Marks a loader that gives each process its own data, so that none of it is left to others."""

    def __init__(self, loader: Iterable[Any]) -> None:
        if not isinstance(loader, Sized) or length_of(loader) != 0:  # one shard may be empty
            require_loader(loader, "loader")
        self.loader = loader

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]


def require_loader(loader: Any, name: str) -> None:
    if isinstance(loader, Dataset) and not isinstance(loader, IterableDataset):
        raise UsageError(
            f"{name} is a Dataset, which gives samples and not batches. Wrap it: "
            "torch.utils.data.DataLoader(dataset, batch_size=...)."
        )
    if isinstance(loader, Tensor | Mapping | str) or not isinstance(loader, Iterable):
        raise UsageError(
            f"{name} must be an iterable of batches, such as a DataLoader or a list, not a "
            f"{type(loader).__name__}. For a single batch, pass [batch]."
        )
    if length_of(loader) == 0 and not isinstance(loader, Sharded):
        raise UsageError(
            f"{name} is empty. Check that its data set found samples, and that drop_last isn't "
            "discarding its only batch."
        )


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def is_one_shot(loader: Any) -> bool:
    return isinstance(loader, Iterator)


def distributed_sampler(loader: Any) -> Any:
    if isinstance(loader, Wrapper):
        return distributed_sampler(loader.loader)
    return next((x for x in _with_samplers(loader) if isinstance(x, DistributedSampler)), None)


def shards_of(loader: Any) -> int:
    """How many processes its sampler divides the data among."""
    return int(getattr(distributed_sampler(loader), "num_replicas", 1))


def shared_seed(world: World) -> int:
    """Every process draws, so that generators which were alike stay so."""
    return world.exchange("drawing a seed", int(torch.randint(2**62, (), device="cpu")))[0]


def fingerprint(batches: Sequence[Any]) -> int | None:
    """Of the first few values of each tensor. None for batches that not every process has."""
    if any(isinstance(batch, Owned) for batch in batches):
        return None
    dense = [x for x in leaves(batches) if isinstance(x, Tensor) and x.layout == torch.strided]
    return zlib.crc32(repr([x.flatten()[:64].tolist() for x in dense]).encode())


def set_epoch(loader: Any, epoch: int) -> None:
    for part in _with_samplers(loader):
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)


def is_stateful(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def runs_ahead(loader: Any) -> bool:
    """Whether it loads batches early by itself, so that asking for them early changes nothing."""
    if isinstance(loader, Wrapper):
        return not loader.is_own and runs_ahead(loader.loader)
    return bool(getattr(loader, "num_workers", 0)) and not is_stateful(loader)


def can_skip_loading(loader: Any) -> bool:
    """Whether its later batches are the same if the earlier ones were never loaded.

    Loading may draw from the global generators, because a checkpoint restores those. But it can't
    restore a worker's or a data set's own, and a custom sampler may draw between two batches.
    """
    if type(loader) is not DataLoader or loader.num_workers:
        return False
    samplers = {type(part) for part in _with_samplers(loader)} - {DataLoader, type(None)}
    is_plain = samplers <= _PLAIN_SAMPLERS and not isinstance(loader.dataset, IterableDataset)
    return is_plain and not generators_in((loader.dataset, loader.collate_fn), in_data_sets=True)


def start_persistent_workers(loader: Any) -> None:
    """Starting them draws a seed, which in an unbroken run only the first epoch does."""
    if isinstance(loader, Wrapper):
        start_persistent_workers(loader.loader)
    elif getattr(loader, "persistent_workers", False):
        iter(loader)


def obstacle_to_resuming(loader: Any, has_state: bool, position: int) -> str | None:
    if isinstance(loader, Wrapper):
        if loader.is_own and own_generators(loader.loader):
            return "each process's loader has a generator of its own, which is not saved."
        return obstacle_to_resuming(loader.loader, has_state, position)
    if is_one_shot(loader) and not has_state:
        return "the loader is an iterator, so it gives whatever comes next. Give it a state_dict."
    in_workers = has_state and position and getattr(loader, "num_workers", 0)
    if in_workers or getattr(loader, "persistent_workers", False):
        return (
            "the random state of the loader's workers can't be restored. That matters only if they "
            "augment at random; a plain DataLoader without persistent_workers resumes exactly."
        )
    return None


def own_generators(loader: Any) -> list[Generator]:
    """Those that the loader and its samplers were given, to shuffle with."""
    if isinstance(loader, Wrapper):
        return [] if loader.is_own else own_generators(loader.loader)
    given = (getattr(part, "generator", None) for part in _with_samplers(loader))
    return [generator for generator in given if isinstance(generator, Generator)]


@contextmanager
def own_generators_kept(loader: Any) -> Iterator[None]:
    states = [(generator, generator.get_state()) for generator in own_generators(loader)]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


def _with_samplers(loader: Any) -> Iterable[Any]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = [getattr(owner, "sampler", None) for owner in (loader, batch_sampler)]
    return {id(part): part for part in (loader, batch_sampler, *samplers)}.values()
