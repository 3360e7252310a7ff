"""`parallel_apply`: call one thing per device, all at once."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from dpengine.errors import AssertionUsageError, InexactWarning, UsageError
from dpengine.parallel.batch.containers import leaves
from dpengine.parallel.batchnorm.pooling import ambiguous_calls
from dpengine.parallel.collectives.joint import JointCollectives
from dpengine.parallel.collectives.schedule import INTERLEAVED_HOOKS, Schedule
from dpengine.parallel.collectives.tensors import USER_CALLS
from dpengine.parallel.device.resolve import CPU, Device, resolve_device
from dpengine.parallel.functional.keywords import with_torch_keywords
from dpengine.parallel.functional.origin import Origin, module_of, origin_of
from dpengine.parallel.replica.hazards import CROSSED_HOOKS, SHARED_BY_HOOKS, SHARED_WITH_BACKWARD
from dpengine.parallel.threads.pool import ReplicaThreadPool
from dpengine.parallel.threads.rendezvous import Rendezvous
from dpengine.parallel.threads.serial import SerialPolicy, is_debugging, rendezvous_timeout

# A call borrows a thread pool, so that nested and concurrent calls never wait for each other.
_idle_pools: list[ReplicaThreadPool] = []


@with_torch_keywords(modules="callables")
def parallel_apply(
    callables: Sequence[Callable[..., Any]] | Callable[..., Any],
    inputs: Sequence[Any],
    kwargs_tup: Sequence[Mapping[str, Any]] | None = None,
    devices: Sequence[Device | None] | str | None = None,
) -> list[Any]:
    """Call `callables[i](*inputs[i], **kwargs_tup[i])` for each input, each on its own thread.

    Each call runs with its device as the current device. It also gets the caller's grad mode,
    autocast, saved-tensor hooks and torch modes. The calls may use `all_gather`, `all_sum` and
    `SyncBatchNorm`.

    A model's replicas run one at a time in its first call. They always do so if they draw from a
    random generator that they share. An exception in a call reaches you unchanged, with a note
    that names the replica.

    Args:
        callables: The replicas or other callables, or one function for all inputs. If there are
            more callables than inputs, the last ones stay idle. torch's keyword `modules` works
            too.
        inputs: For each call, a list or a tuple of positional arguments. Any other value is the
            call's only positional argument.
        kwargs_tup: For each call, a mapping of keyword arguments.
        devices: The device of each call. The default is the device of its module or its tensors.

    Returns:
        The result of each call, in the order of the inputs.

    Raises:
        UsageError: If `callables` is a single module, or if the lengths of the lists do not match.

    Example:
        ```python
        import torch

        import dpengine as dp

        model, devices = torch.nn.Linear(8, 3), ["cpu", "cpu"]
        shards = dp.scatter(torch.randn(5, 8), devices)
        outputs = dp.parallel_apply(dp.replicate(model, devices), shards)
        dp.gather(outputs, devices[0]).sum().backward()
        assert model.weight.grad is not None
        ```
    """
    if kwargs_tup is None:
        kwargs_tup = [{}] * len(inputs)
    elif not inputs:
        inputs = [()] * len(kwargs_tup)
    if not isinstance(callables, Sized):
        if isinstance(callables, nn.Module):
            raise UsageError("Threads can't share one module. Pass dp.replicate(module, devices).")
        callables = [callables] * len(inputs)
    if isinstance(devices, str):
        devices = devices.split(",")
    elif devices is None:
        devices = [None] * len(inputs)
    if len(kwargs_tup) != len(inputs) or len(inputs) > min(len(callables), len(devices)):
        raise AssertionUsageError(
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
        pool = _idle_pools.pop()
    except IndexError:
        pool = ReplicaThreadPool()
    try:
        return _run(pool, jobs, places)
    finally:
        _idle_pools.append(pool)


def _run(
    pool: ReplicaThreadPool, jobs: "list[partial[Any]]", places: list[torch.device]
) -> list[Any]:
    module = module_of(jobs[0]) if len(jobs) > 1 else None
    origin, policy = Origin() if module is None else origin_of(module), None
    schedule, problems = Schedule(origin.precedence), list[str]()
    if module is None:
        rendezvous = Rendezvous(
            len(jobs), is_debugging(), choose=schedule.choose, timeout=rendezvous_timeout()
        )
    else:
        function = jobs[0].func
        behavior = origin.behavior[module.training, getattr(function, "__code__", type(function))]
        if origin.hazard == SHARED_WITH_BACKWARD and torch.is_grad_enabled():
            problems.append(CROSSED_HOOKS)
        policy = SerialPolicy(places, behavior, forced=origin.hazard is not None)
        if policy.observes:
            jobs = [partial(policy.observed, job) for job in jobs]
        rendezvous = policy.begin_pass(len(jobs), schedule.choose)
    home = places[0] if places else CPU
    rendezvous.collectives = collectives = JointCollectives(schedule, home, problems.append)
    results = pool.run(jobs, places, rendezvous)
    collectives.is_running = False
    if policy:
        policy.end_pass(rendezvous)
        if policy.race:
            problems.append(
                f"In this call, {policy.race}. So it may be inexact, and can't be repeated "
                "exactly. They run one at a time from now on."
            )
    for message in dict.fromkeys([*problems, *_problems_of(schedule, origin)]):
        warnings.warn(message, InexactWarning, stacklevel=4)
    return results


def _problems_of(schedule: Schedule, origin: Origin) -> Iterator[str]:
    """Warnings about this call's collectives. Unlike a step, a call can't be undone and retried."""
    if schedule.misordered:
        yield (
            f"In this call, some replicas reached {schedule.misordered} after the others had "
            "left it, so it was not synced. Define the layers in the order that they are called."
        )
    for place, name in schedule.names.items():
        if place != USER_CALLS and schedule.is_ambiguous(place):
            yield ambiguous_calls(name)
    if schedule.names and origin.hazard == SHARED_BY_HOOKS:
        yield INTERLEAVED_HOOKS


def _device_of(job: "partial[Any]") -> torch.device:
    """The first accelerator that the call's module or arguments are on."""
    for value in chain([module_of(job)], leaves((job.args, job.keywords))):
        if isinstance(value, nn.Module):
            value = next(chain(value.parameters(), value.buffers()), None)
        if isinstance(value, Tensor) and not value.is_cpu:
            return value.device
    return CPU
