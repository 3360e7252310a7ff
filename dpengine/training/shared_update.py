"""An optimizer's step, with its parameters divided among threads."""

from functools import partial
from typing import Any

from torch.optim import SGD, Adam, AdamW, Optimizer

from dpengine.parallel.threads.pool import Share

# Each updates a parameter from that parameter's own gradient and state. A subclass may not.
_ELEMENTWISE = (SGD, Adam, AdamW)


def step_shared(optimizer: Optimizer, share: Share) -> None:
    """`optimizer.step()`: the same values, with its hooks called once, on this thread."""
    override = vars(optimizer).get("step")
    cls: Any = type(optimizer)
    is_plain = override is None or (
        hasattr(override, "_wrapped_by_lr_sched")
        and getattr(override, "__wrapped__", 0) is cls.step
    )
    # The first step goes alone, because it sets the order of the state dict.
    if cls not in _ELEMENTWISE or not is_plain or not optimizer.state or not _is_bare(cls.step):
        optimizer.step()
        return
    if override:
        vars(optimizer)["_opt_called"] = True  # all that a scheduler's override does

    def step(_: Optimizer, closure: Any = None) -> None:
        if closure:  # from a hook
            cls.step.__wrapped__(optimizer, closure)
        else:
            share(partial(_step_part, optimizer))

    Optimizer.profile_hook_step(step)(optimizer)


def _is_bare(step: Any) -> bool:
    """Whether its outermost wrapper is the one that calls hooks, and not somebody's patch."""
    return bool(step.__code__ is Optimizer.profile_hook_step(_is_bare).__code__)


def _step_part(optimizer: Optimizer, part: slice) -> None:
    cls: Any = type(optimizer)
    view = object.__new__(cls)
    groups = [{**group, "params": group["params"][part]} for group in optimizer.param_groups]
    vars(view).update(vars(optimizer), param_groups=groups)
    cls.step.__wrapped__(view)
