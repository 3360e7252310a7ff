"""Timing contenders in turn, so that a noisy machine treats them alike."""

import statistics
import time
from functools import partial

import torch


def now():
    """The time, once every GPU that is in use has caught up."""
    for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        if torch.cuda.memory_reserved(index):
            torch.cuda.synchronize(index)
    return time.perf_counter()


def seconds(function):
    start = now()
    function()
    return now() - start


def in_turn(functions, repeats):
    """Each function's times, after a first call that isn't counted."""
    return readings([partial(seconds, function) for function in functions], repeats)


def readings(measures, repeats):
    """As `in_turn`, for functions that return a time which they took themselves."""
    rounds = [[measure() for measure in measures] for _ in range(repeats + 1)]
    return list(zip(*rounds[1:], strict=True))


def summary(values, digits=2):
    """The median, with the range."""
    median, low, high = statistics.median(values), min(values), max(values)
    return f"{median:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"


def speedup(times, baseline):
    return summary([slow / fast for fast, slow in zip(times, baseline, strict=True)])


def print_table(rows):
    width = max(len(name) for name, _ in rows)
    for name, value in rows:
        print(f"{name:<{width}}  {value}", flush=True)
