"""The choice between fused and plain kernels, with stand-ins for the fused ones."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

import dpengine as dp
from dpengine.sparse.kernel_map import map_between
from dpengine.sparse.kernels import choice, tables
from dpengine.sparse.kernels.convolution import convolve
from dpengine.sparse.keys import Box, Packing
from dpengine.sparse.window import box_offsets
from tests.pretend import cuda_rehearsal
from tests.sparse.table_maps import random_cells, table_map

CPU, FLOAT = torch.device("cpu"), torch.float32


@pytest.fixture(autouse=True)
def _first_use(monkeypatch):
    monkeypatch.setattr(choice, "_fused", choice._GuardedKernels())
    monkeypatch.delenv(choice.SWITCH, raising=False)


@pytest.fixture
def stand_in(monkeypatch):
    """Right kernels, which count their calls and are supported on the CPU too."""
    kernels = SimpleNamespace(
        search=Mock(wraps=tables.search),
        multiply=Mock(wraps=tables.multiply),
        outer=Mock(wraps=tables.outer),
    )
    monkeypatch.setattr(choice, "_load", lambda: kernels)
    monkeypatch.setattr(choice, "_is_supported", lambda device: True)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    return kernels


def small_layer(device=CPU):
    cells = random_cells(40)
    pairs = table_map(tables, cells, cells, 3, device)
    return pairs, torch.randn(40, 3).to(device), torch.randn(27, 3, 5).to(device)


def test_a_cpu_uses_the_plain_kernels_and_never_imports_triton():
    code = """
import sys, torch, dpengine
from dpengine.sparse.kernels import choice, tables
assert choice.kernels_for(torch.device("cpu"), torch.float32) is tables
assert "triton" not in sys.modules and "dpengine.sparse.kernels.fused" not in sys.modules
"""
    path = os.pathsep.join(sys.path)
    environment = {**os.environ, "PYTHONPATH": path}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True, timeout=100)


def test_threads_share_one_check_for_each_dtype(stand_in):
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(choice.is_fused, [CPU] * 8, [FLOAT, torch.float16] * 4))
    assert stand_in.search.call_count == 2


def test_the_check_draws_no_numbers_and_ignores_the_callers_settings(stand_in):
    before = torch.get_rng_state()
    with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu"):
        assert choice.is_fused(CPU, FLOAT)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(("switch", "dtype"), [("0", FLOAT), ("1", torch.float64)])
def test_nothing_is_tried_when_switched_off_or_in_float64(stand_in, monkeypatch, switch, dtype):
    monkeypatch.setenv(choice.SWITCH, switch)
    assert choice.kernels_for(CPU, dtype) is tables
    assert not stand_in.search.called


FAULTS = {
    "search": (lambda *x: [y.roll(1) for y in tables.search(*x)], "search differs"),
    "multiply": (lambda *x: tables.multiply(*x) * torch.nan, "product at 5 x 19 channels differs"),
    "outer": (lambda *x: tables.outer(*x).flip(0), "weight gradient at 5 x 19 channels differs"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_difference_gives_one_warning_and_the_plain_kernels(stand_in, name):
    getattr(stand_in, name).side_effect, reason = FAULTS[name]
    with pytest.warns(RuntimeWarning, match=f"{reason}.*{choice.SWITCH}=0") as caught:
        chosen = [choice.kernels_for(CPU, dtype) for dtype in choice.DTYPES * 2]
    assert chosen == [tables] * 6
    assert len(caught) == 1


@pytest.mark.parametrize(
    "error", [ImportError("No module named 'triton'"), RuntimeError("Failed to find C compiler")]
)
def test_a_missing_tool_is_named(stand_in, monkeypatch, error):
    monkeypatch.setattr(choice, "_load", Mock(side_effect=error))
    with pytest.warns(RuntimeWarning, match=str(error)):
        assert not choice.is_fused(CPU, FLOAT)


def test_a_later_failure_to_compile_falls_back_within_the_call(stand_in):
    (pairs, rows, kernel), kernels = small_layer(), choice.kernels_for(CPU, FLOAT)
    stand_in.multiply.side_effect = RuntimeError("ptxas failed")
    with pytest.warns(RuntimeWarning, match="ptxas failed") as caught:
        results = [kernels.multiply(pairs.forward, rows, kernel), convolve(rows, kernel, pairs)]
    assert all(torch.equal(x, tables.multiply(pairs.forward, rows, kernel)) for x in results)
    assert len(caught) == 1
    assert not choice.is_fused(CPU, FLOAT)


def test_bad_arguments_and_a_lack_of_memory_are_not_the_kernels_fault(stand_in):
    pairs, rows, kernel = small_layer()
    stand_in.outer.side_effect = torch.OutOfMemoryError
    with pytest.raises(torch.OutOfMemoryError):
        choice.is_fused(CPU, FLOAT)
    stand_in.outer.side_effect = None
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        convolve(rows[:, :2], kernel, pairs)
    assert choice.is_fused(CPU, FLOAT)


def test_forced_kernels_raise_their_failures(stand_in, monkeypatch):
    monkeypatch.setenv(choice.SWITCH, "1")
    pairs, rows, kernel = small_layer()
    assert choice.is_fused(CPU, FLOAT)
    stand_in.multiply.side_effect = RuntimeError("ptxas failed")
    with pytest.raises(RuntimeError, match="ptxas failed"):
        convolve(rows, kernel, pairs)
    stand_in.multiply.side_effect = FAULTS["multiply"][0]
    with pytest.raises(ArithmeticError, match="differs"):
        choice.is_fused(CPU, torch.float16)
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(dp.UsageError, match="TRITON_INTERPRET=1"):
        choice.is_fused(CPU, torch.bfloat16)


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (2, 2), (3, 2)])
def test_both_kinds_of_map_give_the_same_layer(size, stride):
    fine = random_cells(60)
    coarse = fine if stride == 1 else (fine // stride * stride).unique(dim=0)
    inputs, outputs = (torch.nn.functional.pad(x, (1, 0)) for x in (fine, coarse))
    packing = Packing(Box.around(torch.cat([inputs, outputs])), margin=size)
    offsets = packing.distances(box_offsets((size,) * 3, (1,) * 3))
    listed = map_between(packing.pack(inputs), packing.pack(outputs), offsets)
    operands = [torch.randn(x).double().requires_grad_() for x in [(60, 3), (size**3, 3, 5)]]

    def results(pairs):
        output = convolve(*operands, pairs)
        return output, *torch.autograd.grad(output.square().sum(), operands)

    torch.testing.assert_close(results(table_map(tables, fine, coarse, size, CPU)), results(listed))


@pytest.mark.pretend
def test_gpus_that_cannot_run_triton_fall_back(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    pairs, rows, kernel = small_layer(torch.device("cuda:1"))
    with pytest.warns(RuntimeWarning, match=f"{choice.SWITCH}=0") as caught:
        output = convolve(rows, kernel, pairs)
    assert len(caught) == 1
    assert torch.equal(output, tables.multiply(pairs.forward, rows, kernel))
    assert not choice.is_fused(torch.device("cuda"), torch.bfloat16)


@pytest.mark.pretend
def test_older_gpus_use_the_plain_kernels_without_a_warning(monkeypatch):
    monkeypatch.setattr(choice, "_is_supported", choice._is_supported.__wrapped__)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert not choice.is_fused(torch.device("cuda:0"), FLOAT)


@pytest.mark.pretend
def test_the_check_never_runs_during_a_capture(stand_in):
    device = torch.device("cuda:0")
    values = torch.zeros(1, device=device)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        values += 1
        assert not choice.is_fused(device, FLOAT)
    assert not stand_in.search.called
    assert choice.is_fused(device, FLOAT)


@pytest.mark.pretend
def test_a_layer_under_autocast_takes_five_launches_and_no_wait(monkeypatch):
    """The real host code runs, with one launch of torch's in place of each of Triton's."""
    from dpengine.sparse.kernels.fused import operations

    device = torch.device("cuda:0")
    monkeypatch.setattr(
        operations, "launch", lambda _, grid, tensors, *x, **y: tensors[-1].fill_(1)
    )
    monkeypatch.setattr(operations, "SPLIT_ROWS", 10)
    monkeypatch.setattr(choice.self_check, "compare", Mock())
    pairs, rows, kernel = small_layer(device)
    rows, grad = rows.bfloat16().requires_grad_(), rows.new_ones(40, 9, dtype=torch.bfloat16)
    kernel.requires_grad_()
    with cuda_rehearsal.counting() as used:
        with torch.autocast("cuda", torch.bfloat16):
            output = convolve(rows, kernel, pairs)
        output.backward(grad[:, 4:])  # a slice, as from a concatenation
    assert (used[0]["launches"], used[0]["syncs"]) == (5, 0)
