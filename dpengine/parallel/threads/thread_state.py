"""The settings that torch keeps per thread, carried from a caller into a worker."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import overrides
from torch.utils import _python_dispatch as dispatch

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
        self._saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
        self._function_modes = overrides._get_current_function_mode_stack()  # the default device
        self._dispatch_modes = dispatch._get_current_dispatch_mode_stack()
        # Of every device, because a copy between two is ordered by the current stream of both.
        self._streams = Streams(devices)

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self._streams.applied())
            if self._inference:
                stack.enter_context(torch.inference_mode())
            stack.enter_context(torch.set_grad_enabled(self._grad))
            for kind, dtype in self._autocast.items():
                # Threads would share the cache of cast weights, and clear it for each other.
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            if self._saved_tensor_hooks:
                hooks = torch.autograd.graph.saved_tensors_hooks(*self._saved_tensor_hooks)
                stack.enter_context(hooks)
            for mode in self._function_modes:
                overrides._push_mode(mode)
                stack.callback(overrides._pop_mode)
            for mode in self._dispatch_modes:
                dispatch._push_mode(mode)
                stack.callback(dispatch._pop_mode, getattr(mode, "_dispatch_key", None))
            yield
