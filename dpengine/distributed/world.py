"""The `World` of several processes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from torch import Tensor, nn
from torch import distributed as dist

from dpengine.distributed.collectives import Collectives
from dpengine.distributed.dealing import dealt
from dpengine.distributed.messages import Messenger
from dpengine.errors import UsageError
from dpengine.log import warn
from dpengine.parallel.batch.split import Shard
from dpengine.parallel.replica.lazy import has_lazy_layers
from dpengine.parallel.world import Owned, World
from dpengine.training.data.loaders import fingerprint

T = TypeVar("T")


class DistributedWorld(World):
    """Replicas are numbered through the processes: `widths` says how many each has."""

    def __init__(self, messenger: Messenger, widths: Sequence[int], has_nccl: bool) -> None:
        self._messenger, self._collectives = messenger, Collectives(messenger, has_nccl)
        super().__init__(sum(widths))
        self.rank, self.size, self.widths = messenger.rank, messenger.size, widths
        self.first_replica, self.sums_gradients = sum(widths[: self.rank]), True
        self.owners = [process for process, width in enumerate(widths) for _ in range(width)]
        self._dealt: dict[bool, tuple[object, Iterable[Any]]] = {}

    @property
    def signal(self) -> int | None:
        return self._messenger.signal

    def forget_signal(self) -> None:
        self.own_signal = self._messenger.own_signal = self._messenger.signal = None

    def receive_signal(self, number: int) -> None:
        self.own_signal = self._messenger.own_signal = number

    def together(self) -> AbstractContextManager[None]:
        return self._messenger.together()

    def collective(self) -> AbstractContextManager[None]:
        return self._messenger.explaining_loss()

    def exchange(self, topic: str, value: T) -> list[T]:
        return self._messenger.exchange(topic, value)

    def post(
        self, topic: str, value: T, on_arrival: Callable[[list[T]], object] | None = None
    ) -> Callable[[], list[T]]:
        return self._messenger.post(topic, value, on_arrival)

    def meet(self, value: T) -> list[T | None]:
        return self._messenger.meet(value)

    def listening(self, overhear: Callable[[list[Any]], object]) -> AbstractContextManager[None]:
        return self._messenger.listening(overhear)

    def any(self, topic: str, is_so: bool) -> bool:
        return any(self.exchange(topic, is_so))

    def from_main(self, make: Callable[[], T]) -> T:
        with self.together():
            box: list[Any] = [make() if self.is_main else None]
        self.exchange("waiting for process 0", None)
        with self._messenger.explaining_loss():
            dist.broadcast_object_list(box, 0, self._messenger.group)
        value: T = box[0]
        return value

    def after_main(self, name: str, action: Callable[[], object]) -> None:
        self._messenger.after_main(name, action)

    def align(self, model: nn.Module) -> None:
        if has_lazy_layers(model):
            raise UsageError(
                "Across processes, lazy layers need their weights first. Call the model once on "
                "a batch that reaches them all."
            )
        own = [(name, tuple(x.shape), x.dtype) for name, x in model.named_parameters()]
        for rank, other in enumerate(everyone := self.exchange("comparing models", own)):
            if other != everyone[0]:
                name = min(set(other) ^ set(everyone[0]), default=("their order",))[0]
                name = name.removeprefix("model.")
                raise UsageError(
                    f"The models of processes 0 and {rank} differ, in {name}. Build them alike."
                )
        self.broadcast([*model.parameters(), *model.buffers()], 0)

    def broadcast(self, tensors: Sequence[Tensor], source: int) -> None:
        self._collectives.broadcast([tensor.data for tensor in tensors], source)

    def sum_flat(self, flat: Tensor) -> None:
        if self.sums_gradients:
            self._collectives.sum_flat(flat)

    def sum_gradients(self, weights: Sequence[Tensor]) -> None:
        if self.sums_gradients:
            self._collectives.sum_gradients(weights)

    def average(self, tensors: Sequence[Tensor]) -> None:
        self._collectives.average([tensor.data for tensor in tensors])

    def deal(self, loader: Iterable[Any], split: bool, training: bool = False) -> Iterable[Any]:
        # The same as last time, so that a run keeps its place, and a loader its workers.
        if training in self._dealt and self._dealt[training][0] is loader:
            return self._dealt[training][1]
        if (result := dealt(loader, self, self.owners, split, training)) is not loader:
            self._dealt[training] = loader, result
        return result

    def rounds(self, batches: Iterable[Any]) -> Iterator[list[Shard]]:
        shards: list[Shard] = []
        for item in batches:
            process, batch = item if isinstance(item, Owned) else (self.owners[len(shards)], item)
            if sum(shard.process == process for shard in shards) == self.widths[process]:
                yield shards
                shards = []
            shards.append(Shard(batch, 1, process=process))
            if len(shards) == self.width:
                yield shards
                shards = []
        if shards:
            yield shards

    def split(self, batch: Any) -> list[Shard]:
        placed = zip(super().split(batch), self.owners, strict=False)
        return [shard._replace(process=process) for shard, process in placed]

    def own(self, shards: Sequence[Shard]) -> Sequence[Shard]:
        return [shard for shard in shards if shard.process == self.rank]

    def loaded(self, batches: list[Any]) -> list[Any]:
        owned = [x if isinstance(x, Owned) else Owned(self.rank, x) for x in batches]
        return [batch for process, batch in owned if process == self.rank]

    def require_same(self, batches: Sequence[Any]) -> None:
        if len(set(self.exchange("comparing batches", fingerprint(batches)))) > 1:
            warn(
                "The processes' loaders give different batches, and each process keeps only its "
                "part of those. If each has its own data, pass dp.Sharded(loader). Otherwise "
                "build the data alike, from one seed."
            )
