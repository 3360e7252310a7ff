"""Tensors and mappings that plain slicing and concatenation would get wrong."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dpengine import _torch_compat as compat
from dpengine.parallel.batch.registry import BatchType, batch_type_of
from dpengine.parallel.device.transfer import to_device


def splitting_of(value: Any, dim: int) -> BatchType | None:
    """As `batch_type_of`, and also for values whose class doesn't say how they are split."""
    if isinstance(value, Tensor) and not batch_type_of(value):
        if value.is_nested:
            return BatchType(to_device, lambda x: x.size(0), _select_nested, None, _join_nested)
        if value.layout != torch.strided and -value.ndim <= dim < value.ndim:
            select, join = partial(_select_sparse, dim), partial(_join_sparse, dim)
            return BatchType(to_device, lambda x: x.size(dim), select, None, join)
    elif _knows_its_batch_size(value) and not batch_type_of(value):
        can_join = hasattr(value, "__torch_function__")
        return BatchType(
            to_device, len, lambda x, i, j: x[i:j], None, _concatenate if can_join else None
        )
    return batch_type_of(value)


def is_bound_to_a_device(value: Any) -> bool:
    """Such a mapping moves whatever is put into it to its own device."""
    return _knows_its_batch_size(value) and getattr(value, "device", None) is not None


def in_class_of(original: Tensor, result: Tensor) -> Tensor:
    """Give a copy or a part of a tensor the subclass and the attributes that torch has dropped."""
    if result is original or not compat.is_plain_subclass(original):
        return result
    if type(result) is Tensor:
        result = result.as_subclass(type(original))
    vars(result).update(vars(original) | vars(result))
    return result


def _knows_its_batch_size(value: Any) -> bool:
    """As a TensorDict does. Other mappings may just offer their keys as attributes."""
    if type(value) is dict or not isinstance(value, Mapping):
        return False
    has_size = hasattr(type(value), "batch_size") or "batch_size" in getattr(value, "__dict__", ())
    if not has_size or isinstance(value, dict):
        return False
    try:
        return type(value[:0]) is type(value)
    except (TypeError, LookupError):
        return False


def _concatenate(parts: Sequence[Any]) -> Any:
    return torch.cat(list(parts))


def _select_nested(tensor: Tensor, start: int, stop: int) -> Tensor:
    return torch.nested.as_nested_tensor(list(tensor.unbind()[start:stop]), layout=tensor.layout)


def _join_nested(parts: Sequence[Tensor]) -> Tensor:
    samples = [sample for part in parts for sample in part.unbind()]
    return torch.nested.as_nested_tensor(samples, layout=parts[0].layout)


def _select_sparse(dim: int, tensor: Tensor, start: int, stop: int) -> Tensor:
    rows = torch.arange(start, stop, device=tensor.device)
    return _in_layout_of(tensor, tensor.to_sparse().index_select(dim, rows).coalesce())


def _join_sparse(dim: int, parts: Sequence[Tensor]) -> Tensor:
    return _in_layout_of(parts[0], torch.cat([part.to_sparse() for part in parts], dim))


def _in_layout_of(original: Tensor, result: Tensor) -> Tensor:
    has_blocks = original.layout in (torch.sparse_bsr, torch.sparse_bsc)
    blocks = original.values().shape[1:3] if has_blocks else None
    return (
        result if original.is_sparse else result.to_sparse(layout=original.layout, blocksize=blocks)
    )
