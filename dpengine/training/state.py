"""The one object that hooks are given."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from numbers import Real
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm import tqdm

from dpengine.errors import UsageError
from dpengine.log import is_printing, logger, terminal
from dpengine.training import inference
from dpengine.training.checkpoint import checkpoint_file, store
from dpengine.training.configuration import configuration_of
from dpengine.training.data.loaders import own_generators_kept
from dpengine.training.history import History
from dpengine.training.inference import Loaders
from dpengine.training.run import Run
from dpengine.training.signals import CutShort, until_signal
from dpengine.training.step_functions import Evaluation, Step
from dpengine.training.stopwatch import Timings

_NUMBERS = (float, Real)  # the first is only there to be quick
_MIXED_TAGS = (
    "A hook scores other data under validation's tags. Early stopping and best.pt ignore those "
    'scores. To log them apart, pass state.evaluate({"test": loader})'
)


class State:
    """The state of a running `fit`, which every method of a hook receives as its only argument.

    A hook reads the state, logs through it, and can evaluate, save or stop the run. The Engine
    makes the state: do not construct one yourself.

    Attributes:
        model: Your model, which is the first replica.
        devices: The devices of this process.
        optimizers: All of the Engine's optimizers, as a list.
        schedulers: The schedulers that were given as `scheduler=`, as a list.
        val_loader: The validation loader that `fit` was given, or None.
        config: The run's settings, as they are written to config.json.
        run_dir: The run folder. It is None with `run_dir=False`, and in all processes but the main
            one.
        run_id: A name for the run, which stays the same when the run is resumed.
        is_main: Whether this is the process that logs and saves. Without torchrun, it is True.
        world: The processes of a torchrun job. `size` is their number, and `first_replica` is the
            number of this process's first replica. `any(topic, flag)` returns whether the flag is
            true in any process, and `average(tensors)` averages tensors over the processes, in
            place. Every process must make the same calls. While `sums_gradients` is False, the
            processes do not add up their gradients.
        steps_per_epoch: The number of steps in an epoch, or None if it can't be known.
        total_steps: The step at which the run will end, or None if it can't be known.
        ending: Whether `on_fit_end` has begun. A validation at that time is an extra one, which a
            longer run would not have made.
        values: What the latest training step reported, by name, merged over its batches.
        wants_outputs: Set this to True in `on_step_start` to get that step's `outputs`.
        outputs: What the step function returned for each shard, apart from the `values`. The
            tensors are detached and on the CPU.
        update: In `on_gradients`, the name of the `dp.Update` whose gradient is on the model.
        grad_norm: The norm of the latest gradient: summed and unscaled, but not yet clipped.
        loss_scale: The factor by which the loss is multiplied before the backward pass.
        skipped: Whether the latest step made no update, because its count was zero or because
            something was not finite.
        not_finite: The numbers of the replicas whose results were not finite in the latest step. It
            is empty if a dynamic loss scale explains the overflow.
        faulty_updates: The names of the updates in which those results were not finite.
        scores: What the latest evaluation reported, by name.
        is_validation: Whether that evaluation was the run's own validation. It is False for other
            data that a hook has scored. Base decisions about training only on validation.
        cleanup: An `ExitStack` that is closed when `fit` ends, even by an error. Use it to close
            your files.
        once_started: A list to which you can add functions. Each is called with the state, after
            every hook's `on_fit_start` has run.
        while_evaluating: A list to which you can add functions that return a context manager. These
            are entered, in order, around each evaluation.
        when_saved: A list to which you can add functions. Each is called, on another thread, when a
            checkpoint is on disk. Its argument has the attributes `folder` and `step`.

    Example:
        ```python
        import torch
        import dpengine as dp

        class StopEarly:
            def on_step_end(self, state: dp.State):
                state.log("weight_norm", state.model.weight.norm())
                if state.step == 2:
                    state.stop()

        batches = [(torch.randn(4, 8), torch.randn(4, 1))] * 5
        model = torch.nn.Linear(8, 1)
        history = dp.Engine(model, loss=torch.nn.MSELoss(), hooks=[StopEarly()]).fit(batches)
        assert history.steps("weight_norm") == [1, 2]
        ```
    """

    def __init__(
        self,
        run: Run,
        val_loader: Loaders | None,
        steps_per_epoch: int | None,
        total_steps: int | None,
    ) -> None:
        self._run = run
        self.model = run.learner.model
        self.devices = run.runner.devices
        self.optimizers = run.updates.optimizers
        self.schedulers = [x for update in run.updates for x in update.optimization.schedulers]
        self.run_dir: Path | None = run.directory
        self.is_main = run.world.is_main
        self.world = run.world
        self.run_id: str = run.identity
        self.val_loader = val_loader
        self.steps_per_epoch = steps_per_epoch
        self.total_steps = total_steps
        self.values: dict[str, Any] = {}
        self.update: str | None = None
        self._batches: list[Any] = []
        self._batches_were_read = False
        self.wants_outputs = False
        self.outputs: list[Any] = []
        self.grad_norm = math.nan
        self.loss_scale = next(iter(run.updates)).loss_scale.value
        self.skipped = False
        self.not_finite: list[int] = []
        self.faulty_updates: list[str | None] = []
        self.scores: dict[str, Any] = {}
        self.is_validation = False
        self._validated_step: int | None = None
        self._has_mixed_tags = False
        self.config = configuration_of(run)
        self.ending = False
        self.cleanup = ExitStack()
        self.once_started: list[Callable[[State], object]] = []
        self.while_evaluating: list[Callable[[], AbstractContextManager[Any]]] = []
        self.when_saved: list[Callable[[store.Saved], object]] = []
        self._listeners: list[Callable[[str, Mapping[str, Any]], None]] = []
        # These refer to the state. That cycle would keep the model alive until garbage collection.
        self.cleanup.callback(self._listeners.clear)
        self.cleanup.callback(self.while_evaluating.clear)

    @property
    def batches(self) -> list[Any]:
        """The batches of the current step, as the loader gave them to this process."""
        self._batches_were_read = True
        return self._batches

    @batches.setter
    def batches(self, batches: list[Any]) -> None:
        self._batches, self._batches_were_read = batches, False

    @property
    def step(self) -> int:
        """The number of steps that the whole run has completed, over all calls of `fit`."""
        return self._run.step

    @property
    def epoch(self) -> int:
        """The number of epochs that the whole run has completed."""
        return self._run.epoch

    @property
    def interrupted(self) -> bool:
        """Whether Ctrl-C or SIGTERM is ending `fit`. Hooks should then skip slow work."""
        return self._run.world.signal is not None

    @property
    def history(self) -> History:
        """Every number that the run has logged, by tag."""
        return self._run.history

    def log(self, tag: str, value: float | Tensor) -> None:
        """Record a number at the current step, in the history and on TensorBoard.

        Args:
            tag: The name to log it under, such as "train/temperature".
            value: A number, or a tensor with one element.
        """
        self._log_numbers({tag: float(value.detach() if isinstance(value, Tensor) else value)})

    def log_all(self, prefix: str, values: Mapping[str, Any]) -> None:
        """Record several numbers at the current step, each under the tag `prefix/name`.

        Args:
            prefix: The first part of each tag.
            values: The values by name. Those that are not numbers, such as tensors, are left out.
        """
        self._log_groups({prefix: values})

    def log_image(self, tag: str, image: Any) -> None:
        """Show an image on TensorBoard.

        Args:
            tag: The name to log it under.
            image: A PIL image, or a tensor or array of shape (H, W), (3, H, W) or (H, W, 3).
                Integers run from 0 to 255, and floats from 0 to 1. A list of images, or a batch of
                shape (N, C, H, W) or (N, H, W, C), is shown as a grid.
        """
        self._tell("image", {tag: image})

    def log_points(self, tag: str, points: Any, colors: Any = None) -> None:
        """Show a point cloud on TensorBoard.

        Args:
            tag: The name to log it under.
            points: Rows of (x, y, z). A cloud of more than 50,000 points is thinned out.
            colors: A row of (red, green, blue) for each point, on the scale of `log_image`.
        """
        self._tell("points", {tag: (points, colors)})

    def log_histogram(self, tag: str, values: Any) -> None:
        """Show a histogram on TensorBoard.

        Args:
            tag: The name to log it under.
            values: A tensor or an array of any shape.
        """
        self._tell("histogram", {tag: values})

    def log_text(self, tag: str, text: str) -> None:
        """Show text on TensorBoard.

        Args:
            tag: The name to log it under.
            text: The text. It is shown as it is, and never as Markdown.
        """
        self._tell("text", {tag: text})

    def listen(self, listener: Callable[[str, Mapping[str, Any]], None]) -> None:
        """Pass everything that is logged in the rest of this `fit` to a function of yours.

        Use it to feed another experiment tracker.

        Args:
            listener: It is called as `listener(kind, values)`. The kind is "scalars", "image",
                "points", "histogram" or "text". `values` maps tags to what was logged, as it was
                given. For "points", that is the pair `(points, colors)`.
        """
        self._listeners.append(listener)

    def evaluate(
        self, loader: Loaders, step: Step | None = None, *, gradients: bool | None = None
    ) -> dict[str, Any]:
        """Evaluate a loader now, log its scores under `val/`, and call each `on_evaluation`.

        Args:
            loader: A loader, or several by name. Pass `{"test": loader}` to log the scores under
                `val/test/`, apart from those of validation.
            step: The step function. The default is that of the `Validation` hook, or else the one
                that is used for training.
            gradients: Whether the step function may compute gradients. The default is the
                `Validation` hook's setting.

        Returns:
            The scores by name. They also become `state.scores`.

        Raises:
            UsageError: The Engine has `updates=`, and there is no step function for evaluation.
        """
        is_named = isinstance(loader, Mapping)
        if self.val_loader is None:  # a hook validates by itself, and may then score more data
            steers = not is_named and self._validated_step != self.step
            self._validated_step = self.step if steers else self._validated_step
        else:
            steers = loader is self.val_loader
        if not (steers or is_named or self._has_mixed_tags):
            self._has_mixed_tags = True
            logger.info(_MIXED_TAGS)
        self._evaluate(loader, Evaluation(step, gradients), steers)
        return self.scores

    def validate(
        self, step: Step | None = None, *, gradients: bool | None = None, steers: bool = True
    ) -> bool:
        """Evaluate `val_loader` now, with a progress bar, as the `Validation` hook does.

        Args:
            step: The step function, as for `evaluate`.
            gradients: Whether the step function may compute gradients, as for `evaluate`.
            steers: Whether early stopping, `Schedule` and the best checkpoint use these scores.

        Returns:
            True if it finished, and False if a signal cut it short. The scores are in `scores`.

        Raises:
            UsageError: `fit` was given no `val_loader`.
        """
        if self.val_loader is None:
            raise UsageError("There is nothing to validate. Pass a val_loader to fit.")
        try:
            self._evaluate(
                self.val_loader, Evaluation(step, gradients), steers, self._with_progress_bar
            )
        except CutShort:
            return False
        return True

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Return a context manager for calling `model` yourself, as validation would.

        Yields:
            Nothing. Inside the block, the model is in eval mode and has any averaged weights.
        """
        with self._validated_weights(), inference.evaluating(self._run.learner):
            yield

    def timings(self) -> Timings:
        """Measure where the run's time has gone. Take the difference of two readings.

        Returns:
            Running totals, in a named tuple. `phases` maps each part of a step to its seconds.
                `replicas` lists the seconds that each replica's thread has worked. `stalled` is how
                many of those a thread spent waiting, on average, such as for Python's interpreter
                lock. `batches` counts the batches that all processes have trained on.
        """
        pool, phases = self._run.runner.replicas.pool, dict(self._run.runner.stopwatch.seconds)
        replicas = [pool.seconds.get(index, 0.0) for index in range(len(self.devices))]
        return Timings(phases, replicas, pool.stalled_seconds, self._run.batches_taken)

    def snapshot(self) -> dict[str, Any]:
        """Copy the state of the run into host memory.

        Returns:
            The dict that a checkpoint would hold now.
        """
        return self._run.snapshot()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint of the run now. Only the main process writes it.

        Args:
            path: The file to write.
        """
        if self.is_main:
            checkpoint_file.write(store.local_path(path), self._run.snapshot())

    def stop(self) -> None:
        """End `fit` normally, as soon as the current step is complete."""
        self._run.is_stopping = True

    def _evaluate(
        self,
        loaders: Loaders,
        evaluation: Evaluation,
        steers: bool,
        reading: Callable[[Iterable[Any]], AbstractContextManager[Iterable[Any]]] = nullcontext,
    ) -> None:
        def scores_of(loader: Iterable[Any]) -> dict[str, Any]:
            with reading(loader) as batches:
                return self._run.evaluate(batches, self._run.evaluation_step(*evaluation))

        with self._validated_weights():
            self.scores = inference.by_name(loaders, scores_of)
        self.is_validation = steers
        self.log_all("val", self.scores)
        self._run.finish_event("on_evaluation", self)

    @contextmanager
    def _with_progress_bar(self, loader: Iterable[Any]) -> Iterator[Iterable[Any]]:
        bar = tqdm(
            self._run.runner.sharder.loader(loader),
            "validating",
            file=terminal,
            leave=False,
            delay=1,
            disable=not is_printing() or None,  # with None, there is a bar only on a terminal
        )
        with bar, own_generators_kept(loader):  # the training loader may share one
            yield until_signal(bar, self.world)

    @contextmanager
    def _validated_weights(self) -> Iterator[None]:
        with self._run.updates.evaluating(), ExitStack() as stack:
            for context in self.while_evaluating:
                stack.enter_context(context())
            yield

    def _log_groups(self, groups: Mapping[str, Mapping[str, Any]]) -> None:
        self._log_numbers(
            {
                f"{prefix}/{name}": float(x)
                for prefix, values in groups.items()
                for name, x in values.items()
                if isinstance(x, _NUMBERS)
            }
        )

    def _log_numbers(self, numbers: dict[str, float]) -> None:
        for tag, number in numbers.items():
            self._run.history.record(tag, self._run.step, number)
        if numbers:
            self._tell("scalars", numbers)

    def _tell(self, kind: str, values: Mapping[str, Any]) -> None:
        for listener in self._listeners:
            listener(kind, values)
