"""Each replica's copies of a model's tensors, and the broadcast that refreshes them."""

from collections.abc import Callable, Sequence
from itertools import chain, compress
from operator import ne
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dpengine import _torch_compat as compat
from dpengine.parallel.device.buckets import WeightBucket
from dpengine.parallel.device.flat import Spec, assign_buckets, can_flatten
from dpengine.parallel.device.group import DeviceGroup
from dpengine.parallel.device.transfer import copy_all, copy_into
from dpengine.parallel.replica.frozen import FrozenBucket, is_worth_watching
from dpengine.parallel.replica.module_graph import ModuleGraph


class _Route(NamedTuple):
    bucket: WeightBucket
    sources: list[Tensor]
    targets: list[list[Tensor]]
    """For each of the bucket's buffers, the tensors of the replica that it belongs to."""
    frozen: FrozenBucket | None


class TensorCopies:
    """`rows[i]` has the tensors of the replica on `devices[i]`, in the order of the graph's.

    On a tensor's own device, replica i uses the same storage if `may_share(tensor, i)`. Other
    copies lie in flat buffers. Those of an `earlier` instance are reused, so their addresses last.
    Each copy is passed through `wrap(copy, original)`.
    """

    def __init__(
        self,
        graph: ModuleGraph,
        devices: Sequence[torch.device],
        may_share: Callable[[Tensor, int], bool],
        wrap: Callable[[Tensor, Tensor], Tensor] = lambda copy, original: copy,
        earlier: "TensorCopies | None" = None,
    ) -> None:
        self._graph, self._wrap = graph, wrap
        self._copies: list[dict[int, Tensor]] = [{} for _ in devices]
        self._aliases: list[tuple[Tensor, Tensor]] = []
        self._singles: list[tuple[Tensor, Tensor]] = []
        self._routes: list[_Route] = []
        self._buckets: dict[object, WeightBucket] = {}
        places = [self._place(index, devices, may_share) for index in range(len(graph.tensors))]
        # Parameters get buckets of their own, which outlast changes among the other tensors.
        # So do frozen ones, which are seldom sent.
        kinds = {
            index: (tensor.device, own, isinstance(tensor, nn.Parameter), tensor.requires_grad)
            for index, (tensor, own) in enumerate(zip(graph.tensors, places, strict=True))
            if own
        }
        reusable = dict(earlier._buckets) if earlier else {}
        for indices in assign_buckets(graph.tensors, kinds):
            self._add_bucket(indices, dict(places[indices[0]]), reusable)
        self.rows = [[own[index] for index in range(len(places))] for own in self._copies]
        self.frozen_buckets = [route.frozen for route in self._routes if route.frozen]
        self.find_moved()

    def find_moved(self) -> None:
        """Note the copies that lie outside their buffers. cuDNN moves an RNN's weights, for one."""
        self._apart: dict[WeightBucket, list[tuple[list[Tensor], list[Tensor]]]] = {}
        for bucket, _, targets, _ in self._routes:
            self._apart[bucket] = []
            for buffer, own in zip(bucket.buffers, targets, strict=True):
                moved = list(map(ne, map(Tensor.data_ptr, own), map(Tensor.data_ptr, buffer.views)))
                if any(moved):
                    pair = list(compress(own, moved)), list(compress(buffer.views, moved))
                    self._apart[bucket].append(pair)

    @torch.no_grad()
    def refresh(self, group: DeviceGroup, watch: bool = False, may_skip: bool = False) -> None:
        """Give the copies the values that the originals have now.

        With `watch`, the `frozen_buckets` note whether they have changed. With `may_skip` too,
        those that seem unchanged are not sent.
        """
        for alias, original in self._aliases:
            alias.data = original  # `original.data = ...` may have given it new storage
        for bucket, sources, _, frozen in self._routes:
            with bucket.flattened(sources) as flat:
                if frozen and frozen.can_skip(flat if watch else None, may_skip):
                    continue
                bucket.broadcast(flat, group)
            for tensors, views in self._apart[bucket]:
                copy_all(tensors, views)
            if frozen:
                frozen.mark_as_sent()
        for copy, original in self._singles:
            copy_into(copy, original)

    def _place(
        self, index: int, devices: Sequence[torch.device], may_share: Callable[[Tensor, int], bool]
    ) -> tuple[tuple[int, torch.device], ...]:
        """Make the copies that need no bucket. Return the other replicas, with their devices."""
        tensor, in_buckets = self._graph.tensors[index], []
        is_flat = bool(devices) and can_flatten(tensor)
        for replica, device in enumerate(devices):
            destination = self._graph.destination(tensor, device)
            if destination == tensor.device and may_share(tensor, replica):
                # As `.data` it has its own version counter: cuDNN moves an RNN's weights in place.
                self._aliases.append((self._add(replica, index, tensor.data), tensor))
            elif is_flat and destination.type in ("cpu", "cuda"):
                in_buckets.append((replica, destination))
            else:
                copy = self._add(replica, index, torch.empty_like(tensor, device=destination))
                self._singles.append((copy, tensor))
        return tuple(in_buckets)

    def _add_bucket(
        self,
        indices: list[int],
        places: dict[int, torch.device],
        reusable: dict[object, WeightBucket],
    ) -> None:
        sources = [self._graph.tensors[index] for index in indices]
        layout = (tuple(map(Spec.of, sources)), sources[0].device, tuple(places.values()))
        key = (layout, sum(known[0] == layout for known in self._buckets))  # type: ignore[index]
        bucket = self._buckets[key] = reusable.get(key) or WeightBucket(*layout)
        # A part of a buffer can't grow, and quantization's observers, for one, resize theirs.
        fixed = _tensors_of_fixed_size(self._graph) if len(indices) > 1 else set(map(id, sources))
        targets = [
            [
                self._add(replica, index, view.data if id(x) in fixed else torch.empty_like(view))
                for index, x, view in zip(indices, sources, buffer.views, strict=True)
            ]
            for replica, buffer in zip(places, bucket.buffers, strict=True)
        ]
        frozen = (
            FrozenBucket(sources, list(chain(*targets))) if is_worth_watching(sources) else None
        )
        self._routes.append(_Route(bucket, sources, targets, frozen))

    def _add(self, replica: int, index: int, copy: Tensor) -> Tensor:
        self._copies[replica][index] = self._wrap(copy, self._graph.tensors[index])
        return self._copies[replica][index]


def _tensors_of_fixed_size(graph: ModuleGraph) -> set[int]:
    """The ids of the parameters, and of the statistics of normalization layers."""
    norms = [module for module in graph.modules if isinstance(module, compat.NormBase)]
    statistics = {id(buffer) for norm in norms for buffer in norm.buffers(recurse=False)}
    return statistics | {id(x) for x in graph.tensors if isinstance(x, nn.Parameter)}
