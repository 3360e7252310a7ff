"""Convolution between any two grids of a pyramid, with a kernel of any shape."""

from torch import Tensor

from dpengine.sparse.grid import Grid
from dpengine.sparse.kernel_map import AnyMap
from dpengine.sparse.kernels.convolution import convolve
from dpengine.sparse.window import Window


def convolution(
    features: Tensor, kernel: Tensor, source: Grid, target: Grid, window: Window, transposed: bool
) -> Tensor:
    """The target's features. A transposed kernel lies on the target and is centred on sources."""
    if not len(features) or not len(target.coordinates):
        # Zeros that are part of the graph, so that backward works after everything was pruned.
        return (features[:0] @ kernel[0]).sum(0).repeat(len(target.coordinates), 1)
    pairs = _map(target, source, window).reversed() if transposed else _map(source, target, window)
    return convolve(features, kernel, pairs)


def _map(fine: Grid, coarse: Grid, window: Window) -> AnyMap:
    if window.is_cube and fine.stride and coarse.stride % fine.stride == 0:
        return fine.map_to(coarse, window.size[0], window.dilation[0])
    return fine.map_through(coarse, window.offsets(fine.level.strides))
