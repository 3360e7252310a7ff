"""Runs float32 matrix products with oneDNN on AMD processors, where MKL doesn't use AVX-512."""

from functools import cache

import torch
from torch import Tensor

from dpengine import _torch_compat as compat


def is_faster_for(rows: Tensor) -> bool:
    """Decide by the kind of processor, not by timing, so that a machine always rounds alike."""
    is_allowed = bool(torch.backends.mkldnn.enabled)
    return rows.dtype == torch.float32 and is_allowed and _is_amd_with_avx512()


def multiply(left: Tensor, right: Tensor, out: Tensor) -> None:
    out.copy_(_product(left, right))


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    total.add_(_product(left, right))


def _product(left: Tensor, right: Tensor) -> Tensor:
    return compat.onednn_linear(left, right.T)


@cache
def _is_amd_with_avx512() -> bool:
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_amd and has_avx512 and compat.has_onednn_linear()
