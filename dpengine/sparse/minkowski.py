"""Imports MinkowskiEngine, and builds its sparse tensors safely on a replica's thread."""

import collections
import collections.abc
import importlib
import sys
import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from dpengine.errors import UsageError
from dpengine.parallel.device.current import current_device
from dpengine.parallel.device.transfer import to_device
from dpengine.sparse.batching import coordinates_of, register_sparse_type

_this_thread = threading.local()


def import_minkowski() -> Any:
    """Import the real MinkowskiEngine, whose last release fails to import on Python 3.10 or later.

    Returns:
        The `MinkowskiEngine` module.

    Raises:
        UsageError: It can't be imported, or `dpengine.minkowski.install()` has taken its name.
    """
    if getattr(sys.modules.get("MinkowskiEngine"), "__name__", None) == "dpengine.minkowski":
        raise UsageError(
            "The real MinkowskiEngine is hidden by dpengine.minkowski.install(). Use the built-in "
            "back end, which has the same weights, or call dpengine.minkowski.uninstall() first."
        )
    needs_alias = "MinkowskiEngine" not in sys.modules and not hasattr(collections, "Sequence")
    if needs_alias:
        vars(collections)["Sequence"] = collections.abc.Sequence
    try:
        return importlib.import_module("MinkowskiEngine")
    except ImportError as error:
        raise UsageError(
            f"MinkowskiEngine can't be imported ({error}). Build it for this torch (in a dpengine "
            "checkout, `make minkowski` builds it for the CPU), or use the built-in back end."
        ) from error
    finally:
        if needs_alias:
            del vars(collections)["Sequence"]


def sparse_tensor(features: Tensor, coordinates: Tensor, tensor_stride: Any = 1) -> Any:
    """An `ME.SparseTensor` with a coordinate manager of its own.

    Left to itself, ME may use a manager that all threads share without a lock, and gives the
    thread every core. It works on the current device, whichever device its tensors are on.
    """
    if not len(coordinates):
        raise UsageError("MinkowskiEngine can crash on an empty cloud. Leave such batches out.")
    me = import_minkowski()
    map_type = getattr(me.CoordinateMapType, "CUDA" if features.is_cuda else "CPU")
    coordinates = to_device(coordinates.int(), features.device).contiguous()
    with current_device(features.device):
        manager = me.CoordinateManager(
            D=coordinates.shape[1] - 1,
            num_threads=torch.get_num_threads(),
            coordinate_map_type=map_type,
        )
        return me.SparseTensor(features, coordinates, tensor_stride, coordinate_manager=manager)


def _move(x: Any, device: torch.device) -> Any:
    """ME's tensors have no `to`, so build it anew.

    Tensors on the same coordinates, such as an input and its target, must stay so to be combined.
    The latest copy's manager is remembered, weakly, for the others to join.
    """
    features = to_device(x.F, device)
    origin = (weakref.ref(x.coordinate_manager), x.coordinate_map_key, device)
    latest_origin, key, weak_manager = getattr(_this_thread, "latest", (None, None, lambda: None))
    if latest_origin == origin and (manager := weak_manager()) is not None:
        with current_device(features.device):
            return type(x)(features, coordinate_map_key=key, coordinate_manager=manager)
    moved = sparse_tensor(features, coordinates_of(x), x.tensor_stride)
    if hasattr(x, "unique_index"):  # labels follow the maps of the rows that the user gave
        moved.unique_index = to_device(x.unique_index, device)
        moved.inverse_mapping = to_device(x.inverse_mapping, device)
    _this_thread.latest = origin, moved.coordinate_map_key, weakref.ref(moved.coordinate_manager)
    return moved


# ME puts its own folder on sys.path, so the class goes by either name.
for _name in ("MinkowskiSparseTensor", "MinkowskiEngine.MinkowskiSparseTensor"):
    register_sparse_type(
        f"{_name}.SparseTensor",
        move=_move,
        build=lambda like, features, coordinates: sparse_tensor(
            features, coordinates, like.tensor_stride
        ),
    )
