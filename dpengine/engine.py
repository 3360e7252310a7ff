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
    """Trains a model on several devices from one process.

    Each device runs a replica of the model on its own batch. The Engine sums the replicas'
    gradients and updates your model. Only `model` and the criterion in `loss` are replicated, so
    put teachers and adapters inside the model. A trainable parameter from anywhere else that
    reaches the loss is an error.

    With neither `step` nor `loss`, each batch must be a mapping. The Engine then calls
    `model(**batch)`, and the model returns the loss.

    By default a step takes one batch for each device, so an epoch has fewer steps than the loader
    has batches. Pass `scheduler` as a function to get a schedule of the right length.

    Args:
        model: The model to train. It is moved to the first device and trained in place. The keys
            of its state dict do not change.
        devices: The devices to use, such as `[0, 1]`, `"0,1"` or `["cpu", "cpu"]`. A device may be
            listed twice. The default is every GPU, or the CPU if there is no GPU.
        step: The step function, called as `step(replica, batch)`. It returns a loss, a mapping
            with `"loss"` and other values to report, or None to skip the batch. It must not call
            `backward` on the loss.
        loss: A criterion for `(input, target)` batches, in place of `step`.
        optimizer: One optimizer or a list of them, over the model's parameters. The default is
            AdamW.
        scheduler: One scheduler or a list of them, stepped after each update. It may also be a
            function `(optimizer, total_steps)` that returns a scheduler.
        updates: A list of `dp.Update` objects, for several losses that each have their own
            optimizer. It replaces `step`, `loss`, `optimizer`, `scheduler` and `clip_norm`.
        batches_per_step: The number of batches in one step, counted over all devices. The default
            is one for each device. A larger number gives gradient accumulation.
        split: Whether to split each batch over the devices. `batches_per_step` then defaults to 1.
        precision: `"fp32"` leaves all dtypes as they are. `"bf16"` and `"fp16"` run the step
            function under autocast. Pass a `dp.Precision` to choose the loss scale.
        clip_norm: The norm to which the summed, unscaled gradient is clipped.
        sync_bn: Whether BatchNorm computes its statistics over all devices. `nn.SyncBatchNorm`
            always does.
        cuda_graphs: Whether to capture each replica's forward and backward pass as CUDA graphs,
            and replay them without Python.
        seed: The seed for torch, numpy and `random` during `fit`. The default is
            `torch.initial_seed()`.
        run_dir: The run folder, for logs and checkpoints. The default is a new folder under
            `runs/`. With False, nothing is written.
        hooks: The hooks to add. A hook of the same type as a default hook replaces it.
        default_hooks: With False, there is no default progress bar, log or checkpoint.
        quiet: Whether to hide messages and progress bars. Warnings and the run folder stay as
            they are.

    Attributes:
        model (torch.nn.Module): Your model, which is also the first replica.
        devices (tuple[torch.device, ...]): The device of each replica in this process.

    Raises:
        UsageError: If a device does not exist, or an argument is wrong or conflicts with another.
            Each method also raises it while another thread is using the Engine.

    Example:
        ```python
        import torch

        import dpengine as dp

        batches = [(torch.randn(4, 8), torch.randn(4, 1)) for _ in range(6)]
        engine = dp.Engine(torch.nn.Linear(8, 1), ["cpu", "cpu"], loss=torch.nn.MSELoss())
        history = engine.fit(batches, epochs=2)
        print(history["train/loss"], engine.evaluate(batches))
        ```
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
        """The run folder, or None if there is none. The first `fit` creates the default one."""
        return self._run_dir

    @property
    def is_main(self) -> bool:
        """Whether this is the process that logs and saves. Without torchrun, it is always True."""
        return self._world.is_main

    def fit(
        self,
        loader: Iterable[Any],
        val_loader: Loaders | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        resume: bool | PathLike = False,
    ) -> History:
        """Train the model.

        `epochs` and `steps` are totals for the whole run, so a second `fit` continues the first.
        With both, training ends at the first limit. With neither, it lasts one more epoch.

        If an error or a signal ends training, the last complete step is saved first.

        Args:
            loader: Any iterable of batches, with or without a length. The Engine calls
                `set_epoch` on its sampler.
            val_loader: The loader for validation, or a mapping of names to loaders. The scores of
                a named loader are logged under `val/<name>/`.
            epochs: The number of epochs after which the run ends.
            steps: The number of steps after which the run ends.
            resume: With True, continue from the newest checkpoint in the Engine's `run_dir`, or
                start the run if there is none. With the path or URL of a checkpoint or of a run
                folder, continue from there.

        Returns:
            Every number that the run has logged, including those of earlier calls.

        Raises:
            UsageError: If a loader, a batch or a loss is wrong, if `resume=True` has no `run_dir`,
                or if the run folder already holds a run that you do not resume.
            FloatingPointError: If 20 steps in a row are not finite. The `Faults` hook sets this.
            KeyboardInterrupt: After Ctrl-C.
            SystemExit: After SIGTERM, with the status 143.
            ProcessError: If another process of a torchrun job fails.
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
        """Score the model on all batches of a loader, in eval mode.

        Args:
            loader: An iterable of batches, or a mapping of names to such loaders.
            step: The step function that computes the scores. The default is that of the
                `Validation` hook if it has one, and otherwise that of training.
            gradients: Whether the step function may differentiate the model. The default is the
                setting of the `Validation` hook.

        Returns:
            Each value that the step function reports, by name, merged over all batches. The scores
                of a named loader are called `<name>/<score>`.

        Raises:
            UsageError: If a loader gives no batches, or if the Engine has `updates` and there is
                no step function for evaluation.
        """
        _checked_loaders(loader, "The loader")
        function = self._run.evaluation_step(step, gradients)
        with self._in_use():
            with self._world.together():
                self._place_model()
                self._world.align(self._run.learner)
            return inference.by_name(loader, partial(self._run.evaluate, function=function))

    def predict(self, loader: Iterable[Any], step: Step | None = None) -> Iterator[Any]:
        """Compute the model's output for each batch, in eval mode and without gradients.

        Nothing runs until you iterate over the result. The batches need no labels.

        Args:
            loader: An iterable of batches.
            step: A function `step(replica, batch)` that returns the output. The default calls
                `model(**batch)` for a mapping, `model(batch[0])` for a tuple or a list, and
                `model(batch)` for anything else.

        Returns:
            An iterator with one output for each batch, in the loader's order. The outputs are
                detached and on the CPU.

        Raises:
            UsageError: If `loader` is empty or is not an iterable of batches.
        """
        require_loader(loader, "The loader")
        own_step = default_prediction if step is None else on_model(step)
        return self._lazily_on_devices(inference.predict(self._run.runner, loader, own_step))

    def check(self, loader: Iterable[Any], val_loader: Loaders | None = None) -> CheckReport:
        """Check that the devices compute the same gradient as one device, and print a report.

        The check uses the first two rounds of batches, without autocast or TF32. It leaves
        weights, buffers, gradients, optimizers and random generators as they were.

        Args:
            loader: The training loader.
            val_loader: The loader for validation, or a mapping of names to loaders. Without it,
                validation is checked on the training batches.

        Returns:
            The report. A problem that the check finds is not raised, so read the report's `ok`.

        Raises:
            UsageError: If a loader is empty or is not an iterable of batches.
        """
        require_loader(loader, "The loader")
        val_loaders = [] if val_loader is None else _checked_loaders(val_loader, "val_loader")
        with self._in_use():
            self._place_model()
            report = check(self._run, loader, val_loaders)
            logger.info(str(report))
        return report

    def save(self, path: PathLike) -> None:
        """Write a checkpoint of the run's present state.

        Args:
            path: The local file to write.

        Raises:
            UsageError: If `path` is a URL or ends in `.safetensors`. That format can hold only
                tensors, so use `export` for it.
        """
        self._write(path, lambda file: checkpoint_file.write(file, self._run.snapshot()))

    def export(
        self,
        path: PathLike,
        weights: Literal["current", "best", "averaged"] = "current",
        *,
        plain_keys: bool = False,
    ) -> None:
        """Write only the model's state dict, for `load_state_dict` or `dp.load_weights`.

        The run does not change. If writing fails, an existing file at `path` stays whole.

        Args:
            path: The local file to write. A name that ends in `.safetensors` gets that format,
                which needs the `safetensors` package. Any other name gets torch's format.
            weights: `"current"` for the present weights, `"best"` for those that had the best
                validation score, or `"averaged"` for those of the `WeightAverage` hook. If
                validation scores an average, `"best"` is the average at that time.
            plain_keys: Whether to remove the `_orig_mod.` that `torch.compile` adds to the keys.

        Raises:
            UsageError: If the run has no such weights, or if `path` is a URL.
        """
        if weights not in ("current", "best", "averaged"):
            raise UsageError(f'weights must be "current", "best" or "averaged", not {weights!r}.')
        with self._in_use(), self._run.updates.evaluating():
            self._write(path, lambda file: export.write(file, self._weights(weights), plain_keys))

    def load(self, path: PathLike) -> None:
        """Load a checkpoint, so that the next `fit` continues from it.

        This restores the whole run, including the optimizers and the step number. To start a new
        run from the weights alone, use `dp.load_weights`.

        Args:
            path: `"last"` or `"best"` for that checkpoint in the run folder, or else the path or
                URL of a checkpoint or of a run folder.

        Raises:
            UsageError: If the checkpoint is missing, is damaged, or does not fit this Engine.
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
        """Hold the Engine during any work on the model. A hook may call the Engine again."""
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
        """Move the model to the first device. The user or another Engine may have moved it."""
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
            "Pass step= or loss=, not both. In a step function, dp.counted(criterion, output, "
            "target) does what loss= does."
        )
    if loss is not None and (isinstance(loss, type) or not callable(loss)):
        raise UsageError(f"loss must be a criterion, such as torch.nn.MSELoss(), not {loss!r}.")
