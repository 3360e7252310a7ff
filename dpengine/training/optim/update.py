"""`Update`: one of the optimizer updates that make up a training step."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, replace

from dpengine.errors import UsageError, require_positive
from dpengine.training.optim.optimization import Optimizers, Schedulers
from dpengine.training.step_functions import Step


@dataclass(frozen=True)
class Update:
    """A loss and the optimizer that it trains, for `Engine(..., updates=[...])`.

    A step makes the updates that are due, in order, on the same batches. Each sees the weights
    that the one before it left.

    Args:
        step: `step(replica, batch)`, as for the Engine.
        optimizer: One or several. Only their parameters get gradients from this loss.
        name: For tags such as `train/<name>/loss`. Among several, the default is its position.
        every: With 5, it is due in steps 5, 10 and so on, counted from 1.
        scheduler: As for the Engine. It counts this update's turns, and not the run's steps.
        clip_norm: The largest norm of the summed gradient.
        closure: Call `optimizer.step(closure)`, as SAM needs. LBFGS gets a closure without it.
    """

    step: Step
    optimizer: Optimizers
    _: KW_ONLY
    name: str | None = None
    every: int = 1
    scheduler: Schedulers = None
    clip_norm: float | None = None
    closure: bool = False

    def __post_init__(self) -> None:
        require_positive("every", 0 if self.every is None else self.every)
        if self.optimizer in (None, [], ()):
            raise UsageError("An Update needs an optimizer, over the parameters that it trains.")
        if self.name is not None and not (isinstance(self.name, str) and self.name):
            raise UsageError(f'An Update\'s name must be text, such as "critic": {self.name!r}.')


def named(updates: Iterable[Update]) -> list[Update]:
    """The updates, each with a name of its own if there are several."""
    listed = list(updates) if isinstance(updates, Iterable) else []
    if not listed or not all(isinstance(each, Update) for each in listed):
        raise UsageError(f"updates must be a list of dp.Update objects, not {updates!r}.")
    if len(listed) > 1:
        listed = [replace(x, name=x.name or str(place)) for place, x in enumerate(listed)]
    if len({each.name for each in listed}) < len(listed):
        raise UsageError(f"Give each update a name of its own, not {[x.name for x in listed]}.")
    return listed
