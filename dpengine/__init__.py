"""Train a PyTorch model on all of a machine's GPUs from one process."""

from dpengine import hooks, sparse
from dpengine.engine import Engine
from dpengine.errors import UsageError
from dpengine.parallel.apply import parallel_apply
from dpengine.parallel.gather import gather
from dpengine.parallel.markers import Clouds, Fields, Samples, Shared
from dpengine.parallel.registry import BatchType, register_batch_type
from dpengine.parallel.replicate import replicate
from dpengine.parallel.scatter import scatter
from dpengine.training.criteria import counted
from dpengine.training.history import History
from dpengine.training.loaders import Capped
from dpengine.training.quantity import Mean, Sum
from dpengine.training.state import State

__version__ = "0.1.0"

__all__ = [
    "BatchType",
    "Capped",
    "Clouds",
    "Engine",
    "Fields",
    "History",
    "Mean",
    "Samples",
    "Shared",
    "State",
    "Sum",
    "UsageError",
    "counted",
    "gather",
    "hooks",
    "parallel_apply",
    "register_batch_type",
    "replicate",
    "scatter",
    "sparse",
]
