"""Writing what is logged to TensorBoard's event files."""

import time
from functools import partial
from typing import Any

from dpengine.training.state import State


class TensorBoard:
    """Writes every logged number to the run folder, with the step as the x axis."""

    def __init__(self) -> None:
        self._writer: Any = None
        self._first_step = 0

    def on_fit_start(self, state: State) -> None:
        if state.run_dir:
            self._first_step = state.step + 1
            state.listen(partial(self._write, state))
            state.cleanup.callback(self._close)

    def _write(self, state: State, tag: str, value: float) -> None:
        # Opened late, so that a fit which fails at once leaves the folder free for the next.
        if self._writer is None:
            from tensorboardX import SummaryWriter  # slow to import

            self._writer = SummaryWriter(
                str(state.run_dir),
                # Hides what an interrupted run logged after its last checkpoint.
                purge_step=self._first_step,
                flush_secs=10,
                # Files are named by the second, and a second writer would erase the first's.
                # They are read in the order of their names.
                filename_suffix=f".{time.time_ns()}",
            )
        self._writer.add_scalar(tag, value, state.step)

    def _close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()  # unlike flush(), this drains its queue
