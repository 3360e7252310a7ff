"""Quantising points, collating clouds, and initialising kernels."""

from dpengine.minkowski.missing import module_getattr
from dpengine.minkowski.utils.collation import (
    SparseCollation,
    batch_sparse_collate,
    batched_coordinates,
    sparse_collate,
)
from dpengine.minkowski.utils.init import kaiming_normal_
from dpengine.minkowski.utils.quantization import sparse_quantize, unique_coordinate_map

__all__ = [
    "SparseCollation",
    "batch_sparse_collate",
    "batched_coordinates",
    "kaiming_normal_",
    "sparse_collate",
    "sparse_quantize",
    "unique_coordinate_map",
]
__getattr__ = module_getattr(__name__)
