"""Kernel maps as tables of neighbours, and the plain arithmetic on them.

Their shapes depend only on the numbers of rows. So they are built without a wait for the device,
and a CUDA graph can hold them.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Table(NamedTuple):
    """One direction of a kernel map. Both tensors are contiguous and int32."""

    sources: Tensor
    """For each kernel offset and target row, the source row counted from 1, or 0 for none."""
    order: Tensor
    """The target rows, sorted so that those with the same neighbours are together."""
    is_mirrored: bool = False
    """Whether row k of `sources` goes with the kernel's kth matrix from the end."""

    def mirrored(self) -> "Table":
        """The way back of a symmetric map, which is the same through the opposite offsets."""
        return self._replace(is_mirrored=True)


class TableMap(NamedTuple):
    forward: Table
    """From inputs to outputs."""
    backward: Table

    def reversed(self) -> "TableMap":
        return TableMap(self.backward, self.forward)


class Kernels(Protocol):
    """The three functions below, or another implementation of them."""

    def search(
        self, keys: Tensor, rows: Tensor, targets: Tensor, offsets: Tensor
    ) -> tuple[Tensor, Tensor]: ...

    def multiply(self, table: Table, rows: Tensor, kernel: Tensor) -> Tensor: ...

    def outer(self, table: Table, rows: Tensor, partners: Tensor) -> Tensor: ...


def search(keys: Tensor, rows: Tensor, targets: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """A table's `sources`, and for each target an int32 by which to sort its `order`.

    `keys` are the source rows' keys, sorted, and `rows` the source row of each. The neighbour of a
    target has the key `target + offset`. A negative target is padding, and has none. All are int64.
    """
    wanted = offsets[:, None] + targets
    if not len(keys):
        return torch.zeros_like(wanted, dtype=torch.int32), torch.zeros_like(targets).int()
    places = torch.searchsorted(keys, wanted).clamp_max_(len(keys) - 1)
    is_found = (keys[places] == wanted) & (targets >= 0)
    return ((rows[places] + 1) * is_found).int(), is_found.sum(0, dtype=torch.int32)


def multiply(table: Table, rows: Tensor, kernel: Tensor) -> Tensor:
    """For each target, the sum of its source rows, each times the matrix of its offset."""
    padded, matrices = _below_zeros(rows), kernel.flip(0) if table.is_mirrored else kernel
    sums = rows.new_zeros(table.sources.shape[1], kernel.shape[2], dtype=_precise(rows))
    for sources, matrix in zip(table.sources, matrices, strict=True):
        sums += padded.index_select(0, sources) @ matrix
    return sums.to(rows.dtype)


def outer(table: Table, rows: Tensor, partners: Tensor) -> Tensor:
    """For each offset, the sum over its targets of the source row times the target's partner row.

    That is the kernel's gradient, of shape [offsets, rows' width, partners' width].
    """
    padded = _below_zeros(rows)
    each = [padded.index_select(0, sources).T @ partners for sources in table.sources]
    return torch.stack(each[::-1] if table.is_mirrored else each).to(_precise(rows))


def _below_zeros(rows: Tensor) -> Tensor:
    return torch.nn.functional.pad(rows, (0, 0, 1, 0))


def _precise(rows: Tensor) -> torch.dtype:
    return torch.promote_types(rows.dtype, torch.float32)
