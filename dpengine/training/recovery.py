"""The one retry loop: undo a step that has failed, and repeat it if that can help."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from dpengine.errors import Abort, UsageError
from dpengine.log import logger
from dpengine.parallel.device import memory
from dpengine.parallel.threads.serial import RetryStep
from dpengine.parallel.world import RaisedOnAllRanks
from dpengine.training.data.sharder import Rounds
from dpengine.training.runner import ReplicaRunner

T = TypeVar("T")

_MOST_TRIES = 8


class Recovery:
    def __init__(self, runner: ReplicaRunner) -> None:
        self._runner, self._replicas, self._world = runner, runner.replicas, runner.world
        self._told: set[str] = set()

    def run(self, attempt: Callable[[Rounds], T], choices: Iterator[Rounds]) -> T:
        """Call `attempt` with the first of `choices`, and with the next if memory runs out.

        A `RetryStep` repeats the same call. After any error the master is as it was before.
        """
        rounds, tries, pieces = next(choices), 1, 1
        self._runner.has_edited_a_batch = False
        while True:
            try:
                with self._world.together():
                    result = attempt(rounds)
                self._runner.compile_policy.must_compile = False
                return result
            except RetryStep as error:
                self._replicas.reducer.wait()
                self._replicas.roll_back(settings_too=True)
                reason = str(error)
            except BaseException as error:
                is_out_of_memory = memory.is_exhausted(error)
                if not isinstance(error, Abort):
                    self._replicas.reducer.wait()
                self._replicas.roll_back(is_out_of_memory or isinstance(error, RaisedOnAllRanks))
                if not (is_out_of_memory and (smaller := next(choices, None))):
                    raise
                rounds, pieces, reason = smaller, pieces * 2, None
            finally:
                self._replicas.commit()
            if self._runner.has_edited_a_batch:
                self._runner.warn(
                    "A step that must be run again has edited its batch in place, so it will see "
                    "the edited values. Later steps get copies. Avoid in-place edits of the batch."
                )
            # Memory is freed after `except`, because the traceback held the activations.
            if reason is None:
                memory.release(self._replicas.devices, collect=True)
                logger.info(
                    f"Out of memory: running this step again, with each shard in {pieces} pieces"
                )
            elif (tries := tries + 1) > _MOST_TRIES:
                raise UsageError(f"In {_MOST_TRIES} tries, {reason}.")
            else:
                log = logger.debug if reason in self._told else logger.info
                log(f"Running this step again: {reason}")
                self._told.add(reason)
