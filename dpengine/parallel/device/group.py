"""Broadcasting and summing flat buffers over one fixed group of devices."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.cuda import nccl

from dpengine import _torch_compat as compat
from dpengine.parallel.device import peers
from dpengine.parallel.device.transfer import copy_into, to_device


class DeviceGroup:
    """Uses NCCL among the distinct GPUs if they pass the peer check, and plain copies elsewhere.

    Every NCCL call spans all of those GPUs, because torch keeps a communicator of hundreds of MB
    for each list of GPUs that it has seen. Calls from several threads at once can deadlock.
    """

    def __init__(self, devices: Sequence[torch.device]) -> None:
        gpus = tuple(device for device in dict.fromkeys(devices) if device.type == "cuda")
        self._gpus = gpus if peers.can_use_nccl(gpus) else ()

    def broadcast(self, source: Tensor, targets: Sequence[Tensor]) -> None:
        """Copy `source` into the targets. It crosses to each device only once."""
        first_on = {x.device: x for x in reversed([source, *targets])}
        members = self._members(first_on)
        for device, target in first_on.items():
            if target is not source and not (members and device in self._gpus[1:]):
                copy_into(target, source)
        if members:
            nccl.broadcast([x.view(torch.uint8) for x in members])  # NCCL lacks several dtypes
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
            nccl.reduce([torch.view_as_real(x) if x.is_complex() else x for x in members])
        total = addends[0]
        for device, addend in first_on.items():
            if addend is not total and not (members and device in self._gpus[1:]):
                total.add_(to_device(addend, total.device))

    def _members(self, first_on: dict[torch.device, Tensor]) -> list[Tensor]:
        """One tensor on each GPU of the group, or none at all."""
        members = [first_on[gpu] for gpu in self._gpus if gpu in first_on]
        return members if len(members) == len(self._gpus) else []
