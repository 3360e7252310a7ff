"""What the pretend GPUs have been asked to do. Import it in a program that `run` started."""

import ctypes
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

NAMES = (
    "ops",  # aten ops that queued work
    "launches",  # kernels, with one for each call of cuBLAS or of a convolution
    "graph_launches",
    "syncs",  # host waits for a stream, an event or the device
    "copies",  # calls of cudaMemcpy and cudaMemset
    "h2d_bytes",
    "d2h_bytes",
    "peer_bytes",  # sent by cudaMemcpy to another GPU
    "nccl_calls",
    "nccl_bytes",  # the size of this device's buffer in them
    "mallocs",  # calls of cudaMalloc, so misses of torch's cache
    "contexts",  # 1 once anything has made a context on the device
    "stand_in_nanos",  # CPU time spent computing values, which a GPU would have spared the host
)

_runtime = ctypes.CDLL(None)
if not hasattr(_runtime, "rehearsal_counter"):
    raise ImportError("There are no pretend GPUs. Start this program with tests/rehearsal/run.")
_runtime.rehearsal_counter.restype = ctypes.c_int64


def counters() -> list[Counter[str]]:
    """Each device's totals since the process began."""
    return [
        Counter({name: _runtime.rehearsal_counter(device, i) for i, name in enumerate(NAMES)})
        for device in range(_runtime.rehearsal_device_count())
    ]


@contextmanager
def counting() -> Iterator[list[Counter[str]]]:
    """Gives a list, which after the block holds what each device was asked to do in it."""
    before, counted = counters(), []
    try:
        yield counted
    finally:
        counted += [now - then for now, then in zip(counters(), before, strict=True)]


def set_memory(device: int, size: int) -> None:
    """Let the device hold so many bytes from now on. What torch has cached counts as held."""
    if not 0 <= device < _runtime.rehearsal_device_count():
        raise ValueError(f"There is no GPU {device}.")
    _runtime.rehearsal_set_memory(device, ctypes.c_size_t(size))
