"""The GPU's shortcuts: each gives the plain result, saves what it claims, and checks itself."""

import threading
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import dpengine as dp
from dpengine.hooks import bottlenecks
from dpengine.parallel.batchnorm import fused
from dpengine.parallel.device import checksum, flat, overlap, peers
from dpengine.training.data import staging
from tests.oracle import (
    assert_same_weights,
    cross_entropy,
    engine_for,
    groups,
    in_sequence,
    labelled,
    mlp,
    plain_loop,
    twins,
)
from tests.pretend import cuda_rehearsal
from tests.training.test_read_ahead import Watched

pytestmark = pytest.mark.pretend

GPUS = [0, 1, 2]


def deep():
    return nn.Sequential(*(nn.Linear(5, 5) for _ in range(5)), mlp())


def train_and_compare(make, gpus=GPUS, per_step=3, epochs=4, **options):
    model, reference = twins(make)
    options = {"loss": F.cross_entropy, "batches_per_step": per_step} | options
    engine_for(model, gpus, **options).fit(labelled(), epochs=epochs)
    plain_loop(reference, groups(labelled(), per_step) * epochs, in_sequence)
    assert_same_weights(model, reference)


# Summing during backward


@pytest.fixture
def sums(monkeypatch):
    """With a bucket for each layer. Lists the thread and the size of each NCCL sum."""
    monkeypatch.setattr(flat, "BUCKET_BYTES", 500)
    seen, reduce = [], torch.cuda.nccl.reduce

    def noted(tensors):
        if tensors[0].is_floating_point():  # not the peer check's
            seen.append((threading.current_thread().name, tensors[0].numel()))
        reduce(tensors)

    monkeypatch.setattr(torch.cuda.nccl, "reduce", noted)
    return seen


@pytest.mark.parametrize("per_step", [3, 7])
def test_each_bucket_is_summed_once_a_step_in_one_order_by_one_thread(sums, per_step):
    train_and_compare(deep, per_step=per_step)
    steps = groups(sums, len(sums) // (4 * len(groups(labelled(), per_step))))
    assert len(steps[0]) > 3
    assert all(step == steps[1] for step in steps[1:])
    assert {thread for thread, _ in steps[1]} == {"dpengine-reducer"}


def test_sums_start_before_backward_ends(sums):
    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            for _ in range(3000):
                if len(sums) > before[0]:
                    return grad
                threading.Event().wait(0.01)
            raise TimeoutError

    def step(model, batch):
        hidden = model[0](batch[0])
        return dp.counted(F.cross_entropy, model[1:](Probe.apply(hidden)), batch[1])

    before, engine = [-1], engine_for(deep().double(), GPUS, step=step)
    engine.fit(labelled()[:3], steps=2)
    before[0] = len(sums)
    engine.fit(labelled()[:3])


class Irregular(nn.Module):
    """For the last batch, gradients arrive in a way that the first steps didn't show."""

    def __init__(self, how):
        super().__init__()
        self.how, self.late, self.layers = how, nn.Linear(5, 5), deep()
        self.layers[-1].extra = nn.Parameter(torch.ones(5))

    def forward(self, x):
        x = self.late(x)
        if self.how == "first use" and len(x) == 9:
            x = x * self.layers[-1].extra
        if self.how == "in two parts" and len(x) == 9:
            x = checkpoint(self.layers[4], x, use_reentrant=True)
        if self.how == "side stream" and x.is_cuda:
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            x.record_stream(side)
            with torch.cuda.stream(side):
                x = self.layers[:4](x)
            torch.cuda.current_stream().wait_stream(side)
            x.record_stream(torch.cuda.current_stream())
            return self.layers[4:](x)
        return self.layers(x)


@pytest.mark.parametrize("how", ["first use", "in two parts", "side stream"])
def test_gradients_that_arrive_out_of_order(sums, how, capsys):
    train_and_compare(lambda: Irregular(how))
    assert capsys.readouterr().err.count("arrived after") == (how != "side stream")


def test_a_wrong_sum_is_caught_and_the_step_repeated(sums, monkeypatch):
    real = overlap.OverlappedSum._sum

    def wrong(self, bucket):
        bucket.padded(1).mul_(1.001)
        real(self, bucket)

    monkeypatch.setattr(overlap.OverlappedSum, "_sum", lambda *args: _after_waits(wrong, *args))
    with pytest.warns(RuntimeWarning, match="DPENGINE_OVERLAP=0") as caught:
        train_and_compare(deep)
    assert len(caught) == 1


def _after_waits(function, *args):
    for gpu in GPUS:
        torch.cuda.synchronize(gpu)
    function(*args)


def test_summing_during_backward_can_be_switched_off(sums, monkeypatch):
    monkeypatch.setenv("DPENGINE_OVERLAP", "0")
    train_and_compare(deep)
    assert {thread for thread, _ in sums} == {threading.current_thread().name}


# Copying batches ahead


@pytest.fixture
def copies(monkeypatch):
    """The thread and the stream of each copy that is made ahead."""
    seen, copy = [], staging.to_device

    def noted(tensor, device):
        seen.append((device.index, threading.current_thread(), torch.cuda.current_stream(device)))
        return copy(tensor, device)

    monkeypatch.setattr(staging, "to_device", noted)
    return seen


@pytest.mark.parametrize("split", [False, True])
def test_each_replicas_thread_copies_its_next_batch_on_a_side_stream(copies, split):
    model, reference = twins(mlp)
    engine_for(model, GPUS, loss=F.cross_entropy, split=split).fit(Watched(), epochs=2)
    plain_loop(reference, groups(labelled(), 1 if split else 3) * 2, cross_entropy)
    assert_same_weights(model, reference)
    assert len({thread for _, thread, _ in copies}) == len(set(copies)) == 3
    assert all(stream != torch.cuda.default_stream(gpu) for gpu, _, stream in copies)


def test_a_hook_can_still_edit_the_batches(copies):
    class Halve:
        def on_step_start(self, state):
            for x, _ in state.batches:
                x.numpy()[:] /= 2

    model, reference = twins(mlp)
    engine_for(model, GPUS, loss=F.cross_entropy, hooks=[Halve()]).fit(Watched())
    plain_loop(reference, groups([(x / 2, y) for x, y in labelled()], 3), cross_entropy)
    assert_same_weights(model, reference)


@pytest.mark.parametrize("event", ["on_step_start", "on_gradients", "on_step_end"])
def test_a_checkpoint_with_batches_on_the_gpus_resumes_exactly(copies, event):
    unbroken, resumed = twins(mlp)
    hook = type("Save", (), {event: lambda _, state: state.step == 1 and state.save("saved.pt")})()
    engine_for(unbroken, GPUS, loss=F.cross_entropy, hooks=[hook]).fit(Watched(noise=1), epochs=2)
    engine = engine_for(resumed, GPUS, loss=F.cross_entropy)
    engine.fit(Watched(noise=1), epochs=2, resume="saved.pt")
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    assert copies


def test_a_wrong_copy_is_caught(monkeypatch):
    monkeypatch.setattr(staging, "to_device", lambda x, device: torch.zeros_like(x, device=device))
    model, reference = twins(mlp)
    with pytest.warns(RuntimeWarning, match="DPENGINE_STAGING=0") as caught:
        engine_for(model, GPUS, loss=F.cross_entropy).fit(Watched())
    plain_loop(reference, groups(labelled(), 3), cross_entropy)
    assert_same_weights(model, reference)
    assert len(caught) == 1


# Frozen weights


def with_backbone():
    backbone = nn.Sequential(nn.Linear(5, 300), nn.Linear(300, 300), nn.Linear(300, 5))
    return nn.Sequential(backbone.requires_grad_(False), mlp())


class Traffic(list):
    def on_step_start(self, state):
        self.before = cuda_rehearsal.counters()[1]["nccl_bytes"]

    def on_step_end(self, state):
        self.append(cuda_rehearsal.counters()[1]["nccl_bytes"] - self.before)


def swap_rows(weight):
    weight.data[[0, 1]] = weight.data[[1, 0]]


@pytest.mark.parametrize(
    ("edit", "is_sent_from_then_on"),
    [
        (lambda weight: weight.data.mul_(0.5), True),
        (lambda weight: weight.data.neg_(), True),
        (swap_rows, True),
        (lambda weight: setattr(weight, "data", weight.data + 1e-3), True),
        (lambda weight: weight.mul_(0.5), False),
    ],
)
def test_frozen_weights_are_sent_only_when_they_change(edit, is_sent_from_then_on):
    class Edit:
        def on_step_end(self, state):
            if state.step == 5:
                edit(state.model[0][1].weight)

    def loss_of(model, numbered):
        if numbered[0] == 5:
            edit(model[0][1].weight)
        return cross_entropy(model, numbered[1])

    model, reference = twins(with_backbone)
    batches, traffic = labelled()[:3], Traffic()
    engine_for(model, GPUS, loss=F.cross_entropy, hooks=[traffic, Edit()]).fit(batches, steps=7)
    plain_loop(reference, enumerate([batches] * 7), loss_of)
    assert_same_weights(model, reference)
    is_sent = [count > 10**5 for count in traffic]
    assert is_sent == [True, True, False, True, False, True, is_sent_from_then_on]


def test_a_checksum_that_does_not_work_is_not_used(monkeypatch):
    monkeypatch.setattr(checksum, "works_on", lambda device: False)
    with pytest.warns(RuntimeWarning, match="DPENGINE_SKIP_FROZEN=0"):
        train_and_compare(with_backbone, epochs=1, hooks=[traffic := Traffic()])
    assert min(traffic) > 10**5


# Synced BatchNorm


def normalized():
    return nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), mlp())


def test_every_gpu_does_the_same_work_for_a_synced_layer():
    def launches(layers):
        model = nn.Sequential(nn.Linear(5, 5), *(nn.BatchNorm1d(5) for _ in range(layers)), mlp())
        engine = engine_for(model.double(), GPUS, loss=F.cross_entropy, sync_bn=True)
        engine.fit(labelled([4] * 3), steps=4)
        with cuda_rehearsal.counting() as used:
            engine.fit(labelled([4] * 3))
        return [device["launches"] for device in used[:3]]

    more = [after - before for before, after in zip(launches(1), launches(11), strict=True)]
    assert max(more) - min(more) < 10  # ten more layers, and less than one launch for each
    assert max(more) <= 10 * 16


def test_faulty_kernels_are_not_used(monkeypatch):
    real = torch.batch_norm_backward_elemt
    monkeypatch.setattr(torch, "batch_norm_backward_elemt", lambda *args: real(*args) * 1.1)
    fused.kernel_fault.cache_clear()
    model, reference = twins(normalized)
    try:
        with pytest.warns(RuntimeWarning, match="DPENGINE_FUSED_NORM=0"):
            engine_for(model, GPUS, loss=F.cross_entropy, sync_bn=True).fit(labelled()[:6])
    finally:
        fused.kernel_fault.cache_clear()
    plain_loop(reference, groups(labelled()[:6], 3), cross_entropy)
    assert_same_weights(model, reference)


# Smaller things


@pytest.mark.parametrize(("dtype", "is_fused"), [(torch.float32, True), (torch.complex64, None)])
def test_the_default_optimizer_is_fused_where_it_can_be(dtype, is_fused):
    seen = []
    hook = type("Look", (), {"on_step_end": lambda _, state: seen.extend(state.optimizers)})()
    options = {"step": lambda model, x: model(x).abs().sum(), "optimizer": None, "hooks": [hook]}
    engine_for(nn.Linear(2, 2, dtype=dtype), GPUS, **options).fit([torch.ones(2, dtype=dtype)])
    assert seen[0].defaults["fused"] is is_fused


def test_one_bad_pair_leaves_nccl_to_the_others(monkeypatch):
    for gpu in range(4):
        torch.ones(1, device=gpu)
    monkeypatch.setattr(peers, "_try_copy", lambda *pair: {x.index for x in pair} != {1, 2})
    with cuda_rehearsal.counting() as used:
        train_and_compare(deep, [0, 1, 2, 3], per_step=4)
    assert [device["nccl_calls"] > 0 for device in used] == [True, True, False, True]


@pytest.mark.parametrize(
    ("waiting", "options", "is_suggested"),
    [(0.02, {}, True), (0.5, {}, False), (0.02, {"cuda_graphs": True}, False)],
)
def test_graphs_are_suggested_to_a_run_that_python_holds_back(
    monkeypatch, capsys, waiting, options, is_suggested
):
    def totals(state):
        return Counter(all=10**6 * state.step, reduce=waiting * 10**6 * state.step)

    monkeypatch.setattr(bottlenecks, "_totals", totals)
    options = options | {"loss": F.cross_entropy, "hooks": [dp.hooks.Bottlenecks("1 step")]}
    engine_for(mlp().double(), [0], **options).fit(labelled([4] * 30))
    assert capsys.readouterr().err.count("try Engine(..., cuda_graphs=True)") == is_suggested


@pytest.mark.parametrize(("how", "cuda_graphs"), [("first use", False), ("regular", True)])
def test_a_repeated_step_advances_an_averaged_teacher_once(how, cuda_graphs, sums, capsys):
    def step(model, batch):
        model.teacher.data.add_(1)
        return dp.counted(F.cross_entropy, model(batch[0]), batch[1])

    model = Irregular(how).double()
    model.teacher = nn.Parameter(torch.zeros(70_000), requires_grad=False)
    batches = labelled([4] * 6 * len(GPUS) + [9] * len(GPUS))
    engine_for(model, GPUS, step=step, cuda_graphs=cuda_graphs).fit(batches)
    assert model.teacher.unique().tolist() == [7]
    assert cuda_graphs or "Running this step again" in capsys.readouterr().err


def test_a_step_that_counts_nothing_leaves_no_nan_in_the_buckets():
    batches = labelled([4] * 16)
    for _, labels in batches[4:8]:
        labels.fill_(-100)
    hook = SimpleNamespace(on_step_end=lambda state: norms.append(state.grad_norm))
    norms, options = [], {"loss": nn.CrossEntropyLoss(), "batches_per_step": 4, "hooks": [hook]}
    engine_for(mlp().double(), GPUS[:2], **options).fit(batches)
    assert all(norm > 0 for norm in norms[2:])
