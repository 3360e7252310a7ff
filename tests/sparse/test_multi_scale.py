"""MinkUNet's multi-scale head, against the published formulation written as a plain loop."""

import itertools

import pytest
import torch

from dpengine import sparse

PLAN = sparse.Plan((1,) * 8, (2, 2, 2, 5, 2, 4, 2, 3), stem_width=2, stem_size=3)


def voxels(device="cpu"):
    cells = torch.cat([torch.randint(2, (80, 1)), torch.randint(-20, 20, (80, 3))], dim=1)
    cells = cells.unique(dim=0)
    return torch.randn(len(cells), 2, dtype=torch.float64).to(device), cells.int().to(device)


def interpolated(x, cells, stride):
    """Trilinear, with the weights of the corners that exist scaled to add up to one."""
    known = {tuple(cell): row for cell, row in zip(x.C.tolist(), x.F, strict=True)}
    rows = []
    for cloud, *place in cells.tolist():
        total = weights = 0
        for steps in itertools.product((0, 1), repeat=3):
            corner = [(v // stride + step) * stride for v, step in zip(place, steps, strict=True)]
            if (cloud, *corner) in known:
                weight = 1
                for value, edge in zip(place, corner, strict=True):
                    weight *= 1 - abs(value - edge) / stride
                total, weights = total + weight * known[cloud, *corner], weights + weight
        rows.append(total / weights)
    return torch.stack(rows)


def test_it_is_one_linear_layer_over_three_scales(devices):
    (device,) = devices(1)
    model = sparse.MinkUNet(2, 6, PLAN, multi_scale=True).double().to(device)
    stages = []
    for name in ("block4", "block6", "block8"):
        model.get_submodule(name).register_forward_hook(lambda *call: stages.append(call[2]))
    features, cells = voxels(device)
    logits = model(features, cells)
    scales = [interpolated(x, cells, stride) for x, stride in zip(stages, (16, 4, 1), strict=True)]
    weight = torch.cat([*(head.weight.T for head in model.coarse_heads), model.final.kernel])
    expected = torch.cat(scales, dim=1) @ weight + model.final.bias
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-9)
    found, wanted = (
        torch.autograd.grad(x.square().sum(), model.parameters(), retain_graph=True)
        for x in (logits, expected)
    )
    torch.testing.assert_close(found, wanted, rtol=1e-9, atol=1e-9)


def test_it_follows_autocast():
    model, (features, cells) = sparse.MinkUNet(2, 6, PLAN, multi_scale=True).eval(), voxels()
    with torch.autocast("cpu", torch.bfloat16):
        mixed = model(features.float(), cells)
    torch.testing.assert_close(mixed.float(), model(features.float(), cells), rtol=0, atol=0.05)


@pytest.mark.minkowski
def test_both_back_ends_agree(me):
    ours, theirs = (
        sparse.MinkUNet(2, 6, PLAN, name, multi_scale=True).double()
        for name in ("builtin", "minkowski")
    )
    theirs.load_state_dict(ours.state_dict())
    inputs = voxels()
    torch.testing.assert_close(theirs(*inputs), ours(*inputs))
