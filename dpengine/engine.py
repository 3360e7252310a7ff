"""The Engine: the public face of training, evaluation and prediction."""

import operator
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from dpengine.distributed.joining import own_devices, world_for
from dpengine.errors import UsageError, require_positive
from dpengine.hooks.checkpoint import Checkpoint
from dpengine.hooks.defaults import assemble
from dpengine.hooks.faults import Faults
from dpengine.hooks.mirror import Mirror
from dpengine.hooks.validation import Validation
from dpengine.hooks.weight_average import averages_in, validated_averages
from dpengine.log import logger, plural, recording, silenced
from dpengine.parallel.device.current import current_device
from dpengine.parallel.device.resolve import Devices
from dpengine.parallel.replica.replicas import Replicas
from dpengine.training import inference
from dpengine.training import run_dir as folders
from dpengine.training.check.comparison import check
from dpengine.training.check.report import CheckReport
from dpengine.training.checkpoint import checkpoint_file, export, store
from dpengine.training.data.loaders import is_one_shot, require_loader
from dpengine.training.history import History
from dpengine.training.hook_list import HookList
from dpengine.training.inference import Loaders
from dpengine.training.loop import Fit
from dpengine.training.optim.optimization import Optimization, Optimizers, Schedulers, move_to
from dpengine.training.optim.precision import Precision
from dpengine.training.optim.update import Update, named
from dpengine.training.run import Run
from dpengine.training.runner import ReplicaRunner
from dpengine.training.step_functions import (
    Evaluation,
    Learner,
    Step,
    default_prediction,
    default_step,
    on_model,
)
from dpengine.training.step_types import UpdatePlan

PathLike = str | os.PathLike[str]


class Engine:
    """Trains `model` on several devices from this one process.

    Args:
        model: Moved to the first device and trained in place.
        devices: Such as `[0, 1]`, `"0,1"` or `["cpu", "cpu"]`. None: every GPU, else the CPU.
        step: `step(replica, batch)` returns a loss, a mapping with "loss", or None to skip the
            batch. Without it, a mapping batch calls `model(**batch)`.
        loss: A criterion, for `(input, target)` batches.
        optimizer: One or several, over the model's parameters. The default is AdamW.
        scheduler: One or several, stepped after each update, or a function
            `(optimizer, total_steps) -> scheduler`.
        updates: Several `dp.Update`s for each step, as a GAN needs. They take the place of `step`,
            `loss`, `optimizer`, `scheduler` and `clip_norm`.
        batches_per_step: Loader batches in one update; by default one per device. More than that
            are accumulated.
        split: Scatter each batch over the devices. `batches_per_step` then defaults to 1.
        precision: "fp32" leaves dtypes alone; "bf16" and "fp16" run the step under autocast.
        clip_norm: The largest norm of the summed gradient.
        sync_bn: BatchNorm takes its statistics over all devices. `nn.SyncBatchNorm` always does.
        cuda_graphs: Capture each replica's forward and backward, and replay them without Python.
        seed: For torch, numpy and `random` during `fit`. The default is `torch.initial_seed()`.
        run_dir: For logs and checkpoints. None: a new folder under runs/. False: write nothing.
        hooks: Each replaces the default hook of its type.
        default_hooks: False leaves out the progress bar, the logs and checkpoints.
        quiet: Print no messages and no progress bars. Warnings and the run folder are as usual.
    """

    def __init__(
        self,
        model: nn.Module,
        devices: Devices = None,
        *,
        step: Step | None = None,
        loss: Callable[..., Any] | None = None,
        optimizer: Optimizers = None,
        scheduler: Schedulers = None,
        updates: Iterable[Update] | None = None,
        batches_per_step: int | None = None,
        split: bool = False,
        precision: str | Precision = "fp32",
        clip_norm: float | None = None,
        sync_bn: bool = False,
        cuda_graphs: bool = False,
        seed: int | None = None,
        run_dir: PathLike | Literal[False] | None = None,
        hooks: Iterable[object] = (),
        default_hooks: bool = True,
        quiet: bool = False,
    ) -> None:
        _check_arguments(model, step, loss)
        require_positive("batches_per_step", batches_per_step)
        precision = precision if isinstance(precision, Precision) else Precision(precision)
        self.model, self._is_quiet = model, quiet
        self._lock = threading.RLock()
        self.devices = own_devices(devices)
        self._world = world = world_for(self.devices)
        learner = Learner(model, loss)
        if updates is None:
            function = default_step if step is None else on_model(step)
            plans = [UpdatePlan(function, Optimization(learner, optimizer, scheduler, clip_norm))]
        elif any(each is not None for each in (step, loss, optimizer, scheduler, clip_norm)):
            raise UsageError(
                "updates= takes the place of step=, loss=, optimizer=, scheduler= and clip_norm=. "
                "Give those to each dp.Update."
            )
        else:
            plans = [_plan_of(update, learner) for update in named(updates)]
        self._run = Run(
            ReplicaRunner(Replicas(learner, self.devices, world), split, precision, sync_bn),
            plans,
            HookList(assemble(hooks, default_hooks)),
            batches_per_step,
            seed,
            cuda_graphs,
        )
        first, *others = (hook for hook in self._run.hooks.hooks if isinstance(hook, Validation))
        self._run.validation = Evaluation(first.step, first.gradients)
        for hook in (first, *others):
            hook.steers = hook is first
        faults = (hook for hook in self._run.hooks.hooks if isinstance(hook, Faults))
        self._run.stuck_after = next(faults).stuck_after
        checkpoints = (hook for hook in self._run.hooks.hooks if isinstance(hook, Checkpoint))
        self._run.frozen.are_left_out = any(hook.trainable_only for hook in checkpoints)
        self._use_run_dir(store.local_path(run_dir).absolute() if run_dir else None)
        self._wants_default_dir = run_dir is None
        self._owns_dir = False
        self._place_model()

    @property
    def run_dir(self) -> Path | None:
        """Where the run is written. A default folder exists from the first `fit` on."""
        return self._run_dir

    @property
    def is_main(self) -> bool:
        """Whether this is the process that logs and saves. Without torchrun, it is."""
        return self._world.is_main

    def fit(
        self,
        loader: Iterable[Any],
        val_loader: Loaders | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        resume: bool | PathLike = False,
    ) -> History:
        """Train until the run has made `epochs` or `steps` in all; with neither, one more epoch.

        `val_loader` may be a mapping of names to loaders, whose scores go under `val/<name>/`.
        `resume=True` first loads the run folder's last checkpoint; a path or URL loads that one.
        """
        require_loader(loader, "The loader")
        if val_loader is not None:
            if any(map(is_one_shot, _checked_loaders(val_loader, "val_loader"))):
                raise UsageError("val_loader is read many times. Pass a DataLoader or a list.")
            self._run.evaluation_step(None, None)  # a missing step must not wait for an epoch
        require_positive("epochs", epochs)
        require_positive("steps", steps)
        if resume is True and (self.run_dir is None or self._wants_default_dir):
            raise UsageError("resume=True needs a run to resume. Pass run_dir= to the Engine.")
        if self.run_dir is None and self._wants_default_dir:
            self._use_run_dir(self._world.from_main(folders.create_default))
        lock = folders.locked(self._run.directory) if self._run.directory else nullcontext()
        with self._in_use(), recording(), self._world.together(), lock:
            self._place_model()
            if resume:
                self._resume(resume)
            self._run.frozen.note_start()
            fit = Fit(self._run, loader, epochs, steps)
            if fit.is_complete:
                logger.info(f"Nothing to train: the run has made {plural(self._run.step, 'step')}")
            # A finished run that is resumed may still need its validation, or an upload.
            if not fit.is_complete or (resume is True and fit.is_exactly_at_limit):
                self._claim_run_dir()
                fit.execute(val_loader)
        return self._run.history

    def evaluate(
        self, loader: Loaders, step: Step | None = None, *, gradients: bool | None = None
    ) -> dict[str, Any]:
        """What the step reports, merged over every batch, in eval mode.

        A mapping of loaders gives scores named `<name>/<score>`. With `gradients`, the step may
        differentiate the model. That and the step default to the `Validation` hook's, and the
        step otherwise to training's.
        """
        _checked_loaders(loader, "The loader")
        function = self._run.evaluation_step(step, gradients)
        with self._in_use():
            with self._world.together():
                self._place_model()
                self._world.align(self._run.learner)
            return inference.by_name(loader, partial(self._run.evaluate, function=function))

    def predict(self, loader: Iterable[Any], step: Step | None = None) -> Iterator[Any]:
        """Lazily, one output per batch: in loader order, detached and on the CPU."""
        require_loader(loader, "The loader")
        own_step = default_prediction if step is None else on_model(step)
        return self._lazily_on_devices(inference.predict(self._run.runner, loader, own_step))

    def check(self, loader: Iterable[Any], val_loader: Loaders | None = None) -> CheckReport:
        """Compare the devices with one, on the loaders' first batches, and print what was found.

        Without a `val_loader`, validation is checked on the training batches.
        Weights, gradients, optimizers and random generators are left as they were.
        """
        require_loader(loader, "The loader")
        val_loaders = [] if val_loader is None else _checked_loaders(val_loader, "val_loader")
        with self._in_use():
            self._place_model()
            report = check(self._run, loader, val_loaders)
            logger.info(str(report))
        return report

    def save(self, path: PathLike) -> None:
        """Write a checkpoint of the run as it stands."""
        self._write(path, lambda file: checkpoint_file.write(file, self._run.snapshot()))

    def export(
        self,
        path: PathLike,
        weights: Literal["current", "best", "averaged"] = "current",
        *,
        plain_keys: bool = False,
    ) -> None:
        """Write the model's state dict alone, for `load_state_dict` or `dp.load_weights`.

        A path that ends in .safetensors gets that format. "best" gives the weights that had the
        best validation score, and "averaged" those of the `WeightAverage` hook. `plain_keys` leaves
        out the "_orig_mod." that `torch.compile` adds. The run stays as it is.
        """
        if weights not in ("current", "best", "averaged"):
            raise UsageError(f'weights must be "current", "best" or "averaged", not {weights!r}.')
        with self._in_use(), self._run.updates.evaluating():
            self._write(path, lambda file: export.write(file, self._weights(weights), plain_keys))

    def load(self, path: PathLike) -> None:
        """Return to a checkpoint, from which a later `fit` continues.

        Takes "last" or "best", or the path or URL of a checkpoint or of a run's folder.
        """
        with self._in_use():
            self._load(path)

    def _load(self, path: PathLike) -> None:
        if path not in ("last", "best"):
            self._run.load(self._world.from_main(lambda: store.read_from(path)))
            if self.run_dir is not None:
                source = Path(path).expanduser().resolve()
                self._owns_dir |= source.is_relative_to(self.run_dir.resolve())
            return
        self._run.load(self._named(str(path), self._world.from_main))
        self._owns_dir = True

    def _named(self, name: str, call: Callable[..., Any] = operator.call) -> dict[str, Any]:
        """The checkpoint "last" or "best". `call` decides which process reads it."""
        if self.run_dir is None:
            raise UsageError(f'"{name}" needs a run folder. Pass run_dir= to the Engine.')
        stores = self._stores(self.run_dir)
        read = store.read_best if name == "best" else store.read_newest
        contents: dict[str, Any] | None = call(lambda: read(stores))
        if contents is None:
            hint = " It is saved when a validation score improves." * (name == "best")
            raise UsageError(f'There is no checkpoint "{name}" in {stores[0]}.{hint}')
        return contents

    def _weights(self, which: str) -> dict[str, Any]:
        hooks, frozen = self._run.hooks.hooks, self._run.frozen
        if which == "best":
            frozen.require_same(contents := self._named("best"))
            return export.scored_weights(frozen.put_back_into(contents), validated_averages(hooks))
        averages = averages_in(hooks) if which == "averaged" else {}
        return export.with_averages(self.model.state_dict(), averages)

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        """Around any work on the model. A hook may call the Engine again."""
        if not self._lock.acquire(blocking=False):
            raise UsageError(
                "Another thread is using this Engine. Put a lock around its calls, or give each "
                "thread an Engine and a model of its own."
            )
        try:
            with current_device(*self.devices), silenced(self._is_quiet):
                yield
        finally:
            self._lock.release()

    def _place_model(self) -> None:
        """The user, or another Engine, may have moved it since the last call."""
        with self._in_use(), torch.inference_mode(False), torch.no_grad():
            move_to(self._run.learner, self._run.updates.optimizers, self.devices[0])

    def _lazily_on_devices(self, outputs: Generator[Any, None, None]) -> Iterator[Any]:
        """Between items, the caller's own device is current again."""
        self._place_model()
        with closing(outputs):
            while True:
                with self._in_use(), self._run.updates.evaluating():
                    output = list(islice(outputs, 1))
                if not output:
                    return
                yield output.pop()

    def _resume(self, source: Literal[True] | PathLike) -> None:
        if source is not True:
            self.load(source)
        elif contents := self._world.from_main(self._newest):
            self._run.load(contents)
        else:
            logger.info(f"No checkpoint in {self.run_dir}: starting fresh")
        self._owns_dir |= source is True
        if self._run.step:
            logger.info(f"Resuming from step {self._run.step}")

    def _newest(self) -> dict[str, Any] | None:
        return store.read_newest(self._stores(self.run_dir)) if self.run_dir else None

    def _write(self, path: PathLike, write: Callable[[Path], None]) -> None:
        file = store.local_path(path)
        with self._in_use():
            self._world.after_main(f"writing {file.name}", lambda: write(file))

    def _use_run_dir(self, path: Path | None) -> None:
        self._run_dir, self._run.directory = path, path if self.is_main else None

    def _stores(self, run_dir: Path) -> list[store.CheckpointStore]:
        mirrors = [hook.store for hook in self._run.hooks.hooks if isinstance(hook, Mirror)]
        return [store.CheckpointStore(run_dir), *mirrors]

    def _claim_run_dir(self) -> None:
        if self._run.directory and not self._owns_dir and folders.holds_a_run(self._run.directory):
            raise UsageError(
                f"{self.run_dir} already holds a run. Choose another run_dir, or continue that one "
                "with fit(..., resume=True)."
            )
        self._owns_dir = True


def _plan_of(update: Update, learner: Learner) -> UpdatePlan:
    optimization = Optimization(
        learner,
        update.optimizer,
        update.scheduler,
        update.clip_norm,
        update.closure,
        owns_its_gradients=True,
    )
    return UpdatePlan(on_model(update.step), optimization, update.name, update.every)


def _checked_loaders(loaders: Loaders, what: str) -> list[Iterable[Any]]:
    each: dict[str, Any] = {what: loaders}
    if isinstance(loaders, Mapping) and loaders:
        each = {f"{what}[{name!r}]": loader for name, loader in loaders.items()}
    for name, loader in each.items():
        require_loader(loader, name)
    return list(each.values())


def _check_arguments(model: object, step: object, loss: object) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"model must be a torch.nn.Module instance, not {model!r}.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        raise UsageError(f"The Engine replaces {type(model).__name__}. Pass model.module.")
    if step is not None and loss is not None:
        raise UsageError(
            "Pass step= or loss=, not both. In a step, dp.counted(criterion, output, target) "
            "does what loss= does."
        )
    if loss is not None and (isinstance(loss, type) or not callable(loss)):
        raise UsageError(f"loss must be a criterion, such as torch.nn.MSELoss(), not {loss!r}.")
