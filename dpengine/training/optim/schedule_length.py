"""Noticing a schedule that was sized in batches or epochs, where a run counts steps.

It only reads what the scheduler holds. Calling the user's functions could have side effects.
"""

from collections.abc import Iterator, Sized
from functools import partial
from types import CellType, FunctionType
from typing import Any, NamedTuple

from torch.optim.lr_scheduler import ConstantLR, LinearLR, LRScheduler

from dpengine.parallel.replica.introspection import parts

# Where torch's and timm's schedulers keep a number of steps.
_LENGTHS = ("T_max", "total_steps", "total_iters", "t_initial", "T_0", "step_size", "milestones")
_MARGIN = 1.25
_LONG_EPOCH = 10  # steps


class RunLength(NamedTuple):
    """A run's length in three units. They count only the steps in which the update is due."""

    steps: int
    batches: int
    epochs: int
    loader: object
    batches_per_step: int


def advice_on(scheduler: object, run: RunLength) -> str | None:
    """What is wrong with the scheduler's length, and the fix."""
    if getattr(scheduler, "t_in_epochs", False):  # timm's, which is told of the epochs
        return None
    kind, lengths = type(scheduler).__name__, list(_stated_lengths(scheduler))
    longest = max(lengths, default=0)
    is_far_too_short = longest <= run.epochs <= run.steps / _LONG_EPOCH
    if longest > 1 and (is_far_too_short or longest == run.epochs < run.steps / _MARGIN):
        return (
            f"{kind} seems to count epochs, of which this run has {run.epochs}, but it is "
            f"stepped after each of {run.steps} updates. To step it after each epoch, pass "
            "hooks=[dp.hooks.Schedule(scheduler)] in place of scheduler=."
        )
    if run.batches < _MARGIN * run.steps:
        return None
    is_too_long = any(
        _MARGIN * run.steps <= length <= run.batches + run.epochs for length in lengths
    )
    if is_too_long or _counts_batches(list(_values_in_functions(scheduler)), run):
        return (
            f"{kind} seems to count batches, of which this run has {run.batches}. A step takes "
            f"several batches, so the run ends after {run.steps} steps, before the schedule does. "
            "Pass scheduler=lambda optimizer, total_steps: ..., and size the schedule by "
            "total_steps. To keep the steps and the batch size of one device instead, pass "
            "split=True."
        )
    return None


def _stated_lengths(scheduler: object) -> Iterator[int]:
    """The lengths in a scheduler's attributes. A warm-up's is left out, as it is not the run's."""
    is_rising = isinstance(scheduler, LinearLR) and scheduler.start_factor < scheduler.end_factor
    for name in () if is_rising or isinstance(scheduler, ConstantLR) else _LENGTHS:
        value: Any = getattr(scheduler, name, None)
        yield from (x for x in (value if isinstance(value, Sized) else [value]) if type(x) is int)  # type: ignore[attr-defined]
    for inner in _inner_schedulers(scheduler):
        yield from _stated_lengths(inner)


def _inner_schedulers(scheduler: object) -> Iterator[LRScheduler]:
    for value in getattr(scheduler, "__dict__", {}).values():
        held = value if isinstance(value, list | tuple) else [value]
        yield from (x for x in held if isinstance(x, LRScheduler))


def _values_in_functions(scheduler: object) -> Iterator[object]:
    """The constants, variables and bound arguments of a `LambdaLR`'s functions."""
    pending: list[Any] = list(getattr(scheduler, "lr_lambdas", ()))
    seen = set(map(id, pending))
    for value in pending:
        yield value
        held = parts(value) if isinstance(value, FunctionType | CellType | partial) else []
        if isinstance(value, FunctionType):
            code = value.__code__
            held += [*code.co_consts, *map(value.__globals__.get, code.co_names)]
        pending += [x for x in held if id(x) not in seen]
        seen.update(map(id, held))
    for inner in _inner_schedulers(scheduler):
        yield from _values_in_functions(inner)


def _counts_batches(values: list[object], run: RunLength) -> bool:
    """A function that holds the loader may also divide its length by the batches in a step."""
    numbers = [x for x in values if type(x) in (int, float)]
    if run.batches > 2 and run.batches in numbers:
        return True
    return any(x is run.loader for x in values) and run.batches_per_step not in numbers
