"""Several GPUs on torch's CUDA build: values, the order of streams, and counts of the traffic."""

import json
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dpengine as dp
from dpengine.parallel.device import peers
from tests import scenarios
from tests.launching import python
from tests.oracle import (
    assert_close,
    assert_same_weights,
    cross_entropy,
    engine_for,
    groups,
    labelled,
    mlp,
    plain_loop,
    twins,
)
from tests.pretend import cuda_rehearsal

pytestmark = pytest.mark.pretend


def total(used, name):
    return sum(device[name] for device in used)


# Which GPUs are opened

ONLY_LISTED = """
import json, sys, cuda_rehearsal, torch, dpengine as dp
from torch.utils.data import DataLoader, TensorDataset

devices = sys.argv[1].split(",")
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.Dropout())
loader = DataLoader(TensorDataset(torch.randn(16, 2), torch.randn(16, 2)), 4, num_workers=1)
hooks = [dp.hooks.WeightAverage(), dp.hooks.ReleaseCache("1 step"), dp.hooks.Profiler(1, 0)]
engine = dp.Engine(
    model, devices, loss=torch.nn.MSELoss(), sync_bn=True, run_dir="run", hooks=hooks
)
engine.check(loader)
engine.fit(loader, loader)
engine.fit(loader, loader, epochs=2, resume=True)
engine.evaluate(loader)
list(engine.predict(loader))
engine.export("weights.pt")
dp.DataParallel(model, devices)(torch.randn(8, 2)).sum().backward()
print(json.dumps([device["contexts"] for device in cuda_rehearsal.counters()]))
"""


@pytest.mark.parametrize(("names", "contexts"), [("2,1", [0, 1, 1, 0]), ("cpu,3", [0, 0, 0, 1])])
def test_only_the_listed_gpus_are_opened(names, contexts):
    output, status = python("-c", ONLY_LISTED, names)
    assert status == 0, output
    assert json.loads(output.splitlines()[-1]) == contexts


@pytest.mark.parametrize("source", [torch.randn(3, 4).t(), torch.randn(6, dtype=torch.cfloat)])
def test_a_copy_through_the_host_is_differentiable_and_does_not_wait(source, monkeypatch):
    monkeypatch.setattr(peers, "can_copy", lambda *_: False)
    x = source.cuda(2).requires_grad_()
    with cuda_rehearsal.counting() as used:
        y = dp.gather([x.conj()[::2]], 1)
        y.abs().square().sum().backward()
    assert (total(used, "syncs"), total(used, "peer_bytes")) == (0, 0)
    assert_close(y.cpu(), source.conj()[::2].resolve_conj())
    assert torch.allclose(x.grad[::2].cpu(), 2 * source[::2])


# Moving between devices


@pytest.mark.parametrize(
    "make",
    [
        torch.optim.Adagrad,  # makes its state at once
        torch.optim.AdamW,
        lambda weights: torch.optim.AdamW(weights, fused=True),
    ],
)
def test_the_optimizers_state_follows_the_model(make):
    model, reference = twins(mlp)
    optimizer = make(model.parameters())
    for devices in ([0, 1], [3, 2], ["cpu", "cpu"], [1, 0]):
        engine_for(model, devices, loss=F.cross_entropy, optimizer=optimizer).fit(labelled())
    plain_loop(reference, groups(labelled(), 2) * 4, cross_entropy, make(reference.parameters()))
    assert_same_weights(model, reference)


def test_fit_goes_on_after_the_user_moved_the_model():
    model, reference = twins(mlp)
    engine = engine_for(model, [0, 1], loss=F.cross_entropy)
    for place in ("cpu", 3):
        engine.fit(labelled())
        model.to(place)
    assert engine.evaluate(labelled())["loss"] > 0
    plain_loop(reference, groups(labelled(), 2) * 2, cross_entropy)
    assert_same_weights(model, reference)


@pytest.mark.parametrize(
    ("first", "second"),
    [([0, 1], [3, 2]), ([1, 2], ["cpu", "cpu"]), (["cpu", "cpu"], [2, 1]), ([0, 1], [3])],
    ids=str,
)
def test_a_run_resumes_on_other_devices(first, second):
    reference = twins(mlp)[0]
    for devices, steps in [(first, 3), (second, 8)]:
        model = twins(mlp)[0]
        options = {"optimizer": torch.optim.AdamW(model.parameters()), "default_hooks": True}
        engine = engine_for(model, devices, loss=F.cross_entropy, run_dir="run", **options)
        engine.fit(labelled(), steps=steps, resume=True)
    optimizer = torch.optim.AdamW(reference.parameters())
    plain_loop(reference, groups(labelled(), 2) * 2, cross_entropy, optimizer)
    assert_same_weights(model, reference)


def test_dropout_resumes_bit_for_bit_on_other_gpus():
    def trained(run_dir, *legs):
        for devices, steps in legs:
            model = twins(lambda: nn.Sequential(nn.Dropout(), mlp()))[0]
            options = {"run_dir": run_dir, "default_hooks": True, "seed": 0}
            engine = engine_for(model, devices, loss=F.cross_entropy, **options)
            engine.fit(labelled(), steps=steps, resume=True)
        return model.cpu().state_dict()

    broken = trained("broken", ([0, 1], 3), ([3, 2], 8))
    torch.testing.assert_close(broken, trained("whole", ([0, 1], 8)), rtol=0, atol=0)


# Data types

ODD_DTYPES = [torch.int16, torch.uint16, torch.uint32, torch.uint64, torch.bool]
ODD_DTYPES += [torch.float8_e4m3fn, torch.float8_e5m2, torch.complex64, torch.bfloat16]


@pytest.mark.parametrize("dtype", ODD_DTYPES, ids=str)
def test_a_buffer_may_have_any_dtype(dtype):
    model, seen = mlp().double(), []
    model.register_buffer("table", torch.ones(6).to(dtype))

    def step(model, batch):
        seen.append(model.table.cpu().to(torch.complex64).sum().item())
        return cross_entropy(model, [batch])

    hooks = [dp.hooks.WeightAverage()]
    engine_for(model, [0, 1], step=step, hooks=hooks).fit(labelled(), labelled())
    assert set(seen) == {6}
    assert dp.replicate(model, [0, 1, 2])[2].table.cpu().to(torch.complex64).sum() == 6


def test_a_gradient_may_be_a_conjugate_view():
    class Phases(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.full([3], 1 + 2j, dtype=torch.complex128))

        def forward(self, x):
            return (x[:, :3] * self.weight.conj()).abs()

    engine_for(model := Phases(), [0, 1], loss=F.cross_entropy).fit(labelled())
    plain_loop(reference := Phases(), groups(labelled(), 2), cross_entropy)
    assert_same_weights(model, reference)


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", torch.half), ("bf16", torch.bfloat16)])
def test_half_precision_agrees_with_autocast_and_a_grad_scaler(precision, dtype):
    def loss_of(model, batches):
        with torch.autocast("cuda", dtype):
            return cross_entropy(model, batches)

    def step(model, batch):
        logits = model(batch[0])
        assert logits.dtype == dtype
        return dp.counted(F.cross_entropy, logits, batch[1])

    batches = [(x.float(), y) for x, y in labelled()]
    model, reference = (each.float().cuda() for each in twins(mlp))
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, reference)]
    scaled = dp.Precision(precision, loss_scale=1024)
    engine_for(model, [0, 1], step=step, precision=scaled, optimizer=optimizers[0]).fit(batches)
    scaler = torch.amp.GradScaler(init_scale=1024)
    for group in groups([(x.cuda(), y.cuda()) for x, y in batches], 2):
        optimizers[1].zero_grad()
        scaler.scale(loss_of(reference, group)).backward()
        scaler.step(optimizers[1])
        scaler.update()
    tolerance = torch.finfo(dtype).eps / 4
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=tolerance)


def test_an_overflow_in_fp16_halves_the_scale_and_leaves_the_weights():
    model = mlp()
    before = model[0].weight.clone()
    scales = type("Scales", (list,), {"on_step_end": lambda x, state: x.append(state.loss_scale)})()
    options = {"step": lambda model, x: model(x).sum(), "precision": "fp16", "hooks": [scales]}
    engine_for(model, [0, 1], **options).fit([torch.full((64, 5), 0.1)] * 4)
    assert scales == [2**16, 2**15]
    assert torch.equal(model[0].weight.cpu(), before)


def test_replicas_on_one_gpu_may_each_flatten_an_rnn(monkeypatch):
    @torch.no_grad()
    def flatten_as_cudnn_does(self):
        weights = self._flat_weights
        parts = torch.cat([x.flatten() for x in weights]).split([x.numel() for x in weights])
        for weight, part in zip(weights, parts, strict=True):
            weight.set_(part.view_as(weight))

    class Reader(nn.LSTM):
        def forward(self, x):
            self.flatten_parameters()
            return super().forward(x[..., None])[0][:, -1]

    model, reference = twins(lambda: Reader(1, 3, batch_first=True))
    plain_loop(reference, groups(labelled(), 3) * 2, cross_entropy)
    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", flatten_as_cudnn_does)
    engine_for(model, [0, 0, 1], loss=F.cross_entropy).fit(labelled(), epochs=2)
    assert_same_weights(model, reference)


def test_the_built_in_layers_add_no_floats_with_atomics():
    from torch.utils._python_dispatch import TorchDispatchMode

    from dpengine.lidar.lovasz import lovasz_softmax

    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.is_floating_point():
                seen.add(func.overloadpacket.__name__.rstrip("_"))
                if func.overloadpacket.__name__.startswith("index_add"):
                    repeats.append(len(args[2]) - len(args[2].unique()))
            return result

    seen, repeats = set(), []
    sample = dp.sparse.make_sample(torch.rand(300, 3), torch.rand(300, 2), 0.2)
    batch = {name: x.cuda() for name, x in dp.sparse.collate([sample]).items()}
    model = dp.sparse.PointVoxelNet(2, 5, 3, "narrow").cuda().eval()
    names = ("features", "coordinates", "point_features", "point_voxel")
    with Operations():
        logits = model(*(batch[name] for name in names))["logits"]
        lovasz_softmax(logits, torch.arange(300).cuda() % 3).backward()
    assert "mm" in seen
    assert not any(repeats)  # with distinct rows, the order of additions doesn't matter
    assert not seen & {"cumsum", "scatter_reduce", "index_reduce"}


# Streams


@pytest.mark.parametrize("gpus", [[0], [1], [0, 1, 2]], ids=str)
@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("through_the_host", [False, True])
def test_the_users_side_streams(gpus, wrapped, through_the_host, monkeypatch):
    path = "dpengine.parallel.device.cuda.peer_copy_would_open_a_gpu"
    monkeypatch.setattr(path, lambda: through_the_host)
    model, reference = (x.cuda() for x in twins(mlp))
    batches = [(x.cuda(), y.cuda()) for x, y in labelled()]
    plain_loop(reference, groups(batches, 3), cross_entropy)
    torch.cuda.synchronize()
    try:
        for gpu in gpus:
            torch.cuda.set_stream(torch.cuda.Stream(gpu))
        torch.cuda.set_device(0)
        if wrapped:
            plain_loop(dp.DataParallel(model, [0, 1, 2]), groups(batches, 3), cross_entropy)
        else:
            engine_for(model, [0, 1, 2], loss=F.cross_entropy).fit(batches)
        assert_close(model.state_dict(), reference.state_dict())
    finally:
        for gpu in reversed(range(3)):
            torch.cuda.synchronize(gpu)
            torch.cuda.set_stream(torch.cuda.default_stream(gpu))


def test_a_gpu_that_never_finishes_is_named(monkeypatch):
    warned, messages = threading.Event(), []
    monkeypatch.setattr(torch.cuda.Stream, "query", lambda stream: stream.device.index != 2)
    wait = type("Wait", (), {"on_gradients": lambda *_: warned.wait(30)})()
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda text, *_: messages.append(str(text)) or warned.set()
        hooks = [dp.hooks.Faults(stuck_after="0.5 s"), wait]
        engine_for(mlp().double(), [1, 2], loss=F.cross_entropy, hooks=hooks).fit(labelled())
    assert "cuda:2 has not finished" in messages[0]
    assert "cuda:1 has not" not in messages[0]


# Memory


def test_a_step_that_runs_out_of_memory_runs_again_in_pieces(capsys):
    def make():
        return nn.Sequential(nn.Linear(5, 4096), nn.Tanh(), nn.Linear(4096, 3))

    model, reference = twins(make)
    batches = labelled([8, 4096])  # one activation of the larger takes 128 MiB
    engine = engine_for(model, [0, 3], loss=F.cross_entropy)
    torch.cuda.empty_cache()
    cuda_rehearsal.set_memory(3, torch.cuda.memory_reserved(3) + 200 * 2**20)
    try:
        engine.fit(batches)
    finally:
        cuda_rehearsal.set_memory(3, 40 * 2**30)
    assert "Out of memory: running this step again" in capsys.readouterr().err
    plain_loop(reference, [batches], cross_entropy)
    assert_same_weights(model, reference)


@pytest.mark.parametrize(
    "text",
    [
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
def test_each_librarys_words_for_it_are_known(text):
    def step(model, batch):
        if len(batch[0]) > 6:
            raise RuntimeError(text)
        return dp.counted(F.cross_entropy, model(batch[0]), batch[1])

    model, reference = twins(mlp)
    engine_for(model, [0, 1], step=step).fit(labelled())
    plain_loop(reference, groups(labelled(), 2), cross_entropy)
    assert_same_weights(model, reference)


# Traffic


@pytest.mark.parametrize("replicas", [2, 3])
@pytest.mark.parametrize("rounds", [1, 3])
@pytest.mark.parametrize("count_on_device", [False, True])
def test_traffic_of_a_step(replicas, rounds, count_on_device):
    def step(model, batch):
        logits, labels = model(batch[0]), batch[1]
        count = (labels >= 0).sum() if count_on_device else len(labels)
        return {
            "loss": dp.Mean(F.cross_entropy(logits, labels), count),
            "right": dp.Sum((logits.argmax(1) == labels).sum()),
            "logits": logits,
        }

    batches = labelled([4] * replicas * rounds)
    options = {"step": step, "batches_per_step": len(batches), "clip_norm": 1}
    engine = engine_for(mlp().double(), list(range(replicas)), **options)
    engine.fit(batches, epochs=2)
    with cuda_rehearsal.counting() as used:
        engine.fit(batches)
    assert total(used, "syncs") == 1
    assert total(used, "h2d_bytes") == sum(x.nbytes + y.nbytes for x, y in batches)
    assert [device["nccl_calls"] for device in used[:replicas]] == [2] * replicas


def test_large_outputs_stay_on_their_device():
    def step(model, batch):
        return {"loss": cross_entropy(model, [batch]), "image": batch[0].new_ones(10**5)}

    engine = engine_for(mlp().double(), [0, 1], step=step)
    with cuda_rehearsal.counting() as used:
        engine.fit(labelled(), labelled())
    assert 0 < sum(total(used, f"{way}_bytes") for way in ("d2h", "peer", "nccl")) < 10**5


def test_evaluation_broadcasts_once_and_reads_once_a_round():
    engine = engine_for(mlp().double(), [0, 1, 2], loss=F.cross_entropy)
    with cuda_rehearsal.counting() as used:
        engine.evaluate(labelled())
    assert (used[0]["nccl_calls"], total(used, "syncs")) == (1, 3)


# Two processes of two GPUs


@pytest.mark.timeout(400)
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_two_processes_on_nccl_get_what_one_would():
    output, status = python("-m", "tests.scenarios", "gpus")
    assert status == 0, output[-6000:]

    def results(name):
        return [torch.load(f"gpus-{name}-{process}.pt", "cpu") for process in range(2)]

    for scenario in scenarios.ALIKE:
        assert_close(results(scenario.__name__), [scenario([0, 1, 2, 3])] * 2)
    reference = scenarios.built()
    plain_loop(reference, groups(labelled(), 4) * 2, cross_entropy)
    assert_close(results("streamed")[1][0], reference.state_dict())
    assert_close(*results("local_sgd"))
    assert_close(results("local_sgd_with_one_overlap"), results("local_sgd"))
    assert [was_replayed for _, was_replayed in results("graphed")] == [True, True]
    for gpus, (contexts, nccl_calls) in zip(scenarios.GPUS, results("backend"), strict=True):
        assert [gpu for gpu in range(4) if contexts[gpu]] == gpus
        assert nccl_calls[gpus[0]] > 0
