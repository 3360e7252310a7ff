"""What every kind of synced BatchNorm does with the statistics of all shards."""

from typing import Any

from torch import Tensor

from dpengine.parallel.batchnorm.interception import Call
from dpengine.parallel.device.transfer import to_device


def require_several_rows(name: str, rows: int) -> None:
    if rows == 1:
        raise ValueError(f"{name} needs more than 1 value per channel when training.")


def ambiguous_calls(name: str) -> str:
    return (
        f"Replicas call {name} different numbers of times. The first call on each replica is "
        "synced with the first on the others, and so on. If those don't belong together, use "
        "separate layers."
    )


def track(
    master: Any, first: Any, call: Call | None, statistics: Tensor, rows: int, momentum: float
) -> None:
    """Update the master's running statistics, given the `first` copy that took part, and its call.

    There is no call if only other processes took part.
    """
    mean, variance = (call or master).running_mean, (call or master).running_var
    if mean is None or variance is None:
        return
    if not call or (first is not master and mean is first.running_mean):
        mean, variance = master.running_mean, master.running_var
        if master.num_batches_tracked is not None:
            master.num_batches_tracked.add_(1)
    new_mean, biased = to_device(statistics, mean.device)
    mean.data.lerp_(new_mean.to(mean.dtype), momentum)
    variance.data.lerp_((biased * (rows / (rows - 1))).to(mean.dtype), momentum)
