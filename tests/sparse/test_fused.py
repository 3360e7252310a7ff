"""The Triton kernels' results, in Triton's interpreter and on a real GPU.

The inputs are mostly small whole numbers. Their sums are exact in any order, so results must equal
the oracle's after one rounding.
"""

import copy
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from dpengine import sparse
from dpengine.sparse.kernels import choice, self_check, tables
from dpengine.sparse.kernels.convolution import convolve
from dpengine.sparse.kernels.tables import Table
from tests.oracle import cloud, collated
from tests.pretend import cuda_rehearsal
from tests.sparse.table_maps import SIDE, random_cells, table_map
from tests.sparse.test_sparse import TINY

HALVES = [torch.float16, torch.bfloat16]
DTYPES = [torch.float32, *HALVES]
ON_GPU = pytest.param("cuda:0", marks=pytest.mark.gpu)


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.triton), ON_GPU])
def device(request, monkeypatch):
    if request.param == "cpu":
        if os.environ.get("TRITON_INTERPRET") != "1":
            pytest.skip("needs Triton's interpreter: run `make test-triton`")
        mend_interpreters_bfloat16(monkeypatch)
    elif cuda_rehearsal:
        pytest.skip("pretend GPUs can't run Triton kernels: run `make gpu-check` on a real one")
    elif torch.cuda.get_device_capability(0) < (8, 0):
        pytest.skip("needs compute capability 8.0")
    monkeypatch.setenv(choice.SWITCH, "1")
    return torch.device(request.param)


@pytest.fixture
def fused(device):
    from dpengine.sparse.kernels import fused

    return fused


def mend_interpreters_bfloat16(monkeypatch):
    """It multiplies bfloat16's bits as integers, and truncates where a GPU rounds.

    So in bfloat16, the interpreter tests everything in the kernels except these two operations.
    """
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    dot, narrow = InterpreterBuilder.create_dot, InterpreterBuilder.create_fp_trunc

    def widened(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def mended_dot(builder, left, right, *others):
        return dot(builder, widened(left), widened(right), *others)

    def mended_narrow(builder, x, dtype):
        if dtype.scalar != tl.bfloat16:
            return narrow(builder, x, dtype)
        return TensorHandle(torch.tensor(x.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", mended_dot)
    monkeypatch.setattr(InterpreterBuilder, "create_fp_trunc", mended_narrow)


def whole_numbers(*shape):
    return torch.randint(-3, 4, shape).double()


def dense_convolution(features, kernel, fine, coarse, size, stride, is_transposed):
    before, weight = size // 2 * (size % 2), kernel.unflatten(0, (size,) * 3)
    grid = features.new_zeros(SIDE, SIDE, SIDE, features.shape[1])
    if is_transposed:
        grid = grid.index_put(tuple(coarse.T // stride), features).movedim(3, 0)
        result = F.conv_transpose3d(grid, weight.permute(3, 4, 2, 1, 0), stride=stride)
        return result.movedim(0, 3)[tuple(fine.T + before)]
    grid = F.pad(grid.index_put(tuple(fine.T), features).movedim(3, 0), (before, size) * 3)
    result = F.conv3d(grid, weight.permute(4, 3, 2, 1, 0), stride=stride)
    return result.movedim(0, 3)[tuple(coarse.T // stride)]


def both_results(device, dtype, channels, size, stride=1, is_transposed=False, draw=whole_numbers):
    """For the output and both gradients, ours and dense conv3d's. Half types use autocast."""
    fine = random_cells(70)
    coarse = fine if stride == 1 else (fine // stride * stride).unique(dim=0)
    pairs = table_map(choice.kernels_for(device, dtype), fine, coarse, size, device)
    features = draw(len(coarse if is_transposed else fine), channels[0]).requires_grad_()
    kernel = draw(size**3, *channels).requires_grad_()
    expected = dense_convolution(features, kernel, fine, coarse, size, stride, is_transposed)
    grad = draw(*expected.shape)
    expected.backward(grad)

    x, weight = features.detach().to(device, dtype), kernel.detach().to(device, torch.float32)
    x.requires_grad_(), weight.requires_grad_()
    with torch.autocast(device.type, dtype if dtype in HALVES else None, dtype in HALVES):
        output = convolve(x, weight, pairs.reversed() if is_transposed else pairs)
    output.backward(grad.to(device, dtype))
    ours = [output.detach().cpu(), x.grad.cpu(), weight.grad.cpu()]
    return ours, [expected.detach().to(dtype), features.grad.to(dtype), kernel.grad.float()]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def random_table(volume, sources, targets, device, share=0.3):
    found = torch.randint(1, sources + 1, (volume, targets)) * (torch.rand(volume, targets) < share)
    return Table(found.int().to(device), torch.randperm(targets).int().to(device))


def assert_as_plain(fused, table, rows, kernel, partners):
    on_cpu = Table(table.sources.cpu(), table.order.cpu(), table.is_mirrored)
    exact_rows, exact_kernel, exact_partners = (x.cpu().double() for x in (rows, kernel, partners))
    sums = tables.multiply(on_cpu, exact_rows, exact_kernel).to(rows.dtype)
    assert_equal(fused.multiply(table, rows, kernel), sums)
    products = tables.outer(on_cpu, exact_rows, exact_partners).float()
    assert_equal(fused.outer(table, rows, partners), products)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("size", "stride", "is_transposed"),
    [(2, 1, False), (3, 1, False), (2, 2, False), (3, 2, False), (2, 2, True), (3, 2, True)],
)
def test_a_layer_equals_dense_conv3d(device, dtype, size, stride, is_transposed):
    assert_equal(*both_results(device, dtype, (5, 7), size, stride, is_transposed))


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_a_layer_of_size_5_equals_dense_conv3d(device, dtype):
    assert_equal(*both_results(device, dtype, (4, 32), 5))


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("channels", [(1, 1), (33, 17), (16, 48), (96, 80), (64, 144)], ids=str)
def test_any_channel_count_equals_dense_conv3d(device, dtype, channels):
    assert_equal(*both_results(device, dtype, channels, 2, 2))


def test_float32_keeps_its_precision(device):
    """TF32 would be wrong by about 1e-3."""
    results = both_results(
        device, torch.float32, (32, 32), 2, draw=lambda *x: torch.rand(x).double()
    )
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("volume", [1, 2, 27, 31, 32, 33, 125, 343])
@pytest.mark.parametrize("count", [0, 1, 2, 45])
def test_the_search_finds_what_the_plain_one_does(fused, device, volume, count):
    keys, rows = (torch.randperm(60)[:count] + 2**40).sort()
    targets = torch.cat([torch.randperm(60)[:37] + 2**40, torch.tensor([-1, -1, -(2**40)])])
    offsets = torch.randperm(volume) - volume // 2
    offsets[volume // 2] = 2**40 + 30  # from padding, it would reach a key
    inputs = keys, rows, targets, offsets
    sources, sort_keys = (x.cpu() for x in fused.search(*(x.to(device) for x in inputs)))
    assert_equal(sources, tables.search(*inputs)[0])
    assert sort_keys.dtype == torch.int32
    assert_equal(sort_keys.sign(), sources.any(0).int())


def test_the_outermost_offsets_have_the_highest_bits(fused, device):
    key, steps = torch.tensor([100], device=device), torch.arange(31, device=device) - 15
    sort_keys = fused.search(key, key * 0, key - steps, steps)[1]  # target k has only offset k
    assert sorted(sort_keys.tolist()) == [2**bit for bit in range(31)]
    assert_equal(steps[sort_keys.argsort()].abs(), steps.abs().sort()[0])


@pytest.mark.parametrize(("sources", "targets"), [(0, 0), (0, 5), (5, 0), (5, 70)])
def test_targets_without_neighbours_get_zeros(fused, device, sources, targets):
    keys = torch.arange(sources, device=device)
    padding = torch.full((targets,), -1, device=device)
    found, sort_keys = fused.search(keys, keys, padding, torch.arange(3, device=device))
    table = Table(found, sort_keys.argsort().int())
    rows, kernel, partners = (
        torch.full(shape, torch.nan, device=device)
        for shape in [(sources, 3), (3, 3, 4), (targets, 4)]
    )
    assert_equal(fused.multiply(table, rows, kernel), torch.zeros(targets, 4))
    assert_equal(fused.outer(table, rows, partners), torch.zeros(3, 3, 4))


@pytest.mark.parametrize(
    "lay_out",
    [
        lambda x: x.mT.contiguous().mT,
        lambda x: torch.cat([x, x], -1)[..., 16:],
        lambda x: torch.cat([x, x], -1)[..., 1:17],
        lambda x: torch.cat([x, x], -1)[..., ::2],
        lambda x: x[:1].expand_as(x),
    ],
    ids=["transposed", "sliced", "unaligned", "stepped", "expanded"],
)
def test_operands_may_have_any_strides(fused, device, lay_out):
    shapes = [(30, 16), (3, 16, 16), (70, 16)]
    operands = [lay_out(whole_numbers(*shape).to(device, torch.float16)) for shape in shapes]
    assert_as_plain(fused, random_table(3, 30, 70, device), *operands)


@pytest.mark.parametrize("scratch_bytes", [1, 2**25])
def test_long_sums_with_empty_tiles(fused, device, monkeypatch, scratch_bytes):
    """Without scratch memory, one program goes through more than 32 tiles."""
    monkeypatch.setattr(fused.operations, "SCRATCH_BYTES", scratch_bytes)
    table = random_table(2, 30, 2200, device, share=0.02)._replace(is_mirrored=True)
    shapes = [(30, 3), (2, 3, 5), (2200, 5)]
    assert_as_plain(fused, table, *(whole_numbers(*x).to(device, torch.float32) for x in shapes))


def test_rows_may_lie_beyond_32_bit_addresses(fused, device):
    """The pages in between are never touched."""
    rows = torch.empty_strided((3, 16), (2**30, 1), dtype=torch.float16, device=device)
    rows.copy_(whole_numbers(3, 16))
    kernel, partners = (whole_numbers(*x).to(rows) for x in [(2, 16, 16), (20, 16)])
    assert_as_plain(fused, random_table(2, 3, 20, device, share=1), rows, kernel, partners)


def test_threads_that_start_together_get_the_same_bits(fused, device):
    count = torch.cuda.device_count() if device.type == "cuda" else 1
    table = random_table(2, 30, 1100, "cpu", share=0.01)
    operands = torch.randn(30, 11), torch.randn(2, 11, 16), torch.randn(1100, 16)

    def run(number):
        where = torch.device(device.type, number % count)
        sources, order, rows, kernel, partners = (x.to(where) for x in (*table[:2], *operands))
        moved = Table(sources, order)
        return fused.multiply(moved, rows, kernel).cpu(), fused.outer(moved, rows, partners).cpu()

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(run, range(4))
    assert_equal(others, [first] * 3)


def test_operands_that_do_not_match_are_refused(fused, device):
    table, rows = random_table(2, 5, 7, device), torch.zeros(5, 3, device=device)
    for kernel in (
        rows.new_zeros(2, 4, 3),
        rows.new_zeros(3, 3, 3),
        rows.new_zeros(2, 3, 3).half(),
    ):
        with pytest.raises(ValueError, match="The kernel should be"):
            fused.multiply(table, rows, kernel)
    with pytest.raises(ValueError, match="should be 7 rows"):
        fused.outer(table, rows, rows)
    with pytest.raises(ValueError, match="several devices"):
        fused.multiply(table, rows, torch.zeros(2, 3, 3, device="meta"))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_self_check_passes(fused, device, dtype):
    self_check.compare(fused, device, dtype)


@pytest.mark.parametrize("device", [ON_GPU], indirect=True)
def test_a_cuda_graph_replays_the_kernels(fused, device):
    table = random_table(27, 3000, 3000, device)
    rows, kernel = torch.randn(3000, 32, device=device), torch.randn(27, 32, 32, device=device)

    def run():
        return fused.multiply(table, rows, kernel), fused.outer(table, rows, rows)

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = run()
    rows.normal_()
    graph.replay()
    assert_equal(replayed, run())


@pytest.mark.timeout(280)
@pytest.mark.parametrize("is_padded", [False, True])
def test_a_whole_network_equals_the_plain_layers(device, monkeypatch, is_padded):
    coordinates, features, _ = collated([cloud(40, 12), cloud(25, 12, seed=1)])
    reference = sparse.MinkUNet(2, 3, TINY).eval()
    model = copy.deepcopy(reference).to(device)
    with monkeypatch.context() as plain:
        plain.setenv(choice.SWITCH, "0")
        build_maps = sparse.MapBuilder(reference, 2)
        expected = reference.double()(features, coordinates)
        expected.square().sum().backward()
    inputs = features.float().to(device), coordinates.to(device)
    output = model(build_maps.padded(*inputs).unpack()).F[:65] if is_padded else model(*inputs)
    output.square().sum().backward()
    found = [output, *(x.grad for x in model.parameters())]
    wanted = [expected.float(), *(x.grad.float() for x in reference.parameters())]
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5, check_device=False)
