"""A thread's current device and current streams."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch


def current_device(*devices: torch.device) -> AbstractContextManager[Any]:
    """Make the first accelerator among `devices` this thread's current device.

    Much of torch, and any code that says just "cuda", opens the current GPU. That is GPU 0 unless
    it is set, whether or not the user listed it.
    """
    for device in devices:
        if device.type != "cpu" and hasattr(module := getattr(torch, device.type), "device"):
            context: AbstractContextManager[Any] = module.device(device.index)
            return context
    return nullcontext()


class Streams:
    """The creating thread's current streams on `devices`, where those are not the default ones."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._streams = [each for device in set(devices) for each in _side_streams(device)]

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module, stream in self._streams:
                stack.enter_context(module.stream(stream))
            yield


def _side_streams(device: torch.device) -> Iterator[tuple[Any, Any]]:
    module = getattr(torch, device.type)
    if device.type != "cpu" and hasattr(module, "current_stream"):
        stream = module.current_stream(device)
        if not hasattr(module, "default_stream") or stream != module.default_stream(device):
            yield module, stream
