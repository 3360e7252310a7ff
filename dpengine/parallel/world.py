"""The interface to the other processes of a job, and its implementation for a single process."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from dpengine.parallel.batch.split import Shard, split

T = TypeVar("T")


class RaisedOnAllRanks(Exception):  # noqa: N818
    """Raised inside `World.together` by one process, it is raised by all."""


class Owned(NamedTuple):
    """In a dealt loader, a batch that only one process has loaded. The others hold None."""

    process: int
    batch: Any


class World:
    """The processes that train together: this one alone, or a `DistributedWorld`.

    Every process must call the same methods in the same order, except for `meet`.
    """

    rank = 0
    size = 1

    def __init__(self, replicas: int) -> None:
        self.width = replicas
        """The replicas of all processes."""
        self.first_replica = 0
        """The number of this process's first replica, among those of all processes."""
        self.sums_gradients = False
        """Whether each step sums the gradients of several processes."""
        self.own_signal: int | None = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def signal(self) -> int | None:
        """A signal that any process has received. All processes learn of it at one exchange."""
        return self.own_signal

    def forget_signal(self) -> None:
        self.own_signal = None

    def receive_signal(self, number: int) -> None:
        self.own_signal = number

    def together(self) -> AbstractContextManager[None]:
        """An error inside also ends the others' wait for this process."""
        return nullcontext()

    def collective(self) -> AbstractContextManager[None]:
        """Around work that others wait for in a collective, where no news can reach them."""
        return nullcontext()

    def exchange(self, topic: str, value: T) -> list[T]:
        """Each process's value. Other processes' tensors arrive detached, on the CPU.

        The `topic` says what for. If it differs between processes, they are out of step.
        """
        return [value]

    def post(
        self, topic: str, value: T, on_arrival: Callable[[list[T]], object] | None = None
    ) -> Callable[[], list[T]]:
        """As `exchange`, but the value travels with the next one. Call the result to get them.

        `on_arrival` is called with them as soon as they come: in every process, or in none.
        """
        if on_arrival:
            on_arrival([value])
        return lambda: [value]

    def meet(self, value: T) -> list[T | None]:
        """As `exchange`, but the others need not expect it, so it costs nothing when it isn't made.

        A process that is at its next `exchange` counts as None here, and goes on waiting there.
        """
        return [value]

    def listening(self, overhear: Callable[[list[Any]], object]) -> AbstractContextManager[None]:
        """Inside, `overhear` gets the values of any `meet` that this process does not call."""
        return nullcontext()

    def any(self, topic: str, is_so: bool) -> bool:
        """Whether the flag is set in any process."""
        return is_so

    def from_main(self, make: Callable[[], T]) -> T:
        """Call `make` in the main process, and give every process its result."""
        return make()

    def after_main(self, name: str, action: Callable[[], object]) -> None:
        """The main process acts. The others wait for that, but need not call this at all."""
        action()

    def align(self, model: nn.Module) -> None:
        """Give this process the main one's weights and buffers."""

    def broadcast(self, tensors: Sequence[Tensor], source: int) -> None:
        pass

    def sum_flat(self, flat: Tensor) -> None:
        """Add the other processes' gradients to this buffer. Any one thread may call it."""

    def sum_gradients(self, weights: Sequence[Tensor]) -> None:
        """Add the other processes' `.grad`, which may be sparse or None, to each weight's."""

    def average(self, tensors: Sequence[Tensor]) -> None:
        pass

    def deal(self, loader: Iterable[Any], split: bool, training: bool = False) -> Iterable[Any]:
        """A loader of all processes' batches, as `Owned` ones where that saves loading them."""
        return loader

    def rounds(self, batches: Iterable[Any]) -> Iterator[list[Shard]]:
        """Group the batches into rounds, with at most one batch for each replica."""
        remaining = iter(batches)
        while shards := [Shard(batch, 1) for batch in islice(remaining, self.width)]:
            yield shards

    def split(self, batch: Any) -> list[Shard]:
        return split(batch, self.width)

    def own(self, shards: Sequence[Shard]) -> Sequence[Shard]:
        """The shards that this process runs."""
        return shards

    def loaded(self, batches: list[Any]) -> list[Any]:
        """Select the batches that this process has loaded, from those of a `deal` loader."""
        return batches

    def require_same(self, batches: Sequence[Any]) -> None:
        """Warn if the processes have loaded different batches."""
