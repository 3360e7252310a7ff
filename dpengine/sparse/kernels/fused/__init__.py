"""The functions of `tables` as Triton kernels. Importing this package imports Triton.

They use no atomics and no autotuning, so results repeat bit for bit, and they never wait for the
device.
"""

from dpengine.sparse.kernels.fused.operations import multiply, outer, search

__all__ = ["multiply", "outer", "search"]
