"""What forward writes, process-wide switches, and values that are hard to split or to join."""

import copy
import gc
import threading
import weakref
from collections import UserDict
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import distributions, nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrize

import dpengine as dp
from dpengine.parallel.threads import switches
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

CPUS = ["cpu", "cpu"]


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def counted(model, batch):
    return dp.counted(F.cross_entropy, model(batch[0]), batch[1])


# What forward writes


def holding(device="cpu"):
    model = mlp()
    model.register_buffer("total", torch.zeros(5))
    model.scale = nn.Parameter(torch.ones(5), requires_grad=False)
    model.pair, model.table, model.largest = (torch.zeros(5, device=device), 0), {"rows": [0]}, 0.0
    return model


WRITES = {
    "total": lambda model, x: model.total.add_(x),
    "total (through .data)": lambda model, x: model.total.data.add_(x),
    "total (assigned)": lambda model, x: setattr(model, "total", model.total + x),
    "total (resized)": lambda model, x: model.total.resize_(9).fill_(1),
    "scale": lambda model, x: model.scale.mul_(x),
    "pair[0]": lambda model, x: model.pair[0].add_(x),
    "pair[1]": lambda model, x: setattr(model, "pair", (model.pair[0], 1)),
    "table['rows'][0]": lambda model, x: model.table["rows"].insert(0, 7),
    "largest": lambda model, x: setattr(model, "largest", 1.0),
}


@pytest.mark.parametrize("name", WRITES)
def test_one_late_write_on_one_replica_is_reported(devices, name):
    def step(model, batch):
        if len(batch[0]) == 9:
            WRITES[name](model, batch[0].mean(0))
        return counted(model, batch)

    engine = engine_for(holding(devices(1)[0]).double(), devices(2), step=step)
    with pytest.warns(dp.InexactWarning) as caught:
        engine.fit(labelled([4] * 9 + [9] + [4] * 2))
    assert [f"replica in {name.split()[0]}." in str(each.message) for each in caught] == [True]


def test_writes_that_are_the_same_everywhere_are_not_reported(devices):
    def step(model, batch):
        model.total.add_(1)
        model.largest += 1
        return counted(model, batch)

    engine_for(model := holding().double(), devices(2), step=step).fit(labelled([4] * 14))
    assert model.largest == model.total[0] == 7


def test_a_result_that_forward_keeps_is_not_reported():
    model = mlp().double()
    model[1].register_forward_hook(lambda layer, _, output: setattr(layer, "kept", output))
    assert len(list(engine_for(model).predict(labelled()))) == 7
    parallel = dp.DataParallel(model, CPUS)
    for is_training in (False, False, True, True, False, False):
        with torch.set_grad_enabled(is_training):
            parallel(labelled()[1][0])
        copy.deepcopy(model)
    assert len(model[1].kept) == 6


def test_state_in_the_criterion_is_reported():
    class Centred(nn.CrossEntropyLoss):
        def forward(self, output, target):
            self.centre = 0.9 * self.centre + 0.1 * output.detach().mean()
            return super().forward(output, target)

    (criterion := Centred()).register_buffer("centre", torch.zeros(()))
    with pytest.warns(dp.InexactWarning, match="criterion.centre"):
        engine_for(mlp().double(), loss=criterion).fit(labelled())


class SetsItselfUp(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)
        self.register_buffer("is_ready", torch.tensor(False))

    def forward(self, x):
        if not self.is_ready:
            self.bias.data.copy_(x.mean())
            self.is_ready.fill_(True)
        return super().forward(x)


@pytest.mark.parametrize("how", ["evaluate", "predict", "DataParallel"])
def test_setting_up_from_the_first_shard_is_reported(devices, how):
    model = SetsItselfUp().double().to(devices(1)[0])
    engine = engine_for(model, devices(2), loss=F.cross_entropy)
    call = getattr(engine, how, lambda batches: dp.DataParallel(model, devices(2))(batches[1][0]))
    with pytest.warns(dp.InexactWarning, match="replica in bias"):
        list(call(labelled()))


def test_data_parallel_keeps_the_whole_of_a_first_calls_set_up(devices):
    class Lazy(nn.Sequential):
        def forward(self, x):
            if not hasattr(self, "handle"):
                self.handle = self[0].register_forward_hook(lambda _, __, output: -output)
                self.table = (torch.arange(3.0, device=x.device), 3)
            return super().forward(x) + self.table[0]

    (model, reference), x = twins(lambda: Lazy(*mlp())), labelled()[1][0]
    parallel = dp.DataParallel(model.to(devices(1)[0]), devices(2))
    for call in (parallel, parallel, lambda x: model(x.to(devices(1)[0]))):
        assert_close(call(x), reference(x))


def test_data_parallel_reports_a_late_write():
    def count_single_rows(model, args):
        if len(args[0]) == 1:
            model.total.add_(1)

    parallel = dp.DataParallel(model := holding(), CPUS)
    model.register_forward_pre_hook(count_single_rows)
    parallel(torch.ones(4, 5)), parallel(torch.ones(4, 5))
    with pytest.warns(dp.InexactWarning, match="replica in total"):
        parallel(torch.ones(3, 5))


def test_a_late_edit_of_a_batch_that_is_run_again_is_reported():
    def step(model, batch):
        x = F.dropout(batch[0].neg_()) if len(batch[0]) == 9 else batch[0]
        return counted(model, (x, batch[1]))

    with pytest.warns(dp.InexactWarning, match="edited its batch in place"):
        engine_for(mlp().double(), step=step).fit(labelled([4, 4, 9, 9]))


def test_a_synced_layer_on_another_thread_is_reported():
    def step(model, batch):
        (thread := threading.Thread(target=model[0], args=batch[:1])).start(), thread.join()
        return counted(model[1], batch)

    model = nn.Sequential(nn.BatchNorm1d(5), mlp()).double()
    with pytest.warns(dp.InexactWarning, match="a thread that the model started"):
        engine_for(model, step=step, sync_bn=True).fit(labelled([4, 4]))


def test_hooks_that_pass_values_from_forward_to_backward_are_reported():
    model, masks = mlp().double(), []
    model[1].register_forward_hook(lambda _, __, output: masks.append(output > 0))
    model[1].register_full_backward_hook(lambda _, grads, __: (grads[0] * masks.pop(),))
    with pytest.warns(dp.InexactWarning, match="Forward and backward hooks share"):
        engine_for(model, loss=F.cross_entropy).fit(labelled([4, 4]))


# Switches


@contextmanager
def setting(set_, value, usual):
    set_(value)
    yield
    set_(usual)


SWITCHES = {
    "attention": lambda: sdpa_kernel(SDPBackend.MATH),
    "cudnn": lambda: torch.backends.cudnn.flags(benchmark=True),
    "nnpack": lambda: torch.backends.nnpack.flags(enabled=False),
    "precision": lambda: setting(torch.set_float32_matmul_precision, "medium", "highest"),
    "dtype": lambda: setting(torch.set_default_dtype, torch.float64, torch.float32),
    "fast path": lambda: setting(torch.backends.mha.set_fastpath_enabled, False, True),
    "anomaly": lambda: torch.autograd.set_detect_anomaly(True),
    "forward mode": forward_ad.dual_level,
    "parametrizations": parametrize.cached,
    "invariants": torch.sparse.check_sparse_tensor_invariants,
    "checkpointing": lambda: torch.utils.checkpoint.set_checkpoint_early_stop(False),
}


@pytest.fixture
def _switches_kept():
    before = switches.read()
    yield
    switches.restore(before)


@pytest.mark.usefixtures("_switches_kept")
@pytest.mark.parametrize("name", SWITCHES)
def test_replicas_that_flip_a_switch_run_one_at_a_time(name, capsys):
    def step(model, batch):
        with SWITCHES[name]():
            inside.append(None)
            threading.Event().wait(0.01)
            most.append(len(inside))
            inside.pop()
        return counted(model, batch)

    inside, most = [], []
    engine_for(mlp().double(), step=step).fit(labelled([4] * 6))
    assert most == [1] * 6
    assert "one at a time: the step function changes a setting" in capsys.readouterr().err


def test_each_replica_has_its_own_switches_across_a_synced_layer():
    def step(model, batch):
        with sdpa_kernel(SDPBackend.MATH) if len(batch[0]) == 3 else nullcontext():
            loss = counted(model, batch)
            seen.add((len(batch[0]), torch.backends.cuda.flash_sdp_enabled()))
        return loss

    seen, model = set(), nn.Sequential(nn.BatchNorm1d(5), mlp()).double()
    engine_for(model, step=step, sync_bn=True).fit(labelled([3, 4, 4, 3, 3, 3]))
    assert seen == {(3, False), (4, True)}
    assert torch.backends.cuda.flash_sdp_enabled()


def test_a_switch_that_a_late_race_leaves_flipped_is_put_back(capsys):
    def step(model, batch):
        if len(batch[0]) == 8 and not left.is_set():
            with sdpa_kernel(SDPBackend.MATH):
                entered.set(), both.wait(30)
            left.set()
        elif len(batch[0]) == 9 and entered.wait(30):
            with sdpa_kernel(SDPBackend.MATH):
                both.set(), left.wait(30)
        return counted(model, batch)

    entered, both, left = (threading.Event() for _ in range(3))
    engine_for(mlp().double(), step=step).fit(labelled([4, 4, 8, 9]))
    assert torch.backends.cuda.flash_sdp_enabled()
    assert "again: the replicas began to change a setting" in capsys.readouterr().err


def test_draws_inside_fork_rng_are_those_of_one_device():
    def step(model, batch):
        with torch.random.fork_rng(devices=[]):
            return counted(model, (F.dropout(batch[0]), batch[1]))

    one, two = twins(mlp)
    for model, places in ((one, ["cpu"]), (two, CPUS)):
        engine_for(model, places, step=step, batches_per_step=2, seed=0).fit(labelled())
    assert_same_weights(one, two)


# Copying, splitting and joining


@dataclass(unsafe_hash=True)
class Key:
    name: object


def test_keys_that_are_hashed_by_value():
    class Looking(nn.Module):
        def forward(self, x):
            return x * self.table[Key(Key(1))] * (Key(2) in self.members) * (Key(3) in self.fixed)

    model = Looking()
    model.table, model.members, model.fixed = {Key(Key(1)): 2}, {Key(2)}, frozenset([Key(3)])
    assert dp.DataParallel(model, CPUS)(torch.arange(4)).tolist() == [0, 2, 4, 6]


def exported(model):
    shapes = [{0: torch.export.Dim("rows")}]
    return torch.export.export(model, labelled()[0][:1], dynamic_shapes=shapes).module()


def test_an_exported_model():
    (model, reference), x = twins(mlp), labelled()[1][0]
    assert_close(dp.DataParallel(exported(model), CPUS)(x), reference(x))
    engine_for(model := exported(model), loss=F.cross_entropy).fit(labelled([3, 4, 5, 6]))
    plain_loop(reference, groups(labelled([3, 4, 5, 6]), 2), cross_entropy)
    assert_same_weights(model, reference)


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
def test_a_weight_in_a_compressed_layout():
    def make():
        model = nn.Module()
        model.weight = nn.Parameter(torch.ones(3, 5, dtype=torch.float64).triu().to_sparse_csr())
        model.forward = lambda x: torch.sparse.mm(model.weight, x.T).T
        return model

    model, reference = make(), make()
    ours, theirs = (torch.optim.SGD(each.parameters(), 0.1) for each in (model, reference))
    engine_for(model, loss=F.cross_entropy, optimizer=ours).fit(labelled())
    plain_loop(reference, groups(labelled(), 2), cross_entropy, theirs)
    assert_close(model.weight.to_dense(), reference.weight.to_dense())


@pytest.mark.filterwarnings("ignore:.*(in beta|prototype stage)")
@pytest.mark.parametrize("layout", ["sparse_coo", "sparse_csr", "sparse_csc", "jagged", "strided"])
def test_sparse_and_nested_tensors_are_split_and_joined_by_sample(layout):
    rows = list(torch.arange(15.0).view(5, 3).tril())
    if layout.startswith("sparse"):
        batch = torch.stack(rows).to_sparse(layout=getattr(torch, layout))
    else:
        rows = [torch.ones(n + 1, 2) * n for n in range(5)]
        batch = torch.nested.nested_tensor(rows, layout=getattr(torch, layout))
    assert [shard.size(0) for shard in dp.scatter(batch, CPUS)] == [3, 2]
    joined = dp.DataParallel(nn.Identity(), CPUS)(batch)
    assert joined.layout == batch.layout
    assert_close(list(joined.unbind() if joined.is_nested else joined.to_dense()), rows)


def test_a_tensor_subclass_keeps_its_class_and_attributes(devices):
    class Boxes(torch.Tensor):
        pass

    boxes = torch.ones(4, 6).as_subclass(Boxes)
    boxes.format = "xyxy"
    shards = dp.scatter(boxes, devices(2) if devices(1)[0].type in ("cpu", "cuda") else CPUS)
    for each in (*shards, dp.gather(shards, "cpu")):
        assert (type(each), each.format) == (Boxes, "xyxy")


def test_a_mapping_that_knows_its_batch_size():
    class Table(UserDict):
        def __getitem__(self, key):
            if not isinstance(key, slice):
                return self.data[key]
            part = Table({name: x[key] for name, x in self.data.items()})
            part.batch_size = len(part["x"])
            return part

        def __len__(self):
            return self.batch_size

    (table := Table(x=torch.arange(5))).batch_size = 5
    shards = dp.scatter(table, CPUS)
    assert [(x.batch_size, x["x"].tolist()) for x in shards] == [(3, [0, 1, 2]), (2, [3, 4])]
    with pytest.raises(dp.UsageError, match="can't join"):
        dp.gather(shards, "cpu")


@pytest.mark.parametrize(
    "make",
    [
        lambda x: distributions.Normal(x, 2.0),
        lambda x: distributions.Independent(distributions.Laplace(x, x.exp()), 1),
        lambda x: distributions.Categorical(logits=x),
        lambda x: distributions.Beta(x.exp(), 1.0),
    ],
)
def test_distributions_are_joined(devices, make):
    x = labelled()[1][0]
    actual, expected = dp.DataParallel(Calling(make), devices(2))(x), make(x)
    assert actual.batch_shape == expected.batch_shape
    assert_close(actual.log_prob((y := expected.sample()).to(devices(1)[0])), expected.log_prob(y))


def test_a_cache_is_joined_as_torch_would():
    class Cache:
        def __init__(self, layers):
            self.layers = list(layers)

        def __iter__(self):
            return iter(self.layers)

    x = torch.arange(5.0)
    assert_close(dp.DataParallel(Calling(lambda x: Cache([(x, -x)])), CPUS)(x).layers, [(x, -x)])


class Opaque:
    def __init__(self, values):
        self.values = values

    def __iter__(self):
        return iter(self.values)


CLOUDS = torch.tensor([[0.0, 0.3, 0.1]] * 20 + [[1.0, 0.5, 0.2]] * 40)


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        (Opaque, torch.ones(4), r"output is a Opaque.*dp.Samples"),
        (lambda x: x[0], (torch.ones(4), Opaque(torch.ones(4))), r"args\[0\]\[1\].*dp.Shared"),
        (lambda x: x[0], [torch.ones(3, 2, 2), torch.ones(3, 4, 1)], "single images.*dp.Samples"),
        (lambda x: [{"a": y[None]} for y in x], torch.ones(2, 7), "as many items.*dp.Samples"),
        (lambda x: x, CLOUDS, r"args\[0\] looks like point-cloud.*dp.Clouds"),
        (lambda x: x, CLOUDS.long(), r"args\[0\] looks like point-cloud.*dp.Clouds"),
    ],
)
def test_what_is_ambiguous_gets_a_warning_that_names_a_marker(function, argument, message):
    with pytest.warns(dp.InexactWarning, match=message):
        dp.DataParallel(Calling(function), CPUS)(argument)


def test_a_split_batch_is_freed_without_the_garbage_collector():
    reference = weakref.ref(batch := torch.ones(4, 2))
    gc.disable()
    try:
        dp.scatter({"x": batch, "other": SimpleNamespace(y=dp.Samples(batch))}, CPUS)
        del batch
        assert reference() is None
    finally:
        gc.enable()


# DataParallel as a drop-in


def test_torchs_class_function_keywords_and_errors():
    model, x = mlp().double(), labelled()[1][0]
    assert isinstance(dp.DataParallel(model, CPUS), nn.DataParallel)
    assert_close(dp.data_parallel(model, x, CPUS), model(x))
    assert_close(dp.data_parallel(model, None, CPUS, module_kwargs={"input": x}), model(x))
    replicas = dp.replicate(network=model, devices=CPUS)
    outputs = dp.parallel_apply(modules=replicas, inputs=dp.scatter(inputs=x, target_gpus=CPUS))
    assert_close(dp.gather(outputs=outputs, target_device="cpu"), model(x))
    for kind, call in [
        (RuntimeError, lambda: dp.data_parallel(mlp().to("meta"), x, CPUS)),
        (RuntimeError, lambda: dp.scatter((x, x[1:]), CPUS)),
        (RuntimeError, lambda: dp.gather([x, x[0]], "cpu")),
        (AssertionError, lambda: dp.DataParallel(model, [99])),
        (AssertionError, lambda: dp.parallel_apply(replicas[:1], [x, x])),
    ]:
        with pytest.raises(kind) as caught:
            call()
        assert isinstance(caught.value, dp.UsageError)


def test_a_subclass_can_override_a_stage(devices):
    class Listing(dp.DataParallel):
        def gather(self, outputs, output_device):
            return [len(output) for output in outputs]

    assert Listing(mlp().to(devices(1)[0]), devices(2))(torch.ones(5, 5)) == [3, 2]


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("register", ["register_backward_hook", "register_full_backward_hook"])
def test_backward_hooks_run(devices, register):
    def gradient(model, call):
        getattr(model[1], register)(lambda _, grads, __: (grads[0].abs(),))
        output = call(labelled()[1][0])
        gc.collect()
        return torch.autograd.grad(output.sum(), model[0].weight)

    model, reference = twins(mlp)
    parallel = dp.DataParallel(model.to(devices(1)[0]), devices(2))
    assert_close(gradient(model, parallel), gradient(reference, reference))
