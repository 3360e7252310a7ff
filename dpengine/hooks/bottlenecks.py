"""Tells the user what slows a run down, when they can do something about it."""

import sys
from collections import Counter

from dpengine.log import logger, warn
from dpengine.parallel.threads import interpreter
from dpengine.training.state import State
from dpengine.training.trigger import Trigger

_WARM_UP_STEPS = 5
_LEAST_STEPS = 10

_RELOCKED = (
    "An import has turned the interpreter lock back on; Triton, which torch imports, does so. For "
    "the speed of free-threaded Python, start it with PYTHON_GIL=0 in the environment."
)
_LOADER = (
    "Training waits for the loader {:.0%} of the time. If there are free cores, give the "
    "DataLoader more num_workers. Otherwise do less for each sample."
)
_LOCK = (
    "The replicas wait for Python's interpreter lock {:.0%} of the time. Use larger batches or "
    "free-threaded Python. With many devices, start this same script with torchrun, one process "
    "for each."
)
_HOST = (
    "Python waits for the GPUs only {:.0%} of the time, so it probably can't keep them busy. If "
    "your batches have few shapes, try Engine(..., cuda_graphs=True)."
)


class Bottlenecks:
    """Prints advice if the loader, Python or Python's interpreter lock slows the run down.

    It is a default hook. Each piece of advice is printed only once.

    Args:
        every: The time over which it measures, such as "20 s".

    Raises:
        UsageError: `every` is not an interval.
    """

    def __init__(self, every: str = "20 s") -> None:
        self._trigger = Trigger(every)
        self._said: set[str] = set()

    def on_fit_start(self, state: State) -> None:
        self._first, self._since = state.step, state.step + _WARM_UP_STEPS

    def on_step_end(self, state: State) -> None:
        if state.step == self._first + 1:  # the step may import things too
            self._check_imports(state)
        elif state.step == self._since:
            self._earlier = _totals(state)
            self._trigger.start()
        elif state.step >= self._since + _LEAST_STEPS and self._trigger.after_step(state.step):
            totals = _totals(state)
            for advice, share in _shares(totals - self._earlier, _could_use_graphs(state)).items():
                if advice not in self._said:
                    self._said.add(advice)
                    logger.info(advice.format(share))
            self._earlier, self._since = totals, state.step

    def _check_imports(self, state: State) -> None:
        is_slowed = len(state.devices) > 1 and interpreter.was_locked_by_an_import()
        if is_slowed and _RELOCKED not in self._said:
            self._said.add(_RELOCKED)
            warn(_RELOCKED)


def _totals(state: State) -> "Counter[str]":
    """The run's times so far, in microseconds, and its counts of thread switches."""
    timings = state.timings()
    seconds = {**timings.phases, "stalled": timings.stalled}
    seconds["all"] = sum(timings.phases.values()) - seconds.get("hooks", 0)
    totals = Counter({name: round(1e6 * value) for name, value in seconds.items()})
    if sys.platform != "win32":
        import resource

        usage = resource.getrusage(resource.RUSAGE_SELF)
        totals.update(yielded=usage.ru_nvcsw, preempted=usage.ru_nivcsw)
    return totals


def _could_use_graphs(state: State) -> bool:
    are_gpus = all(device.type == "cuda" for device in state.devices)
    return are_gpus and not (state.config["cuda_graphs"] or state.config["sync_bn"])


def _shares(spent: "Counter[str]", could_use_graphs: bool) -> dict[str, float]:
    parts = ("data", "read_ahead", "stalled", "reduce")
    data, ahead, stalled, reduce = (spent[part] / max(1, spent["all"]) for part in parts)
    data += ahead * (reduce < 0.05)  # reading ahead is free while the GPUs still have work
    shares = {_LOADER: data} if data > 0.25 else {}
    if could_use_graphs and not shares and reduce < 0.1:
        shares[_HOST] = reduce
    # Threads that pass the lock around give up their cores all the time. A thread that sleeps does
    # so once, and on a busy machine it is made to. A long wait at the step's end is for the GPUs.
    is_contended = spent["yielded"] > max(spent["stalled"] / 500, 5 * spent["preempted"])
    if stalled > 0.08 and is_contended and reduce < 0.3 and interpreter.is_locked():
        shares[_LOCK] = stalled
    return shares
