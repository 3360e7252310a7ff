"""Notices remission that is on another scale than the stated one, and suggests the right scale."""

import math

import numpy as np
from numpy.typing import NDArray

_USUAL_SCALES = (1, 255, 65535)
_LEAST_POINTS = 50  # fewer may all be dark, or all alike, by chance


def doubt(remission: NDArray[np.float32], remission_max: float) -> str | None:
    """What is odd about these finite values, in words that complete "<path> has ..."."""
    if not len(remission):
        return None
    lowest, highest, few = remission.min(), remission.max(), len(remission) / 20
    is_enough = len(remission) >= _LEAST_POINTS
    if is_enough and lowest == highest:
        scale = f" Give --remission-max {highest:g}." * bool(highest > remission_max)
        return (
            f"no remission: it is {highest:g} at every point. A model that was trained with "
            f"remission will do worse on it.{scale}"
        )
    if np.count_nonzero(remission > remission_max) > few:
        return f"remission above {remission_max:g}. {_advice(remission)}"
    is_dark = np.count_nonzero(remission > remission_max / 10) <= len(remission) / 100
    if is_enough and is_dark and highest > 0:
        return f"remission up to about {_top(remission):.2g}, not {remission_max:g}. " + _advice(
            remission
        )
    if np.count_nonzero(remission < 0) > few:
        return (
            f"negative remission, down to {lowest:g}, at points that have a position. They are "
            "used as they are. If it marks rows without a return, set their positions to 0."
        )
    return None


def _top(remission: NDArray[np.float32]) -> float:
    """The highest value, apart from a few reflectors."""
    return float(np.quantile(remission[remission > 0], 0.99))


def _advice(remission: NDArray[np.float32]) -> str:
    top = _top(remission)
    unit = 10.0 ** math.floor(math.log10(top))
    usual = (scale for scale in _USUAL_SCALES if scale / 8 < top <= scale)
    return f"Give its scale, as --remission-max {next(usual, math.ceil(top / unit) * unit):g}."
