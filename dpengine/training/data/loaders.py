"""What can be asked of a loader, which may be any iterable of batches."""

import copy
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
from dpengine.parallel.threads.generators import Generators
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


class Joined:
    """A loader that makes each of its batches from those of several others."""

    parts: list[Iterable[Any]]


class Capped(Wrapper):
    """A loader that ends each pass over another loader after a number of batches.

    Use it to shorten epochs or validation, or to divide an endless stream into epochs. Each pass
    iterates over `loader` anew, so a loader that does not shuffle gives the same batches each time.

    Args:
        loader: Any iterable of batches.
        batches: The largest number of batches in one pass.

    Raises:
        UsageError: If `loader` is empty or is not an iterable of batches, or if `batches` is not
            a whole number above zero.
    """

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
    """Marks a loader that already gives each process of a torchrun job its own data.

    Each process then uses every batch of its loader, and the Engine does not divide the batches
    among the processes again. The loaders may end at different times. A loader with a
    `DistributedSampler` does not need this mark.

    Args:
        loader: This process's loader, such as a stream that divides itself. It may be empty.

    Raises:
        UsageError: If `loader` is not an iterable of batches.
    """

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


def sources(loader: Any) -> list[Any]:
    """The innermost loaders that this loader reads, or the loader itself if it wraps none."""
    return [source for each in _inner(loader) for source in sources(each)] or [loader]


def distributed_sampler(loader: Any) -> Any:
    samplers = (sampler for source in sources(loader) for sampler in _with_samplers(source))
    return next((x for x in samplers if isinstance(x, DistributedSampler)), None)


def shards_of(loader: Any) -> int:
    """How many processes its sampler divides the data among."""
    return int(getattr(distributed_sampler(loader), "num_replicas", 1))


def shared_seed(world: World) -> int:
    """One seed for all processes. Each process draws, so that equal generators stay equal."""
    return world.exchange("drawing a seed", int(torch.randint(2**62, (), device="cpu")))[0]


def fingerprint(batches: Sequence[Any]) -> int | None:
    """A checksum of each tensor's first values. None for batches that not every process has."""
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
    if inner := _inner(loader):
        return not _is_own(loader) and all(map(runs_ahead, inner))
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
    for source in sources(loader):
        if getattr(source, "persistent_workers", False):
            iter(source)


def obstacle_to_resuming(loader: Any, has_state: bool, position: int) -> str | None:
    if _is_own(loader) and own_generators(loader.loader):
        return "each process's loader has a generator of its own, which is not saved."
    if _is_own(loader) and _stateful_parts(loader.loader):
        return "each process's loader has state of its own, which is not saved."
    if inner := _inner(loader):
        reasons = (obstacle_to_resuming(each, has_state, position) for each in inner)
        return next(filter(None, reasons), None)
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
    """The generators that the loader and its samplers were given to shuffle with."""
    if inner := _inner(loader):
        return [] if _is_own(loader) else [x for each in inner for x in own_generators(each)]
    given = (getattr(part, "generator", None) for part in _with_samplers(loader))
    return [generator for generator in given if isinstance(generator, Generator)]


def part_states(loader: Any) -> list[Any]:
    """The states of the stateful loaders that this loader joins."""
    if not (parts := _stateful_parts(loader)):
        return []
    with Generators([]).borrowed(), _shufflers_kept(loader):  # torchdata's may start, and draw
        return [copy.deepcopy(part.state_dict()) for part in parts]


def set_part_states(loader: Any, states: list[Any]) -> None:
    for part, state in zip(_stateful_parts(loader), states, strict=False):
        part.load_state_dict(copy.deepcopy(state))


@contextmanager
def own_generators_kept(loader: Any) -> Iterator[None]:
    """Put back its own generators, and the state of any loaders that it joins."""
    states = part_states(loader)
    with _shufflers_kept(loader):
        try:
            yield
        finally:
            set_part_states(loader, states)


@contextmanager
def _shufflers_kept(loader: Any) -> Iterator[None]:
    states = [(generator, generator.get_state()) for generator in own_generators(loader)]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


def _inner(loader: Any) -> list[Iterable[Any]]:
    if isinstance(loader, Wrapper):
        return [loader.loader]
    return loader.parts if isinstance(loader, Joined) else []


def _is_own(loader: Any) -> bool:
    return isinstance(loader, Wrapper) and loader.is_own


def _stateful_parts(loader: Any) -> list[Any]:
    if isinstance(loader, Wrapper):
        return [] if loader.is_own else _stateful_parts(loader.loader)
    return list(filter(is_stateful, sources(loader))) if isinstance(loader, Joined) else []


def _with_samplers(loader: Any) -> Iterable[Any]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = [getattr(owner, "sampler", None) for owner in (loader, batch_sampler)]
    return {id(part): part for part in (loader, batch_sampler, *samplers)}.values()
