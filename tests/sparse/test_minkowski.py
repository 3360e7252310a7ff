"""Real MinkowskiEngine, as an oracle and as a back end."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dpengine as dp
from dpengine import sparse
from dpengine.__main__ import main
from tests.oracle import (
    assert_close,
    assert_same_weights,
    cloud,
    collated,
    engine_for,
    plain_loop,
    twins,
    uneven_clouds,
    unsynced,
)
from tests.sparse.test_sparse import FORMS, TINY, check_training, plain_step, with_fixed_statistics

pytestmark = pytest.mark.minkowski


def reference_minkunet34c(me):
    """The network spelt out from ME's own layers and residual block, apart from our MinkUNet."""
    from MinkowskiEngine.modules.resnet_block import BasicBlock

    def stage(incoming, width, blocks):
        shortcut = None
        if incoming != width:
            convolution = me.MinkowskiConvolution(incoming, width, 1, dimension=3)
            shortcut = nn.Sequential(convolution, me.MinkowskiBatchNorm(width))
        first = BasicBlock(incoming, width, downsample=shortcut, dimension=3)
        return nn.Sequential(
            first, *(BasicBlock(width, width, dimension=3) for _ in range(blocks - 1))
        )

    down, up = me.MinkowskiConvolution, me.MinkowskiConvolutionTranspose
    rows = [
        (down, "conv1p1s2", "bn1", "block1", 32, 32, stage(32, 32, 2)),
        (down, "conv2p2s2", "bn2", "block2", 32, 32, stage(32, 64, 3)),
        (down, "conv3p4s2", "bn3", "block3", 64, 64, stage(64, 128, 4)),
        (down, "conv4p8s2", "bn4", "block4", 128, 128, stage(128, 256, 6)),
        (up, "convtr4p16s2", "bntr4", "block5", 256, 256, stage(256 + 128, 256, 2)),
        (up, "convtr5p8s2", "bntr5", "block6", 256, 128, stage(128 + 64, 128, 2)),
        (up, "convtr6p4s2", "bntr6", "block7", 128, 96, stage(96 + 32, 96, 2)),
        (up, "convtr7p2s2", "bntr7", "block8", 96, 96, stage(96 + 32, 96, 2)),
    ]
    net = nn.ModuleDict(
        {"conv0p1s1": down(4, 32, 5, dimension=3), "bn0": me.MinkowskiBatchNorm(32)}
    )
    for kind, convolution, norm, block, incoming, outgoing, blocks in rows:
        net[convolution] = kind(incoming, outgoing, 2, stride=2, dimension=3)
        net[norm], net[block] = me.MinkowskiBatchNorm(outgoing), blocks
    net["final"] = down(96, 19, 1, bias=True, dimension=3)

    def forward(x):
        relu = me.MinkowskiReLU()
        x, skips = relu(net["bn0"](net["conv0p1s1"](x))), []
        for kind, convolution, norm, block, *_ in rows:
            y = relu(net[norm](net[convolution](x)))
            y = me.cat(y, skips.pop()) if kind is up else skips.append(x) or y
            x = net[block](y)
        return net["final"](x)

    return net.double(), forward


@pytest.mark.parametrize("backend", ["builtin", "minkowski"])
def test_minkunet34c_loads_mes_state_dict_and_matches_it(me, backend):
    reference, forward = reference_minkunet34c(me)
    model = sparse.MinkUNet(4, 19, "34C", backend).double()
    model.load_state_dict(reference.state_dict(), strict=True)
    clouds = [cloud(1500, extent=9, channels=4), cloud(500, extent=20, seed=1, channels=4)]
    coordinates, features, labels = collated(clouds)
    features.requires_grad_()

    results = []
    expected = forward(me.SparseTensor(features, coordinates)).F
    for net, logits in [(model, model(features, coordinates)), (reference, expected)]:
        inputs = {"features": features, **dict(net.named_parameters())}
        grads = torch.autograd.grad(F.cross_entropy(logits, labels), list(inputs.values()))
        results.append((logits, dict(zip(inputs, grads, strict=True)), net.state_dict()))
    assert_close(*results)


@pytest.mark.parametrize(
    ("size", "stride", "dilation"), [(3, 2, 1), (3, 1, 2), (4, 2, 1), (1, 2, 1)]
)
def test_other_kernels_match(me, size, stride, dilation):
    shape = (2, 2, size, stride, dilation)
    ours = nn.Sequential(sparse.Convolution(*shape), sparse.ConvolutionTranspose(*shape)).double()
    kinds = (me.MinkowskiConvolution, me.MinkowskiConvolutionTranspose)
    theirs = nn.Sequential(*(kind(*shape, dimension=3) for kind in kinds)).double()
    ours.load_state_dict(theirs.state_dict())
    coordinates, features, _ = collated(uneven_clouds())
    expected = theirs(me.SparseTensor(features, coordinates)).F
    assert_close(ours(sparse.SparseTensor(features, coordinates)).F, expected)


@pytest.mark.parametrize("replicas", [1, 2, 3])
@pytest.mark.parametrize("form", FORMS)
def test_a_users_own_model_gets_a_plain_loops_weights(me, replicas, form):
    class Net(me.MinkowskiNetwork):
        def __init__(self):
            super().__init__(D=3)
            self.stem = me.MinkowskiConvolution(2, 4, 3, bias=True, dimension=3)
            self.inner = nn.Sequential(
                me.MinkowskiConvolution(4, 6, 2, stride=2, dimension=3),
                me.MinkowskiBatchNorm(6),
                me.MinkowskiReLU(),
                me.MinkowskiConvolutionTranspose(6, 4, 2, stride=2, dimension=3),
            )
            self.head = me.MinkowskiLinear(8, 3)

        def forward(self, x, coordinates=None):
            if coordinates is not None:
                return self(me.SparseTensor(x, coordinates)).F
            x = self.stem(x)
            return self.head(me.cat(x, self.inner(x)))

    check_training(lambda: with_fixed_statistics(Net()), me.SparseTensor, ["cpu"] * replicas, form)


@pytest.mark.timeout(120)
@pytest.mark.parametrize("through", ["the four functions", "DataParallel"])
def test_mes_multi_gpu_example_gets_one_devices_weights(me, through):
    def make():
        return nn.Sequential(
            me.MinkowskiConvolution(2, 4, 3, dimension=3),
            me.MinkowskiBatchNorm(4),
            me.MinkowskiReLU(),
            me.MinkowskiConvolution(4, 6, 2, stride=2, dimension=3),
            me.MinkowskiBatchNorm(6),
            me.MinkowskiReLU(),
            me.MinkowskiConvolutionTranspose(6, 3, 2, stride=2, dimension=3),
        )

    def as_in_the_example(net, clouds):
        batches = [collated([each]) for each in clouds]
        inputs = [me.SparseTensor(features, coordinates) for coordinates, features, _ in batches]
        outputs = dp.parallel_apply(dp.replicate(net, places), inputs, devices=places)
        pairs = tuple((x.F, labels) for x, (_, _, labels) in zip(outputs, batches, strict=True))
        criteria = dp.replicate(nn.CrossEntropyLoss(), places)
        return dp.gather(dp.parallel_apply(criteria, pairs, devices=places), places[0]).mean()

    def as_one_batch(net, clouds):
        coordinates, features, _ = collated(clouds)
        logits = net(me.SparseTensor(features, coordinates)).F
        labels = [each for _, _, each in clouds]
        losses = map(F.cross_entropy, logits.split(list(map(len, labels))), labels)
        return torch.stack(list(losses)).mean()

    def wrapped(net, clouds):
        return as_one_batch(dp.DataParallel(net, places), clouds)

    (model, reference), places, steps = twins(make), ["cpu"] * 3, [uneven_clouds()[:3]] * 2
    model = me.MinkowskiSyncBatchNorm.convert_sync_batchnorm(model)
    losses = plain_loop(model, steps, wrapped if through == "DataParallel" else as_in_the_example)
    assert losses == pytest.approx(plain_loop(reference, steps, as_one_batch), abs=1e-9)
    assert_same_weights(model, reference)


def test_an_input_and_its_target_stay_on_the_same_coordinates(me):
    coordinates, features, _ = collated([cloud(30)])
    x = me.SparseTensor(features, coordinates)
    keys = {"coordinate_map_key": x.coordinate_map_key, "coordinate_manager": x.coordinate_manager}
    target = me.SparseTensor(features * 2, **keys)
    model = me.MinkowskiConvolution(2, 2, 3, dimension=3).double()

    def step(model, batch):
        return (model(batch[0]) - batch[1]).F.square().mean()

    scores = engine_for(model).evaluate([(x, target)] * 3, step)
    assert scores["loss"] == pytest.approx(step(model, (x, target)).item())


def test_predictions_are_me_tensors(me):
    coordinates, features, _ = collated(uneven_clouds())
    x, model = me.SparseTensor(features, coordinates), sparse.MinkUNet(2, 3, TINY, "minkowski")
    (output,) = engine_for(model.double(), split=True).predict([x])
    assert torch.equal(output.C, coordinates)
    assert_close(output.F, model.eval()(x).F)


@unsynced
def test_minkunet_stays_in_fp32_under_autocast_and_keeps_its_share_of_cores(me):
    def step(model, batch):
        before = torch.get_num_threads()
        loss = plain_step(model, batch)
        seen.add((loss.value.dtype, torch.get_num_threads() - before))
        return loss

    seen = set()
    batches = [(c, f.float(), y) for c, f, y in (collated([each]) for each in uneven_clouds())]
    engine_for(sparse.MinkUNet(2, 3, TINY, "minkowski"), step=step, precision="bf16").fit(batches)
    assert seen == {(torch.float32, 0)}


def test_a_run_learns_on_me_and_is_scored_alike_without_it(me, synthetic_scans, capsys):
    places = ["--data", str(synthetic_scans), "--run-dir", "run", "--devices", "cpu,cpu"]
    assert main(["kitti", "train", *places, "--backend", "minkowski", "--steps", "40"]) == 0
    trained = float(capsys.readouterr().out.split("accuracy")[1].split()[0])
    assert main(["kitti", "evaluate", *places]) == 0
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(trained, abs=0.01)
    assert trained > 0.6


def test_an_empty_cloud_is_refused(me):
    with pytest.raises(dp.UsageError, match="empty cloud"):
        sparse.MinkUNet(2, 3, TINY, "minkowski")(torch.ones(0, 2), torch.ones(0, 4).int())
