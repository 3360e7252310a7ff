"""The mode in which new tensors share one coordinate manager.

Each thread has its own shared manager, so that replicas never mix their coordinates.
"""

import threading

from dpengine.minkowski.enums import SparseTensorOperationMode
from dpengine.minkowski.manager import CoordinateManager

_mode = SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER
_this_thread = threading.local()


def set_sparse_tensor_operation_mode(operation_mode: SparseTensorOperationMode) -> None:
    global _mode
    _mode = SparseTensorOperationMode(operation_mode)


def sparse_tensor_operation_mode() -> SparseTensorOperationMode:
    return _mode


def global_coordinate_manager() -> CoordinateManager | None:
    return getattr(_this_thread, "manager", None)


def set_global_coordinate_manager(coordinate_manager: CoordinateManager | None) -> None:
    _this_thread.manager = coordinate_manager


def clear_global_coordinate_manager() -> None:
    set_global_coordinate_manager(None)


def default_manager(dimension: int) -> CoordinateManager:
    """The manager of a new tensor that was given none."""
    if _mode == SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER:
        return CoordinateManager(dimension)
    manager = global_coordinate_manager() or CoordinateManager(dimension)
    set_global_coordinate_manager(manager)
    return manager
