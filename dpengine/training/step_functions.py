"""What runs on a replica: the user's step function, or a default one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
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


@dataclass(frozen=True)
class PreparedStep:
    """A step function in two parts, so that CUDA graphs can capture the second part alone.

    Pass it as `step=`. It computes `step(replica, prepare(replica, batch))`, and both parts run on
    the replica's device.

    Args:
        prepare: A function `prepare(replica, batch)` that returns the batch for `step`. It is
            never captured. So it may wait for the GPU, pad the batch to a fixed shape, or remove
            file names from it.
        step: The step function. With `cuda_graphs=True`, it is captured.
    """

    prepare: Step
    step: Step

    def __call__(self, model: Any, batch: Any) -> Any:
        return self.step(model, self.prepare(model, batch))


class Evaluation(NamedTuple):
    """A way to evaluate: by which step, and whether that step may take gradients."""

    step: Step | None = None
    gradients: bool | None = None


def with_gradients(step: LearnerStep) -> LearnerStep:
    if isinstance(step, PreparedStep):
        return PreparedStep(with_gradients(step.prepare), with_gradients(step.step))
    return standing_for(step, torch.enable_grad()(lambda learner, batch: step(learner, batch)))


def on_model(step: Step) -> LearnerStep:
    if isinstance(step, PreparedStep):
        return PreparedStep(on_model(step.prepare), on_model(step.step))
    if not callable(step):
        raise UsageError(f"step must be a function of (model, batch), not {step!r}.")
    return standing_for(step, lambda learner, batch: step(learner.model, batch))


def standing_for(step: Step, wrapper: LearnerStep) -> LearnerStep:
    """Mark the function `wrapper` as compiled, if the step that it calls is."""
    if compat.is_compiled(step):
        vars(wrapper).update(vars(step))
    return wrapper


def is_compiled(step: LearnerStep) -> bool:
    if isinstance(step, PreparedStep):
        return is_compiled(step.prepare) or is_compiled(step.step)
    return compat.is_compiled(step)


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
