"""Chooses between the fused kernels and the plain ones."""

import os
import threading
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import TypeVar, cast

import torch
from torch import Tensor

from dpengine.errors import UsageError
from dpengine.parallel.device.memory import is_exhausted
from dpengine.parallel.fast_path import FastPath
from dpengine.sparse.kernels import self_check, tables
from dpengine.sparse.kernels.tables import Kernels, Table

SWITCH = "DPENGINE_FUSED_SPARSE"
"""0 forces the plain kernels. 1 forces the fused ones, whose failures are then errors."""
DTYPES = (torch.float16, torch.bfloat16, torch.float32)

_Result = TypeVar("_Result")


def kernels_for(device: torch.device, dtype: torch.dtype) -> Kernels:
    """The kernels for features of this dtype. The first call on a device checks the fused ones."""
    return _fused if is_fused(device, dtype) else tables


def is_fused(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `kernels_for` gives the fused kernels."""
    if dtype not in DTYPES:
        return False
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return _fused.is_ready(device, dtype)


class _GuardedKernels:
    """The fused kernels. After a failure on any device, the plain ones run on all of them."""

    def __init__(self) -> None:
        self._path = FastPath("Sparse convolution on Triton kernels", SWITCH)
        self._checked: set[tuple[torch.device, torch.dtype]] = set()
        self._lock = threading.RLock()

    def is_ready(self, device: torch.device, dtype: torch.dtype) -> bool:
        is_forced = _is_forced()
        if not is_forced and not (self._path.is_on and _is_supported(device)):
            return False
        if (device, dtype) in self._checked:
            return True
        if _is_capturing(device):  # the check would have to wait for the device
            return is_forced
        with self._lock:
            if (device, dtype) not in self._checked and (is_forced or self._path.is_on):
                self._check(device, dtype)
        return (device, dtype) in self._checked

    def search(
        self, keys: Tensor, rows: Tensor, targets: Tensor, offsets: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self._run(lambda kernels: kernels.search(keys, rows, targets, offsets))

    def multiply(self, table: Table, rows: Tensor, kernel: Tensor) -> Tensor:
        return self._run(lambda kernels: kernels.multiply(table, rows, kernel))

    def outer(self, table: Table, rows: Tensor, partners: Tensor) -> Tensor:
        return self._run(lambda kernels: kernels.outer(table, rows, partners))

    def _check(self, device: torch.device, dtype: torch.dtype) -> None:
        if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
            raise UsageError(
                f"{SWITCH}=1 forces Triton kernels, which can't run on {device}. Unset it, or set "
                "TRITON_INTERPRET=1 to run them in Triton's interpreter."
            )
        try:
            self_check.compare(_load(), device, dtype)
        except Exception as error:
            if not _may_fall_back(error):
                raise
            self._fail(error)
        else:
            self._checked.add((device, dtype))

    def _run(self, call: Callable[[Kernels], _Result]) -> _Result:
        """A new shape may need a new variant of a kernel, which may fail to compile."""
        try:
            return call(_load())
        except Exception as error:
            if not _may_fall_back(error):
                raise
            # If this raises too, the arguments are at fault and the kernels stay in use.
            result = call(tables)
            self._fail(error)
            return result

    def _fail(self, error: Exception) -> None:
        with self._lock:
            self._path.fail(f"{type(error).__name__}: {error}")


_fused = _GuardedKernels()


@cache
def _load() -> Kernels:
    return cast(Kernels, import_module("dpengine.sparse.kernels.fused"))


@cache
def _is_supported(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0)


def _is_forced() -> bool:
    return os.environ.get(SWITCH) == "1"


def _may_fall_back(error: Exception) -> bool:
    """Running out of memory is no fault of the kernels, and the Engine has its own remedy."""
    return not _is_forced() and not is_exhausted(error)


def _is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
