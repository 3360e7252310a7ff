"""Every tile size of the Triton kernels, compiled ahead of time for each supported GPU."""

import os
import re
from contextlib import contextmanager

import pytest
import torch

from dpengine.sparse.kernels.self_check import CHANNELS
from dpengine.sparse.kernels.tables import Table
from tests.sparse.ahead_of_time import compile_launches

pytestmark = pytest.mark.triton

SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}
"""The most shared memory that one program may use, by compute capability."""
STEM = (4, 32)
"""Aligned on one side only, which Triton compiles apart."""


@pytest.fixture
def fused():
    if os.environ.get("TRITON_INTERPRET") == "1":
        pytest.skip("needs Triton's compiler: unset TRITON_INTERPRET")
    from dpengine.sparse.kernels import fused

    return fused


@contextmanager
def matmul_precision(name):
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, name
    try:
        yield
    finally:
        matmul.fp32_precision = before


def run_layer(fused, inner, width, dtype, count=100, volume=27, start=0, is_mirrored=False):
    packed = torch.zeros(start + (volume + 1) * count, dtype=torch.int32)[start:]
    table = Table(packed[count:].view(volume, count), packed[:count], is_mirrored)
    rows, grad = torch.zeros(count, inner, dtype=dtype), torch.zeros(count, width, dtype=dtype)
    fused.multiply(table, rows, torch.zeros(volume, inner, width, dtype=dtype))
    fused.multiply(table, rows, torch.zeros(volume, width, inner, dtype=dtype).mT)
    fused.outer(table, rows, grad)


def run_search(fused, count=100, volume=27, start=0):
    keys, offsets = (torch.zeros(start + size).long()[start:] for size in (count, volume))
    fused.search(keys, keys, keys, offsets)


def assert_fits(kernels, capability):
    assert kernels
    assert [x.name for x in kernels if x.shared_bytes > SHARED_BYTES[capability]] == []
    assert [(x.name, x.local_bytes) for x in kernels if x.local_bytes] == []
    assert [x.name for x in kernels if re.search(r"\b(atom|red)\.", x.ptx)] == []


@pytest.mark.parametrize("capability", SHARED_BYTES)
@pytest.mark.parametrize("precision", ["float16", "bfloat16", "float32", "tf32"])
def test_products_fit_without_spills(fused, capability, precision):
    is_tf32 = precision == "tf32"
    dtype = torch.float32 if is_tf32 else getattr(torch, precision)

    def run(layers):
        return compile_launches(capability, lambda: [run_layer(fused, *x, dtype) for x in layers])

    with matmul_precision("tf32" if is_tf32 else "ieee"):
        unaligned, aligned = run([STEM, CHANNELS[0]]), run(CHANNELS[1:])
    assert_fits(unaligned + aligned, capability)
    for kernel in unaligned + aligned:
        uses_tensor_cores = "mma.sync" in kernel.ptx or "wgmma" in kernel.ptx
        assert uses_tensor_cores == (precision != "float32"), kernel.name
    for kernel in aligned:  # gathers are pipelined, 16 bytes at a time
        assert "cp.async.cg" in kernel.ptx, kernel.name


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_the_search_fits_without_spills(fused, capability):
    assert_fits(compile_launches(capability, lambda: run_search(fused)), capability)


def test_counts_and_slices_of_a_packed_tensor_cause_no_compilation(fused):
    def run():
        for count, volume, start in [(100, 27, 0), (1, 1, 1), (64, 16, 2), (5001, 125, 3)]:
            run_search(fused, count, volume, start)
            run_layer(fused, 32, 32, torch.float16, count, volume, start, is_mirrored=start == 1)

    names = [kernel.name.split()[0] for kernel in compile_launches(80, run)]
    assert names == ["search", "multiply", "multiply", "outer"]


@pytest.mark.parametrize("itemsize", [2, 4])
def test_the_checked_layers_use_every_tile_size(itemsize):
    from dpengine.sparse.kernels.fused import tiles

    def used(choose, layers):
        return {choose(a, b, itemsize, a % 16 == b % 16 == 0) for a, b in layers}

    sizes = [1, 3, 19, *range(8, 1025, 8)]
    for choose in (tiles.for_multiply, tiles.for_outer):
        assert used(choose, CHANNELS) == used(choose, [(a, b) for a in sizes for b in sizes])
