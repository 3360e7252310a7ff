"""`replicate`: copies of a module whose gradients flow back to it."""

from collections.abc import Callable, Sequence
from functools import reduce as fold
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from dpengine.errors import UsageError
from dpengine.parallel.batchnorm.layers import layers_of
from dpengine.parallel.device import cuda
from dpengine.parallel.device.current import Streams
from dpengine.parallel.device.resolve import Devices, resolve_devices
from dpengine.parallel.device.transfer import Broadcast, reduce, to_device
from dpengine.parallel.functional.origin import origin_of, set_origin
from dpengine.parallel.replica.clone import ModuleClone
from dpengine.parallel.replica.hazards import hazard_in
from dpengine.parallel.replica.module_graph import ModuleGraph

M = TypeVar("M", bound=nn.Module)


def replicate(module: M, devices: Devices, detach: bool = False) -> list[M]:
    """One replica of `module` per device, with the weights that it has now.

    Gradients of the replicas' weights are summed into the module's own, unless `detach` is set.
    Replicas on the module's device share its weights' storage, and if the first replica is there
    it shares the buffers too, so BatchNorm statistics come from it. Replicate again after each
    update: nothing refreshes a replica.
    """
    if not isinstance(module, nn.Module):
        raise UsageError(f"replicate needs a torch.nn.Module, not a {type(module).__name__}.")
    graph = ModuleGraph(module)
    rows, broadcast = allocate(graph, resolve_devices(devices), _is_weight_or_first)
    broadcast.run()
    if not detach and torch.is_grad_enabled():
        _link(graph.tensors, rows)
    replicas = [cast(M, ModuleClone(graph, row).model) for row in rows]
    origin = origin_of(module)
    origin.hazard = hazard_in(graph)
    for replica in replicas:
        set_origin(replica.modules(), origin)
    for layer in layers_of(replicas) if len(replicas) > 1 else []:
        for copy in layer.copies if layer.asks_for_sync else []:
            copy.register_forward_pre_hook(_refuse_to_go_unsynced)
    return replicas


def _refuse_to_go_unsynced(layer: nn.Module, args: object) -> None:
    if layer.training:
        raise UsageError(
            "SyncBatchNorm can't be synced here, because its backward must run on every "
            "replica's thread at once. Train with dp.Engine, which syncs it, or use BatchNorm."
        )


def allocate(
    graph: ModuleGraph,
    devices: Sequence[torch.device],
    may_share: Callable[[Tensor, int], bool],
    wrap: Callable[[Tensor, Tensor], Tensor] = lambda copy, original: copy,
) -> tuple[list[list[Tensor]], Broadcast]:
    """Each replica's stand-ins for the surveyed tensors, and the broadcast that fills them.

    On a tensor's own device, replica i uses the same storage if `may_share(tensor, i)`. The
    broadcast fills what `wrap` returns, even if that gets new storage, as cuDNN gives RNN weights.
    """
    rows: list[list[Tensor]] = [[] for _ in devices]
    targets: list[list[Tensor]] = []
    for tensor in graph.tensors:
        targets.append([])
        for index, (row, device) in enumerate(zip(rows, devices, strict=True)):
            destination = graph.destination(tensor, device)
            if destination == tensor.device and may_share(tensor, index):
                # With a version counter of its own: cuDNN moves an RNN's weights in place.
                row.append(wrap(tensor.data, tensor))
            else:
                row.append(wrap(torch.empty_like(tensor, device=destination), tensor))
                targets[-1].append(row[-1])
    return rows, Broadcast(graph.tensors, targets)


def _is_weight_or_first(tensor: Tensor, replica: int) -> bool:
    """Weights are only read, so one device needs one copy. Forward may write anything else."""
    return replica == 0 or isinstance(tensor, nn.Parameter)


def _link(originals: Sequence[Tensor], rows: list[list[Tensor]]) -> None:
    leaves = [i for i, tensor in enumerate(originals) if tensor.requires_grad and tensor.is_leaf]
    # A result left from an earlier forward has a spent graph. Linked alone, it is only reached
    # by a backward that needs it.
    derived = [[i] for i, tensor in enumerate(originals) if not tensor.is_leaf]
    for group in filter(None, [leaves, *derived]):
        copies = [row[index] for row in rows for index in group]
        linked = iter(_Link.apply(copies, *(originals[i] for i in group)))  # type: ignore[no-untyped-call]
        for row in rows:
            for index in group:
                row[index] = next(linked)


class _Link(torch.autograd.Function):
    """Makes finished copies, listed replica by replica, depend on their originals."""

    @staticmethod
    def forward(ctx: Any, copies: list[Tensor], *originals: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.devices = [original.device for original in originals]
        ctx.streams = Streams(tensor.device for tensor in (*originals, *copies))
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        count = len(ctx.devices)
        addends = [
            [grad for grad in grads[index::count] if grad is not None] for index in range(count)
        ]
        # Autograd has made only one device's stream current, and only that one wait for the grads.
        with cuda.handed_over([x for own in addends for x in own], ctx.streams.applied()):
            if torch.is_grad_enabled():  # a double backward needs a differentiable sum
                return None, *map(_differentiable_sum, addends, ctx.devices)
            # Autograd may still need the tensors that it passed in, and `reduce` overwrites.
            return None, *reduce([[grad.clone() for grad in own] for own in addends], ctx.devices)


def _differentiable_sum(addends: list[Tensor], device: torch.device) -> Tensor | None:
    dense_first = sorted(addends, key=lambda addend: addend.is_sparse)
    moved = [to_device(addend, device) for addend in dense_first]
    return fold(torch.add, moved) if moved else None
