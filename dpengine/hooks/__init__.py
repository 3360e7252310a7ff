"""The built-in hooks. A hook of your own is any object with some of the same `on_` methods."""

from dpengine.hooks.bottlenecks import Bottlenecks
from dpengine.hooks.checkpoint import Checkpoint
from dpengine.hooks.early_stopping import EarlyStopping
from dpengine.hooks.faults import Faults
from dpengine.hooks.local_sgd import LocalSGD
from dpengine.hooks.mirror import Mirror
from dpengine.hooks.norm_momentum import BatchNormMomentum
from dpengine.hooks.profiler import Profiler
from dpengine.hooks.progress import Progress
from dpengine.hooks.record import Record
from dpengine.hooks.release_cache import ReleaseCache
from dpengine.hooks.schedule import Schedule
from dpengine.hooks.tensorboard.hook import TensorBoard
from dpengine.hooks.validation import Validation
from dpengine.hooks.weight_average import WeightAverage

__all__ = [
    "BatchNormMomentum",
    "Bottlenecks",
    "Checkpoint",
    "EarlyStopping",
    "Faults",
    "LocalSGD",
    "Mirror",
    "Profiler",
    "Progress",
    "Record",
    "ReleaseCache",
    "Schedule",
    "TensorBoard",
    "Validation",
    "WeightAverage",
]
