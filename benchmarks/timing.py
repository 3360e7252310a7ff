"""Timing contenders in turn, so that a noisy machine treats them alike."""

import statistics
import time

import torch


def seconds(function):
    _wait_for_gpus()
    start = time.perf_counter()
    function()
    _wait_for_gpus()
    return time.perf_counter() - start


def in_turn(contenders, repeats):
    """Each contender's times, after a first call that isn't counted."""
    rounds = [[seconds(contender) for contender in contenders] for _ in range(repeats + 1)]
    return list(zip(*rounds[1:], strict=True))


def summary(values):
    """The median, with the range."""
    return f"{statistics.median(values):.2f} ({min(values):.2f}-{max(values):.2f})"


def speedup(times, baseline):
    return summary([slow / fast for fast, slow in zip(times, baseline, strict=True)])


def print_table(rows):
    width = max(len(name) for name, _ in rows)
    for name, value in rows:
        print(f"{name:<{width}}  {value}", flush=True)


def _wait_for_gpus():
    for index in range(torch.cuda.device_count()):
        torch.cuda.synchronize(index)
