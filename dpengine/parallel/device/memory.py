"""Running out of memory."""

import gc
from collections.abc import Iterable

import torch

ADVICE = (
    "Out of memory. Lower the loader's batch size or the size of its samples (and raise "
    'batches_per_step to keep the update the same), or use precision="bf16".'
)
_SIGNS = (
    "DefaultCPUAllocator",
    "out of memory",  # CUDA's runtime and driver, Triton, and Apple's MPS
    "_STATUS_ALLOC_FAILED",  # cuBLAS, cuSPARSE, cuSOLVER, and cuDNN up to version 8
    "_ALLOCATION_FAILED",  # cuDNN 9
    "CUFFT_ALLOC_FAILED",
)


def is_exhausted(error: BaseException) -> bool:
    says_so = isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)
    return says_so or isinstance(error, torch.OutOfMemoryError | MemoryError)


def release(devices: Iterable[torch.device], collect: bool = False) -> None:
    """Give the allocator's cached blocks back to the devices."""
    if collect:
        gc.collect()
    for kind in {device.type for device in devices}:
        getattr(torch.get_device_module(kind), "empty_cache", lambda: None)()
