"""Bringing together the state that the replicas' forward passes write."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from dpengine.parallel.batchnorm.layers import Layer
from dpengine.parallel.batchnorm.running_stats import Call, StatisticsMerger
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
        self._merger: StatisticsMerger | None = None
        self._version = -1

    def tracking(self) -> AbstractContextManager[None]:
        """Around all rounds of a step."""
        if self._version != self._replicas.version:
            self._version, is_synced = self._replicas.version, self._runner.sync_bn.is_synced
            norms = merged_norms(self._runner, self._step)
            layers = [layer for layer in norms if layer.tracks_statistics and not is_synced(layer)]
            self._merger = StatisticsMerger(layers, self._world) if layers else None
        return self._tracking() if self._merger or self._replicas.rnns else nullcontext()

    def norm_calls(self, replica: int) -> list[Call]:
        """The list of this step's calls of BatchNorm layers, which a graph's replay must extend."""
        return self._merger.calls[replica] if self._merger else []

    def share(self) -> None:
        """After the last round. The statistics travel with the processes' next message."""
        self._merge_statistics = self._merger.share() if self._merger else None

    def merge(self, rounds: Rounds) -> None:
        """Afterwards, the master has the state that is kept."""
        if self._merge_statistics:
            self._merge_statistics()
        if self._world.size > 1 and self._replicas.buffer_holders:
            merged = {layer.master for layer in merged_norms(self._runner, self._step)}
            if holders := [x for x in self._replicas.buffer_holders if x not in merged]:
                buffers = [buffer for holder in holders for buffer in holder.buffers(recurse=False)]
                self._world.broadcast(buffers, _first_process(rounds))

    def share_written_weights(self, result: StepResult) -> None:
        """Make the processes agree on the weights that forward is known to write."""
        self._written.update(result.written_weights)
        if self._written and self._world.sums_gradients:
            weights = self._replicas.master.named_parameters()
            written = [weight for name, weight in weights if name in self._written]
            self._world.broadcast(written, _first_process(result.rounds))

    @contextmanager
    def _tracking(self) -> Iterator[None]:
        counting = self._merger.counting() if self._merger else nullcontext()
        # Run layer by layer, an RNN leaves no random state in cuDNN.
        with counting, layer_by_layer(self._replicas.rnns):
            yield


def merged_norms(runner: ReplicaRunner, step: LearnerStep) -> list[Layer]:
    """The BatchNorm layers whose running statistics come from every replica."""
    if runner.world.width == 1:
        return []
    # Stepping into a compiled model's layers would break its graph at each of them.
    is_compiled = runner.is_compiled(step)
    return [x for x in runner.replicas.norms if not is_compiled or runner.sync_bn.is_synced(x)]


def _first_process(rounds: Rounds) -> int:
    """The process that has the step's first shard."""
    return next((shards[0].process for shards in rounds if shards), 0)
