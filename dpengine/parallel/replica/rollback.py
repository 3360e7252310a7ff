"""Copies of the tensors that a forward may write, to undo it or to see what it did."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from dpengine.parallel.device.transfer import copy_all


class Rollback:
    """The values that some tensors had when it was made, or last taken."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = [tensor for tensor in tensors if _is_writable(tensor)]
        self._copies = [tensor.detach().clone() for tensor in self._tensors]

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(self._tensors, self._copies, strict=True)

    def take(self) -> None:
        copy_all(self._copies, self._tensors)

    def restore(self) -> None:
        for tensor, copy in self:
            if tensor.shape == copy.shape:
                tensor.data.copy_(copy)
            else:  # quantization's observers resize theirs
                tensor.data = copy.clone()


def _is_writable(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_quantized
    return is_dense and tensor.is_leaf and not tensor.is_inference() and 0 not in tensor.stride()
