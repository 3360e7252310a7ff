"""Undoing what a forward pass has written into a model."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from dpengine.parallel.device.transfer import copy_all
from dpengine.parallel.replica.structure_guard import StructureGuard


class Rollback:
    """Keeps copies of `tensors`. With the model's `structure`, it can undo assignments too."""

    def __init__(self, tensors: Iterable[Tensor], structure: StructureGuard | None = None) -> None:
        self._structure = structure
        self._tensors = [tensor for tensor in tensors if _is_writable(tensor)]
        self._copies = [tensor.detach().clone() for tensor in self._tensors]

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each tensor, with its saved copy."""
        return zip(self._tensors, self._copies, strict=True)

    def save(self) -> None:
        """Copy the present values, into the same memory as before."""
        if self._tensors:
            copy_all(self._copies, self._tensors)

    def restore(self, settings_too: bool = False) -> None:
        """Put back the tensors. With `settings_too`, put back all other attributes as well."""
        if self._structure:
            self._structure.restore(tensors_only=not settings_too)
        for tensor, copy in self:
            if tensor.shape == copy.shape:
                tensor.data.copy_(copy)
            else:  # quantization's observers resize their buffers
                tensor.data = copy.clone()


def _is_writable(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_quantized
    return is_dense and tensor.is_leaf and not tensor.is_inference() and 0 not in tensor.stride()
