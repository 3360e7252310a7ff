"""Initialises a convolution's kernel, whose axes are not in the order that torch expects."""

from typing import Any

import torch
from torch import Tensor, nn

from dpengine.errors import UsageError


def kaiming_normal_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: Any = "leaky_relu"
) -> Tensor:
    """Fill a convolution's `kernel` in place, with Kaiming (He) normal initialisation.

    torch's own function would misread the order of the kernel's axes.

    Args:
        tensor: A kernel of shape (kernel cells, in, out). As in MinkowskiEngine, a matrix is read
            as (out, in).
        a: The negative slope, for "leaky_relu".
        mode: "fan_in" or "fan_out", as in torch.
        nonlinearity: The name of the activation that follows the layer, as in torch.

    Returns:
        The same tensor.

    Raises:
        UsageError: `mode` is unknown, or the tensor does not have two or three axes.
    """
    if mode not in ("fan_in", "fan_out") or tensor.ndim not in (2, 3):
        raise UsageError(
            "kaiming_normal_ takes a kernel of two or three axes and the mode 'fan_in' or "
            f"'fan_out', not shape {tuple(tensor.shape)} and {mode!r}."
        )
    if tensor.ndim == 2:
        fan_out, fan_in = tensor.shape
    else:
        fan_in, fan_out = (len(tensor) * channels for channels in tensor.shape[1:])
    fan = fan_in if mode == "fan_in" else fan_out
    with torch.no_grad():
        return tensor.normal_(0, nn.init.calculate_gain(nonlinearity, a) / fan**0.5)
