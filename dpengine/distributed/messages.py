"""Small values that all processes exchange in step, and news of failures and signals.

Whatever a process waits for, it waits in an exchange, or straight after one. So one that fails can
always tell the others, by sending that news in place of its next value.
"""

import io
import pickle
import re
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from dpengine import _torch_compat as compat
from dpengine.errors import Abort, ProcessError, UsageError
from dpengine.parallel.world import RaisedOnAllRanks

T = TypeVar("T")

_SLOT_BYTES = 2048  # most messages fit, and so take one trip
_FAILED, _MEETING = "failed", "meeting"
_KNOWN_TO_ALL = "_dpengine_known_to_all"

# gloo raises a plain RuntimeError for everything, and NCCL one type, so only the text can tell.
_LOSS_OF_CONTACT = re.compile(
    r"connection (closed|reset|refused|timed out)|socket (unexpectedly )?closed|broken pipe"
    r"|no route to host|network is unreachable|timed out (waiting|connecting)|operation timed out"
    r"|(read|connect|wait|application|operation) timeout|ncclRemoteError|remote process exit",
    re.IGNORECASE,
)


class Messenger:
    def __init__(self, group: Any, timeout: timedelta) -> None:
        self.group, self._timeout = group, timeout
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._others = [rank for rank in range(self.size) if rank != self.rank]
        self._actions: Counter[str] = Counter()
        self._posted: list[tuple[str, Any, Callable[[list[Any]], object]]] = []
        self._overhear: Callable[[list[Any]], object] | None = None
        self.own_signal: int | None = None
        self.signal: int | None = None

    @cached_property
    def nccl_group(self) -> Any:
        """Apart from the default group, where a step's own collectives could come in between."""
        return dist.new_group(backend="nccl", timeout=self._timeout)

    def post(
        self, topic: str, value: T, on_arrival: Callable[[list[T]], object] | None
    ) -> Callable[[], list[T]]:
        received: list[T] = []

        def receive(values: list[T]) -> None:
            received.extend(values)
            if on_arrival:
                on_arrival(values)

        self._posted.append((topic, value, receive))

        def everyones() -> list[T]:
            if not received:
                self.exchange(topic, None)
            return received

        return everyones

    def exchange(self, topic: str, value: T) -> list[T]:
        posted, self._posted = self._posted, []
        topic = " and ".join([*(each for each, _, _ in posted), topic])
        while True:
            topics, values = self._send_or_fail(topic, [*(each for _, each, _ in posted), value])
            if _MEETING not in topics:
                break
            if self._overhear:
                self._overhear(_of_meeting(topics, values))
        if len(set(topics)) > 1:
            places = "; ".join(f"process {rank} at {at}" for rank, at in enumerate(topics))
            raise _known_to_all(
                UsageError(
                    f"The processes are out of sync: {places}. Each must make the same calls of "
                    "the Engine. If their loaders differ, pass dp.Sharded(loader)."
                )
            )
        for place, (_, _, receive) in enumerate(posted):
            receive([theirs[place] for theirs in values])
        return [theirs[-1] for theirs in values]

    def meet(self, value: T) -> list[T | None]:
        """Any process that is in an `exchange` instead will send its message again."""
        return _of_meeting(*self._send_or_fail(_MEETING, value))

    @contextmanager
    def listening(self, overhear: Callable[[list[Any]], object]) -> Iterator[None]:
        outer, self._overhear = self._overhear, overhear
        try:
            yield
        finally:
            self._overhear = outer

    def after_main(self, name: str, action: Callable[[], object]) -> None:
        """The main process acts, and any other that comes waits until it has."""
        self._actions[name] += 1
        store, key = compat.default_store(), f"{name} {self._actions[name]}"
        if self.rank:
            with self.explaining_loss():
                store.wait([key], self._timeout)
            if failure := store.get(key).decode():
                raise ProcessError(f"Process 0 failed with {failure}")
            return
        try:
            action()
        except Exception as error:
            store.set(key, repr(error))
            raise
        store.set(key, "")

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except (Abort, GeneratorExit):
            raise
        except BaseException as error:
            self._posted.clear()
            if _is_known_to_all(error):
                raise
            _known_to_all(error)
            if isinstance(error, RaisedOnAllRanks):
                raise _known_to_all(_failures(*self._send(_FAILED, error))[0]) from None
            what = "".join(traceback.format_exception_only(error)).strip()
            with suppress(ProcessError):
                self._send(_FAILED, ProcessError(f"Process {self.rank} failed with {what}"))
            raise

    @contextmanager
    def explaining_loss(self) -> Iterator[None]:
        """Around a collective. A lost process becomes a `ProcessError`; other errors stay."""
        try:
            # torch's own threads write the results, which they can't in inference mode.
            with torch.inference_mode(False), torch.no_grad():
                yield
        except Exception as error:
            if not _is_loss_of_contact(error):
                error.add_note(f"It happened in process {self.rank}, in a call between processes.")
                # The others wait in the collective and not in an exchange, so sending them the
                # news would only hold this error back until the timeout.
                _known_to_all(error)
                raise
            raise _known_to_all(
                ProcessError(
                    f"Process {self.rank} has lost touch with another, which has ended or been "
                    f"silent for {self._timeout.total_seconds():g} s. See that one's output, and "
                    "start the job again with resume=True. Every process must make the same calls "
                    "of fit, evaluate, predict and load."
                )
            ) from error

    def _send_or_fail(self, topic: str, value: Any) -> tuple[list[str], list[Any]]:
        topics, values = self._send(topic, value)
        if failures := _failures(topics, values):
            raise _known_to_all(failures[0])
        return topics, values

    def _send(self, topic: str, value: Any) -> tuple[list[str], list[Any]]:
        _Pickler(file := io.BytesIO()).dump(own := (topic, value, self.own_signal))
        data = file.getvalue()
        head = (len(data).to_bytes(8) + data[:_SLOT_BYTES]).ljust(8 + _SLOT_BYTES, b"\0")
        heads = self._swap(head, dict.fromkeys(others := self._others, len(head)))
        lengths = {rank: int.from_bytes(heads[rank][:8]) - _SLOT_BYTES for rank in others}
        tails = self._swap(data[_SLOT_BYTES:], {rank: n for rank, n in lengths.items() if n > 0})
        messages = [pickle.loads(heads[rank][8:] + tails.get(rank, b"")) for rank in others]
        messages.insert(self.rank, own)
        topics, values, signals = map(list, zip(*messages, strict=True))
        self.signal = self.signal or next(filter(None, signals), None)
        return topics, values

    def _swap(self, data: bytes, lengths: dict[int, int]) -> dict[int, bytearray]:
        """Send any `data` to all the others, and receive so many bytes from some of them.

        gloo's `all_gather` takes several times as long.
        """
        rooms = {rank: bytearray(length) for rank, length in lengths.items()}
        if rooms or data:
            with self.explaining_loss():
                works = [dist.irecv(_over(room), rank, self.group) for rank, room in rooms.items()]
                if data:
                    own = _over(bytearray(data))
                    works += [dist.isend(own, rank, self.group) for rank in self._others]
                for work in works:
                    assert work is not None
                    work.wait(self._timeout)
        return rooms


def _is_loss_of_contact(error: Exception) -> bool:
    is_from_store = isinstance(error, dist.DistNetworkError | dist.DistStoreError)
    return is_from_store or bool(_LOSS_OF_CONTACT.search(str(error)))


def _over(memory: bytearray) -> Tensor:
    return torch.frombuffer(memory, dtype=torch.uint8)


def _of_meeting(topics: list[str], values: list[Any]) -> list[Any]:
    return [x if topic == _MEETING else None for topic, x in zip(topics, values, strict=True)]


def _failures(topics: list[str], values: list[Any]) -> list[Exception]:
    """Real ones first."""
    failures = [value for topic, value in zip(topics, values, strict=True) if topic == _FAILED]
    return sorted(failures, key=lambda error: isinstance(error, RaisedOnAllRanks))


def _known_to_all(error: BaseException) -> BaseException:
    setattr(error, _KNOWN_TO_ALL, True)
    return error


def _is_known_to_all(error: BaseException) -> bool:
    earlier = error.__context__
    is_sequel = earlier and not isinstance(earlier, RaisedOnAllRanks) and _is_known_to_all(earlier)
    return hasattr(error, _KNOWN_TO_ALL) or bool(is_sequel)


class _Pickler(pickle.Pickler):
    """Sends just a tensor's values. torch's way names its GPU, and takes all of its storage."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        value = value.detach().cpu()
        if value.is_sparse:  # unpickled torch's way, it is kept until the next `torch.load`
            return _sparse, (*compat.uncoalesced_parts(value), tuple(value.shape))
        if value.layout != torch.strided or not value.numel():
            return value.clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        flat = value.flatten().clone(memory_format=torch.contiguous_format)
        return _tensor, (flat.view(torch.uint8).numpy().tobytes(), value.dtype, tuple(value.shape))


def _sparse(indices: Tensor, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    with torch.sparse.check_sparse_tensor_invariants():
        return torch.sparse_coo_tensor(indices, values, shape)


def _tensor(data: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=dtype).view(shape).clone()
