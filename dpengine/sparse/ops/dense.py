"""Writes rows of features into a dense array."""

from collections.abc import Sequence

from torch import Tensor

from dpengine.errors import UsageError
from dpengine.sparse.keys import Box, per_column


def to_dense(
    features: Tensor,
    coordinates: Tensor,
    start: Sequence[int],
    steps: Sequence[int],
    shape: Sequence[int] | None,
) -> Tensor:
    """[clouds, channels, x, y, ...], whose cells begin at `start` and are `steps` apart."""
    if any(first % step for first, step in zip(start, steps, strict=True)):
        raise UsageError(f"min_coordinate {list(start)} must be a multiple of the stride {steps}.")
    cells = (coordinates - per_column(0, start, coordinates)) // per_column(1, steps, coordinates)
    box = Box.around(cells)
    if min(box.low) < 0:
        raise UsageError(
            f"Some coordinates lie below {list(start)}, where the dense array starts. Give a "
            "min_coordinate that is low enough."
        )
    sizes = needed = [high + 1 if len(cells) else 0 for high in box.high]
    if shape is not None:
        sizes = [shape[0], *shape[2:]]
        if len(sizes) != len(needed) or any(a < b for a, b in zip(sizes, needed, strict=True)):
            raise UsageError(
                f"The shape {tuple(shape)} doesn't hold the coordinates, which need at least "
                f"{(needed[0], features.shape[1], *needed[1:])}."
            )
    array = features.new_zeros(sizes[0], features.shape[1], *sizes[1:])
    array.movedim(1, -1)[cells.long().unbind(1)] = features
    return array
