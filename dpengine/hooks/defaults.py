"""Which hooks an Engine runs, and in what order."""

from collections.abc import Iterable

from dpengine.errors import UsageError
from dpengine.hooks.bottlenecks import Bottlenecks
from dpengine.hooks.checkpoint import Checkpoint
from dpengine.hooks.faults import Faults
from dpengine.hooks.mirror import Mirror
from dpengine.hooks.progress import Progress
from dpengine.hooks.record import Record
from dpengine.hooks.tensorboard.hook import TensorBoard
from dpengine.hooks.validation import Validation


def assemble(hooks: Iterable[object], default_hooks: bool) -> list[object]:
    """The given hooks and the default hooks that they don't replace, in calling order."""
    if not isinstance(hooks, Iterable):
        raise UsageError(f"hooks must be a list. Pass hooks=[{type(hooks).__name__}(...)].")
    given = list(hooks)

    def defaults(*kinds: type) -> list[object]:
        return [kind() for kind in kinds if not any(isinstance(hook, kind) for hook in given)]

    # Faults and Validation stay, because a NaN or a val_loader must not be ignored in silence.
    reporters = (Record, TensorBoard, Progress, Bottlenecks) if default_hooks else ()
    before = defaults(*reporters, Faults)
    after = defaults(Validation, Checkpoint) if default_hooks else defaults(Validation)
    checkpoints = sum(isinstance(hook, Checkpoint) for hook in [*given, *after])
    if checkpoints > 1:
        raise UsageError(
            "Pass one Checkpoint hook. It takes every=, keep_every= and a score at once."
        )
    if not checkpoints and any(isinstance(hook, Mirror) for hook in given):
        raise UsageError("Mirror would have nothing to copy. Add a Checkpoint hook.")
    # Last, so that a checkpoint holds what the other hooks made of the same moment.
    return sorted([*before, *given, *after], key=lambda hook: isinstance(hook, Checkpoint))
