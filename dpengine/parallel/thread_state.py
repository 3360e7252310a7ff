"""The settings that torch keeps per thread, carried from a caller into a worker."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode


@contextmanager
def current_device(device: torch.device) -> Iterator[None]:
    """Make `device` this thread's current one, for code that says just "cuda"."""
    module = getattr(torch, device.type)
    if hasattr(module, "device"):
        with module.device(device.index):
            yield
    else:
        yield


class ThreadState:
    """The creating thread's grad mode, autocast, hooks, modes and stream, for one device."""

    def __init__(self, device: torch.device) -> None:
        self._grad = torch.is_grad_enabled()
        self._inference = torch.is_inference_mode_enabled()
        self._autocast = {
            kind: torch.get_autocast_dtype(kind)
            for kind in {"cpu", device.type}
            if torch.is_autocast_enabled(kind)
        }
        self._autocast_cache = torch.is_autocast_cache_enabled()
        self._saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
        self._function_modes = _get_current_function_mode_stack()  # the default device is one
        self._module = getattr(torch, device.type)
        has_streams = device.type != "cpu" and hasattr(self._module, "current_stream")
        self._stream = self._module.current_stream(device) if has_streams else None

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._stream is not None:
                stack.enter_context(self._module.stream(self._stream))
            if self._inference:
                stack.enter_context(torch.inference_mode())
            stack.enter_context(torch.set_grad_enabled(self._grad))
            for kind, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=self._autocast_cache))
            if self._saved_tensor_hooks:
                hooks = torch.autograd.graph.saved_tensors_hooks(*self._saved_tensor_hooks)
                stack.enter_context(hooks)
            for mode in self._function_modes:
                _push_mode(mode)
                stack.callback(_pop_mode)
            yield
