"""Tells how many floats each point of a scan file has. The file has no header that says so.

Cut into rows of the right length, the floats form columns that differ: x is not distributed like
remission. At a wrong length, each column mixes the true ones, and the columns look alike.
"""

import numpy as np
from numpy.typing import NDArray

_LENGTHS = (3, 4, 5, 6)
_BLOCK = 60  # floats, which make whole rows of every length
_CHANCE = 25  # by chance alone, a contrast is about 10 at most, and almost never twice this


def likely_columns(values: NDArray[np.float32]) -> list[int]:
    """The lengths of a row, from 3 to 6, that the values don't rule out. The likeliest is first."""
    blocks = values[: len(values) // _BLOCK * _BLOCK].reshape(-1, _BLOCK)
    for most in (30, 10_000):  # the larger sample is for scans in which few rows have a return
        contrasts = _contrasts(blocks[:: 1 + len(blocks) // most].ravel())
        best = max(contrasts.values())
        if best > 8 * _CHANCE:
            break
    likely = [length for length in _LENGTHS if contrasts[length] >= 0.9 * best - _CHANCE]
    # Rows of three also fit a length of six, and the shorter length is the true one.
    return sorted(likely, key=lambda length: contrasts[length] < 0.9 * best)


def _contrasts(values: NDArray[np.float32]) -> dict[int, float]:
    """How much the columns differ at each length: Kruskal and Wallis's H, of level and spread."""
    bits = values.view(np.int32)  # these sort by sign and then by size, and NaN equals itself
    # Three equal values in a row fill a row without a return, which would blur the columns.
    starts = np.flatnonzero((bits[:-2] == bits[1:-1]) & (bits[:-2] == bits[2:]))
    places = np.delete(np.arange(len(bits)), np.concatenate([starts, starts + 1, starts + 2]))
    _, which, counts = np.unique(bits[places], return_inverse=True, return_counts=True)
    ranks = (counts.cumsum() - counts / 2)[which] - len(places) / 2
    contrasts, in_block = dict.fromkeys(_LENGTHS, 0.0), places % _BLOCK
    for scores in (ranks, np.abs(ranks)):
        if len(scores) and (variance := scores.var()):
            totals = [np.bincount(in_block, x, _BLOCK) for x in (scores - scores.mean(), None)]
            for length in _LENGTHS:
                sums, sizes = np.reshape(totals, (2, -1, length)).sum(axis=1)
                contrasts[length] += (sums**2 / sizes.clip(min=1)).sum() / variance
    return contrasts
