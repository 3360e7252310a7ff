"""Buckets: some tensors of one dtype that travel between replicas in flat buffers."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from dpengine import _torch_compat as compat
from dpengine.parallel.device.flat import FlatBuffer, Spec, assign_buckets, can_flatten
from dpengine.parallel.device.group import DeviceGroup
from dpengine.parallel.device.transfer import COMMON_DTYPES, copy_all


class WeightBucket:
    """A flat buffer on each of `devices`, which is filled from tensors on the device `home`."""

    def __init__(
        self, specs: Sequence[Spec], home: torch.device, devices: Sequence[torch.device]
    ) -> None:
        self._specs = specs
        self.buffers = [FlatBuffer(specs, device, own_storages=True) for device in devices]
        self._at_home = self.buffers[devices.index(home)] if home in devices else None
        self._staging: FlatBuffer | None = None

    def broadcast(self, sources: Sequence[Tensor], group: DeviceGroup) -> None:
        targets = [buffer.data for buffer in self.buffers if buffer is not self._at_home]
        if self._at_home:
            copy_all(self._at_home.views, sources)
            group.broadcast(self._at_home.data, targets)
        elif len(sources) == 1 and Spec.of(sources[0]) == self._specs[0]:  # flat as it is
            group.broadcast(sources[0].detach().as_strided([sources[0].numel()], [1]), targets)
        else:
            if self._staging is None:
                with torch.inference_mode(False):
                    self._staging = FlatBuffer(self._specs, sources[0].device)
            self._staging.allocate()
            copy_all(self._staging.views, sources)
            group.broadcast(self._staging.data, targets)
            self._staging.release()


class GradientBucket:
    """A flat buffer for each replica's gradients of the same weights. The first gets their sum.

    A buffer is made when it is first needed, so weights with sparse gradients cost nothing.
    """

    def __init__(self, specs: Sequence[Spec], devices: Sequence[torch.device]) -> None:
        self._specs, self._devices = specs, devices
        self.dtype = specs[0].dtype
        self._buffers: dict[int, FlatBuffer] = {}
        self._filled: list[set[int]] = [set() for _ in devices]

    def reset(self) -> None:
        """Start a new sum."""
        for filled in self._filled:
            filled.clear()
        if total := self._buffers.get(0):
            if total.is_used_elsewhere:  # somebody has kept a gradient of the last step
                del self._buffers[0]
            elif total.data.is_cuda:  # activations need the room, and torch caches the block
                total.release()

    def add(self, replica: int, grads: Mapping[int, Tensor]) -> None:
        """Take dense gradients, by their weights' places in the bucket."""
        views, filled = self._buffer(replica).views, self._filled[replica]
        if new := [place for place in grads if place not in filled]:
            compat.foreach_copy_([views[place] for place in new], [grads[place] for place in new])
        for place in filled.intersection(grads):
            views[place].add_(grads[place])
        filled.update(new)

    def reduce(self, group: DeviceGroup) -> dict[int, Tensor]:
        """Return the sums by place. A weight that no replica has used is left out."""
        used = set[int]().union(*self._filled)
        if not used:
            return {}
        buffers = [self._buffer(replica) for replica in range(len(self._devices))]
        for buffer, filled in zip(buffers, self._filled, strict=True):
            if len(filled) < len(self._specs):
                compat.foreach_zero_([x for i, x in enumerate(buffer.views) if i not in filled])
        group.reduce([buffer.data for buffer in buffers])
        # As `.data`, each has a version counter of its own, and counts as a user of the memory.
        return {place: buffers[0].views[place].data for place in used}

    def flat(self, replica: int) -> list[Tensor]:
        """After `reduce`, the replica's whole buffer, unless no replica had a gradient."""
        return [self._buffers[replica].data] if any(self._filled) else []

    def _buffer(self, replica: int) -> FlatBuffer:
        if replica not in self._buffers:
            self._buffers[replica] = FlatBuffer(self._specs, self._devices[replica])
        self._buffers[replica].allocate()
        return self._buffers[replica]


def plan_gradient_buckets(rows: Sequence[Sequence[Tensor]]) -> list[list[int]]:
    """Group the indices of trainable tensors. `rows` has each replica's copies of them."""
    devices = {
        index: tuple(x.device for x in copies)
        for index, copies in enumerate(zip(*rows, strict=True))
        if len(copies) > 1 and _has_plain_gradient(copies[0]) and all(map(can_flatten, copies))
    }
    return assign_buckets(rows[0], devices)


def _has_plain_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor.is_leaf and tensor.dtype.to_real() in COMMON_DTYPES
