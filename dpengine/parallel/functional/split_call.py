"""One call of a module, split over several devices. The module itself is the first replica."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn

from dpengine import _torch_compat as compat
from dpengine.errors import InexactWarning, RuntimeUsageError, raising_as
from dpengine.parallel.batch.join import Joiner
from dpengine.parallel.batch.move import cloned, move
from dpengine.parallel.batch.split import Shard, in_batch_order
from dpengine.parallel.batchnorm.joint import synced_forwards
from dpengine.parallel.batchnorm.layers import layers_of
from dpengine.parallel.batchnorm.running_stats import merging_statistics
from dpengine.parallel.forward_override import forwards_replaced
from dpengine.parallel.functional import torch_rules
from dpengine.parallel.functional.apply import parallel_apply
from dpengine.parallel.functional.origin import origin_of
from dpengine.parallel.functional.replicate import linked_copies
from dpengine.parallel.replica import divergence
from dpengine.parallel.replica.hazards import COMPILED
from dpengine.parallel.replica.lazy import has_lazy_layers, materialize
from dpengine.parallel.replica.module_graph import ModuleGraph
from dpengine.parallel.replica.writes import VersionWatch, is_periodic_check_due


@dataclass
class _Call:
    """Names the two kinds of argument in error messages."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def shards_of(args: tuple[Any, ...], kwargs: dict[str, Any], parts: int, dim: int) -> list[Shard]:
    with raising_as(RuntimeUsageError):
        return torch_rules.split_arguments(_Call(args, kwargs), parts, dim)


def call_in_shards(
    module: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    devices: Sequence[torch.device],
    output_device: torch.device,
    dim: int,
) -> Any:
    if len(devices) == 1:
        return _call(module, Shard(_Call(args, kwargs), 1), devices[0])
    shards = shards_of(args, kwargs, len(devices), dim)
    if has_lazy_layers(module):
        materialize(module, (partial(_call, module, cloned(x), devices[0]) for x in shards))
    outputs = _apply_replicas(module, shards, devices)
    with raising_as(RuntimeUsageError):
        joiner = Joiner(output_device, dim, partial(torch_rules.hold_samples, shards, dim))
        return in_batch_order(joiner.join(outputs), shards)


def _apply_replicas(
    module: nn.Module, shards: list[Shard], devices: Sequence[torch.device]
) -> list[Any]:
    origin, graph = origin_of(module), ModuleGraph(module)
    origin.calls += 1
    is_first = not origin.behavior[module.training, _call.__code__].has_run
    is_thorough = is_first or is_periodic_check_due(origin.calls)
    may_share = not (is_thorough or origin.writes_weights)  # shared weights can't be compared
    # Idle devices get a replica too, so that every collective spans the same GPUs.
    clones, rows = linked_copies(
        graph, devices[1:], lambda x, _: may_share and isinstance(x, nn.Parameter)
    )
    replicas = [module, *clones][: len(shards)]
    layers, is_compiled = layers_of(replicas), origin.hazard == COMPILED
    synced = [layer for layer in layers if layer.asks_for_sync]
    merged = [layer for layer in layers if not (layer.asks_for_sync or is_compiled)]
    origin.divergence.note_state(module)
    watch = VersionWatch(tensors := list(chain(graph.tensors, *rows)))

    with _without_new_history(graph.modules):
        syncing = forwards_replaced(synced_forwards(synced, id(origin), is_compiled))
        with merging_statistics(merged), syncing:
            arguments = list(zip(replicas, shards, devices, strict=False))
            outputs = parallel_apply([_call] * len(shards), arguments, devices=devices)
        written = set(map(id, watch.written()))
        unwritten = None if is_thorough else set(map(id, tensors)) - written
        exempt = {id(layer.master) for layer in (*merged, *synced)}
        flags = origin.divergence.flags(replicas, exempt, unwritten)

    names = divergence.flagged(flags, devices[0])
    columns = zip(graph.tensors, *rows, strict=True)
    edited = {id(each[0]) for each in columns if not written.isdisjoint(map(id, each))}
    weights = [name for name, x in module.named_parameters() if id(x) in edited or name in names]
    origin.writes_weights |= bool(weights)
    if may_share and devices[0] in devices[1 : len(shards)]:  # they have raced on those
        names += [name for name in weights if name not in names]
    if names and not origin.reported.issuperset(names):
        origin.reported.update(names)
        warnings.warn(divergence.describe(names), InexactWarning, stacklevel=2)
    return outputs


@contextmanager
def _without_new_history(modules: Sequence[nn.Module]) -> Iterator[None]:
    """A result that forward keeps would be one shard's, and its graph would break `deepcopy`."""
    plain = [x for x in modules if not isinstance(x, torch.jit.ScriptModule)]
    before = [dict(vars(module)) for module in plain]
    yield
    for module, earlier in zip(plain, before, strict=True):
        for name in _with_history(attributes := vars(module)):
            if name in earlier:
                attributes[name] = earlier[name]
            else:
                del attributes[name]
        for name in _with_history(buffers := compat.own_buffers(module)):
            buffers[name] = buffers[name].detach()


def _with_history(table: dict[str, Any]) -> list[str]:
    return [name for name, x in table.items() if isinstance(x, torch.Tensor) and not x.is_leaf]


def _call(module: nn.Module, shard: Shard, device: torch.device) -> Any:
    call = move(shard.batch, device)
    return module(*call.args, **call.kwargs)
