"""`Engine.check` for validation: the devices' scores against those of one device."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

from torch import Tensor

from dpengine.parallel.batch.move import cloned
from dpengine.parallel.replica.divergence import listed
from dpengine.parallel.replica.replicas import Replicas
from dpengine.training import inference
from dpengine.training.check import reference
from dpengine.training.optim.precision import Precision
from dpengine.training.run import Run
from dpengine.training.runner import ReplicaRunner
from dpengine.training.step_functions import LearnerStep


class ValidationCheck:
    """Scores one round of batches on the devices, and as one batch on the first of them."""

    def __init__(self, run: Run, step: LearnerStep, tolerance: float) -> None:
        self._run, self._step, self._tolerance = run, step, tolerance
        self.problems: list[str] = []
        self.notes: list[str] = []

    def add(self, batches: Sequence[Any], is_real: bool) -> None:
        """Check one round. Unless it `is_real` validation, check only what it writes."""
        run, whole = self._run, reference.as_one(batches)
        try:
            runner, scores = self._scores(batches, run.runner.devices, run.runner.sharder.split)
            if not is_real or whole is None or runner.behavior("evaluation").draws:
                return
            _, expected = self._scores([whole], run.runner.devices[:1], False)
        except Exception as error:
            if is_real:
                self.notes.append(f"Validation could not be compared ({error!r}).")
            return
        differing = [name for name in expected if not self._agree(scores.get(name), expected[name])]
        if differing:
            self.problems.append(
                f"Validation's {listed(differing)} depends on how the samples are divided into "
                "batches. Return a dp.Mean with its count, a dp.Sum, or a dp.Metric."
            )

    def _scores(
        self, batches: Sequence[Any], devices: Sequence[Any], split: bool
    ) -> tuple[ReplicaRunner, dict[str, Any]]:
        replicas = Replicas(self._run.learner, devices)
        runner = ReplicaRunner(replicas, split, Precision(), self._run.runner.sync_bn.all_layers)
        runner.warn = self.problems.append  # type: ignore[assignment]
        with reference.undone(self._run.learner), reference.without_cudnn_rnns(self._run.learner):
            return runner, inference.evaluate(runner, cloned(batches), self._step, self._run.seed)

    def _agree(self, score: Any, expected: Any) -> bool:
        if isinstance(score, Tensor) and isinstance(expected, Tensor):
            if score.shape != expected.shape:
                return False
            return all(map(self._agree, score.flatten().tolist(), expected.flatten().tolist()))
        if not isinstance(score, Real) or not isinstance(expected, Real):
            return type(score) is type(expected)
        are_nan = math.isnan(score) and math.isnan(expected)
        return are_nan or math.isclose(score, expected, rel_tol=self._tolerance, abs_tol=1e-9)
