"""The tile sizes. They follow from a layer's shape alone, so that every run rounds alike."""

from typing import NamedTuple


class Tile(NamedTuple):
    """The targets, input channels and output channels of one matrix product."""

    rows: int
    inner: int
    width: int
    warps: int
    stages: int
    """The depth of the pipeline. Triton divides it among loads that depend on each other."""
    registers: int | None = None
    """A thread's limit. Without one, ptxas may spill a few to fit one more program on the GPU."""


def for_multiply(inner: int, width: int, itemsize: int, is_aligned: bool) -> Tile:
    """Without alignment, each element needs a pointer of its own, so only small tiles fit."""
    if not is_aligned:
        return Tile(64, 16, 32, warps=4, stages=3, registers=255)
    if itemsize == 4:
        return Tile(64, 16, 32 if width <= 32 else 64, warps=4, stages=5)
    if width <= 64:
        return Tile(64, 32, 32 if width <= 32 else 64, warps=4, stages=5)
    return Tile(64, 32 if inner % 64 else 64, 128, warps=4, stages=5)


def for_outer(inner: int, width: int, itemsize: int, is_aligned: bool) -> Tile:
    narrower = min(inner, width)
    if not is_aligned:
        return Tile(32, 16, 32, warps=4, stages=4, registers=255)
    if narrower <= 32:
        return Tile(128 // itemsize, 32, 32, warps=4, stages=7)
    if itemsize == 4:
        # From 64 input channels on, sm_90 uses a TF32 instruction that can't read transposed rows.
        return Tile(16, 32, 64, warps=4, stages=7, registers=255)
    if narrower <= 64:
        return Tile(64, 64, 64, warps=4, stages=7)
    return Tile(32, 128, 128, warps=8, stages=7)
