"""TensorBoard's event file, written from tensorboardX's messages.

Its own writer queues them for a thread that dies on a full disk, after which logging blocks; and
what is still queued at a kill is lost. Here every event is handed to the system at once.
"""

import struct
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import masked_crc32c

from dpengine.log import warn


class EventFile:
    def __init__(self, folder: Path, first_step: int) -> None:
        # Files are read in the order of their names.
        self._path = folder / f"events.out.tfevents.{time.time():.6f}"
        self._first_step = first_step
        self._file: Any = None
        self._size, self._has_failed = 0, False

    def add_scalars(self, values: Mapping[str, float], step: int) -> None:
        event = Event(step=step)
        add = event.summary.value.add
        for tag, value in values.items():
            add(tag=tag, simple_value=value)
        self._write(event)

    def add(self, summary: Any, step: int) -> None:
        self._write(Event(step=step, summary=summary))

    def close(self) -> None:
        if self._file:
            with suppress(OSError):
                self._file.close()

    def _write(self, event: Any) -> None:
        events = [event]
        if not self._size:
            # The second hides what an interrupted run logged after its last checkpoint.
            start = Event(step=self._first_step, session_log=SessionLog(status=SessionLog.START))
            events[:0] = [Event(file_version="brain.Event:2"), start]
        data = b"".join(map(_record, events))
        try:
            self._file = self._file or self._path.open("ab", buffering=0)
            if self._has_failed:  # readers would stop at the part of a record that it left
                self._file.truncate(self._size)
            rest = data
            while rest:
                rest = rest[self._file.write(rest) :]
            self._size, self._has_failed = self._size + len(data), False
        except OSError as error:
            if not self._has_failed:
                warn(f"{self._path} can't be written ({error.strerror}). It will be tried again.")
            self._has_failed = True


def _record(event: Any) -> bytes:
    event.wall_time = time.time()
    data = event.SerializeToString()
    return _header(len(data)) + _checked(data)


@lru_cache(maxsize=64)
def _header(length: int) -> bytes:
    return _checked(struct.pack("<Q", length))


def _checked(data: bytes) -> bytes:
    return data + struct.pack("<I", masked_crc32c(data))
