"""A trace of a few steps."""

from functools import partial

from torch.profiler import profile

from dpengine import _torch_compat as compat
from dpengine.errors import UsageError, require_positive
from dpengine.log import logger
from dpengine.training.state import State


class Profiler:
    """Records a few steps with PyTorch's profiler, on every replica's thread.

    It writes trace-N.json to the run folder, where N is the first recorded step. Open that file in
    Perfetto or chrome://tracing.

    Args:
        steps: The number of steps to record.
        skip: The number of steps to wait first, from the start of each `fit`.

    Raises:
        UsageError: `steps` is below 1, or the Engine has no run folder.
    """

    def __init__(self, steps: int = 3, skip: int = 5) -> None:
        require_positive("steps", steps)
        self._steps, self._skip = steps, max(0, skip)
        self._profile: profile | None = None

    def on_fit_start(self, state: State) -> None:
        if state.is_main and not state.run_dir:
            raise UsageError("Profiler writes to the run folder. Don't pass run_dir=False.")
        self._first = state.step + self._skip
        state.cleanup.callback(partial(self._stop, state))

    def on_step_start(self, state: State) -> None:
        if state.step == self._first and state.is_main:
            self._profile = profile(
                experimental_config=compat.profile_all_threads(), acc_events=True
            )
            self._profile.start()

    def on_step_end(self, state: State) -> None:
        if state.step == self._first + self._steps:
            self._stop(state)

    def _stop(self, state: State) -> None:
        running, self._profile = self._profile, None
        if running and state.run_dir:
            running.stop()
            running.export_chrome_trace(
                str(path := state.run_dir / f"trace-{self._first + 1}.json")
            )
            logger.info(f"Profiler trace: {path}")
