"""The mode in which new tensors share one coordinate manager.

Each thread has its own shared manager, so that replicas never mix their coordinates.
"""

import threading

from dpengine.minkowski.enums import SparseTensorOperationMode
from dpengine.minkowski.manager import CoordinateManager

_mode = SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER
_this_thread = threading.local()


def set_sparse_tensor_operation_mode(operation_mode: SparseTensorOperationMode) -> None:
    """Choose whether new tensors share a coordinate manager. The choice holds for all threads.

    Args:
        operation_mode: The mode.
    """
    global _mode
    _mode = SparseTensorOperationMode(operation_mode)


def sparse_tensor_operation_mode() -> SparseTensorOperationMode:
    """Tell whether new tensors share a coordinate manager.

    Returns:
        The current mode.
    """
    return _mode


def global_coordinate_manager() -> CoordinateManager | None:
    """Get the shared coordinate manager. Each thread, and so each replica, has its own.

    Returns:
        The current thread's manager, or None if it has none yet.
    """
    return getattr(_this_thread, "manager", None)


def set_global_coordinate_manager(coordinate_manager: CoordinateManager | None) -> None:
    """Replace the current thread's shared coordinate manager.

    Args:
        coordinate_manager: The new manager, or None to clear it.
    """
    _this_thread.manager = coordinate_manager


def clear_global_coordinate_manager() -> None:
    """Drop the current thread's shared coordinate manager, so that the next tensor gets a new one.

    Call it inside your step function, because each replica's thread has its own manager.
    """
    set_global_coordinate_manager(None)


def default_manager(dimension: int) -> CoordinateManager:
    """The manager of a new tensor that was given none."""
    if _mode == SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER:
        return CoordinateManager(dimension)
    manager = global_coordinate_manager() or CoordinateManager(dimension)
    set_global_coordinate_manager(manager)
    return manager
