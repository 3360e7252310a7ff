"""`replicate`: copies of a module whose gradients flow back to it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from dpengine import _torch_compat as compat
from dpengine.errors import UsageError
from dpengine.parallel.batchnorm.joint import synced_forwards
from dpengine.parallel.batchnorm.layers import layers_of
from dpengine.parallel.device import cuda
from dpengine.parallel.device.buckets import GradientBucket, plan_gradient_buckets
from dpengine.parallel.device.current import Streams
from dpengine.parallel.device.flat import Spec
from dpengine.parallel.device.group import DeviceGroup
from dpengine.parallel.device.resolve import Devices, resolve_devices
from dpengine.parallel.device.transfer import sum_on
from dpengine.parallel.functional.keywords import with_torch_keywords
from dpengine.parallel.functional.origin import origin_of, set_origin
from dpengine.parallel.replica.clone import ModuleClone
from dpengine.parallel.replica.hazards import COMPILED, hazard_in, is_compiled
from dpengine.parallel.replica.module_graph import ModuleGraph
from dpengine.parallel.replica.tensor_copies import TensorCopies

M = TypeVar("M", bound=nn.Module)


@with_torch_keywords(network="module")
def replicate(module: M, devices: Devices, detach: bool = False) -> list[M]:
    """Make one replica of a module for each device, with the module's present weights.

    Nothing refreshes a replica, so call `replicate` again after each optimizer update.

    Replicas on the module's own device share the storage of its weights. If the first replica is
    on that device, it shares the buffers too, so BatchNorm's running statistics come from the
    first shard. The replicas of a `SyncBatchNorm` are synced when `parallel_apply` calls them.

    Args:
        module: The model. torch's keyword `network` works too.
        devices: The devices, in any form that `resolve_devices` accepts.
        detach: With False, the replicas' gradients are summed into the module's own. With True,
            no gradient flows back to the module.

    Returns:
        The replicas, in the order of the devices.

    Raises:
        UsageError: If `module` is not a `torch.nn.Module`, or if a device does not exist.
    """
    if not isinstance(module, nn.Module):
        raise UsageError(f"replicate needs a torch.nn.Module, not a {type(module).__name__}.")
    graph = ModuleGraph(module)
    replicas, _ = linked_copies(graph, resolve_devices(devices), _is_weight_or_first, detach)
    synced = [x for x in layers_of(replicas) if x.asks_for_sync] if len(replicas) > 1 else []
    origin = origin_of(module)
    for layer, forward in synced_forwards(synced, id(origin), origin.hazard == COMPILED):
        vars(layer)["forward"] = forward
    return replicas


def linked_copies(
    graph: ModuleGraph,
    devices: Sequence[torch.device],
    may_share: Callable[[Tensor, int], bool],
    detach: bool = False,
) -> tuple[list[Any], list[list[Tensor]]]:
    """Replicas of the graph's model, and each one's copies of the graph's tensors."""
    copies = TensorCopies(graph, devices, may_share)
    group = DeviceGroup([*(tensor.device for tensor in graph.tensors[:1]), *devices])
    copies.refresh(group)
    rows = copies.rows
    if not detach and torch.is_grad_enabled():
        _link(graph.tensors, rows, group)
    replicas = [ModuleClone(graph, row).model for row in rows]
    origin = origin_of(graph.model)
    origin.hazard = COMPILED if is_compiled(graph) else hazard_in(graph)
    modules = [module for replica in replicas for module in replica.modules()]
    set_origin(modules, origin)
    for module in modules:
        compat.keep_alive_for_backward_hooks(module)
    return replicas, rows


def _is_weight_or_first(tensor: Tensor, replica: int) -> bool:
    """Weights are only read, so one device needs one copy. Forward may write anything else."""
    return replica == 0 or isinstance(tensor, nn.Parameter)


def _link(originals: Sequence[Tensor], rows: list[list[Tensor]], group: DeviceGroup) -> None:
    leaves = [i for i, tensor in enumerate(originals) if tensor.requires_grad and tensor.is_leaf]
    # A result left from an earlier forward has a spent graph. Linked alone, it is only reached
    # by a backward that needs it.
    derived = [[i] for i, tensor in enumerate(originals) if not tensor.is_leaf]
    for indices in filter(None, [leaves, *derived]):
        copies = [[row[index] for index in indices] for row in rows]
        linked = iter(_Link.apply(copies, group, *(originals[i] for i in indices))[1:])  # type: ignore[no-untyped-call]
        for row in rows:
            for index in indices:
                row[index] = next(linked)


class _Link(torch.autograd.Function):
    """Makes each replica's finished copies depend on their originals."""

    @staticmethod
    def forward(
        ctx: Any, rows: list[list[Tensor]], group: DeviceGroup, *originals: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        copies = [copy for row in rows for copy in row]
        ctx.group, ctx.homes = group, [original.device for original in originals]
        ctx.streams = Streams(tensor.device for tensor in (*originals, *copies))
        # The sums end in the first buffer of a bucket, which must be on the originals' device.
        ctx.first_slot = int([copy.device for copy in rows[0]] != ctx.homes)
        slots = [originals, *rows[1 - ctx.first_slot :]]
        ctx.buckets = [
            (own, [Spec.of(originals[i]) for i in own], [row[own[0]].device for row in slots])
            for own in plan_gradient_buckets(slots)
        ]
        # Autograd runs a node on its first output's stream, which should be that of the originals.
        return torch.empty(0, device=ctx.homes[0]), *copies

    @staticmethod
    def backward(ctx: Any, _: None, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        count = len(ctx.homes)
        rows = [
            {index: grad for index, grad in enumerate(grads[start:][:count]) if grad is not None}
            for start in range(0, len(grads), count)
        ]
        sums: dict[int, Tensor] = {}
        # Autograd has made only one device's stream current, and only that one wait for the grads.
        with cuda.handed_over([x for row in rows for x in row.values()], ctx.streams.applied()):
            # A double backward needs a differentiable sum, which buckets don't give.
            for indices, specs, devices in [] if torch.is_grad_enabled() else ctx.buckets:
                bucket = GradientBucket(specs, devices)
                for slot, row in enumerate(rows, ctx.first_slot):
                    dense = [
                        (i, x) for i, x in enumerate(indices) if x in row and _is_dense(row[x])
                    ]
                    bucket.add(slot, {place: row.pop(index) for place, index in dense})
                if used := bucket.used:
                    bucket.reduce(ctx.group)
                    sums |= {indices[place]: x for place, x in bucket.sums(used).items()}
            addends = [[own[i] for own in (sums, *rows) if i in own] for i in range(count)]
            return None, None, *map(sum_on, ctx.homes, addends)


def _is_dense(grad: Tensor) -> bool:
    return grad.layout == torch.strided
