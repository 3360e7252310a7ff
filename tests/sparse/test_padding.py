"""All levels and maps at once, and padding them to fixed shapes for CUDA graphs."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F

import dpengine as dp
from dpengine import sparse
from dpengine.sparse import levels, padded
from dpengine.sparse.kernels import choice, tables
from dpengine.training.graphs import graphed_step
from tests.oracle import (
    assert_close,
    assert_same_weights,
    cloud,
    collated,
    engine_for,
    groups,
    plain_loop,
    twins,
    unsynced,
)
from tests.sparse.test_sparse import TINY

SIZES = [(150, 40), (170,), (60, 60, 70), (180, 9), (200,), (30, 150)]


def network():
    return sparse.MinkUNet(2, 3, TINY)


def batches(sizes=SIZES):
    return [
        collated([cloud(points, 20, seed=10 * number + i) for i, points in enumerate(each)])
        for number, each in enumerate(sizes)
    ]


def plain_step(model, batch):
    coordinates, features, labels = batch
    return dp.counted(F.cross_entropy, model(features, coordinates), labels)


def padded_step(model):
    build_maps = sparse.MapBuilder(model, 2)

    def prepare(model, batch):
        coordinates, features, labels = batch
        x = build_maps.padded(features, coordinates)
        return x, x.pad(labels, -100)

    def step(model, batch):
        return dp.counted(F.cross_entropy, model(batch[0].unpack()).F, batch[1])

    return dp.PreparedStep(prepare, step)


@pytest.mark.parametrize("seed", range(4))
def test_levels_are_the_distinct_cells_at_each_stride(devices, seed):
    coordinates = collated([cloud(90, 9, seed), cloud(30, 30, seed + 9)])[0]
    coordinates = torch.cat([coordinates, coordinates[:7]])
    box, found = levels.levels_of(coordinates.to(devices(1)[0]), [1, 2, 3, 16])
    assert box == (coordinates.amin(0).tolist(), coordinates.amax(0).tolist())
    for stride, level in found.items():
        cells = {(b, *(x // stride * stride for x in xyz)) for b, *xyz in coordinates.tolist()}
        assert list(map(tuple, level.tolist())) == sorted(cells, key=lambda c: (c[0], *c[:0:-1]))


def test_a_box_that_is_too_large_for_keys_is_refused():
    corners = torch.tensor([[0, *[-(2**30)] * 3], [1, *[2**30] * 3]], dtype=torch.int32)
    with pytest.raises(dp.UsageError, match="too many to index"):
        levels.levels_of(corners, [1, 2])


@pytest.mark.parametrize("training", [True, False])
def test_padding_changes_no_output_gradient_or_statistic(devices, training):
    model, reference = (x.train(training) for x in twins(network))
    step, (batch, *_) = padded_step(model), batches()
    model.to(device := devices(1)[0])
    loss = step(model, [x.to(device) for x in batch]).value
    expected = plain_step(reference, batch).value
    for each in (loss, expected):
        each.backward()
    assert_close(loss, expected)
    assert_close([x.grad for x in model.parameters()], [x.grad for x in reference.parameters()])
    assert_same_weights(model, reference)


def test_masked_batch_norm_keeps_its_digits_far_from_zero():
    coordinates, features, _ = batches()[0]
    model = torch.nn.Sequential(sparse.Convolution(2, 2, 3), norm := sparse.BatchNorm(2))
    x = sparse.MapBuilder(model, 2).padded(features.float() + 1000, coordinates)
    output = norm(x.unpack()).F[: len(features)]
    expected = F.batch_norm((features.float() + 1000).double(), None, None, training=True)
    torch.testing.assert_close(output.double(), expected, rtol=0, atol=1e-3)


def test_padded_shards_with_synced_batch_norm_give_one_devices_weights(devices):
    def loss_of(model, group):
        shifts = torch.tensor([[10 * number, 0, 0, 0] for number in range(len(group))]).int()
        shifted = [(x + shift, *rest) for (x, *rest), shift in zip(group, shifts, strict=True)]
        return plain_step(model, list(map(torch.cat, zip(*shifted, strict=True)))).value

    model, reference = twins(network)
    engine_for(model, devices(3), step=padded_step(model), sync_bn=True).fit(batches())
    plain_loop(reference, groups(batches(), 3), loss_of)
    assert_same_weights(model, reference)


@unsynced
def test_running_statistics_are_merged_by_the_true_rows(devices):
    model, reference = twins(network)
    engine_for(model, devices(2), step=padded_step(model)).fit(batches()[:4])
    engine_for(reference, step=plain_step).fit(batches()[:4])
    assert_same_weights(model, reference)


@pytest.mark.gpu
@unsynced
@pytest.mark.filterwarnings("ignore:BatchNorm can't normalise across")
@pytest.mark.parametrize("per_step", [2, 4])
def test_graphs_replay_batches_of_other_sizes(monkeypatch, per_step):
    replays, replay = [], graphed_step.GraphedStep._replay
    monkeypatch.setattr(
        graphed_step.GraphedStep, "_replay", lambda *args: replays.append(args[2]) or replay(*args)
    )
    model, reference = twins(network)
    gpus, data = [0, torch.cuda.device_count() - 1], batches(SIZES * 2)
    options = {"step": padded_step(model), "batches_per_step": per_step}
    history = engine_for(model, gpus, cuda_graphs=True, **options).fit(data)
    expected = engine_for(reference, step=plain_step, batches_per_step=per_step).fit(data)
    assert history["train/loss"] == pytest.approx(expected["train/loss"], abs=1e-9)
    assert_same_weights(model, reference)
    assert len(replays) >= 4


@pytest.mark.gpu
@pytest.mark.parametrize("given", ["rows", "duplicates", "tensor", "prebuilt"])
def test_a_gpu_builds_tables_for_the_fused_kernels(monkeypatch, given):
    """The plain functions on tables stand in for the kernels."""

    def logits(model, device):
        if given in ("rows", "duplicates"):
            return model(features.to(device), coordinates.to(device))
        return model(x.to(device)).F

    def search(*args):
        searches.append(args)
        return tables.search(*args)

    (model, reference), (coordinates, features, _) = twins(network), batches()[0]
    if given == "duplicates":
        coordinates, features = (torch.cat([x, x[5:9]]) for x in (coordinates, features))
    x, searches = sparse.SparseTensor(features, coordinates), []
    if given == "prebuilt":
        sparse.MapBuilder(model, 2)(x)
    kernels = SimpleNamespace(is_ready=lambda device, _: device.type == "cuda", search=search)
    monkeypatch.setattr(choice, "_fused", kernels)
    output, expected = logits(model.cuda(), "cuda:0"), logits(reference, "cpu")
    for each in (output, expected):
        each.square().mean().backward()
    assert_close(output, expected)
    assert_close([x.grad for x in model.parameters()], [x.grad for x in reference.parameters()])
    assert len(searches) == 5 + 2 * 4


@pytest.mark.parametrize("size", [1, 3])
def test_other_networks_with_coordinates_from_the_host(devices, size):
    layers = (
        sparse.Convolution(2, 3, size, dilation=2),
        sparse.BatchNorm(3, track_running_stats=False),
    )
    model, (coordinates, features, _) = torch.nn.Sequential(*layers).double(), batches()[0]
    expected = model(sparse.SparseTensor(features, coordinates)).F
    x = sparse.MapBuilder(model, 2).padded(features.to(device := devices(1)[0]), coordinates)
    assert_close(model.to(device)(x.unpack()).F[: len(features)], expected)


def test_buckets_are_few_and_hold_their_levels():
    def levels_of(rows):
        return dict(zip((1, 2, 4, 8), (rows, rows * 6 // 10, rows // 3, rows // 8), strict=True))

    buckets = [padded.bucket_of(levels_of(rows)) for rows in range(100_000, 200_000, 1000)]
    assert len({tuple(each.values()) for each in buckets}) <= 4
    for rows, sizes in zip(range(100_000, 200_000, 1000), buckets, strict=True):
        assert all(sizes[stride] >= count for stride, count in levels_of(rows).items())
        assert sizes[1] < 1.27 * rows


def test_bad_input_to_padding():
    build_maps, (coordinates, features, labels) = sparse.MapBuilder(network(), 2), batches()[0]
    with pytest.raises(dp.UsageError, match="distinct coordinates"):
        build_maps.padded(features.repeat(2, 1), coordinates.repeat(2, 1))
    with pytest.raises(dp.UsageError, match="without voxels"):
        build_maps.padded(features[:0], coordinates[:0])
    x = build_maps.padded(features.float(), coordinates)
    with pytest.raises(dp.UsageError, match="one row for each of 190"):
        x.pad(labels[1:])
    with pytest.raises(dp.UsageError, match="padded tensor"):
        sparse.Convolution(2, 2, 3, dilation=2)(x.unpack())
