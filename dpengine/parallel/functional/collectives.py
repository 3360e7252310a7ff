"""`all_gather` and `all_sum`: the whole batch's values, from inside one replica's forward."""

from functools import partial

import torch
from torch import Tensor

from dpengine.errors import UsageError
from dpengine.parallel.collectives.call_sites import call_site
from dpengine.parallel.collectives.recomputation import is_recomputing, only_once
from dpengine.parallel.collectives.tensors import Operation
from dpengine.parallel.threads.rendezvous import current_member


def all_gather(tensor: Tensor) -> Tensor:
    """In a forward or a step: every replica's rows, in sample order. Differentiable.

    The replicas may have different numbers of rows, or none. 0-d tensors are stacked into a
    vector. Outside a parallel call it returns `tensor`, so the same model runs on one device.

        keys = dp.all_gather(keys)  # every replica now adds the same keys to its queue

    Every replica must make the same calls of `all_gather` and `all_sum`, in the same order. One
    that is idle, or has returned, is left out. Under accumulation, a call sees only one round.
    """
    return _collect("dp.all_gather", tensor)


def all_sum(tensor: Tensor) -> Tensor:
    """In a forward or a step: the sum of every replica's tensor. Differentiable.

    The shapes must be equal. The dtype is kept, so for booleans it is a logical or. Outside a
    parallel call it returns `tensor`, and the other rules of `all_gather` hold too.

        mean = dp.all_sum(x.sum(0)) / dp.all_sum(torch.full((), len(x), device=x.device))

    Pass only sums over the replica's own samples. A value that is already the same on every
    replica would be multiplied by their number.
    """
    return _collect("dp.all_sum", tensor)


def _collect(operation: Operation, tensor: Tensor) -> Tensor:
    # A compiled graph can't wait for other threads, so it ends here.
    call = torch.compiler.disable(_call) if torch.compiler.is_compiling() else _call
    result: Tensor = call(operation, tensor)
    return result


def _call(operation: Operation, tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise UsageError(
            f"{operation} takes one tensor, not {type(tensor).__name__}. Call it for each "
            "tensor, and wrap a number in torch.tensor()."
        )
    here = current_member()
    if not (is_recomputing() or (here and here.rendezvous.collectives)):
        return tensor
    if tensor.layout != torch.strided or tensor.is_nested:
        raise UsageError(f"{operation} takes a dense tensor. Pass its values, or call to_dense().")
    if operation == "dp.all_gather" and not tensor.ndim:
        tensor = tensor[None]
    return only_once(partial(_join_others, operation, tensor))


def _join_others(operation: Operation, tensor: Tensor) -> Tensor:
    here = current_member()
    assert here is not None
    result: Tensor = here.rendezvous.collectives.collect(here, operation, tensor, call_site())
    return result
