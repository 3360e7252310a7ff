"""Two ways to gather a route's source rows and multiply them. Each gives up to two results.

Given a `kernel`, the first result has a row for each target: the sum of its source rows, each
multiplied by the matrix of its kernel offset.

Given `partners` (a row of zeros, and then a row for each target), the second result has a matrix
for each offset: the outer product of partner and source row, summed over that offset's pairs.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from dpengine.sparse.kernels import onednn
from dpengine.sparse.kernels.memory import scratch
from dpengine.sparse.kernels.route import BLOCK, Route, Shape, blocks_for

Results = tuple[Tensor | None, Tensor | None]

_PIECE_BLOCKS = (*range(1, 17), 24, 32)
"""Few enough sizes for all the layers of a large model to fit in oneDNN's cache."""
_TORCH_PRODUCTS: tuple[Callable[..., object], Callable[..., object]] = (torch.mm, Tensor.addmm_)


def result_width(kernel: Tensor | None, partners: Tensor | None) -> int:
    return next(x.shape[-1] for x in (kernel, partners) if x is not None)


def all_at_once(
    route: Route, rows: Tensor, kernel: Tensor | None, partners: Tensor | None
) -> Results:
    """A few operations, however large the kernel: each block gets its own copy of a matrix."""
    _, volume, is_mirrored = route.shape
    slots, blocks, inner = len(route.sources), len(route.offsets), rows.shape[1]
    width, sums, outer = result_width(kernel, partners), None, None
    near, far = scratch(rows, slots * (inner + width)).split([slots * inner, slots * width])
    torch.index_select(rows, 0, route.sources, out=near.view(slots, inner))
    gathered, by_slot = near.view(blocks, BLOCK, inner), far.view(slots, width)
    others = far.view(blocks, BLOCK, width)  # first the products, then the partners
    if kernel is not None:
        matrices = (kernel.flip(0) if is_mirrored else kernel).contiguous()
        torch.bmm(gathered, matrices.index_select(0, route.offsets), out=others)
        sums = route.add_up(by_slot)
    if partners is not None:
        torch.index_select(partners, 0, route.targets, out=by_slot)
        by_block = torch.bmm(others.mT, gathered, out=rows.new_empty(blocks, width, inner))
        in_order = torch.arange(blocks, dtype=torch.int32, device=rows.device)
        by_run = embedding_bag(in_order, by_block.flatten(1), route.run_starts, mode="sum")
        outer = by_run.view(-1, volume, width, inner).sum(0, dtype=rows.dtype)
        outer = outer.flip(0) if is_mirrored else outer
    return sums, outer


def run_by_run(
    route: Route, rows: Tensor, kernel: Tensor | None, partners: Tensor | None
) -> Results:
    """For wide layers on a CPU: no copies of the kernel, and gathered rows stay in the cache."""
    by_onednn = onednn.is_faster_for(rows)
    pieces = list(_pieces(route.shape, in_few_sizes=by_onednn or rows.itemsize == 2))
    multiply, add_product = (onednn.multiply, onednn.add_product) if by_onednn else _TORCH_PRODUCTS
    sizes, outer = [size for _, size in pieces], None
    if kernel is not None:
        products = scratch(rows, len(route.sources) * kernel.shape[2]).view(-1, kernel.shape[2])
        matrices, places = kernel.unbind(), products.split(sizes)
    if partners is not None:
        outer = rows.new_zeros(route.shape.volume, partners.shape[1], rows.shape[1])
        totals, targets = outer.unbind(), route.targets.split(sizes)
    sources = route.sources.split(sizes)
    for piece, (offset, _) in enumerate(pieces):
        if offset is not None:
            gathered = rows.index_select(0, sources[piece])
            if kernel is not None:
                multiply(gathered, matrices[offset], out=places[piece])
            if partners is not None:
                add_product(totals[offset], partners.index_select(0, targets[piece]).T, gathered)
    return None if kernel is None else route.add_up(products), outer


def _pieces(shape: Shape, in_few_sizes: bool) -> Iterator[tuple[int | None, int]]:
    """Stretches of slots, as their offset and their length. Padding to skip has no offset.

    oneDNN, which also does half precision, needs few sizes: it compiles code for each new one.
    """
    offsets = range(shape.volume)[:: -1 if shape.is_mirrored else 1]
    for tile in shape.runs:
        for offset, pairs in zip(offsets, tile, strict=True):
            if in_few_sizes:
                left = blocks_for(pairs)
                while left:
                    blocks = max(size for size in _PIECE_BLOCKS if size <= left)
                    yield offset, blocks * BLOCK
                    left -= blocks
            elif pairs:
                yield offset, pairs
                yield None, -pairs % BLOCK
