"""Compares the fused kernels on a device with the plain ones on the CPU.

The inputs are small whole numbers, whose sums are exact in any order. So no tolerance is needed.
"""

import numpy as np
import torch
from torch import Tensor

from dpengine.sparse.kernels import tables
from dpengine.sparse.kernels.tables import Kernels, Table

CHANNELS = ((5, 19), (32, 32), (64, 64), (96, 96), (128, 128))
"""The inputs and outputs of layers that use every tile size between them."""
_ON_GPU, _INTERPRETED = (1100, 35), (50, 3)
"""Rows and offsets: enough for every loop to repeat, but few in Triton's slow interpreter."""


def compare(fused: Kernels, device: torch.device, dtype: torch.dtype) -> None:
    """Raise an error if any result differs. This waits for the device."""
    random = np.random.default_rng(0)  # torch's generators belong to the run

    def numbers(*shape: int) -> Tensor:
        return torch.from_numpy(random.integers(-2, 3, shape)).double()

    def there(values: Tensor) -> Tensor:
        return values.to(device, dtype if values.is_floating_point() else values.dtype)

    count, volume = _ON_GPU if device.type == "cuda" else _INTERPRETED
    keys = np.sort(random.choice(2 * count, count, replace=False))
    targets = np.append(random.permutation(2 * count)[:count], [-1] * (count // 2))
    offsets = np.arange(volume) - volume // 2
    offsets[1] = 10**12  # it finds no neighbour, so the kernels must skip it
    arrays = keys, random.permutation(count), targets, offsets
    inputs = [torch.from_numpy(array) for array in arrays]
    sources, sort_keys = tables.search(*inputs)
    _require_equal("the neighbour search", fused.search(*map(there, inputs))[0], sources)

    order = sort_keys.argsort(stable=True).int()
    for number, (inner, width) in enumerate(CHANNELS):
        table = Table(sources, order, is_mirrored=bool(number % 2))
        moved = Table(there(sources), there(order), table.is_mirrored)
        rows, partners = numbers(count, inner), numbers(len(targets), width)
        kernel, layer = numbers(volume, inner, width), f"at {inner} x {width} channels"
        expected = tables.multiply(table, rows, kernel).to(dtype)
        for layout in (there(kernel), there(kernel.mT.contiguous()).mT):
            actual = fused.multiply(moved, there(rows), layout)
            _require_equal(f"the product {layer}", actual, expected)
        actual = fused.outer(moved, there(rows), there(partners))
        expected = tables.outer(table, rows, partners).float()
        _require_equal(f"the weight gradient {layer}", actual, expected)


def _require_equal(name: str, actual: Tensor, expected: Tensor) -> None:
    if not torch.equal(actual.cpu(), expected):
        raise ArithmeticError(f"{name} differs from the plain result in {expected.dtype}")
