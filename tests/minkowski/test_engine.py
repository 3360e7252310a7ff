"""Networks written for MinkowskiEngine, on uneven replicas, against a plain loop."""

import pytest
import torch
from torch.nn import functional as F

import dpengine as dp
import dpengine.minkowski as ME
from tests.minkowski.programs import (
    NETWORKS,
    by_coordinates,
    classifier,
    clouds,
    input_of,
    point_voxel,
    points,
    row_losses,
)
from tests.oracle import assert_close, assert_same_weights, engine_for, plain_loop, twins


def step(model, x):
    losses = row_losses(model, x)
    return dp.Mean(losses.mean(), len(losses))


@pytest.mark.parametrize("network", NETWORKS)
def test_split_batches_with_synced_norm_give_a_plain_loops_weights(devices, network):
    model, reference = twins(lambda: network(ME))
    model = ME.MinkowskiSyncBatchNorm.convert_sync_batchnorm(model)
    batches = [input_of(ME, network, seed, count) for seed, count in enumerate((5, 4))]
    engine_for(model, devices(3), step=step, split=True).fit(batches)
    plain_loop(reference, batches, lambda model, x: row_losses(model, x).mean())
    assert_same_weights(model, reference)


@pytest.mark.parametrize("network", [classifier, point_voxel])
def test_predictions_are_joined(devices, network):
    model, reference = twins(lambda: network(ME))
    x = input_of(ME, network, 0, count=5)
    (output,) = engine_for(model, devices(3), split=True).predict([x])
    expected = reference.eval()(x)
    assert type(output) is type(expected)
    assert_close(by_coordinates(output), by_coordinates(expected))


def test_labels_are_split_with_their_points(devices):
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]).F, batch[1], reduction="none")

    model, reference = twins(lambda: point_voxel(ME))
    features, coordinates = points(0, count=4)
    order = torch.randperm(len(features))
    batch = ME.TensorField(features[order], coordinates[order]), torch.randint(3, order.shape)

    def step(model, batch):
        return dp.Mean(loss(model, batch).mean(), len(batch[1]))

    engine_for(model, devices(3), step=step, split=True, sync_bn=True).fit([batch])
    plain_loop(reference, [batch], lambda model, batch: loss(model, batch).mean())
    assert_same_weights(model, reference)


def test_clouds_keep_their_numbers_when_one_is_pruned_away(devices):
    class KeepPositive(ME.MinkowskiLinear):
        def forward(self, x):
            return ME.MinkowskiPruning()(x, x.F[:, 0] > 0)

    features, coordinates = clouds(0, count=4)
    x = ME.SparseTensor(features.where(coordinates[:, :1] != 1, -1), coordinates)
    (output,) = engine_for(KeepPositive(1, 1), devices(2), split=True).predict([x])
    assert_close(by_coordinates(output), by_coordinates(KeepPositive(1, 1)(x)))


def test_a_moved_input_and_target_combine_and_the_batch_keeps_no_maps(devices):
    x = ME.SparseTensor(*clouds(0))
    model, reference = twins(lambda: ME.MinkowskiConvolution(2, 2, [3, 3, 1], dimension=3))

    def loss(model, batch):
        return (model(batch[0]) - batch[1]).F.square().mean()

    engine_for(model, devices(2), step=loss).fit([(x, x * 2)] * 2)
    assert not x.grid.pyramid.derived
    plain_loop(reference, [(x, x * 2)], loss)
    assert_same_weights(model, reference)


def test_replicas_dont_share_the_global_manager(devices):
    def loss(model, batch):
        ME.clear_global_coordinate_manager()
        x, y = (ME.SparseTensor(*batch) for _ in range(2))
        dp.all_sum(x.F.new_ones(1))  # every replica has now made its tensors
        assert x.coordinate_manager == y.coordinate_manager == ME.global_coordinate_manager()
        return model(x + y).F.mean()

    ME.set_sparse_tensor_operation_mode(ME.SparseTensorOperationMode.SHARE_COORDINATE_MANAGER)
    try:
        model = ME.MinkowskiConvolution(2, 2, 3, dimension=3).to(torch.float64)
        engine_for(model, devices(2), step=loss).fit([clouds(0), clouds(1)])
    finally:
        ME.set_sparse_tensor_operation_mode(ME.SparseTensorOperationMode(0))
        ME.clear_global_coordinate_manager()
