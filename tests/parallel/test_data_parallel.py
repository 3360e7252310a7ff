"""`dp.DataParallel`, and hand-written loops on the four functions."""

import copy
import inspect
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dpengine as dp
from tests.oracle import assert_close, labelled, mlp, twins

CPUS = ["cpu", "cpu"]


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def received(*args, count=2, **kwargs):
    """What each replica is called with."""
    calls = []
    model = Calling(lambda *args, **kwargs: calls.append((*args, *kwargs.values())))
    dp.DataParallel(model, ["cpu"] * count)(*args, **kwargs)  # a first call goes in order
    return calls


def assert_same_gradients(model, reference):
    grads = [None if p.grad is None else p.grad.cpu() for p in model.parameters()]
    assert_close(grads, [p.grad for p in reference.parameters()])


def test_it_has_torchs_arguments_attributes_and_checkpoints():
    ours, theirs = dp.DataParallel(mlp(), CPUS), nn.DataParallel(mlp())
    assert list(inspect.signature(dp.DataParallel).parameters) == list(
        inspect.signature(nn.DataParallel).parameters
    )
    ours.load_state_dict(theirs.state_dict(), strict=True)
    x = torch.randn(5, 5)
    torch.testing.assert_close(copy.deepcopy(ours)(x), theirs(x).cpu())
    assert dp.DataParallel(mlp()).device_ids == theirs.device_ids


@pytest.mark.parametrize("count", [1, 2, 3])
def test_training_with_keywords_another_dim_and_input_gradients(devices, count):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def forward(self, x, *, shift, scale):
            return {"logits": self.net(x * scale + shift)}

    (model, reference), places = twins(Model), devices(count)
    wrapped = dp.DataParallel(model, places, output_device=places[-1], dim=1).to(places[0])
    for rows in (4, 1, 4, 0):
        inputs = [torch.ones(2, rows, 5).double().cumsum(1).requires_grad_() for _ in range(2)]
        outputs = []
        for net, x in zip((wrapped, reference), inputs, strict=True):
            net.zero_grad()
            outputs.append(net(x, shift=x.detach().sin(), scale=2.0)["logits"])
            outputs[-1].square().sum().backward()
        assert outputs[0].device == places[-1]
        assert_close(outputs[0].cpu(), outputs[1])
        assert_close(inputs[0].grad, inputs[1].grad)
        assert_same_gradients(model, reference)


def test_gpus_are_numbered_and_the_module_must_be_on_the_first(sim):
    wrapped = dp.DataParallel(mlp())
    assert (wrapped.device_ids, wrapped.output_device) == ([0, 1, 2], 0)
    with pytest.raises(dp.UsageError, match=r"0\.weight is on cpu"):
        wrapped(torch.ones(3, 5))


def test_torchs_rules_are_kept_where_they_are_right():
    x = torch.arange(5)
    assert [len(own) for (own,) in received(x, count=4)] == list(map(len, x.chunk(4)))
    x, layer = torch.arange(4), nn.Identity()
    second = received(x, [x, x], x.repeat_interleave(2), [1, 2], ["a"], np.ones(3), layer, x[0])[1]
    assert [each.tolist() for each in second[1]] == [[2, 3], [2, 3]]
    assert second[2].tolist() == [2, 2, 3, 3]
    assert (second[3], second[4], len(second[5]), second[6], second[7]) == (
        [1, 2],
        ["a"],
        3,
        layer,
        0,
    )
    assert [each.tolist() for each in received([x, x + 1])[1][0]] == [[2, 3], [3, 4]]
    assert received("no tensor") == [("no tensor",)]

    with pytest.warns(dp.InexactWarning, match=r"output\[0\] has as many items.*dp.Samples"):
        maps, loss = dp.DataParallel(Calling(lambda x: ([x, -x], x.sum())), CPUS)(x)
    assert [each.tolist() for each in maps] == [[0, 1, 2, 3], [0, -1, -2, -3]]
    assert loss.tolist() == [1, 5]
    losses = dp.DataParallel(Calling(lambda x: [x.min(), x.max()]), CPUS)(x)
    assert [each.tolist() for each in losses] == [[0, 2], [1, 3]]


def test_torchs_rules_are_mended_where_they_are_wrong():
    @dataclass
    class Extra:
        rows: torch.Tensor

    x, boxes = torch.arange(4), [torch.ones(n, 4) for n in (1, 3, 0, 2)]
    _, names, own_boxes, extra, array = received(x, list("abcd"), boxes, Extra(x), x.numpy())[1]
    assert (names, list(map(len, own_boxes))) == (["c", "d"], [0, 2])
    assert extra.rows.tolist() == array.tolist() == [2, 3]
    assert [list(map(len, own)) for (own,) in received([torch.ones(4), torch.ones(6)])] == [
        [4],
        [6],
    ]
    joined = dp.DataParallel(Calling(lambda x, boxes: boxes), CPUS)(x, boxes)
    assert list(map(len, joined)) == [1, 3, 0, 2]
    with pytest.raises(dp.UsageError, match=r"kwargs\['mask'\] holds 1"):
        received(x, mask=torch.ones(1))
    with pytest.warns(UserWarning, match="as many numbers"):
        received(x, [5, 3, 2, 2])


def test_lazy_layers_and_diverging_state():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.LazyLinear(2)
            self.register_buffer("seen", torch.tensor(0))

        def forward(self, x):
            self.seen = self.seen + len(x)
            return self.layer(x)

    model, x = Model(), torch.randn(5, 3)
    with pytest.warns(dp.InexactWarning, match="in seen"):
        output = dp.DataParallel(model, CPUS)(x)
    assert model.seen == 3
    torch.testing.assert_close(output, model(x))


def test_a_model_then_criteria_then_a_dict_of_losses(devices):
    class Criterion(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("weight", torch.tensor([1.0, 2.0, 3.0]).double())

        def forward(self, logits, labels):
            classes = F.cross_entropy(logits, labels, self.weight, reduction="sum")
            return {"classes": classes, "size": logits.square().sum()}

    (model, reference), places, (x, y) = twins(mlp), devices(3), labelled()[1]
    outputs = dp.parallel_apply(dp.replicate(model.to(places[0]), places), dp.scatter(x, places))
    pairs = list(zip(outputs, dp.scatter(y, places), strict=True))
    losses = dp.parallel_apply(dp.replicate(Criterion().to(places[0]), places), pairs)
    sum(each.sum() for each in dp.gather(losses, places[0]).values()).backward()
    sum(Criterion()(reference(x), y).values()).backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("how", ["keywords", "bound methods", "function", "direct"])
def test_ways_of_calling_replicas(devices, how):
    (model, reference), places, x = twins(mlp), devices(3), labelled([2])[0][0]
    replicas, shards = dp.replicate(model.to(places[0]), places), dp.scatter(x, places)
    pairs = list(zip(replicas, shards, strict=False))
    outputs = {
        "keywords": lambda: dp.parallel_apply(replicas, [], [{"input": own} for own in shards]),
        "bound methods": lambda: dp.parallel_apply([each.forward for each in replicas], shards),
        "function": lambda: dp.parallel_apply([lambda replica, own: replica(own)] * 3, pairs),
        "direct": lambda: [replica(own) for replica, own in pairs],
    }[how]()
    dp.gather(outputs, "cpu").square().sum().backward()
    reference(x).square().sum().backward()
    assert_same_gradients(model, reference)


def test_a_replica_on_another_device_is_a_copy(sim):
    model = nn.Linear(2, 2).to("sim:0")
    near, far = dp.replicate(model, [0, 1])
    model.bias.data.zero_()
    assert not near.bias.cpu().any()
    assert far.bias.cpu().all()


def test_distillation_through_hooks_and_replicated_adapters(devices):
    def make():
        teacher = mlp().requires_grad_(False)
        return nn.ModuleDict({"student": mlp(), "teacher": teacher, "adapter": nn.Linear(8, 8)})

    (nets, reference), places = twins(make), devices(3)
    captured = {"student": [], "teacher": []}
    for name, features in captured.items():
        nets[name][1].register_forward_hook(lambda _, __, out, kept=features: kept.append(out))
    nets.to(places[0])
    for x, _ in labelled([7, 11, 5]):
        for name, features in captured.items():
            features.clear()
            dp.parallel_apply(dp.replicate(nets[name], places), dp.scatter(x, places))
        adapted = dp.parallel_apply(dp.replicate(nets.adapter, places), captured["student"])
        F.mse_loss(dp.gather(adapted, "cpu"), dp.gather(captured["teacher"], "cpu")).backward()
        F.mse_loss(reference.adapter(reference.student[:2](x)), reference.teacher[:2](x)).backward()
    assert_same_gradients(nets, reference)
