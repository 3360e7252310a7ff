"""Broadcasting, summing and gathering tensors over one fixed group of devices."""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.cuda import nccl

from dpengine import _torch_compat as compat
from dpengine.parallel.device import peers
from dpengine.parallel.device.transfer import copy_into, to_device

# NCCL can deadlock if the calls of two threads reach the GPUs in different orders.
_nccl_lock = threading.Lock()


class DeviceGroup:
    """Uses NCCL among the distinct GPUs that pass the peer check, and plain copies elsewhere.

    Every NCCL call spans all of those GPUs, because torch keeps a communicator of hundreds of MB
    for each list of GPUs that it has seen.
    """

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._gpus = peers.nccl_group(devices)

    def broadcast(self, source: Tensor, targets: Sequence[Tensor]) -> None:
        """Copy `source` into the targets. It crosses to each device only once."""
        first_on = {x.device: x for x in reversed([source, *targets])}
        members = self._members(first_on)
        for device, target in first_on.items():
            if target is not source and not (members and device in self._gpus[1:]):
                copy_into(target, source)
        if members:
            with _nccl_lock:
                nccl.broadcast([x.view(torch.uint8) for x in members])  # it lacks several dtypes
        for target in targets:
            if target is not first_on[target.device]:
                target.copy_(first_on[target.device])

    def reduce(self, addends: Sequence[Tensor]) -> None:
        """Sum into the first addend, in a fixed order. Others may be overwritten too."""
        first_on: dict[torch.device, Tensor] = {}
        for addend in addends:
            if first_on.setdefault(addend.device, addend) is not addend:
                compat.foreach_add_([first_on[addend.device]], [addend])
        if members := self._members(first_on):
            with _nccl_lock:
                nccl.reduce([torch.view_as_real(x) if x.is_complex() else x for x in members])
        total = addends[0]
        for device, addend in first_on.items():
            if addend is not total and not (members and device in self._gpus[1:]):
                total.add_(to_device(addend, total.device))

    def all_gather(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """For each part, the stack of all of them on that part's device."""
        if tuple(part.device for part in parts) != self._gpus:
            stack = torch.stack([to_device(part, parts[0].device) for part in parts])
            return [to_device(stack, part.device) for part in parts]
        stacks = [part.new_empty(len(parts), *part.shape) for part in parts]
        with _nccl_lock:
            nccl.all_gather(parts, stacks)
        return stacks

    def _members(self, first_on: dict[torch.device, Tensor]) -> list[Tensor]:
        """One tensor on each GPU of the group, or none at all."""
        members = [first_on[gpu] for gpu in self._gpus if gpu in first_on]
        return members if len(members) == len(self._gpus) else []
