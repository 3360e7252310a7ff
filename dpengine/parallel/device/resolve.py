"""Turning the user's names for devices into devices that exist."""

from collections.abc import Sequence

import torch

from dpengine.errors import UsageError

Device = int | str | torch.device
Devices = Device | Sequence[Device] | None

CPU = torch.device("cpu")


def resolve_devices(devices: Devices) -> tuple[torch.device, ...]:
    """Turn a description of devices into `torch.device` objects, as the Engine does.

    Args:
        devices: A list of GPU indices, names or `torch.device` objects, a string such as `"0,1"`
            or `"cpu,cpu"`, or one `torch.device`. None means every GPU, or the CPU if there is no
            GPU.

    Returns:
        One device for each replica.

    Raises:
        UsageError: If a device does not exist or the list is empty. A bare integer is refused too,
            because it could be an index or a number of devices.
    """
    if devices is None:
        kind = _accelerator_type()
        return tuple(torch.device(kind, index) for index in range(_count(kind))) or (CPU,)
    if isinstance(devices, str):
        devices = devices.split(",")
    elif isinstance(devices, int):
        raise UsageError(
            f"devices={devices} could be an index or a count. Pass a list, such as devices=[0, 1]."
        )
    elif isinstance(devices, torch.device):
        devices = [devices]
    resolved = tuple(map(resolve_device, devices))
    if not resolved:
        raise UsageError("The device list is empty. Name at least one, such as [0] or ['cpu'].")
    return resolved


def resolve_device(name: Device) -> torch.device:
    """A device that exists, spelled as its tensors spell it, so that `==` can compare them."""
    device = _parse(name)
    if device.type == "cpu":
        return CPU
    count = _count(device.type)
    if (device.index or 0) >= count:
        found = ", ".join(f"{device.type}:{index}" for index in range(count))
        raise UsageError(
            f"Device {device} is not available: torch {torch.__version__} sees "
            f"{found or f'no {device.type} device'} on this machine. To run on the CPU, give "
            "'cpu' as the devices, or 'cpu,cpu' for two replicas."
        )
    if device.index is None:
        return torch.empty(0, device=device).device
    return device


def _parse(name: Device) -> torch.device:
    text = str(name).strip().lower()
    try:
        if text.isdecimal():
            return torch.device(_accelerator_type(), int(text))
        return torch.device(text)
    except RuntimeError:
        raise UsageError(
            f"{name!r} is not a device. Use a GPU index such as 0, a name such as 'cuda:0', "
            "or 'cpu'."
        ) from None


def _accelerator_type() -> str:
    accelerator = torch.accelerator.current_accelerator()
    return "cuda" if accelerator is None else accelerator.type


def _count(kind: str) -> int:
    module = getattr(torch, kind, None)
    return int(module.device_count()) if module and module.is_available() else 0
