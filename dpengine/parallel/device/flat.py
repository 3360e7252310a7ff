"""Flat buffers: many tensors in one block of memory, so that one call can send them all."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dpengine import _torch_compat as compat

BUCKET_BYTES = 32 * 2**20
"""The most that a buffer of several tensors holds. It bounds the extra memory on device 0."""

_ALIGNMENT = 256  # bytes; kernels are slower on tensors that start elsewhere


class Spec(NamedTuple):
    """How a tensor lies in memory."""

    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Spec":
        return cls(tensor.dtype, tensor.shape, tensor.stride())

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


class FlatBuffer:
    """A block of memory that starts as zeros, with one view for each of `specs`.

    With `own_storages`, each view has a storage object and a version counter of its own, so that
    autograd, cuDNN and torch.compile treat the views as unrelated tensors.
    """

    def __init__(
        self, specs: Sequence[Spec], device: torch.device, own_storages: bool = False
    ) -> None:
        starts, self._nbytes = [], 0
        for spec in specs:
            starts.append(self._nbytes + -self._nbytes % _ALIGNMENT)
            self._nbytes = starts[-1] + spec.nbytes
        dtype, self._has_gaps = specs[0].dtype, self._nbytes > sum(x.nbytes for x in specs)
        self.data = torch.zeros(self._nbytes, dtype=torch.uint8, device=device).view(dtype)
        self._storage = self.data.untyped_storage()
        self.views = [
            self._slice(spec, start)
            if own_storages and len(specs) > 1
            else self.data.as_strided(spec.shape, spec.stride, start // dtype.itemsize)
            for spec, start in zip(specs, starts, strict=True)
        ]
        self._own_uses = compat.storage_use_count(self.data)

    @property
    def is_used_elsewhere(self) -> bool:
        """Whether any tensor other than `data` and `views` refers to the memory."""
        return compat.storage_use_count(self.data) > self._own_uses

    def release(self) -> None:
        """Give the memory back to the allocator. The views are valid again after `allocate`."""
        self._storage.resize_(0)

    def allocate(self) -> None:
        """After `release`, the views' values are undefined. The gaps between them are zero."""
        if not self._storage.nbytes():
            self._storage.resize_(self._nbytes)
            if self._has_gaps:
                self.data.zero_()

    def _slice(self, spec: Spec, start: int) -> Tensor:
        part = self._storage[start : start + spec.nbytes]
        return self.data.new_empty(0).set_(part, 0, spec.shape, spec.stride)


def can_flatten(tensor: Tensor) -> bool:
    """Whether this is an ordinary tensor whose elements fill its memory without gaps."""
    is_ordinary = (
        type(tensor.data) is Tensor
        and tensor.device.type in ("cpu", "cuda")
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
    )
    if not is_ordinary or not tensor.numel():
        return False
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.is_contiguous() or tensor.data.permute(order).is_contiguous()


def assign_buckets(
    tensors: Sequence[Tensor], kinds: Mapping[int, Hashable], small_first: bool = False
) -> list[list[int]]:
    """Group the indices in `kinds`, in order. A bucket holds tensors of one kind and one dtype."""
    buckets: list[list[int]] = []
    filling: dict[Hashable, list[int]] = {}
    sizes: dict[Hashable, int] = defaultdict(int)
    for index, kind in kinds.items():
        key, size = (kind, tensors[index].dtype), tensors[index].nbytes
        is_small = small_first and key in filling and filling[key] is buckets[0]
        if key not in filling or sizes[key] + size > BUCKET_BYTES / (8 if is_small else 1):
            filling[key], sizes[key] = [], 0
            buckets.append(filling[key])
        filling[key].append(index)
        sizes[key] += size
    return buckets
