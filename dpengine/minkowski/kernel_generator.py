"""Reads the arguments that describe a kernel."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

from torch import Tensor

from dpengine.errors import UsageError
from dpengine.minkowski.enums import RegionType
from dpengine.minkowski.missing import unsupported
from dpengine.sparse.keys import Offsets
from dpengine.sparse.window import Window, box_offsets

PerAxis = int | Sequence[int] | Tensor


def per_axis(name: str, value: Any, dimension: int, least: int = 1) -> tuple[int, ...]:
    given = value.tolist() if hasattr(value, "tolist") else value
    values = list(given) if isinstance(given, Sequence) else [given] * dimension
    if len(values) != dimension or not all(_is_whole(x) and x >= least for x in values):
        raise UsageError(
            f"{name} must be a whole number of at least {least}, or one for each of the "
            f"{dimension} axes, not {value!r}."
        )
    return tuple(map(int, values))


class KernelGenerator:
    """The shape and the stride of a kernel, for a convolution or a pooling layer.

    A layer that is given one ignores its own `kernel_size`, `stride`, `dilation` and `dimension`.

    Args:
        kernel_size: The kernel's length: one number, or one for each axis. It is required.
        stride: The layer's stride, in the same form.
        dilation: The distance between the kernel's cells, in the same form.
        is_transpose: It is accepted and has no effect, because the layer's class decides that.
        region_type: The kernel's shape.
        region_offsets: Not supported, unless it is empty.
        expand_coordinates: Give the output every voxel that the kernel reaches. A convolution's own
            argument overrides this one.
        axis_types: Not supported, unless every item equals `region_type`.
        dimension: The number of spatial axes, such as 3. It is required.

    Raises:
        UsageError: An argument is missing, out of range or not supported.
    """

    def __init__(
        self,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        is_transpose: bool = False,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offsets: Tensor | None = None,
        expand_coordinates: bool = False,
        axis_types: Sequence[RegionType] | None = None,
        dimension: int | None = -1,
    ) -> None:
        if dimension is None or dimension < 1:
            raise UsageError(
                f"dimension must be the number of spatial axes, such as 3, not {dimension}."
            )
        self.dimension, self.region_type = dimension, RegionType(region_type)
        if self.region_type == RegionType.CUSTOM:
            raise unsupported("RegionType.CUSTOM")
        if region_offsets is not None and len(region_offsets):
            raise unsupported("region_offsets")
        if any(kind != self.region_type for kind in axis_types or ()):
            raise unsupported("A kernel whose axis_types differ from its region_type")
        size = per_axis("kernel_size", kernel_size, dimension)
        self.window = Window(
            size,
            per_axis("stride", stride, dimension),
            per_axis("dilation", dilation, dimension),
            _cross(size) if self.region_type == RegionType.HYPER_CROSS else None,
        )
        self.kernel_size, self.kernel_stride, self.kernel_dilation = (
            list(values) for values in self.window[:3]
        )
        self.kernel_volume, self.expand_coordinates = self.window.volume, expand_coordinates
        self.region_offsets, self.axis_types = region_offsets, axis_types

    def __repr__(self) -> str:
        return (
            f"kernel_size={self.kernel_size}, stride={self.kernel_stride}, "
            f"dilation={self.kernel_dilation}"
        )


def _is_whole(value: object) -> bool:
    """Whether it is a whole number. Floats count, because some models give float strides."""
    return isinstance(value, Real) and float(value).is_integer()


def _cross(size: tuple[int, ...]) -> Offsets:
    if not all(length % 2 for length in size):
        raise UsageError(f"A HYPER_CROSS kernel needs odd sizes, not {list(size)}.")
    return tuple(cell for cell in box_offsets(size, (1,) * len(size)) if sum(map(bool, cell)) < 2)
