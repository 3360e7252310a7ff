"""The built-in hooks. A hook of your own is any object with some of the same `on_` methods."""

from dpengine.hooks.checkpoint import Checkpoint
from dpengine.hooks.progress import Progress
from dpengine.hooks.tensorboard import TensorBoard
from dpengine.hooks.validation import Validation

__all__ = ["Checkpoint", "Progress", "TensorBoard", "Validation"]
