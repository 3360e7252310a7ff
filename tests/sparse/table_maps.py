"""Small table maps, built with whichever kernels are under test."""

import torch

from dpengine.sparse.kernels.tables import Table, TableMap

SIDE = 8
"""Of the cube of cells."""
_STRIDES, _MARGIN = torch.tensor([1, 2**20, 2**40]), 8


def random_cells(count):
    """Distinct rows of (x, y, z)."""
    return torch.stack(torch.unravel_index(torch.randperm(SIDE**3)[:count], (SIDE,) * 3), 1)


def table(kernels, sources, targets, steps, device):
    keys, rows = ((sources + _MARGIN) @ _STRIDES).sort()
    inputs = keys, rows, (targets + _MARGIN) @ _STRIDES, steps @ _STRIDES
    found, sort_keys = kernels.search(*(each.to(device) for each in inputs))
    return Table(found, sort_keys.argsort(stable=True).int())


def table_map(kernels, inputs, outputs, size, device):
    """Odd sizes are centred, and x varies fastest."""
    line = torch.arange(size) - size // 2 * (size % 2)
    steps = torch.cartesian_prod(line, line, line).flip(1)
    forward = table(kernels, inputs, outputs, steps, device)
    if outputs is inputs and size % 2:
        return TableMap(forward, forward._replace(is_mirrored=True))
    return TableMap(forward, table(kernels, outputs, inputs, -steps, device))
