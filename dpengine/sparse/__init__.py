"""Sparse 3D convolution in plain PyTorch, and MinkUNet on it or on MinkowskiEngine."""

from dpengine.sparse.layers import BatchNorm, Convolution, ConvolutionTranspose, ReLU
from dpengine.sparse.minkowski import import_minkowski
from dpengine.sparse.minkunet import MinkUNet, Plan
from dpengine.sparse.tensor import SparseTensor, cat
from dpengine.sparse.voxels import batch_coordinates, voxelize

__all__ = [
    "BatchNorm",
    "Convolution",
    "ConvolutionTranspose",
    "MinkUNet",
    "Plan",
    "ReLU",
    "SparseTensor",
    "batch_coordinates",
    "cat",
    "import_minkowski",
    "voxelize",
]
