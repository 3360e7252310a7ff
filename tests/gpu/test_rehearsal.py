"""The pretend GPUs' own tests: their values, and the faults that they must catch."""

import copy
import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.cuda import comm, nccl
from torch.nn import functional as F
from torch.testing import assert_close

from tests.pretend import cuda_rehearsal

pytestmark = pytest.mark.pretend


def python(code, **settings):
    """Run in a new process, without this folder on its path unless a setting says so."""
    environment = os.environ | {"PYTHONPATH": ""} | settings
    command = [sys.executable, "-c", f"import torch\n{code}"]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def gradients(model, inputs):
    output = model(inputs)
    (output[0] if isinstance(output, tuple) else output).square().sum().backward()
    return [weight.grad.cpu() for weight in model.parameters()]


# ---- Values


def test_data_parallel_gives_the_cpus_gradients():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16, 2)).double()
    inputs = torch.randn(7, 3, 4, 4, dtype=torch.float64)
    parallel = nn.DataParallel(copy.deepcopy(model).cuda(), [0, 1])
    with cuda_rehearsal.counting() as used:
        assert_close(gradients(parallel, inputs), gradients(model, inputs))
    assert [device["nccl_calls"] for device in used[:3]] == [2, 2, 0]


@pytest.mark.parametrize(
    "layer",
    [
        nn.LSTM(4, 3),
        nn.GRU(4, 3),
        nn.RMSNorm(4),
        nn.BatchNorm1d(6),
        nn.ConvTranspose1d(6, 4, 3, stride=2, output_padding=1, groups=2),
        nn.TransformerEncoderLayer(4, 2, 8, dropout=0),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_a_layer_gives_the_cpus_gradients(layer):
    inputs, on_gpu = (
        torch.randn(5, 6, 4, dtype=torch.float64),
        copy.deepcopy(layer.double()).cuda(1),
    )
    assert_close(gradients(on_gpu, inputs.cuda(1)), gradients(layer, inputs))
    assert_close(on_gpu.cpu().state_dict(), layer.state_dict())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 2],
        lambda x: x.masked_select(x > 2),
        lambda x: x.clone().index_put_((x > 2,), x[x > 2] * 2),
        lambda x: x.unique(return_inverse=True, return_counts=True),
        lambda x: x.flatten().bincount(),
        lambda x: x[0].repeat_interleave(x[1]),
        lambda x: x.to_sparse().add(x.to_sparse()).coalesce().to_dense(),
        lambda x: torch.linalg.inv(x[:, :3].double()),
    ],
)
def test_shapes_may_depend_on_values(function):
    x = torch.tensor([[1, 5, 2, 2], [3, 0, 1, 2], [7, 1, 1, 4]])
    assert_close(function(x.cuda(1)), function(x), check_device=False)


def test_a_gradient_scaler_skips_a_step_that_overflows():
    model = nn.Linear(4, 3).cuda()
    optimizer, scaler = (
        torch.optim.AdamW(model.parameters(), fused=True),
        torch.amp.GradScaler(init_scale=2.0**20),
    )
    before = model.weight.clone()
    with torch.autocast("cuda"):
        output = model(torch.ones(2, 4, device="cuda"))
        loss = F.cross_entropy(output, torch.tensor([0, 1], device="cuda"))
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (output.dtype, scaler.get_scale()) == (torch.float16, 2.0**19)
    assert torch.equal(model.weight, before)


def test_each_device_follows_its_own_generator():
    def draw(device):
        return F.dropout(torch.rand(100, device=device)).cpu()

    torch.manual_seed(1)
    host, state = torch.get_rng_state(), torch.cuda.get_rng_state(0)
    first, second = draw(0), draw(0)
    assert not torch.equal(first, second)
    assert torch.equal(draw(1), first)
    torch.cuda.set_rng_state(state, 0)
    assert torch.equal(draw(0), first)
    assert torch.equal(torch.get_rng_state(), host)


def test_collectives():
    parts = [torch.arange(6.0, device=device) * (device + 1) for device in range(3)]
    assert comm.reduce_add(parts, destination=1).tolist() == [0, 6, 12, 18, 24, 30]
    shares = [torch.empty(2, device=device) for device in range(3)]
    nccl.reduce_scatter(parts, shares)
    wholes = [torch.empty_like(part) for part in parts]
    nccl.all_gather(shares, wholes)
    nccl.all_reduce(parts)
    assert all(each.tolist() == [0, 6, 12, 18, 24, 30] for each in parts + wholes)


def test_ddp_averages_gradients_between_processes(tmp_path):
    code = f"""
import os
rank = int(os.environ["RANK"])
torch.distributed.init_process_group("nccl", "file://{tmp_path}/store", rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).cuda(rank), [rank])
model(torch.full([1], rank + 1.0, device=rank)).backward()
print(model.module.weight.grad.item())
torch.distributed.destroy_process_group()
"""
    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(lambda rank: python(code, RANK=rank), "01"):
            assert result.stdout == "1.5\n", result.stderr


def fused_batch_norm(shards, grads, layer):
    """Forward and backward on the five ops of synced BatchNorm, with a GPU for each shard."""
    eps, home = layer.eps, layer.weight.device
    pairs = [(x, grad) for x, grad in zip(shards, grads, strict=True) if len(x)]
    each = zip(*(torch.batch_norm_stats(x, eps) for x, _ in pairs), strict=True)
    means, invstds = (torch.stack([x.to(home) for x in column]) for column in each)
    counts = torch.tensor([x[:, 0].numel() for x, _ in pairs], dtype=torch.int32, device=home)
    running = (layer.running_mean, layer.running_var, layer.momentum)
    statistics = torch.batch_norm_gather_stats_with_counts(
        pairs[0][0].to(home), means, invstds, *running, eps, counts.to(means.dtype)
    )

    def beside(x, *tensors):
        return [tensor.detach().to(x.device) for tensor in tensors]

    outputs = [
        torch.batch_norm_elemt(x, *beside(x, *layer.parameters(), *statistics), eps)
        for x, _ in pairs
    ]
    parts = [
        torch.batch_norm_backward_reduce(g, x, *beside(x, *statistics, layer.weight), *[True] * 3)
        for x, g in pairs
    ]
    sums = [sum(x.to(home) for x in column) for column in zip(*parts, strict=True)]
    input_grads = [
        torch.batch_norm_backward_elemt(
            g, x, *beside(x, *statistics, layer.weight, *sums[:2], counts)
        )
        for x, g in pairs
    ]
    return [torch.cat([x.cpu() for x in column]) for column in (outputs, input_grads)] + sums[2:]


@pytest.mark.parametrize("rows", [(4, 3, 2), (1, 1, 5), (0, 1, 3), (2, 0, 1)], ids=str)
@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((3,), torch.contiguous_format),
        ((3, 2, 4), torch.contiguous_format),
        ((3, 2, 4), torch.channels_last),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_synced_batch_norms_ops_give_the_whole_batchs_results(rows, shape, layout, dtype):
    x, grad = (torch.randn(sum(rows), *shape).to(dtype, memory_format=layout) for _ in range(2))
    precise = torch.promote_types(dtype, torch.float32)
    layer = nn.BatchNorm1d(3, dtype=precise)
    nn.init.normal_(layer.weight), nn.init.normal_(layer.bias)
    on_gpu = copy.deepcopy(layer).cuda()
    shards, grads = ([part.cuda(i) for i, part in enumerate(y.split(rows))] for y in (x, grad))
    found = fused_batch_norm(shards, grads, on_gpu)

    x = x.to(precise).requires_grad_()
    output = F.batch_norm(x, layer.running_mean, layer.running_var, *layer.parameters(), True)
    x_grad, *own_grads = torch.autograd.grad(output, [x, *layer.parameters()], grad.to(precise))
    assert_close(found, [output.to(dtype), x_grad.to(dtype), *own_grads], check_device=False)
    assert_close(on_gpu.cpu().state_dict(), layer.state_dict())


def test_an_empty_shard_spoils_the_gathered_statistics_as_on_a_gpu():
    x, zeros, counts = torch.ones(2, 3, device=0), torch.zeros(2, 3, device=0), [0.0, 2.0]
    statistics = torch.batch_norm_gather_stats_with_counts(
        x, zeros, zeros + 1, None, None, 0.1, 1e-5, torch.tensor(counts, device=0)
    )
    assert all(each.isnan().all() for each in statistics)


def test_torchs_sync_batch_norm_runs_between_processes(tmp_path):
    code = f"""
import os
rank = int(os.environ["RANK"])
torch.distributed.init_process_group("nccl", "file://{tmp_path}/store", rank=rank, world_size=3)
torch.manual_seed(0)
whole = torch.randn(4, 2, dtype=torch.float64, requires_grad=True)
expected = torch.nn.functional.batch_norm(whole, None, None, training=True)
expected.pow(3).sum().backward()
rows = [slice(0), slice(1), slice(1, 4)][rank]
x = whole[rows].detach().cuda(rank).requires_grad_()
output = torch.nn.SyncBatchNorm(2).double().cuda(rank)(x)
output.pow(3).sum().backward()
torch.testing.assert_close(output.cpu(), expected[rows])
if rank:
    torch.testing.assert_close(x.grad.cpu(), whole.grad[rows])
torch.distributed.destroy_process_group()
"""
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(lambda rank: python(code, RANK=rank), "012"):
            assert result.returncode == 0, result.stderr


# ---- Planted faults


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda x: x + x.cuda(1), "Expected all tensors to be on the same device"),
        (lambda x: x @ x.cpu(), "Expected all tensors to be on the same device"),
        (lambda x: F.conv1d(x, x[None].cuda(1)), "Expected all tensors to be on the same device"),
        (lambda x: torch.cat([x, x.cuda(1)]), "Expected all tensors to be on the same device"),
        (lambda x: x.cpu()[x > 0], "indices should be either on cpu or on the same device"),
        (lambda x: x.numpy(), "can't convert cuda:0 device type tensor to numpy"),
        (lambda x: x.normal_(generator=torch.Generator()), "Expected a 'cuda' device type"),
        (lambda x: x.long() @ x.long(), "not implemented for 'Long'"),  # the CPU has this one
        (lambda x: x.cuda(99), "invalid device ordinal"),
    ],
)
def test_a_fault_is_refused_as_on_a_gpu(fault, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        fault(torch.ones(2, 2, device=0))


def test_memory_runs_out():
    torch.cuda.empty_cache()
    _, total = torch.cuda.mem_get_info(2)
    limit = 64 + torch.cuda.memory_reserved(2) // 2**20  # earlier tests leave cuBLAS's workspaces
    cuda_rehearsal.set_memory(2, limit * 2**20)
    try:
        held = torch.zeros(40 * 2**20, dtype=torch.uint8, device=2)
        with pytest.raises(torch.OutOfMemoryError, match=f"GPU 2 .* capacity of {limit}"):
            held + 1
    finally:
        cuda_rehearsal.set_memory(2, total)


def test_a_kernel_without_a_stand_in_fails(capfd):
    x = torch.ones(1, device=0)
    assert ctypes.CDLL("libcuda.so.1").cuLaunchKernel(None, 1, 1, 1, 1, 1, 1, 0, None, None, None)
    with pytest.raises(RuntimeError, match="no kernel image"):
        x + 1
    assert "no stand-in" in capfd.readouterr().err


def test_the_host_cannot_read_device_memory():
    result = python("import ctypes; ctypes.string_at(torch.ones(1, device=0).data_ptr(), 1)")
    assert result.returncode < 0


# ---- Order


def test_a_read_on_another_stream_must_wait():
    side, x = torch.cuda.Stream(), torch.ones(3, device=0)
    with torch.cuda.stream(side), pytest.raises(RuntimeError, match=r"race: aten::sum.* reads"):
        x.sum()
    torch.cuda.synchronize()
    x += 1
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert x.sum() == 6


@pytest.mark.parametrize("is_recorded", [True, False])
def test_memory_that_another_stream_reads_must_not_be_reused(is_recorded):
    side, x = torch.cuda.Stream(), torch.ones(3, device=0)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum()
    if is_recorded:
        x.record_stream(side)
    del x
    if is_recorded:
        torch.ones(3, device=0)
    else:
        with pytest.raises(RuntimeError, match=r"race: aten::fill_.* writes"):
            torch.ones(3, device=0)
    torch.cuda.synchronize()


@pytest.mark.parametrize("is_training", [True, False])
def test_batch_norm_writes_its_running_statistics_in_training(is_training):
    side, layer = torch.cuda.Stream(), nn.BatchNorm1d(3).cuda().train(is_training)
    torch.cuda.synchronize()
    layer(torch.ones(2, 3, device=0))
    race = pytest.raises(RuntimeError, match="race") if is_training else nullcontext()
    with torch.cuda.stream(side), race:
        layer.running_mean.sum()
    torch.cuda.synchronize()


def test_a_copy_to_the_host_arrives_when_it_is_waited_for():
    arriving = torch.ones(3, device=1).to("cpu", non_blocking=True)
    torch.cuda.synchronize(0)
    assert arriving.isnan().all()
    torch.cuda.synchronize(1)
    assert arriving.tolist() == [1, 1, 1]


# ---- Graphs


def test_a_graph_replays_a_training_step():
    def train(is_graphed):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1)
        ).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True, capturable=True)
        batches = torch.randn(4, 6, 4).cuda()
        inputs = batches[0].clone()

        def step():
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()

        step()
        if is_graphed:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
            torch.cuda.synchronize()  # torch 2.11 sets up the generator on the capturing stream
        for batch in batches[1:]:
            inputs.copy_(batch)
            graph.replay() if is_graphed else step()
        return model.state_dict()

    assert_close(train(True), train(False), rtol=0, atol=0)


@pytest.mark.parametrize("wait", ["x.item()", "x.nonzero()", "pool.submit(x.item).result()"])
def test_a_capture_refuses_to_wait(wait):
    result = python(
        "from concurrent.futures import ThreadPoolExecutor\n"
        "x, pool = torch.ones(1, device=0), ThreadPoolExecutor()\n"
        f"with torch.cuda.graph(torch.cuda.CUDAGraph()): {wait}"
    )
    assert "operation not permitted when stream is capturing" in result.stderr


# ---- Counts


def test_counters():
    with cuda_rehearsal.counting() as used:
        x = torch.ones(100).cuda(1)
        (x + 1).cuda(2).sum().item()
    names = ["launches", "syncs", "h2d_bytes", "peer_bytes", "d2h_bytes"]
    counted = [[device[name] for name in names] for device in used[:3]]
    assert counted == [[0, 0, 0, 0, 0], [1, 1, 400, 400, 0], [1, 1, 0, 0, 4]]


def test_threads_have_their_own_current_device():
    with torch.cuda.device(2), ThreadPoolExecutor() as pool:
        assert pool.submit(torch.cuda.current_device).result() == 0
        assert torch.ones(1, device="cuda").device.index == 2


def test_counts_mode_computes_only_integers_and_touches_only_its_device():
    result = python(
        "import cuda_rehearsal\n"
        "x = torch.ones(2**15, 2**15, device=1)\n"
        "(x @ x).sum().item()\n"
        "print(torch.arange(5, device=1).sum().item(), torch.cuda.max_memory_allocated(1) >> 30)\n"
        "print([device['contexts'] for device in cuda_rehearsal.counters()[:3]])",
        CUDA_REHEARSAL_VALUES="0",
        PYTHONPATH=os.environ["PYTHONPATH"],
    )
    assert result.stdout.splitlines() == ["10 8", "[0, 1, 0]"], result.stderr
