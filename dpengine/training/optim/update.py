"""`Update`: one of the optimizer updates that make up a training step."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, replace

from dpengine.errors import UsageError, require_positive
from dpengine.training.optim.optimization import Optimizers, Schedulers
from dpengine.training.step_functions import Step


@dataclass(frozen=True)
class Update:
    """One loss and the optimizer that minimizes it, for `Engine(..., updates=[...])`.

    Each step makes the updates that are due, in order and on the same batches. An update sees the
    weights that the previous update left. To validate such a run, give `dp.hooks.Validation` a
    step function.

    Args:
        step: The step function, called as `step(replica, batch)`, as for the Engine.
        optimizer: One optimizer or a list of them. Only their parameters get gradients from this
            loss.
        name: The name in tags such as `train/<name>/loss`. If there are several updates, the
            default is the position in the list, counted from 0.
        every: How often the update is due. With 5, it runs in steps 5, 10 and so on, counted
            from 1.
        scheduler: As for the Engine, but it counts only the steps in which this update is due.
        clip_norm: The norm to which the summed, unscaled gradient is clipped.
        closure: Whether to call `optimizer.step(closure)`, as sharpness-aware minimization (SAM)
            needs. An optimizer that requires a closure, such as LBFGS, always gets one.

    Raises:
        UsageError: If there is no optimizer, or if `every` or `name` is not valid.

    Example:
        ```python
        import torch

        import dpengine as dp

        model = torch.nn.ModuleDict({name: torch.nn.Linear(8, 1) for name in ("fast", "slow")})

        def update(name, every):
            def step(replica, batch):
                return dp.counted(torch.nn.MSELoss(), replica[name](batch[0]), batch[1])

            optimizer = torch.optim.SGD(model[name].parameters(), lr=0.1)
            return dp.Update(step, optimizer, name=name, every=every)

        batches = [(torch.randn(4, 8), torch.randn(4, 1)) for _ in range(4)]
        dp.Engine(model, updates=[update("fast", 1), update("slow", 2)]).fit(batches)
        ```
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
