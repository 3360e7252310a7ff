"""Autocast, and scaling the loss so that small half-precision gradients don't vanish."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch

from dpengine.errors import UsageError

_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}

# Those of torch's GradScaler, which would wait for the device once more in every step.
_FIRST_SCALE = 2.0**16
_STEPS_UNTIL_DOUBLED = 2000


@dataclass(frozen=True)
class Precision:
    """A precision together with its loss scale, for the Engine's `precision=`.

    You need it only to choose the scale, as in `dp.Precision("fp16", loss_scale=128)`.

    Args:
        name: `"fp32"`, `"bf16"` or `"fp16"`.
        loss_scale: A fixed factor for the loss, or `"dynamic"`. The default is `"dynamic"` for
            fp16, and otherwise 1. As in torch's `GradScaler`, a dynamic scale starts at 65,536, is
            halved when the gradient overflows, and is doubled after 2,000 good steps. With a
            fixed scale, a step that overflows counts as a step that is not finite.

    Raises:
        UsageError: If the name is unknown, or the scale is not above zero.
    """

    name: str = "fp32"
    loss_scale: float | Literal["dynamic"] | None = None

    def __post_init__(self) -> None:
        if self.name not in list(_DTYPES):
            raise UsageError(f"precision must be one of {list(_DTYPES)}, not {self.name!r}.")
        scale = self.loss_scale
        is_number = isinstance(scale, int | float) and 0 < scale < math.inf
        if not is_number and scale not in (None, "dynamic"):
            raise UsageError(f'loss_scale must be above zero, or "dynamic", not {scale!r}.')

    @property
    def dtype(self) -> torch.dtype | None:
        """The dtype for autocast, or None for fp32."""
        return _DTYPES[self.name]


class LossScale:
    def __init__(self, precision: Precision) -> None:
        wanted = precision.loss_scale or ("dynamic" if precision.name == "fp16" else 1)
        self._is_dynamic = wanted == "dynamic"
        self.value = _FIRST_SCALE if self._is_dynamic else float(wanted)
        self._good_steps = 0

    def after_update(self) -> None:
        self._good_steps += 1
        if self._is_dynamic and self._good_steps >= _STEPS_UNTIL_DOUBLED:
            self.value, self._good_steps = self.value * 2, 0

    def back_off(self) -> bool:
        """After a gradient overflowed. Returns whether the scale may be all that is to blame."""
        if not self._is_dynamic:
            return False
        self.value, self._good_steps = self.value / 2, 0
        return self.value >= 1

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.value, "good_steps": self._good_steps} if self._is_dynamic else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state and self._is_dynamic:
            self.value, self._good_steps = state["value"], state["good_steps"]
