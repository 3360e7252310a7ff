"""`replicate`, `scatter`, `parallel_apply` and `gather`."""

from collections import UserDict, defaultdict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence

import dpengine as dp
from tests.oracle import assert_close, cloud, collated, labelled, mlp, twins

CPUS = ["cpu", "cpu"]
Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Frozen:
    values: torch.Tensor
    note: None = None


def in_parallel(model, x, places):
    outputs = dp.parallel_apply(dp.replicate(model, places), dp.scatter(x, places))
    return dp.gather(outputs, "cpu")


def test_gradients_reach_the_input_and_double_backward_works(devices):
    def gradients(forward, model):
        x = labelled()[1][0].requires_grad_()
        (slope,) = torch.autograd.grad(forward(x).square().sum(), x, create_graph=True)
        weights = list(model.parameters())
        firsts = torch.autograd.grad(slope.square().sum(), weights, create_graph=True)
        sum(first.square().sum() for first in firsts).backward()
        return [x.grad, *(weight.grad.cpu() for weight in weights)]

    model, reference = twins(mlp)
    model.to(devices(1)[0])
    actual = gradients(lambda x: in_parallel(model, x, devices(3)), model)
    assert_close(actual, gradients(reference, reference))


def test_gathered_means_merge_by_count(devices):
    def step(replica, x, y):
        return {"loss": dp.counted(F.cross_entropy, replica(x), y)}

    (model, reference), places = twins(mlp), devices(3)
    x, y = labelled()[1]
    y[:5] = -100  # nothing counts on the first replica
    replicas = dp.replicate(model.to(places[0]), places)
    inputs = [(r, *shard) for r, shard in zip(replicas, dp.scatter((x, y), places), strict=True)]
    dp.gather(dp.parallel_apply([step] * 3, inputs), places[0])["loss"].value.backward()
    F.cross_entropy(reference(x), y).backward()
    assert_close(model[0].weight.grad.cpu(), reference[0].weight.grad)


def test_replicas_share_weights_on_the_masters_device_and_are_never_refreshed():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    first, second = dp.replicate(model, CPUS)
    assert first[0].weight.data_ptr() == second[0].weight.data_ptr() == model[0].weight.data_ptr()
    assert first[1].running_mean.data_ptr() == model[1].running_mean.data_ptr()
    assert second[1].running_mean.data_ptr() != model[1].running_mean.data_ptr()
    dp.replicate(model.eval(), CPUS)
    assert first.training


def test_detached_replicas_and_unused_layers_give_no_gradient():
    model = mlp()
    assert not any(p.requires_grad for p in dp.replicate(model, CPUS, detach=True)[1].parameters())
    dp.replicate(model, CPUS)[1][0](torch.ones(5)).sum().backward()
    assert model[0].bias.grad.tolist() == [1] * 8
    assert model[2].bias.grad is None


def test_parallel_apply_takes_keywords_and_fewer_inputs():
    assert dp.parallel_apply([dict] * 3, [], [{"a": 1}, {"b": 2}]) == [{"a": 1}, {"b": 2}]
    assert dp.parallel_apply([pow, abs, abs], [(2, 3), -4]) == [8, 4]
    with pytest.raises(dp.UsageError, match="2 inputs for 1 callables"):
        dp.parallel_apply([abs], [1, 2])


def test_parallel_apply_nests():
    def outer(n):
        return sum(dp.parallel_apply([abs, abs], [n, n]))

    assert dp.parallel_apply([outer, outer], [-1, -2]) == [2, 4]


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_gather_undoes_scatter(devices, count):
    rows = torch.arange(10.0).view(5, 2)
    batch = [
        Pair(rows, UserDict(names=list("abcde"))),
        defaultdict(list, frozen=Frozen(rows + 1), clouds=[torch.ones(n) for n in range(5)]),
        rows.numpy(),
    ]
    shards = dp.scatter(batch, devices(count))
    assert [shard[1]["frozen"].values.device for shard in shards] == devices(count)[:5]
    pair, mapping, array = dp.gather(shards, "cpu")
    assert type(pair) is Pair
    assert torch.equal(pair.left, rows)
    assert pair.right == batch[0].right == UserDict(names=list("abcde"))
    assert mapping.default_factory is list
    assert torch.equal(mapping["frozen"].values, rows + 1)
    assert [len(each) for each in mapping["clouds"]] == [0, 1, 2, 3, 4]
    assert np.array_equal(array, rows.numpy())


def test_markers():
    time_first = torch.arange(12).view(3, 4)
    batch = {
        "weights": dp.Shared(torch.ones(7)),
        "tokens": dp.Samples(time_first, dim=1),
        "views": dp.Fields([torch.arange(4), torch.arange(4)]),
        "names": ("a", "b", "c", "d"),
        "flag": True,
    }
    second = dp.scatter(batch, CPUS)[1]
    assert second["weights"].shape == (7,)
    assert torch.equal(second["tokens"], time_first[:, 2:])
    assert [view.tolist() for view in second["views"]] == [[2, 3], [2, 3]]
    assert (second["names"], second["flag"]) == (("c", "d"), True)
    assert dp.scatter(dp.Samples([1, 2, 3]), CPUS) == [[1, 2], [3]]


def test_clouds_are_split_whole_with_their_labels():
    clouds = [cloud(points, seed=points) for points in (2, 50, 3)]
    coordinates, _, labels = collated(clouds)
    order = torch.randperm(55)
    batch = {"at": dp.Clouds(coordinates[order]), "labels": labels[order], "id": torch.arange(3)}
    first, second = dp.scatter(batch, CPUS)
    assert (len(first["at"]), first["id"].tolist()) == (52, [0, 1])
    rows = order[order >= 52] - 52
    assert second["at"].tolist() == [[0, *row] for row in clouds[2][0][rows].tolist()]
    assert torch.equal(second["labels"], clouds[2][2][rows])


def test_clouds_are_balanced_by_points():
    coordinates, _, _ = collated([cloud(points) for points in (90, 10, 20, 30, 25)])
    assert [len(own) for own in dp.scatter(dp.Clouds(coordinates), CPUS)] == [90, 85]
    assert [len(own) for own in dp.scatter(dp.Clouds(coordinates), CPUS * 3)] == [
        90,
        10,
        20,
        30,
        25,
    ]


def test_outputs_for_shuffled_points_come_back_in_their_order():
    coordinates, features, _ = collated([cloud(points) for points in (2, 50, 3)])
    order = torch.randperm(55)
    batch = (features[order], dp.Clouds(coordinates[order]))
    (output,) = dp.Engine(nn.Identity(), CPUS, split=True).predict([batch])
    assert torch.equal(output, features[order])
    with pytest.raises(dp.UsageError, match=r"dp\.Clouds"):
        dp.scatter(coordinates[order], CPUS)


def test_packed_sequences_are_split_by_sequence(devices):
    sequences = [torch.randn(length, 2) for length in (2, 5, 1)]
    first, second = dp.scatter(pack_sequence(sequences, enforce_sorted=False), devices(2))
    assert (first.batch_sizes.tolist(), second.batch_sizes.tolist()) == ([2, 2, 1, 1, 1], [1])
    assert second.data.device == devices(2)[1]
    assert torch.equal(second.data.cpu(), sequences[2])


def test_an_object_that_moves_itself_and_containers_are_a_replicas_own(devices):
    class Movable:
        def to(self, device):
            self.device = device
            return self

    def step(model, batch):
        assert batch["extra"].pop("movable").device == model.weight.device
        return model(batch["x"]).sum()

    batch = {"x": torch.ones(2, 1), "extra": dp.Shared({"movable": Movable()})}
    engine = dp.Engine(nn.Linear(1, 1), devices(2), step=step, split=True, run_dir=False)
    assert len(engine.fit([batch] * 2)["train/loss"]) == 2


def test_gather_pads_and_keeps_sample_order(devices):
    first, second = torch.ones(1, 3, requires_grad=True), torch.full((2, 1), 2.0)
    outputs = [
        {"x": x.to(at), "boxes": list(x)} for x, at in zip((first, second), devices(2), strict=True)
    ]
    output = dp.gather(outputs, "cpu")
    assert output["x"].tolist() == [[1, 1, 1], [2, 0, 0], [2, 0, 0]]
    assert [box.tolist() for box in output["boxes"]] == [[1, 1, 1], [2], [2]]
    output["x"].sum().backward()
    assert first.grad.tolist() == [[1, 1, 1]]
    assert dp.gather([[1, 2], [3]], "cpu") == dp.gather([dp.Samples([n]) for n in (1, 2, 3)], "cpu")
    marked = [{"time first": dp.Samples(second, dim=1), "same": dp.Shared(7)}] * 2
    assert [getattr(x, "shape", x) for x in dp.gather(marked, "cpu").values()] == [(2, 2), 7]


def test_shards_can_be_edited_in_place_independently():
    weight = torch.ones(2, requires_grad=True)
    first, second = dp.scatter(torch.ones(4), CPUS)
    loss = (first * weight).sum()
    second.mul_(2)
    loss.backward()
    assert weight.grad.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"x": torch.ones(4, 2), "mask": torch.ones(1, 2)}, r"batch\['mask'\] holds 1.*dp.Shared"),
        (collated([cloud(5), cloud(6)]), r"batch\[0\] looks like point-cloud.*dp.Clouds"),
        ({"flag": True}, "nothing to split"),
        ([torch.ones(2), nn.Identity()], r"batch\[1\] is a Identity.*move but not split"),
    ],
)
def test_scatter_names_what_it_cannot_split(batch, message):
    with pytest.raises(dp.UsageError, match=message):
        dp.scatter(batch, CPUS)


@pytest.mark.parametrize("count", [1, 2])
def test_gather_has_one_rule_for_scalars(count):
    output = dp.gather(
        [{"loss": torch.tensor(1.0), "n": 2, "name": "a", "no": None}] * count, "cpu"
    )
    assert output.pop("loss").tolist() == [1] * count
    assert output == {"n": [2] * count, "name": ["a"] * count, "no": None}


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ([{"a": 1}, {"a": 1, "b": 2}], r"output\['b'\] comes from replica 1 but not"),
        ([{"a": torch.ones(1)}, {"a": None}], "NoneType on replica 1"),
        ([torch.ones(1, 2), torch.ones(3)], r"\(1, 2\), \(3,\)"),
    ],
)
def test_gather_names_what_it_cannot_join(outputs, message):
    with pytest.raises(dp.UsageError, match=message):
        dp.gather(outputs, "cpu")


def test_a_registered_type_is_moved_split_and_joined(devices):
    class Bag:
        def __init__(self, items):
            self.items = items

    batch_type = dp.BatchType(
        move=lambda bag, device: Bag(bag.items.to(device)),
        size=lambda bag: len(bag.items),
        select=lambda bag, start, stop: Bag(bag.items[start:stop]),
        join=lambda bags: Bag(torch.cat([bag.items for bag in bags])),
    )
    dp.register_batch_type(Bag, batch_type)
    shards = dp.scatter(Bag(torch.arange(3)), devices(2))
    assert [shard.items.device for shard in shards] == devices(2)
    assert dp.gather(shards, "cpu").items.tolist() == [0, 1, 2]
