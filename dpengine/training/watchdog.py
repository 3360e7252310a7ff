"""A thread that says where a run is stuck: in a replica, a GPU, a collective or the loader."""

import contextvars
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import format_stack

import torch

from dpengine.log import warn
from dpengine.parallel.device.current import current_device
from dpengine.training.run import Run

_POLLS = 8


@contextmanager
def watching(run: Run) -> Iterator[None]:
    """Inside, warn once each time that the calling thread's run makes no progress for a while."""
    seconds, runner = run.stuck_after, run.runner
    caller, ended = threading.current_thread(), threading.Event()
    gpus = [device for device in dict.fromkeys(run.runner.devices) if device.type == "cuda"]
    streams = list(map(torch.cuda.current_stream, gpus))

    def watch() -> None:
        earlier, polls = (
            None,
            0,
        )  # counted, since the clock also runs while the process is suspended
        while not ended.wait(seconds / _POLLS):
            progress = runner.stopwatch.last_lap, runner.replicas.pool.passes
            earlier, polls = progress, polls + 1 if progress == earlier else 0
            if polls == _POLLS:
                gpu_findings = "".join(_busy_gpus(streams))
                for name, stack in _busy_threads(run, caller):
                    warn(
                        f"{name} has made no progress for {seconds:g} s after step {run.step}. "
                        f"{gpu_findings}The run goes on waiting for it, here:\n{stack}"
                    )

    context = contextvars.copy_context()
    thread = threading.Thread(
        target=context.run, args=[watch], name="dpengine-watchdog", daemon=True
    )
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _busy_gpus(streams: list[torch.cuda.Stream]) -> Iterator[str]:
    for stream in streams:
        try:
            with current_device(stream.device):
                is_idle = stream.query()
        except RuntimeError as error:
            yield f"{stream.device} has failed ({error}). "
        else:
            if not is_idle:
                yield f"{stream.device} has not finished a kernel, a copy or a collective. "


def _busy_threads(run: Run, caller: threading.Thread) -> Iterator[tuple[str, str]]:
    rendezvous = run.runner.replicas.pool.rendezvous
    stacks = rendezvous.stacks() if rendezvous else {}
    for index, stack in stacks.items():
        yield f"Replica {index} on {run.runner.devices[index]}", stack
    if not stacks and (frame := sys._current_frames().get(caller.ident or 0)):
        yield f"{caller.name}, which called fit,", "".join(format_stack(frame, 12))
