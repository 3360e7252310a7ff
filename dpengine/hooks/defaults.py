"""Which hooks an Engine runs, and in what order."""

from collections.abc import Iterable

from dpengine.errors import UsageError
from dpengine.hooks.checkpoint import Checkpoint
from dpengine.hooks.progress import Progress
from dpengine.hooks.tensorboard import TensorBoard
from dpengine.hooks.validation import Validation


def assemble(hooks: Iterable[object], default_hooks: bool) -> list[object]:
    """The defaults that no given hook replaces, then the given ones, with checkpoints last."""
    if not isinstance(hooks, Iterable):
        raise UsageError(f"hooks must be a list. Pass hooks=[{type(hooks).__name__}(...)].")
    given = list(hooks)
    # Validation only acts on a val_loader, and ignoring one would be a silent surprise.
    kinds = (TensorBoard, Progress, Validation, Checkpoint) if default_hooks else (Validation,)
    defaults = [kind() for kind in kinds if not any(isinstance(hook, kind) for hook in given)]
    # Last, so that a checkpoint holds what the other hooks made of the same moment.
    return sorted([*defaults, *given], key=lambda hook: isinstance(hook, Checkpoint))
