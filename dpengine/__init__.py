"""Train a PyTorch model on all of a machine's GPUs from one process."""

from dpengine import hooks, sparse
from dpengine.engine import Engine
from dpengine.errors import InexactWarning, ProcessError, UsageError
from dpengine.parallel.apply import parallel_apply
from dpengine.parallel.data_parallel import DataParallel
from dpengine.parallel.devices import resolve_devices
from dpengine.parallel.gather import gather
from dpengine.parallel.markers import Clouds, Fields, Samples, Shared
from dpengine.parallel.registry import BatchType, register_batch_type
from dpengine.parallel.replicate import replicate
from dpengine.parallel.scatter import scatter
from dpengine.parallel.turns import one_at_a_time
from dpengine.training.check_report import CheckReport
from dpengine.training.criteria import counted
from dpengine.training.history import History
from dpengine.training.loaders import Capped, Sharded
from dpengine.training.metric import Metric
from dpengine.training.precision import Precision
from dpengine.training.quantity import Mean, Sum
from dpengine.training.schedules import warmup_and_decay
from dpengine.training.state import State
from dpengine.training.weights import load_weights
from dpengine.training.whole_batch import WholeBatch
from dpengine.version import __version__

__all__ = [
    "BatchType",
    "Capped",
    "CheckReport",
    "Clouds",
    "DataParallel",
    "Engine",
    "Fields",
    "History",
    "InexactWarning",
    "Mean",
    "Metric",
    "Precision",
    "ProcessError",
    "Samples",
    "Sharded",
    "Shared",
    "State",
    "Sum",
    "UsageError",
    "WholeBatch",
    "__version__",
    "counted",
    "gather",
    "hooks",
    "load_weights",
    "one_at_a_time",
    "parallel_apply",
    "register_batch_type",
    "replicate",
    "resolve_devices",
    "scatter",
    "sparse",
    "warmup_and_decay",
]
