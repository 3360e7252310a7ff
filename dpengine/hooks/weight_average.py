"""An exponential moving average of the weights."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from dpengine.errors import UsageError
from dpengine.training.state import State


class WeightAverage:
    """Keeps an exponential moving average (EMA) of the weights and the floating-point buffers.

    The average is updated after every step that is not skipped, and is saved with the run. The
    model itself keeps the trained weights. To use the average, call `applied`, or write it to a
    file with `engine.export(path, "averaged")`.

    Args:
        decay: The share of the old average that each step keeps.
        validate: Whether validation scores the average, in place of the trained weights.
        warmup: Limit the decay at step n to (1 + n) / (10 + n), so that the average soon forgets
            the untrained weights.

    Raises:
        UsageError: `decay` is below 0 or is not below 1, or `warmup` is not a bool.

    Example:
        ```python
        import torch
        import dpengine as dp

        batches = [(torch.randn(4, 8), torch.randn(4, 1))] * 3
        model, average = torch.nn.Linear(8, 1), dp.hooks.WeightAverage(0.99)
        engine = dp.Engine(model, loss=torch.nn.MSELoss(), hooks=[average])
        engine.fit(batches)
        with average.applied(model):
            scores = engine.evaluate(batches)
        ```
    """

    def __init__(
        self, decay: float = 0.999, *, validate: bool = True, warmup: bool = False
    ) -> None:
        if not 0 <= decay < 1:
            raise UsageError(f"decay must be at least 0 and below 1, such as 0.999, not {decay}.")
        if not isinstance(warmup, bool):
            raise UsageError(f"warmup must be True or False, not {warmup!r}. It has no length.")
        self._decay, self._validate, self._warmup = decay, validate, warmup
        self._averages: dict[str, Tensor] = {}

    def on_fit_start(self, state: State) -> None:
        if state.step == 0:  # the hook may have served another run
            self._averages = {}
        if self._validate:
            state.while_evaluating.append(partial(self.applied, state.model))

    def on_step_end(self, state: State) -> None:
        if state.skipped:
            return
        averages, values, earlier = [], [], self._averages
        self._averages = {}
        for name, value in _floating(state.model).items():
            # In half precision, small updates would be rounded away.
            value = value.to(torch.promote_types(value.dtype, torch.float32))
            if name in earlier and earlier[name].shape == value.shape:
                self._averages[name] = earlier[name].to(value)
                averages.append(self._averages[name])
                values.append(value)
            else:
                self._averages[name] = value.clone()
        if averages:
            most = (1 + state.step) / (10 + state.step) if self._warmup else 1
            get_ema_multi_avg_fn(min(self._decay, most))(averages, values, None)

    @contextmanager
    def applied(self, model: nn.Module) -> Iterator[None]:
        """Return a context manager in which the model has the averaged weights.

        Don't evaluate inside it if your optimizer has an eval mode, as schedule-free optimizers do.
        The switch to that mode would change the averaged weights.

        Args:
            model: The model that was trained.

        Yields:
            Nothing. When the block ends, the model gets its trained weights back.
        """
        tensors = {name: x for name, x in _floating(model).items() if name in self._averages}
        trained = {name: tensor.clone() for name, tensor in tensors.items()}
        try:
            for name, tensor in tensors.items():
                tensor.copy_(self._averages[name])
            yield
        finally:
            for name, tensor in tensors.items():
                tensor.copy_(trained[name])

    def state_dict(self) -> dict[str, Any]:
        return self._averages

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._averages = dict(state)


def averages_in(hooks: Iterable[object]) -> dict[str, Tensor]:
    """The averaged weights of the only `WeightAverage` among the hooks."""
    found = [hook for hook in hooks if isinstance(hook, WeightAverage)]
    if len(found) != 1:
        raise UsageError(
            f"The averaged weights need one dp.hooks.WeightAverage, and there are {len(found)}. "
            "To choose among several, export inside `with hook.applied(model):`."
        )
    if not found[0]._averages:
        raise UsageError("There is no average yet. Call fit first, or load a checkpoint.")
    return found[0]._averages


def validated_averages(hooks: Iterable[object]) -> list[str]:
    """The names, in a checkpoint, of the hooks whose average validation scores."""
    found = [hook for hook in hooks if isinstance(hook, WeightAverage)]
    names = [type(hook).__name__ for hook in found]
    return [f"{x}.{names[:i].count(x)}" for i, x in enumerate(names) if found[i]._validate]


def _floating(model: nn.Module) -> dict[str, Tensor]:
    tensors = {name: x for name, x in model.state_dict().items() if isinstance(x, Tensor)}
    # Floats of one byte are quantized values, whose average means nothing without their scales.
    wide = {name: x for name, x in tensors.items() if x.itemsize > 1}
    return {name: x for name, x in wide.items() if x.is_floating_point() or x.is_complex()}
