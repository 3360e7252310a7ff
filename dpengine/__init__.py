"""Train a PyTorch model on all of a machine's GPUs from one process."""

from dpengine import _moved, hooks, sparse
from dpengine.engine import Engine
from dpengine.errors import InexactWarning, ProcessError, UsageError
from dpengine.parallel.batch.markers import Clouds, Fields, Samples, Shared
from dpengine.parallel.batch.registry import BatchType, register_batch_type
from dpengine.parallel.device.resolve import resolve_devices
from dpengine.parallel.functional.apply import parallel_apply
from dpengine.parallel.functional.collectives import all_gather, all_sum
from dpengine.parallel.functional.data_parallel import DataParallel, data_parallel
from dpengine.parallel.functional.gather import gather
from dpengine.parallel.functional.replicate import replicate
from dpengine.parallel.functional.scatter import scatter
from dpengine.parallel.threads.serial import one_at_a_time
from dpengine.training.check.report import CheckReport
from dpengine.training.checkpoint.weights import load_weights
from dpengine.training.data.loaders import Capped, Sharded
from dpengine.training.data.zipping import Zip
from dpengine.training.history import History
from dpengine.training.losses.criteria import counted
from dpengine.training.losses.metric import Metric
from dpengine.training.losses.quantity import Mean, Sum
from dpengine.training.losses.whole_batch import WholeBatch
from dpengine.training.optim.precision import Precision
from dpengine.training.optim.schedules import warmup_and_decay
from dpengine.training.optim.update import Update
from dpengine.training.state import State
from dpengine.training.step_functions import PreparedStep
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
    "PreparedStep",
    "ProcessError",
    "Samples",
    "Sharded",
    "Shared",
    "State",
    "Sum",
    "Update",
    "UsageError",
    "WholeBatch",
    "Zip",
    "__version__",
    "all_gather",
    "all_sum",
    "counted",
    "data_parallel",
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

_moved.keep_old_paths()
