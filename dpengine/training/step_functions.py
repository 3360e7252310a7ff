"""What runs on a replica: the user's step function, or a default one."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from dpengine import _torch_compat as compat
from dpengine.errors import UsageError
from dpengine.training.losses.criteria import counted

Step = Callable[[Any, Any], Any]
"""A user's `step(replica, batch)`."""


class Learner(nn.Module):
    """The model and its criterion, replicated as one."""

    def __init__(self, model: nn.Module, criterion: Callable[..., Any] | None) -> None:
        super().__init__()
        self.model = model
        self.criterion = criterion


LearnerStep = Callable[[Learner, Any], Any]


def on_model(step: Step) -> LearnerStep:
    if not callable(step):
        raise UsageError(f"step must be a function of (model, batch), not {step!r}.")

    def on_learner(learner: Learner, batch: Any) -> Any:
        return step(learner.model, batch)

    if compat.is_compiled(step):
        vars(on_learner).update(vars(step))  # the marks that say so
    return on_learner


def default_step(learner: Learner, batch: Any) -> Any:
    if learner.criterion is not None:
        if not isinstance(batch, list | tuple) or len(batch) != 2:
            raise UsageError(
                f"loss= needs (input, target) batches, but this one is {_describe(batch)}. Pass "
                "step=function instead, where function(model, batch) returns the loss."
            )
        return counted(learner.criterion, learner.model(batch[0]), batch[1])
    if not isinstance(batch, Mapping):
        raise UsageError(
            f"The batch is {_describe(batch)}, and without loss= or step= there is no way to get "
            "a loss from it. For (input, target) batches pass a criterion, such as "
            "loss=torch.nn.CrossEntropyLoss(); otherwise pass step=function, where "
            "function(model, batch) returns the loss."
        )
    output = learner.model(**batch)
    if output is None:  # only a step of the user's own may skip a batch
        raise UsageError('The model gave no loss: it returned None. Return {"loss": loss}.')
    return output


def default_prediction(learner: Learner, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return learner.model(**batch)
    return learner.model(batch[0] if isinstance(batch, list | tuple) else batch)


def _describe(batch: Any) -> str:
    size = f" of {len(batch)} items" if isinstance(batch, list | tuple) else ""
    return f"a {type(batch).__name__}{size}"
