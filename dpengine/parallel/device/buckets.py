"""Buckets: some tensors of one dtype that travel between replicas in flat buffers."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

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
        self._targets = [buffer.data for buffer in self.buffers if buffer is not self._at_home]
        self._staging: FlatBuffer | None = None

    @contextmanager
    def flattened(self, sources: Sequence[Tensor]) -> Iterator[Tensor]:
        """The sources' values in one flat tensor, which is valid inside."""
        if self._at_home:
            copy_all(self._at_home.views, sources)
            yield self._at_home.data
        elif len(sources) == 1 and Spec.of(sources[0]) == self._specs[0]:  # flat as it is
            yield sources[0].detach().as_strided([sources[0].numel()], [1])
        else:
            if self._staging is None:
                with torch.inference_mode(False):
                    self._staging = FlatBuffer(self._specs, sources[0].device)
            self._staging.allocate()
            copy_all(self._staging.views, sources)
            yield self._staging.data
            self._staging.release()

    def broadcast(self, flattened: Tensor, group: DeviceGroup) -> None:
        group.broadcast(flattened, self._targets)


class GradientBucket:
    """A flat buffer for each replica's gradients of the same weights. The first gets their sum.

    A weight's place is its position in the bucket. A buffer is made when it is first needed, so
    weights with sparse gradients cost nothing.
    """

    def __init__(self, specs: Sequence[Spec], devices: Sequence[torch.device]) -> None:
        self.specs, self.devices, self.dtype = specs, devices, specs[0].dtype
        self._buffers: dict[int, FlatBuffer] = {}
        self._filled: list[set[int]] = [set() for _ in devices]
        self._padded: set[int] = set()

    @property
    def used(self) -> set[int]:
        """The places for which any replica has added a gradient."""
        return set[int]().union(*self._filled)

    def reset(self) -> None:
        """Start a new sum."""
        for each in (*self._filled, self._padded):
            each.clear()
        if total := self._buffers.get(0):
            if total.is_used_elsewhere:  # somebody has kept a gradient of the last step
                del self._buffers[0]
            elif total.data.is_cuda:  # activations need the room, and torch caches the block
                total.release()

    def add(self, replica: int, grads: Mapping[int, Tensor]) -> None:
        """Take dense gradients, by their places."""
        views, filled = self._buffer(replica).views, self._filled[replica]
        if old := [place for place in grads if place in filled]:
            compat.foreach_add_([views[place] for place in old], [grads[place] for place in old])
        if new := [place for place in grads if place not in filled]:
            compat.foreach_copy_([views[place] for place in new], [grads[place] for place in new])
        filled.update(new)

    def add_flat(self, replica: int, flat: Tensor, places: Collection[int]) -> None:
        """Take gradients that are laid out as the bucket is, with zeros at all other places."""
        if self._filled[replica]:
            self.padded(replica).add_(flat)
        else:
            self._buffer(replica).data.copy_(flat)
        self._filled[replica].update(places)
        self._padded.add(replica)

    def padded(self, replica: int) -> Tensor:
        """The replica's flat buffer, with zeros for the weights that it has no gradient of."""
        if replica not in self._padded:
            views, filled = self._buffer(replica).views, self._filled[replica]
            if len(filled) < len(views):
                compat.foreach_zero_([x for place, x in enumerate(views) if place not in filled])
            self._padded.add(replica)
        return self._buffers[replica].data

    def reduce(self, group: DeviceGroup) -> Tensor:
        """Sum all buffers into the first, and return that."""
        addends = list(map(self.padded, range(len(self.devices))))
        group.reduce(addends)
        return addends[0]

    def sums(self, places: Collection[int]) -> dict[int, Tensor]:
        """After `reduce`, the gradients at these places."""
        # As `.data`, each has a version counter of its own, and counts as a user of the memory.
        return {place: self._buffers[0].views[place].data for place in places}

    def flat(self, replica: int) -> list[Tensor]:
        """The replica's flat buffer, if it has added anything."""
        return [self.padded(replica)] if self._filled[replica] else []

    def _buffer(self, replica: int) -> FlatBuffer:
        if replica not in self._buffers:
            self._buffers[replica] = FlatBuffer(self.specs, self.devices[replica])
        self._buffers[replica].allocate()
        return self._buffers[replica]


def plan_gradient_buckets(rows: Sequence[Sequence[Tensor]]) -> list[list[int]]:
    """Group the indices of trainable tensors. `rows` has each replica's copies of them.

    The buckets are in the order in which backward is likely to complete them. The last is small,
    because its sum can't start before backward has ended.
    """
    devices = {
        index: tuple(x.device for x in copies)
        for index, copies in enumerate(zip(*rows, strict=True))
        if _has_plain_gradient(copies[0]) and all(map(can_flatten, copies))
    }
    return assign_buckets(rows[0], devices, small_first=True)[::-1]


def _has_plain_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor.is_leaf and tensor.dtype.to_real() in COMMON_DTYPES
