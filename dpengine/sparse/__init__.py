"""Sparse 3D convolution in plain PyTorch, networks on it or on MinkowskiEngine, and voxels."""

from dpengine.sparse.layers import BatchNorm, Convolution, ConvolutionTranspose, ReLU
from dpengine.sparse.minkowski import import_minkowski
from dpengine.sparse.models.minkunet import MinkUNet, Plan
from dpengine.sparse.models.point_voxel import PointVoxelNet
from dpengine.sparse.prebuilt import MapBuilder
from dpengine.sparse.samples import batch_coordinates, collate, make_sample
from dpengine.sparse.tensor import SparseTensor, cat
from dpengine.sparse.voxels import to_points, voxelize

__all__ = [
    "BatchNorm",
    "Convolution",
    "ConvolutionTranspose",
    "MapBuilder",
    "MinkUNet",
    "Plan",
    "PointVoxelNet",
    "ReLU",
    "SparseTensor",
    "batch_coordinates",
    "cat",
    "collate",
    "import_minkowski",
    "make_sample",
    "to_points",
    "voxelize",
]
