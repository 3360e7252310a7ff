"""`parallel_apply`: call one thing per device, all at once."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from dpengine.errors import UsageError
from dpengine.parallel.containers import leaves
from dpengine.parallel.devices import CPU, Device, resolve_device
from dpengine.parallel.workers import Workers

# A call borrows a set of workers, so that nested and concurrent calls never wait for each other.
_idle_workers: list[Workers] = []


def parallel_apply(
    callables: Sequence[Callable[..., Any]],
    inputs: Sequence[Any],
    kwargs_tup: Sequence[Mapping[str, Any]] | None = None,
    devices: Sequence[Device | None] | str | None = None,
) -> list[Any]:
    """Call `callables[i](*inputs[i], **kwargs_tup[i])` on a thread each, and list the results.

    An input that is not a list or tuple is the only positional argument. With fewer inputs than
    callables, the last callables stay idle. Each call has its device current (by default, that of
    its tensors or its module) and runs under the caller's grad mode and autocast.
    """
    if kwargs_tup is None:
        kwargs_tup = [{}] * len(inputs)
    elif not inputs:
        inputs = [()] * len(kwargs_tup)
    if isinstance(devices, str):
        devices = devices.split(",")
    elif devices is None:
        devices = [None] * len(inputs)
    if len(kwargs_tup) != len(inputs) or len(inputs) > min(len(callables), len(devices)):
        raise UsageError(
            f"parallel_apply got {len(inputs)} inputs for {len(callables)} callables, "
            f"{len(kwargs_tup)} sets of keyword arguments and {len(devices)} devices. Give one "
            "of each per input; scatter() makes one input per device."
        )
    jobs = [
        partial(function, *(args if isinstance(args, list | tuple) else (args,)), **kwargs)
        for function, args, kwargs in zip(callables, inputs, kwargs_tup, strict=False)
    ]
    places = [
        _device_of(job) if device is None else resolve_device(device)
        for job, device in zip(jobs, devices, strict=False)
    ]
    try:
        workers = _idle_workers.pop()
    except IndexError:
        workers = Workers()
    try:
        return workers.run(jobs, places)
    finally:
        _idle_workers.append(workers)


def _device_of(job: "partial[Any]") -> torch.device:
    """The first accelerator that the call's module or arguments are on."""
    owner = getattr(job.func, "__self__", job.func)
    for value in chain([owner], leaves((job.args, job.keywords))):
        if isinstance(value, nn.Module):
            value = next(chain(value.parameters(), value.buffers()), None)
        if isinstance(value, Tensor) and not value.is_cpu:
            return value.device
    return CPU
