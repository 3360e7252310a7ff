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
    """A `fit` in progress, for hooks to read, log to and stop."""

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
        """None on all processes but the main one, which alone writes."""
        self.is_main = run.world.is_main
        """Whether this is the process that logs and saves. Without torchrun, it is."""
        self.world = run.world
        """The processes. It offers `size`, `first_replica`, `any(topic, flag)`, `average(tensors)`
        and `sums_gradients`. Every process must make the same calls."""
        self.run_id: str = run.identity
        """A name for the run, which stays the same when it is resumed."""
        self.val_loader = val_loader
        self.steps_per_epoch = steps_per_epoch
        self.total_steps = total_steps
        """Where the run will end; like `steps_per_epoch`, None if that can't be known."""
        self.values: dict[str, Any] = {}
        """What the latest training step reported, merged over its batches."""
        self.update: str | None = None
        """In `on_gradients`, the name of the `Update` whose gradient is on the model."""
        self._batches: list[Any] = []
        self._batches_were_read = False
        self.wants_outputs = False
        """Set it in `on_step_start` to get that step's `outputs`."""
        self.outputs: list[Any] = []
        """What the step returned for each shard: detached, on the CPU, without the `values`."""
        self.grad_norm = math.nan
        """Of the latest summed and unscaled gradient, before clipping."""
        self.loss_scale = next(iter(run.updates)).loss_scale.value
        self.skipped = False
        """Whether the latest step made no update: nothing counted, or it was not finite."""
        self.not_finite: list[int] = []
        """The replicas that made it so, unless a dynamic loss scale explains it."""
        self.faulty_updates: list[str | None] = []
        """The names of the updates in which they did."""
        self.scores: dict[str, Any] = {}
        """What the latest evaluation reported."""
        self.is_validation = False
        """Whether that was the run's own validation, which alone should steer training."""
        self._validated_step: int | None = None
        self._has_mixed_tags = False
        self.config = configuration_of(run)
        self.ending = False
        """Whether `on_fit_end` has begun. A validation then is one that a longer run would lack."""
        self.cleanup = ExitStack()
        """Unwound when `fit` ends, by an error too: the place to close files."""
        self.once_started: list[Callable[[State], object]] = []
        """Functions of the state, to call when every hook's `on_fit_start` has run."""
        self.while_evaluating: list[Callable[[], AbstractContextManager[Any]]] = []
        """Functions that return a context manager, to enter in order around each evaluation."""
        self.when_saved: list[Callable[[store.Saved], object]] = []
        """Functions to call, on another thread, once a checkpoint is on disk. The argument has
        its `folder` and `step`."""
        self._listeners: list[Callable[[str, Mapping[str, Any]], None]] = []
        # These hold the state. In a cycle, the model's memory would wait for a garbage collection.
        self.cleanup.callback(self._listeners.clear)
        self.cleanup.callback(self.while_evaluating.clear)

    @property
    def batches(self) -> list[Any]:
        """The present step's, as the loader gave them to this process."""
        self._batches_were_read = True
        return self._batches

    @batches.setter
    def batches(self, batches: list[Any]) -> None:
        self._batches, self._batches_were_read = batches, False

    @property
    def step(self) -> int:
        """Steps completed in the whole run."""
        return self._run.step

    @property
    def epoch(self) -> int:
        """Epochs completed in the whole run."""
        return self._run.epoch

    @property
    def interrupted(self) -> bool:
        """Whether Ctrl-C or SIGTERM is ending `fit`. Hooks should then skip slow work."""
        return self._run.world.signal is not None

    @property
    def history(self) -> History:
        return self._run.history

    def log(self, tag: str, value: float | Tensor) -> None:
        """Record a number at the present step, in the history and on TensorBoard."""
        self._log_numbers({tag: float(value.detach() if isinstance(value, Tensor) else value)})

    def log_all(self, prefix: str, values: Mapping[str, Any]) -> None:
        """Log those values that are numbers, as `prefix/name`."""
        self._log_groups({prefix: values})

    def log_image(self, tag: str, image: Any) -> None:
        """Of shape (H, W), (3, H, W) or (H, W, 3): integers up to 255, or floats up to 1.

        It also takes a PIL image. A list of images, or a batch with four axes, becomes a grid.
        """
        self._tell("image", {tag: image})

    def log_points(self, tag: str, points: Any, colors: Any = None) -> None:
        """Rows of (x, y, z), with rows of RGB as in an image. Over 50,000 are thinned out."""
        self._tell("points", {tag: (points, colors)})

    def log_histogram(self, tag: str, values: Any) -> None:
        self._tell("histogram", {tag: values})

    def log_text(self, tag: str, text: str) -> None:
        self._tell("text", {tag: text})

    def listen(self, listener: Callable[[str, Mapping[str, Any]], None]) -> None:
        """Call `listener(kind, values by tag)` for all that is logged in the rest of the fit.

        The kinds are "scalars", "image", "points", "histogram" and "text".
        """
        self._listeners.append(listener)

    def evaluate(
        self, loader: Loaders, step: Step | None = None, *, gradients: bool | None = None
    ) -> dict[str, Any]:
        """Evaluate now, log the scores under `val/`, and call every hook's `on_evaluation`.

        Pass `{"test": loader}` to log them under `val/test/`, apart from those of validation.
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
        """Evaluate `val_loader` with a progress bar. Return False if a signal cut that short.

        Unless it `steers`, early stopping and the best checkpoint ignore its scores.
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
        """For calling `model` as validation does: in eval mode, with any averaged weights."""
        with self._validated_weights(), inference.evaluating(self._run.learner):
            yield

    def timings(self) -> Timings:
        """Running totals: seconds by `phases`, for the `replicas`, and `stalled`; and `batches`."""
        pool, phases = self._run.runner.replicas.pool, dict(self._run.runner.stopwatch.seconds)
        replicas = [pool.seconds.get(index, 0.0) for index in range(len(self.devices))]
        return Timings(phases, replicas, pool.stalled_seconds, self._run.batches_taken)

    def snapshot(self) -> dict[str, Any]:
        """What a checkpoint would hold now, as a copy in host memory."""
        return self._run.snapshot()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint of the run as it stands."""
        if self.is_main:
            checkpoint_file.write(store.local_path(path), self._run.snapshot())

    def stop(self) -> None:
        """End `fit` normally, once the present step is complete."""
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
