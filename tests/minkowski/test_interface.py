"""Importing by MinkowskiEngine's names, the utilities, and the errors."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import dpengine as dp
import dpengine.minkowski as ME
from tests.minkowski.programs import clouds

IMPORTS = """
import MinkowskiEngine as ME
import MinkowskiEngine.MinkowskiFunctional as MEF
import MinkowskiEngine.MinkowskiOps as ops
import MinkowskiEngine.utils as utils
from MinkowskiEngine import MinkowskiNetwork, MinkowskiReLU
from MinkowskiEngine.MinkowskiConvolution import MinkowskiConvolution
from MinkowskiEngine.MinkowskiPooling import MinkowskiAvgPooling
from MinkowskiEngine.modules.resnet_block import BasicBlock
from MinkowskiEngine.utils.collation import sparse_collate
"""


@pytest.fixture
def without_the_real_one(monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "MinkowskiEngine"]:
        monkeypatch.delitem(sys.modules, name)
    yield
    ME.uninstall()


@pytest.mark.usefixtures("without_the_real_one")
@pytest.mark.parametrize("package", ["MinkowskiEngine", "dpengine.minkowski"])
def test_imports(package):
    if package == "MinkowskiEngine":
        ME.install()
        ME.install()
    exec(IMPORTS.replace("MinkowskiEngine", package), names := {})
    assert names["ME"] is ME
    assert names["ops"].cat is ME.cat
    assert names["MEF"] is ME.MinkowskiFunctional
    assert names["BasicBlock"] is ME.modules.resnet_block.BasicBlock
    assert isinstance(ME.MinkowskiConvolution, type)
    ME.uninstall()
    assert not any(name.partition(".")[0] == "MinkowskiEngine" for name in sys.modules)


@pytest.mark.usefixtures("without_the_real_one")
def test_the_real_one_and_this_one_are_never_mixed(monkeypatch):
    ME.install()
    with pytest.raises(dp.UsageError, match=r"hidden by dpengine\.minkowski\.install"):
        dp.sparse.import_minkowski()
    ME.uninstall()
    monkeypatch.setitem(sys.modules, "MinkowskiEngine", torch)
    with pytest.raises(dp.UsageError, match="already imported"):
        ME.install()
    ME.uninstall()
    assert sys.modules["MinkowskiEngine"] is torch


def test_a_missing_name_is_named():
    x = ME.SparseTensor(*clouds(0))
    for owner in (ME, ME.utils, ME.modules, ME.MinkowskiFunctional, x, x.coordinate_manager):
        with pytest.raises(AttributeError, match=r"'spmm'.*docs/point-clouds/minkowski\.md"):
            _ = owner.spmm


def test_the_manual_lists_every_name():
    words = set(
        re.findall(
            r"\w+", (Path(__file__).parents[2] / "docs/point-clouds/minkowski.md").read_text()
        )
    )
    names = [name for name in ME.__all__ + ME.utils.__all__ if not name.endswith("Base")]
    assert [x for x in names if not {x, x.removeprefix("Minkowski")} & words] == []


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: ME.MinkowskiConvolution(2, 2, 3), "dimension must be"),
        (lambda x: ME.MinkowskiConvolution(2, 2, dimension=3), "kernel_size must be"),
        (lambda x: ME.MinkowskiMaxPooling(2, [2, 2], dimension=3), "each of the 3 axes"),
        (lambda x: ME.MinkowskiConvolution(3, 2, 3, dimension=3)(x), "takes 3 channels"),
        (lambda x: ME.MinkowskiConvolution(2, 2, 3, dimension=2)(x), "has 3 axes"),
        (lambda x: ME.MinkowskiSumPooling(3, dimension=3)(x.F), "takes a SparseTensor"),
        (lambda x: ME.MinkowskiPoolingTranspose(2, 2, dimension=3)(x), "can't divide"),
        (lambda x: ME.KernelGenerator(3, region_type=2, dimension=3), "CUSTOM is not supported"),
        (lambda x: ME.KernelGenerator(3, axis_types=[0, 1], dimension=2), "axis_types"),
        (lambda x: ME.KernelGenerator(2, region_type=1, dimension=2), "odd sizes"),
        (lambda x: ME.SparseTensor(x.F), "either coordinates"),
        (lambda x: ME.SparseTensor(x.F[1:], x.C), "need features of shape"),
        (lambda x: ME.SparseTensor(x.F, x.C.numpy()), "must be a torch tensor"),
        (lambda x: ME.SparseTensor(x.F, x.C.long() * 2**32), "32 bits"),
        (lambda x: ME.TensorField(x.F, x.C / 0), "NaN"),
        (
            lambda x: ME.SparseTensor(x.F, None, 1, x.coordinate_key, ME.CoordinateManager(3)),
            "no c",
        ),
        (lambda x: x + ME.SparseTensor(x.F, x.C * 2, 2), "different strides"),
        (lambda x: ME.cat(x, ME.SparseTensor(*clouds(1))), "same coordinates"),
        (lambda x: ME.MinkowskiPruning()(x, x.F > 0), "boolean mask"),
        (lambda x: ME.MinkowskiBroadcast()(x, x), "a row for each of the 2 clouds"),
        (lambda x: x.dense(), "min_coordinate"),
        (lambda x: x.dense((2, 2, 4, 4, 4), -4), "doesn't hold"),
        (lambda x: x.sparse(), r"sparse\(\) is not supported"),
        (lambda x: ME.utils.sparse_quantize(x.C, quantization_size=0), "above zero"),
        (lambda x: ME.utils.sparse_collate([x.C], [x.F[1:]]), "rows of features"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(dp.UsageError, match=message):
        mistake(ME.SparseTensor(*clouds(0)))


@pytest.mark.parametrize("convert", [torch.tensor, np.array])
def test_quantizing_ignores_voxels_whose_labels_disagree(convert):
    cloud, labels = convert([[2.5], [-0.5], [2.1], [0.2], [0.3]]), convert([1, 2, 3, 4, 4])
    results = ME.utils.sparse_quantize(cloud, None, labels, 255, True, True)
    expected = [[[2], [-1], [0]], [255, 2, 4], [0, 1, 3], [0, 1, 0, 2, 2]]
    assert [x.tolist() for x in results] == expected
    assert type(results[1]) is type(labels)
    assert labels.tolist() == [1, 2, 3, 4, 4]


def test_a_code_for_each_cloud_can_start_a_decoder():
    code = ME.MinkowskiGlobalAvgPooling()(ME.SparseTensor(*clouds(0)))
    x = ME.SparseTensor(code.F, code.C, torch.Tensor([4] * 3), None, code.coordinate_manager)
    y = ME.MinkowskiGenerativeConvolutionTranspose(2, 1, 2, 2, dimension=3).double()(x)
    assert (len(y), y.tensor_stride) == (16, [2, 2, 2])


@pytest.mark.parametrize(
    "labels",
    [np.array([1, 0, 1], dtype) for dtype in ("uint8", "uint32", "bool")]
    + [torch.tensor([1, 0, 1], dtype=dtype) for dtype in (torch.uint8, torch.bool)],
)
def test_quantizing_widens_labels_that_cant_hold_ignore_label(labels):
    _, voted = ME.utils.sparse_quantize(np.array([[0.1], [0.2], [1.5]]), labels=labels)
    assert (voted.tolist(), type(voted)) == ([-100, 1], type(labels))


def test_flipped_arrays_are_quantized_and_collated():
    cloud = np.arange(6).reshape(3, 2)[::-1]
    for result in ME.utils.sparse_quantize(cloud, cloud, cloud):
        assert result.tolist() == cloud.tolist()
    coordinates, features = ME.utils.sparse_collate([cloud], [cloud])
    assert coordinates[:, 1:].tolist() == features.tolist() == cloud.tolist()
