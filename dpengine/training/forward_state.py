"""Bringing together the state that the replicas' forward passes write."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from dpengine.parallel.batchnorm.layers import Layer
from dpengine.parallel.batchnorm.running_stats import merging_statistics
from dpengine.parallel.replica import hazards
from dpengine.parallel.replica.recurrent import layer_by_layer
from dpengine.training.data.sharder import Rounds
from dpengine.training.runner import ReplicaRunner
from dpengine.training.step_functions import LearnerStep
from dpengine.training.step_types import StepResult


class ForwardState:
    """BatchNorm's running statistics are merged. Of other state, the first shard's is kept."""

    def __init__(self, runner: ReplicaRunner, step: LearnerStep) -> None:
        self._runner, self._step = runner, step
        self._replicas, self._world = runner.replicas, runner.world
        self._written: set[str] = set()

    def merged(self, rounds: Rounds) -> AbstractContextManager[None]:
        """Around all rounds of a step. Afterwards, the master has the state that is kept."""
        replicas = self._replicas
        return (
            self._merged(rounds)
            if replicas.buffer_holders or replicas.rnns or replicas.norms
            else nullcontext()
        )

    def share_written_weights(self, result: StepResult) -> None:
        """Make the processes agree on the weights that forward is known to write."""
        self._written.update(result.written_weights)
        if self._written and self._world.sums_gradients:
            weights = self._replicas.master.model.named_parameters()
            written = [weight for name, weight in weights if name in self._written]
            self._world.broadcast(written, _first_process(result.rounds))

    @contextmanager
    def _merged(self, rounds: Rounds) -> Iterator[None]:
        norms = merged_norms(self._runner, self._step)
        unsynced = [layer for layer in norms if not self._runner.sync_bn.is_synced(layer)]
        # Run layer by layer, an RNN leaves no random state in cuDNN.
        with merging_statistics(unsynced, self._world), layer_by_layer(self._replicas.rnns):
            yield
        if self._world.size > 1:
            merged = {layer.master for layer in norms}
            if holders := [x for x in self._replicas.buffer_holders if x not in merged]:
                buffers = [buffer for holder in holders for buffer in holder.buffers(recurse=False)]
                self._world.broadcast(buffers, _first_process(rounds))


def merged_norms(runner: ReplicaRunner, step: LearnerStep) -> list[Layer]:
    """The BatchNorm layers whose running statistics come from every replica."""
    if runner.world.width == 1:
        return []
    # Stepping into a compiled model's layers would break its graph at each of them.
    is_compiled = runner.hazard(step) == hazards.COMPILED
    return [x for x in runner.replicas.norms if not is_compiled or runner.sync_bn.is_synced(x)]


def _first_process(rounds: Rounds) -> int:
    """The process that has the step's first shard."""
    return next((shards[0].process for shards in rounds if shards), 0)
