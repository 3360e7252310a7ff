"""From the summed gradient to new weights: clipping, optimizers and schedulers."""

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from dpengine import _torch_compat as compat
from dpengine.errors import UsageError
from dpengine.log import logger, warn
from dpengine.parallel.batch.containers import leaves
from dpengine.parallel.batch.move import move
from dpengine.parallel.device.flat import can_flatten
from dpengine.training.optim import scheduler_state, wrappers
from dpengine.training.optim.closure import Closure, needs_closure, undone_on_error
from dpengine.training.optim.modes import has_modes
from dpengine.training.optim.norm import norm_of
from dpengine.training.optim.schedule_length import RunLength, advice_on

Optimizers = Optimizer | Sequence[Optimizer] | None
Schedulers = LRScheduler | Sequence[LRScheduler] | Callable[[Optimizer, int], LRScheduler] | None

GroupValues = dict[tuple[int, int, str], Any]
"""Settings of parameter groups, by optimizer, group and name."""

# These repeat the rate, count steps, or depend on the device.
_NOT_SETTINGS = ("initial_lr", "base_lrs", "last_epoch", "fused", "foreach", "capturable")


class Optimization:
    def __init__(
        self,
        learner: nn.Module,
        optimizer: Optimizers,
        scheduler: Schedulers,
        clip_norm: float | None,
        closure: bool = False,
        owns_its_gradients: bool = False,
    ) -> None:
        """With `owns_its_gradients`, parameters that no optimizer here holds get no gradient."""
        if clip_norm is not None and not clip_norm > 0:
            raise UsageError(f"clip_norm must be above zero, or None, not {clip_norm!r}.")
        self._learner = learner
        self.clip_norm, self.owns_its_gradients = clip_norm, owns_its_gradients
        self._make_scheduler = scheduler if callable(scheduler) else None
        self.optimizers: list[Optimizer] = _listed(optimizer)
        self.schedulers: list[LRScheduler] = [] if callable(scheduler) else _listed(scheduler)
        self._check_types()
        self.takes_closure = closure or any(map(needs_closure, self.optimizers))
        if self.takes_closure and len(self.optimizers) > 1:
            raise UsageError(
                "An optimizer that takes a closure computes gradients of its own. Give each "
                "optimizer a dp.Update to itself, in updates=."
            )
        self._updates = 0
        self._first_owed: int | None = None
        self._scheduled_steps: int | None = None
        self._unscheduled_rates: list[Any] = []
        self._loaded: dict[str, Any] | None = None
        self._settings: dict[str, Any] = {}
        """The optimizers' and schedulers' settings with which the run began, by name."""
        self._overruled: dict[str, Any] = {}
        """Those that a checkpoint or an edit has replaced."""
        self._groups_at_load: GroupValues = {}

    def edits_since_load(self) -> GroupValues:
        if not self._loaded:
            return {}
        self._overruled = dict(self._loaded.get("overruled", {}))
        return self.note_edits(self._groups_at_load)

    def prepare(self, total_steps: int | None, epochs_made: int, edits: GroupValues) -> None:
        """Get ready for a `fit`, after which the run will have made `total_steps`."""
        if not self.optimizers:
            self.optimizers = [self._default_optimizer()]
        self._require_own_parameters()
        if self._make_scheduler and not self._unscheduled_rates:
            self._unscheduled_rates = [_copied(group["lr"]) for group in self._groups()]
        self._settings = self._settings or self._present_settings()
        self._apply_loaded()
        is_same_schedule = self._scheduled_steps == total_steps and self._first_owed is None
        if self._make_scheduler and not (is_same_schedule and self.schedulers):
            rates = [_copied(group["lr"]) for group in self._groups()]
            earlier_length = self._scheduled_steps
            self._schedule(self._make_scheduler, total_steps)
            self.end_epoch(epochs_made)
            before, now = float(rates[0]), float(self._groups()[0]["lr"])
            if earlier_length not in (None, total_steps) and now > before:
                logger.info(
                    f"The learning rate rises from {before:.3g} to {now:.3g}, because the schedule "
                    f"now spans {total_steps} steps, not {earlier_length}. Scores may get worse "
                    "until it falls again"
                )
            if is_same_schedule:  # a hook may have changed them too
                for group, rate in zip(self._groups(), rates, strict=True):
                    group["lr"] = rate
        if self._first_owed is not None:
            self.step_schedulers(self._first_owed)
        self.set_group_values(edits)  # made after `load`, so they prevail

    def defaults_in_force(self, number: int) -> dict[str, Any]:
        """An optimizer's defaults, after any that a checkpoint has overruled."""
        defaults = getattr(self.optimizers[number], "defaults", {}).items()
        return {name: self._overruled.get(_named(number, 0, name), x) for name, x in defaults}

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self._groups() for parameter in group["params"]]

    def rates(self) -> dict[str, float]:
        """Each parameter group's learning rate: "lr", or "lr_0", "lr_1" and so on."""
        groups = self._groups()
        return {
            f"lr_{number}" if groups[1:] else "lr": float(group["lr"])
            for number, group in enumerate(groups)
            if group.get("lr") is not None
        }

    def clip(self) -> None:
        if self.clip_norm is None:
            return
        parameters = self.parameters()
        # torch's `clip_grad_norm_` can't take the norm of sparse gradients.
        norm = norm_of(x.grad for x in parameters if x.grad is not None)
        if not isinstance(norm, Tensor):
            norm = torch.tensor(norm, dtype=torch.float64, device="cpu")
        nn.utils.clip_grads_with_norm_(parameters, self.clip_norm, norm)

    def step(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()
        self._updates += 1

    def step_with_closure(self, loss: float, compute: Callable[[], float]) -> None:
        """`loss` goes with the present gradient. `compute` makes another, and returns its loss."""
        (optimizer,), weights = self.optimizers, self.parameters()
        closure: Any = Closure(weights, loss, compute)
        with undone_on_error(optimizer, weights):
            optimizer.step(closure)
        self._updates += 1

    def step_schedulers(self, first: int = 0) -> None:
        """After one fails, it and those after it are stepped when the next `fit` starts."""
        for place, scheduler in enumerate(self.schedulers[first:], first):
            before = dict(vars(scheduler))
            try:
                _advance(scheduler, self._updates)
            except BaseException:
                vars(scheduler).update(before)  # it has counted the step already
                self._first_owed = place
                raise
        self._first_owed = None

    def end_epoch(self, epochs: int) -> None:
        """A scheduler in timm's style may count epochs, and must then be told of them."""
        for scheduler in self.schedulers:
            if getattr(scheduler, "t_in_epochs", False):
                scheduler.step(epochs)

    def advice_on_schedules(self, run: RunLength) -> list[str]:
        """A scheduler function is told the run's length, so it needs none."""
        own = [] if self._make_scheduler else self.schedulers
        return [advice for scheduler in own if (advice := advice_on(scheduler, run))]

    def state_dict(self) -> dict[str, Any]:
        own_schedulers = [] if self._make_scheduler else self.schedulers
        return self._loaded or {
            "types": [type(optimizer).__name__ for optimizer in self.optimizers],
            "updates": self._updates,
            "first_owed": self._first_owed,
            "scheduled_steps": self._scheduled_steps,
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "inner_optimizers": list(map(wrappers.inner_state_of, self.optimizers)),
            "schedulers": list(map(scheduler_state.state_of, own_schedulers)),
            "settings": self._settings,
            "overruled": self._overruled,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes effect at the next `fit`: an engine that only evaluates has no optimizer."""
        self._settings = self._settings or self._present_settings()
        is_alike = state["types"] == [type(x).__name__ for x in self.optimizers]
        if is_alike and any(map(has_modes, self.optimizers)):
            # An eval mode needs the state that goes with the weights.
            self._load_optimizers(copy.deepcopy(state))
        self._loaded, self._groups_at_load = state, self.group_values()

    def group_values(self) -> GroupValues:
        return {
            (number, place, name): _plain(x)
            for number, optimizer in enumerate(self.optimizers)
            for place, group in enumerate(optimizer.param_groups)
            for name, x in group.items()
            if _is_setting(x) and name != "params"
        }

    def set_group_values(self, values: GroupValues) -> None:
        for (number, place, name), value in values.items():
            self.optimizers[number].param_groups[place][name] = value

    def note_edits(self, before: GroupValues) -> GroupValues:
        """Return what has been changed since those `group_values`, which is now in force."""
        edits = {key: x for key, x in self.group_values().items() if before.get(key, x) != x}
        self._overruled |= {_named(*key): x for key, x in edits.items()}
        return edits

    def _apply_loaded(self) -> None:
        if self._loaded is None:
            return
        if self._make_scheduler:
            self.schedulers = []  # made again, and stepped to where the run was
        types, saved_types = [type(x).__name__ for x in self.optimizers], self._loaded["types"]
        if saved_types and saved_types != types:
            raise UsageError(
                f"The checkpoint's optimizers are {saved_types}, but the Engine's are {types}. "
                "Build it as it was saved, or start a new run with dp.load_weights."
            )
        parts: dict[str, Sequence[Any]] = {
            "optimizers": self.optimizers,
            "schedulers": self.schedulers,
        }
        for name, own in parts.items():
            saved = self._loaded[name]
            if saved and len(saved) != len(own):
                raise UsageError(
                    f"The checkpoint has {len(saved)} {name} but the Engine has {len(own)}. "
                    "Build the Engine as it was when the checkpoint was saved."
                )
        self._load_optimizers(self._loaded)
        for scheduler, state in zip(self.schedulers, self._loaded["schedulers"], strict=False):
            scheduler_state.load(scheduler, state)
        self._updates, self._scheduled_steps = (
            self._loaded["updates"],
            self._loaded["scheduled_steps"],
        )
        self._first_owed = self._loaded.get("first_owed")
        self._compare_settings(self._loaded.get("settings", {}))
        self._loaded = None
        for optimizer in wrappers.with_inner(self.optimizers) if self._updates else []:
            compat.mark_as_stepped(optimizer)

    def _load_optimizers(self, saved: dict[str, Any]) -> None:
        inner = saved.get("inner_optimizers") or [{}] * len(self.optimizers)
        for each in zip(self.optimizers, saved["optimizers"], inner, strict=False):
            wrappers.load(*each)

    def _present_settings(self) -> dict[str, Any]:
        values = self.group_values()
        values |= {(*key[:2], "lr"): x for key, x in values.items() if key[2] == "initial_lr"}
        return {_named(*key): x for key, x in values.items() if key[2] not in _NOT_SETTINGS} | {
            f"{name} (scheduler {number})": _plain(x)
            for number, scheduler in enumerate(self.schedulers)
            for name, x in vars(scheduler).items()
            if name not in _NOT_SETTINGS and not name.startswith("_") and _is_setting(x)
        }

    def _compare_settings(self, saved: dict[str, Any]) -> None:
        """Warn of changed settings. The checkpoint's win, except a scheduler function's rates."""
        changed = [name for name in saved if self._settings.get(name, saved[name]) != saved[name]]
        used = [name for name in changed if self._make_scheduler and name.startswith("lr (")]
        if used:
            self._scheduled_steps = None
        if ignored := [name for name in changed if name not in used]:
            pairs = "; ".join(f"{x} is {saved[x]}, not {self._settings[x]}" for x in ignored)
            warn(
                f"The run goes on with the checkpoint's settings: {pairs}. To change one, call "
                "engine.load, edit the optimizer's param_groups, and then call fit."
            )
            kept = {name: saved[name] for name in ignored}
            self._settings, self._overruled = self._settings | kept, kept | self._overruled

    def _schedule(self, make: Callable[..., LRScheduler], total_steps: int | None) -> None:
        """Build the schedule for this length of run, and bring it to the present step."""
        if total_steps is None:
            raise UsageError(
                "A scheduler function needs the total number of steps, and the loader has no "
                "length. Pass fit(..., steps=N)."
            )
        for group, rate in zip(self._groups(), self._unscheduled_rates, strict=False):
            group["lr"] = _copied(rate)
            group.pop("initial_lr", None)
        self.schedulers = [make(optimizer, total_steps) for optimizer in self.optimizers]
        self._check_types()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for scheduler in self.schedulers:
                for updates in range(self._updates):
                    _advance(scheduler, updates + 1)
        self._scheduled_steps, self._first_owed = total_steps, None

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def _default_optimizer(self) -> Optimizer:
        parameters = list(self._learner.parameters())
        if not any(parameter.requires_grad for parameter in parameters):
            raise UsageError("The model has no trainable parameters, so there is nothing to fit.")
        optimizer = torch.optim.AdamW(parameters, fused=all(map(_can_fuse, parameters)) or None)
        logger.info(
            f"No optimizer given: using AdamW at a learning rate of {optimizer.defaults['lr']}"
        )
        return optimizer

    def _check_types(self) -> None:
        for optimizer in self.optimizers:
            if not hasattr(optimizer, "param_groups"):
                raise UsageError(
                    "optimizer must be an instance, such as torch.optim.SGD(model.parameters(), "
                    f"lr=0.1), not {optimizer!r}."
                )
        for scheduler in self.schedulers:
            if needs_a_score(scheduler):
                raise UsageError(
                    f"scheduler= is stepped after every update, but {type(scheduler).__name__} "
                    "needs a score. Pass hooks=[dp.hooks.Schedule(scheduler)] instead."
                )
            if not schedules_any(scheduler, self.optimizers):
                raise UsageError(
                    f"{scheduler!r} is not a scheduler of the Engine's optimizer. Pass the "
                    "optimizer that it was made for as optimizer=."
                )

    def _require_own_parameters(self) -> None:
        own = set(map(id, self._learner.parameters()))
        held = self.parameters()
        if own.isdisjoint(map(id, held)):
            raise UsageError(
                "The optimizer's parameters are not the model's. Build it from this model's "
                "parameters()."
            )
        for parameter in held:  # nothing else resets those of a layer that left the model
            parameter.grad = None


def move_to(learner: nn.Module, optimizers: Sequence[Optimizer], device: torch.device) -> None:
    """Move the model, and with it the state that optimizers keep beside its parameters."""
    tensors = [*learner.parameters(), *learner.buffers()]
    if all(tensor.device == device for tensor in tensors):
        left_host = set()
    else:
        left_host = {id(tensor) for tensor in tensors if tensor.is_cpu}
        learner.to(device)
    for optimizer in wrappers.with_inner(optimizers):
        _move_state(optimizer, left_host)


def schedules_any(scheduler: object, optimizers: Sequence[Optimizer]) -> bool:
    return getattr(scheduler, "optimizer", None) in wrappers.with_inner(optimizers)


def needs_a_score(scheduler: object) -> bool:
    """timm's scheduler for plateaus wraps torch's."""
    return isinstance(getattr(scheduler, "lr_scheduler", scheduler), ReduceLROnPlateau)


def _advance(scheduler: Any, updates: int) -> None:
    if hasattr(scheduler, "step_update"):  # timm's style, where `step` is for epochs
        scheduler.step_update(updates)
    else:
        scheduler.step()


def _move_state(optimizer: Optimizer, left_host: set[int]) -> None:
    """State on the host stays there unless its parameter has just left: it may be offloaded."""
    states = getattr(optimizer, "state", {})
    for group in optimizer.param_groups:
        counts_on_device = group.get("fused") or group.get("capturable")
        for parameter in group["params"]:
            for name, value in states.get(parameter, {}).items():
                on_host = all(x.is_cpu for x in leaves(value) if isinstance(x, Tensor))
                follows = id(parameter) in left_host and (name != "step" or counts_on_device)
                if follows or not on_host:
                    states[parameter][name] = move(value, parameter.device)


def _named(optimizer: int, group: int, setting: str) -> str:
    return f"{setting} (optimizer {optimizer}, group {group})"


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor | np.generic) else copy.copy(value)


def _is_setting(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(type(each) in (int, float) for each in value)
    is_scalar = isinstance(value, Tensor | np.generic) and not value.ndim
    return is_scalar or type(value) in (bool, int, float, str)


def _can_fuse(parameter: Tensor) -> bool:
    if nn.parameter.is_lazy(parameter):
        return False
    return parameter.is_cuda and parameter.is_floating_point() and can_flatten(parameter)


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _copied(rate: Any) -> Any:
    return rate.clone() if isinstance(rate, Tensor) else rate
