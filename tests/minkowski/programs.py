"""Data, operations and networks, each written once for any module with MinkowskiEngine's API."""

import random
from importlib import import_module

import torch
from torch import nn
from torch.nn import functional as F


def clouds(seed, count=2, dimension=3, channels=2, extent=4, stride=1, rows=40):
    """Features and distinct coordinates, negative ones too, of clouds of uneven sizes."""
    generator, side = torch.Generator().manual_seed(seed), 2 * extent
    parts = []
    for number in range(count):
        size = int(torch.randint(rows // 2, rows, (), generator=generator))
        cells = torch.randperm(side**dimension, generator=generator)[:size]
        cells = torch.stack(torch.unravel_index(cells, (side,) * dimension), dim=1) - extent
        parts.append(F.pad(cells * stride, (1, 0), value=number))
    coordinates = torch.cat(parts).int()
    features = torch.randn(len(coordinates), channels, dtype=torch.float64, generator=generator)
    return features, coordinates


def points(seed, sizes=(1, 2, 4), stride=1, **options):
    """Real-valued coordinates in no order, with one of `sizes` points in each voxel of `stride`.

    MinkowskiEngine averages with weights in float32, which are exact only for powers of two.
    """
    generator, voxels = (
        torch.Generator().manual_seed(seed),
        clouds(seed, **{"extent": 2} | options)[1],
    )
    counts = torch.tensor(sizes)[torch.randint(len(sizes), (len(voxels),), generator=generator)]
    cells = voxels.repeat_interleave(counts, dim=0).float()
    cells[:, 1:] += torch.randint(32, cells[:, 1:].shape, generator=generator) / 32
    cells[:, 1:] *= stride
    features = torch.randn(len(cells), 2, dtype=torch.float64, generator=generator)
    return features, cells[torch.randperm(len(cells), generator=generator)]


def by_coordinates(x):
    """The coordinates and the features, in an order that doesn't depend on the library."""
    rows = sorted(range(len(x)), key=x.C.tolist().__getitem__)
    return x.C[rows].double(), x.F[rows]


def random_kernel(seed):
    """A dimension, and a layer's size, stride and dilation: the same on all axes, or not."""
    draw = random.Random(seed)
    dimension = (3, 3, 2, 4)[seed % 4]
    limits = {"kernel_size": 3 if dimension == 4 else 4, "stride": 3, "dilation": 2}
    if seed % 3:
        shape = {name: [draw.randint(1, most)] * dimension for name, most in limits.items()}
    else:
        shape = {
            name: [draw.randint(1, most) for _ in range(dimension)] for name, most in limits.items()
        }
    return {"dimension": dimension, **shape}


def blocks(api):
    return import_module(f"{api.__name__}.modules.resnet_block")


def classifier(api, channels=2):
    """A sparse ResNet with a squeeze-and-excitation gate. It gives a row for each cloud."""

    class Classifier(api.MinkowskiNetwork):
        def __init__(self):
            super().__init__(3)
            self.stem = nn.Sequential(
                api.MinkowskiConvolution(channels, 4, 3, dimension=3),
                api.MinkowskiInstanceNorm(4),
                api.MinkowskiELU(),
                api.MinkowskiMaxPooling(2, 2, dimension=3),
            )
            shortcut = nn.Sequential(
                api.MinkowskiConvolution(4, 8, 1, stride=2, dimension=3), api.MinkowskiBatchNorm(8)
            )
            self.blocks = nn.Sequential(
                blocks(api).BasicBlock(4, 4, dimension=3),
                blocks(api).Bottleneck(4, 2, stride=2, downsample=shortcut, dimension=3),
            )
            self.gate = nn.Sequential(
                api.MinkowskiGlobalAvgPooling(), api.MinkowskiLinear(8, 8), api.MinkowskiSigmoid()
            )
            self.scale = api.MinkowskiBroadcastMultiplication()
            self.head = nn.Sequential(
                api.MinkowskiConvolution(8, 8, 3, stride=3, dimension=3),
                api.MinkowskiGELU(),
                api.MinkowskiGlobalMaxPooling(),
                api.MinkowskiLinear(8, 3),
            )

        def forward(self, x):
            x = self.blocks(self.stem(x))
            return self.head(self.scale(x, self.gate(x)))

    return Classifier()


def point_voxel(api):
    """Takes a field and gives one."""

    class PointVoxel(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Sequential(
                api.MinkowskiLinear(2, 4), api.MinkowskiBatchNorm(4), api.MinkowskiLeakyReLU()
            )
            self.fine = api.MinkowskiChannelwiseConvolution(4, 3, bias=True, dimension=3)
            self.down = nn.Sequential(
                api.MinkowskiAvgPooling(3, 2, dimension=3),
                api.MinkowskiConvolution(4, 4, 3, dimension=3),
            )
            self.up = api.MinkowskiConvolutionTranspose(4, 4, 2, 2, dimension=3)
            self.unpool = api.MinkowskiPoolingTranspose(2, 2, dimension=3)
            self.head = api.MinkowskiLinear(12, 3)

        def forward(self, field):
            field = self.embed(field)
            fine = self.fine(field.sparse())
            coarse = api.MinkowskiFunctional.relu(self.down(fine))
            fine = fine + self.up(coarse)
            return self.head(api.cat(field, fine.slice(field), self.unpool(coarse).slice(field)))

    return PointVoxel()


def decoder(api):
    """Grows a shape from stride 4. Gives it, and each stage's logits with their targets."""

    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.encode = api.MinkowskiConvolution(2, 4, 4, stride=4, dimension=3)
            self.grow = nn.ModuleList(
                nn.Sequential(
                    api.MinkowskiGenerativeConvolutionTranspose(4, 4, size, 2, dimension=3),
                    api.MinkowskiBatchNorm(4),
                    api.MinkowskiELU(),
                    api.MinkowskiConvolution(4, 4, 3, dimension=3),
                )
                for size in (2, 3)
            )
            self.occupancy = api.MinkowskiConvolution(4, 1, 1, bias=True, dimension=3)
            self.prune = api.MinkowskiPruning()

        def forward(self, x):
            manager, y, stages = x.coordinate_manager, self.encode(x), []
            shape, _ = manager.insert_and_map(x.C, string_id="target")
            for grow in self.grow:
                y = grow(y)
                logits = self.occupancy(y).F[:, 0]
                is_inside = torch.zeros_like(logits, dtype=torch.bool)
                coarse = manager.stride(shape, y.tensor_stride[0])
                pairs = manager.kernel_map(y.coordinate_map_key, coarse, kernel_size=1)
                for rows, _ in pairs.values():
                    is_inside[rows.long()] = True
                stages.append((logits, is_inside))
                y = self.prune(y, (logits > 0) | is_inside)
            return y, stages

    return Decoder()


def labels_of(x):
    """Labels that follow from the features' coordinates, whatever the order of the rows."""
    return x.C[:, 1:].floor().long().sum(dim=1) % 3


def row_losses(model, x):
    """The loss of each row of a network's output."""
    output = model(x)
    if isinstance(output, tuple):
        logits, is_inside = map(torch.cat, zip(*output[1], strict=True))
        return F.binary_cross_entropy_with_logits(logits, is_inside.to(logits), reduction="none")
    return F.cross_entropy(output.F, labels_of(output), reduction="none")


def input_of(api, network, seed, count=2, device="cpu", dtype=torch.float64):
    is_field = network is point_voxel
    features, coordinates = (points if is_field else clouds)(seed, count=count)
    kind = api.TensorField if is_field else api.SparseTensor
    return kind(features.to(dtype), coordinates, device=device)


NETWORKS = [classifier, point_voxel, decoder]
