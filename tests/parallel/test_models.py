"""Models that are hard to copy, and models that change between steps."""

import gc
import sys
import threading
import warnings
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize, prune

import dpengine as dp
from tests.oracle import (
    assert_close,
    assert_same_weights,
    cross_entropy,
    engine_for,
    groups,
    joined,
    labelled,
    mlp,
    plain_loop,
    sgd,
    twins,
)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 3)
        self.second.weight = self.first.weight
        self.again = self.first

    def forward(self, x):
        return self.head(self.again(self.second(self.first(x).tanh())))


class ReadsParameters(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x):
        x = x.to(next(self.parameters()).device)
        return self.net(x) * sum(parameter.square().mean() for parameter in self.parameters())


class Aliases(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()
        self.layers = list(self.net)
        self.by_name = {"bias": self.net[2].bias, "nested": (self.net[0],)}
        self.lock = threading.Lock()

    def forward(self, x):
        with self.lock:
            hidden = self.by_name["nested"][0](x)
        return self.layers[2](self.layers[1](hidden)) * self.by_name["bias"]


class Callables(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(5, 3), nn.Linear(5, 3), nn.Linear(5, 3)
        self.method = self.run
        self.partial = partial(nn.Linear.forward, self.b)
        self.closure = lambda x: self.c(x)

    def run(self, x):
        return self.a(x)

    def forward(self, x):
        return self.method(x) + self.partial(x) * self.closure(x)


class Slotted(nn.Module):
    __slots__ = ("scale", "weight")

    def __init__(self):
        super().__init__()
        self.scale = 0.5
        self.weight = nn.Parameter(torch.randn(5, 3))

    def forward(self, x):
        return x @ self.weight * self.scale


class Captures(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.features = mlp(), {}
        self.net[1].register_forward_hook(self.keep)

    def keep(self, module, args, output):
        self.features["hidden"] = output

    def forward(self, x):
        return self.net(x) + self.features["hidden"][:, :3]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 4, batch_first=True, bidirectional=True), nn.Linear(8, 3)

    def forward(self, x):
        self.lstm.flatten_parameters()
        return self.head(self.lstm(x[..., None])[0][:, -1])


class Layouts(nn.Module):
    def __init__(self):
        super().__init__()
        kernel = torch.randn(3, 5, 2, 2).contiguous(memory_format=torch.channels_last)
        self.kernel = nn.Parameter(kernel)
        self.phase = nn.Parameter(torch.randn(3, dtype=torch.complex128))
        self.gain, self.nothing = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.empty(0))
        self.register_buffer("mask", torch.tensor([True, False, True]))

    def forward(self, x):
        assert self.kernel.is_contiguous(memory_format=torch.channels_last)
        return x @ self.kernel.square().mean((2, 3)).T * self.phase.abs() * self.gain * self.mask


def pruned():
    model = mlp()
    prune.l1_unstructured(model[0], "weight", 0.5)
    return model


def weight_normed():
    model = mlp()
    parametrizations.weight_norm(model[0])
    return model


def with_old_style_norms():
    model = mlp()
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        nn.utils.weight_norm(model[0])
    nn.utils.spectral_norm(model[2])
    return model


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()
        parametrizations.spectral_norm(self.net[0])

    def forward(self, x):
        with parametrize.cached():
            return self.net(x) + self.net[0].weight.sum()


def with_a_generated_class():
    model = mlp()

    class Scaled(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * model[2].bias

    model.__class__ = Scaled
    return model


class Uncopyable(nn.Module):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad * 2)

    def __init__(self):
        super().__init__()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self.net, self.function, self.file = mlp(), self.Double(), sys.__stderr__

    def forward(self, x):
        assert self.file is sys.__stderr__
        return self.function.apply(self.net(x))


class Flattening(nn.Linear):
    """Gives a weight new storage, as cuDNN does for an RNN."""

    def __init__(self):
        super().__init__(5, 3)

    def forward(self, x):
        self.weight.data = self.weight.data.clone()
        return super().forward(x)


class OneGradientForTwo(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.delta = (nn.Parameter(torch.randn(3, 5)) for _ in range(2))

    def forward(self, x):
        return x @ (self.base.view(-1) + self.delta.view(-1)).view(5, 3)


class Doubled(nn.Parameter):
    pass


class Thawing(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)
        self.bias = Doubled(self.bias.detach())
        self.weight.requires_grad_(False)

    def forward(self, x):
        self.weight.requires_grad_(True)
        return super().forward(x) * (1 + isinstance(self.bias, Doubled))


@pytest.mark.parametrize("make", [Flattening, OneGradientForTwo, Thawing])
@pytest.mark.parametrize(("replicas", "per_step"), [(2, 2), (1, 3)])
def test_weights_and_gradients_that_are_stored_oddly(make, replicas, per_step):
    model, reference = twins(make)
    engine = engine_for(model, ["cpu"] * replicas, loss=F.cross_entropy, batches_per_step=per_step)
    engine.fit(labelled(), epochs=2)
    plain_loop(reference, groups(labelled(), per_step) * 2, cross_entropy)
    assert_same_weights(model, reference)


def test_a_replica_whose_weight_gets_new_storage_is_still_refreshed():
    def step(model, batch):
        model.weight.data.mul_(0.9)  # so that it is not shared, as on another GPU
        return dp.counted(F.cross_entropy, model(batch[0]), batch[1])

    model, reference = twins(Flattening)
    engine_for(model, ["cpu"] * 2, step=step).fit(labelled(), epochs=2)
    plain_loop(reference, groups(labelled(), 2) * 2, lambda m, own: step(m, joined(own)).value)
    assert_same_weights(model, reference)


class Scratch:
    def __init__(self):
        self.stack = []


SETTING = Scratch()


def test_helper_objects_are_private_and_constants_and_locked_ones_are_shared():
    model, locked = nn.Identity(), Scratch()
    locked.lock = threading.Lock()
    model.scratch, model.setting, model.locked = Scratch(), SETTING, locked
    replica = dp.replicate(model, ["cpu"] * 2)[1]
    assert replica.scratch.stack is not model.scratch.stack
    assert (replica.setting, replica.locked) == (SETTING, locked)


MODELS = [Tied, ReadsParameters, Aliases, Callables, Slotted, Captures, Recurrent, Layouts]
MODELS += [Uncopyable, pruned, weight_normed, with_old_style_norms, Cached, with_a_generated_class]


@pytest.mark.parametrize("make", MODELS)
def test_engine_trains_it_exactly(devices, make):
    model, reference = twins(make)
    engine = engine_for(model, devices(3), loss=F.cross_entropy)
    engine.fit(labelled(), val_loader=labelled(), epochs=2)
    plain_loop(reference, groups(labelled(), 3) * 2, cross_entropy)
    assert_same_weights(model, reference)


@pytest.mark.parametrize("make", MODELS)
def test_replicate_gives_it_the_right_gradients(devices, make):
    model, reference = twins(make)
    (x, y), places = labelled()[1], devices(3)
    # An earlier step may leave tensors with spent graphs in the model.
    model.to(places[0])(x.to(places[0])).sum().backward()
    model.zero_grad()
    reference(x)
    replicas = dp.replicate(model, places)
    output = dp.gather(dp.parallel_apply(replicas, dp.scatter(x, places)), "cpu")
    F.cross_entropy(output, y).backward()
    F.cross_entropy(reference(x), y).backward()
    for own, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(None if own.grad is None else own.grad.cpu(), expected.grad)


def test_replicas_of_a_generated_class_are_freed_without_the_garbage_collector():
    model = Cached()
    gc.disable()
    try:
        layer = weakref.ref(dp.replicate(model, ["cpu"] * 2)[1].net[0])
        assert layer() is None
    finally:
        gc.enable()


TRANSFORMS = {
    "scripted": lambda: torch.jit.script(Tied()),
    "traced": lambda: torch.jit.trace(Tied(), torch.ones(2, 5)),
    "mixed": lambda: nn.Sequential(nn.Linear(5, 5), torch.jit.script(mlp())),
    "scripted LSTM": lambda: torch.jit.script(PlainRecurrent()),
    "symbolically traced": lambda: torch.fx.symbolic_trace(Tied()),
}


class PlainRecurrent(Recurrent):
    def forward(self, x):
        return self.head(self.lstm(x.unsqueeze(2))[0][:, -1])


scripting = pytest.mark.filterwarnings(r"ignore:`torch\.jit\..*` is (deprecated|not supported)")


@scripting
@pytest.mark.parametrize("name", TRANSFORMS)
def test_scripted_and_traced_models(name):
    test_engine_trains_it_exactly(lambda count: ["cpu"] * count, TRANSFORMS[name])
    test_replicate_gives_it_the_right_gradients(lambda count: ["cpu"] * count, TRANSFORMS[name])


@scripting
def test_scripted_models_follow_their_device_and_settings(devices):
    model = nn.Sequential(nn.Linear(5, 3), nn.Dropout(1.0)).double()
    expected = [model[0](x).detach() for x, _ in labelled()]
    model = torch.jit.script(model.to(devices(1)[0]))
    engine = engine_for(model, devices(2), step=lambda model, batch: model(batch[0]).abs().sum())
    assert_close(list(engine.predict(labelled())), expected)
    assert engine.fit(labelled())["train/loss"] == [0] * 4


@pytest.mark.parametrize("how", ["wrapped", "in place", "step"])
def test_compiled_models_train_exactly_and_compile_one_at_a_time(how):
    def backend(graph, inputs):
        threads.add(threading.current_thread())
        assert len(running) == 1
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def loss_of(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="sum")

    def step(model, batch):
        running.append(None)
        try:
            return dp.Sum(loss_of(model, batch))
        finally:
            running.pop()

    torch.compiler.reset()
    (model, reference), threads, running = twins(Tied), set(), []
    compiled = torch.compile(model, backend=backend) if how == "wrapped" else model
    if how == "in place":
        model.compile(backend=backend)
    if how == "step":
        running.append(None)
        step = torch.compile(loss_of, backend=backend)
    engine_for(compiled, step=step).fit(labelled()[:6])
    share = 0.5 if how == "step" else 1
    steps = map(joined, groups(labelled()[:6], 2))
    plain_loop(reference, steps, lambda model, batch: loss_of(model, batch) * share)
    assert_same_weights(model, reference)
    assert len(threads) == 2


def test_lazy_layers_are_made_once_and_their_statistics_start_clean():
    def make():
        return nn.Sequential(nn.BatchNorm1d(5), nn.LazyLinear(3), nn.LazyBatchNorm1d())

    class Copy:
        def on_gradients(self, state):
            if not state.step:
                weights = {name: x.detach().cpu() for name, x in model.named_parameters()}
                reference.load_state_dict(weights, strict=False)

    model = make().double()
    reference = nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 3), nn.BatchNorm1d(3)).double()
    batches = labelled([1, 4, 3, 5])
    engine_for(model, loss=F.cross_entropy, sync_bn=True, hooks=[Copy()]).fit(batches)
    plain_loop(reference, groups(batches, 2), cross_entropy)
    assert_same_weights(model, reference)


def test_plain_tensors_and_views_of_weights_follow_the_replica(devices):
    class Model(nn.Module):
        def __init__(self, device):
            super().__init__()
            torch.manual_seed(1)
            self.layer = nn.Linear(5, 3).double().to(device)
            self.constants = {"shift": torch.arange(3.0).to(device)}
            self.transposed = self.layer.weight.T

        def forward(self, x):
            return x @ self.transposed + self.constants["shift"]

    model, reference = Model(devices(1)[0]), Model("cpu")
    engine_for(model, devices(2), loss=F.cross_entropy).fit(labelled())
    plain_loop(reference, groups(labelled(), 2), cross_entropy)
    assert_same_weights(model, reference)


def test_gradient_hooks_run_once_on_the_sum(devices):
    model, reference = twins(mlp)
    engine = engine_for(model, devices(2), loss=F.cross_entropy)
    for each in (model, reference):
        each[0].weight.register_hook(torch.sign)
        each[2].bias.register_post_accumulate_grad_hook(lambda p: p.grad.square_().size() and None)
    engine.fit(labelled())
    plain_loop(reference, groups(labelled(), 2), cross_entropy)
    assert_same_weights(model, reference)


def swap_head(model, optimizer):
    torch.manual_seed(5)
    model[2] = nn.Linear(8, 3).double().to(model[0].weight.device)
    optimizer.add_param_group({"params": model[2].parameters()})


def new_storage(model, optimizer):
    model[0].weight.data = model[0].weight.data * 0.5


CHANGES = {
    "clamp": lambda model, _: model[0].weight.data.clamp_(-0.1, 0.1),
    "freeze": lambda model, _: model[0].requires_grad_(False),
    "setting": lambda model, _: setattr(model[1], "negative_slope", 0.9),
    "hook": lambda model, _: model[0].register_forward_hook(lambda m, args, output: output * 2),
    "load": lambda model, _: model.load_state_dict({k: -v for k, v in model.state_dict().items()}),
    "head": swap_head,
}


def check_change(places, change):
    model, reference = twins(
        lambda: nn.Sequential(nn.Linear(5, 8), nn.LeakyReLU(), nn.Linear(8, 3))
    )
    optimizer, reference_optimizer = sgd(model), sgd(reference)
    engine = engine_for(model, places, loss=F.cross_entropy, optimizer=optimizer)
    for _ in range(2):
        engine.fit(labelled())
        plain_loop(reference, groups(labelled(), 2), cross_entropy, reference_optimizer)
        assert_same_weights(model, reference)
        if _ == 0:
            change(model, optimizer)
            change(reference, reference_optimizer)


@pytest.mark.parametrize("name", CHANGES)
def test_the_next_step_sees_a_change(devices, name):
    check_change(devices(2), CHANGES[name])


def test_the_next_step_sees_changes_to_norms_dropout_and_hooks(devices):
    def make():
        return nn.Sequential(mlp(), nn.BatchNorm1d(3), nn.BatchNorm1d(3), nn.Dropout(1.0))

    model, reference = twins(make)
    optimizer = sgd(reference)
    engine = engine_for(model, devices(2), loss=F.cross_entropy, sync_bn=True)
    handles = {m: m[0].register_forward_hook(lambda *args: args[2] * 2) for m in (model, reference)}
    changes = [
        lambda each: setattr(each[3], "p", 0.0),
        lambda each: each[1].eval(),
        lambda each: setattr(each[2], "momentum", 0.7),
        lambda each: handles[each].remove(),
        lambda each: None,
    ]
    for change in changes:
        engine.fit(labelled()[:2])
        plain_loop(reference, [labelled()[:2]], cross_entropy, optimizer)
        assert_same_weights(model, reference)
        change(model)
        change(reference)


def test_the_next_step_sees_new_storage():
    check_change(["cpu", "cpu"], new_storage)


def test_what_one_replica_does_to_itself_is_undone():
    seen = []

    def step(model, batch):
        seen.append(hasattr(model, "scribble"))
        if model is not master:
            model.scribble = True
        return cross_entropy(model, [batch])

    master = mlp().double()
    engine_for(master, step=step).fit(labelled()[:6])
    assert seen == [False] * 6


def test_a_hook_from_outside_keeps_writing_to_its_own_list(devices):
    model, outputs = mlp().double(), []
    model.register_forward_hook(lambda module, args, output: outputs.append(output.detach()))
    engine_for(model, devices(2), loss=F.cross_entropy).fit(labelled(), epochs=2)
    assert len(outputs) == 2 * len(labelled())


def test_layers_in_eval_mode_stay_so_and_a_model_in_eval_mode_trains():
    modes = set()

    def step(model, batch):
        modes.add((torch.is_grad_enabled(), model[0].training, model[2].training))
        return cross_entropy(model, [batch])

    model = mlp().double()
    model[0].eval()
    engine_for(model, step=step).fit(labelled(), labelled(), epochs=2)
    assert modes == {(True, False, True), (False, False, False)}
    modes.clear()
    engine_for(model.eval(), step=step).fit(labelled())
    assert modes == {(True, True, True)}
