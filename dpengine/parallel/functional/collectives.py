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
    """Give each replica the rows of all replicas. The result is differentiable.

    Call it in a model's forward or in a step function. Every replica must make the same calls of
    `all_gather` and `all_sum`, in the same order. A replica that is idle, or has already returned,
    is left out. Under gradient accumulation, a call sees only one round.

    Args:
        tensor: This replica's rows. The replicas may have different numbers of rows, or none. A
            0-d tensor counts as one row.

    Returns:
        All rows, concatenated in sample order. Outside a parallel call, the result is `tensor`
            itself, so the same model also runs on one device.

    Raises:
        UsageError: If `tensor` is not a dense tensor, or if the replicas' calls do not match.

    Example:
        ```python
        import torch

        import dpengine as dp

        shards = [torch.tensor([1.0, 2.0]), torch.tensor([3.0])]
        first, second = dp.parallel_apply(dp.all_gather, shards)
        assert first.tolist() == second.tolist() == [1, 2, 3]
        ```
    """
    return _collect("dp.all_gather", tensor)


def all_sum(tensor: Tensor) -> Tensor:
    """Give each replica the sum of all replicas' tensors. The result is differentiable.

    Call it in a model's forward or in a step function, under the same rules as `all_gather`. Pass
    only sums over the replica's own samples. A value that is already the same on every replica
    would be multiplied by the number of replicas.

    Args:
        tensor: This replica's part of the sum. It must have the same shape on every replica.

    Returns:
        The sum, in the dtype of `tensor`. For booleans, it is the logical or. Outside a parallel
            call, the result is `tensor` itself.

    Raises:
        UsageError: If `tensor` is not a dense tensor, or if the replicas' calls do not match.

    Example:
        ```python
        import torch

        import dpengine as dp

        def mean_of_all(x):
            return dp.all_sum(x.sum(0)) / dp.all_sum(torch.full((), len(x), device=x.device))

        first, second = dp.parallel_apply(mean_of_all, [torch.tensor([1.0, 2.0]), torch.zeros(1)])
        assert first == second == 1
        ```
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
