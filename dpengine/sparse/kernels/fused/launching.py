"""Launches a Triton kernel from any thread."""

import threading
from typing import Any

import torch
from torch import Tensor

ALIGNMENT = 16
"""Triton compiles a faster variant for addresses and integers that are multiples of this."""

_compiling = threading.Lock()
_compiled: set[tuple[object, ...]] = set()


def launch(
    program: Any,
    grid: tuple[int, ...],
    tensors: tuple[Tensor, ...],
    counts: tuple[int, ...],
    **constants: int | str | None,
) -> None:
    """Run on the tensors' device and its current stream. `counts` never cause a compilation.

    Triton's compiler and its interpreter are not thread-safe. So a variant's first launch on each
    device holds a lock, as does every launch on the CPU.
    """
    device = tensors[0].device
    if any(each.device != device for each in tensors):
        raise ValueError(f"The tensors are on several devices: {[x.device for x in tensors]}.")
    if 0 in grid:
        return
    layouts = [(each.dtype, each.data_ptr() % ALIGNMENT == 0) for each in tensors]
    variant = (id(program), device, *layouts, *constants.values())
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        if variant in _compiled:
            program[grid](*tensors, *counts, **constants)
            return
        with _compiling:
            program[grid](*tensors, *counts, **constants)
        if device.type == "cuda":
            _compiled.add(variant)
