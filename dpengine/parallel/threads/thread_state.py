"""The settings that torch keeps per thread, carried from a caller into a worker."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from dpengine import _torch_compat as compat
from dpengine.parallel.device.current import Streams


class ThreadState:
    """The creating thread's grad mode, autocast, hooks and modes, and its streams on `devices`."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._grad = torch.is_grad_enabled()
        self._inference = torch.is_inference_mode_enabled()
        self._autocast = {
            kind: torch.get_autocast_dtype(kind)
            for kind in {"cpu", *(device.type for device in devices)}
            if torch.is_autocast_enabled(kind)
        }
        self._multithreading = torch.autograd.is_multithreading_enabled()
        self._saved_tensor_hooks = compat.saved_tensor_hooks()
        self._modes = compat.current_modes()
        # Of every device, because a copy between two is ordered by the current stream of both.
        self._streams = Streams(devices)

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self._streams.applied())
            if self._inference:
                stack.enter_context(torch.inference_mode())
            stack.enter_context(torch.set_grad_enabled(self._grad))
            stack.enter_context(torch.autograd.set_multithreading_enabled(self._multithreading))
            for kind, dtype in self._autocast.items():
                # Threads would share the cache of cast weights, and clear it for each other.
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            if self._saved_tensor_hooks:
                hooks = torch.autograd.graph.saved_tensors_hooks(*self._saved_tensor_hooks)
                stack.enter_context(hooks)
            if any(self._modes):
                stack.enter_context(compat.pushed_modes(*self._modes))
            yield
