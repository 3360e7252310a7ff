"""Weights and gradients between processes, in buckets."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch.distributed.algorithms.model_averaging.utils import average_parameters

from dpengine import _torch_compat as compat
from dpengine.distributed.messages import Messenger
from dpengine.errors import UsageError
from dpengine.parallel.device.current import current_device
from dpengine.parallel.device.transfer import copy_all

BUCKET_BYTES = 8 * 2**20
_IN_FLIGHT = 4  # buckets; each is a copy

_NONE, _SPARSE, _DENSE = range(3)


class Collectives:
    """CUDA tensors go by NCCL where every process has a GPU of its own, and the rest by gloo."""

    def __init__(self, messenger: Messenger, has_nccl: bool) -> None:
        self._messenger = messenger
        self._nccl = messenger.nccl_group if has_nccl else None

    def broadcast(self, tensors: Sequence[Tensor], source: int) -> None:
        """Leaves out any whose shape differs between processes, such as a cache."""
        shapes = self._messenger.exchange("copying weights", [tuple(x.shape) for x in tensors])
        columns = zip(tensors, *shapes, strict=False)
        alike = [x for x, *each in columns if len(set(each)) == 1 and x.layout == torch.strided]
        self._run(partial(_broadcast, source), alike)

    def sum_flat(self, flat: Tensor) -> None:
        self._run(dist.all_reduce, [flat])

    def sum_gradients(self, weights: Sequence[Tensor]) -> None:
        """A weight that no process has used keeps None."""
        own = bytes(_kind(weight.grad) for weight in weights)
        everyone = self._messenger.exchange("summing gradients", own)
        if len(set(map(len, everyone))) > 1:
            raise UsageError(
                "The processes' models have come to differ. Make each change in every process."
            )
        kinds = list(map(max, *everyone))
        grads = []
        for weight, own_kind, kind in zip(weights, own, kinds, strict=True):
            if kind == _DENSE:
                if own_kind != _DENSE:
                    grad = weight.grad
                    weight.grad = torch.zeros_like(weight) if grad is None else grad.to_dense()
                grads.append(weight.grad)
        self._run(partial(dist.all_reduce, async_op=True), grads)
        if _SPARSE in kinds:
            self._sum_sparse([x for x, kind in zip(weights, kinds, strict=True) if kind == _SPARSE])

    def average(self, tensors: Sequence[Tensor]) -> None:
        def by_torch(flat: Tensor, group: Any) -> None:
            alias: Any = flat.detach()  # it is given new storage
            with current_device(tensors[0].device):  # it waits for that one
                average_parameters(iter([alias]), group)
            flat.copy_(alias)

        self._messenger.exchange("averaging weights", None)
        self._run(by_torch, tensors)

    def _sum_sparse(self, weights: Sequence[Tensor]) -> None:
        everyone = self._messenger.exchange("summing sparse gradients", [x.grad for x in weights])
        for weight, *grads in zip(weights, *everyone, strict=True):
            weight.grad = reduce(torch.add, [x.to(weight.device) for x in grads if x is not None])

    def _run(self, collective: Callable[..., Any], tensors: Sequence[Any]) -> None:
        """Overwrite the tensors with what `collective(flat, group=...)` makes of them."""
        pending: deque[tuple[Any, Tensor, list[Tensor]]] = deque()
        with self._messenger.explaining_loss():
            for bucket in _buckets(tensors):
                flat = compat.flatten_dense_tensors(bucket)
                by_nccl = self._nccl is not None and flat.is_cuda
                flat = flat if by_nccl else flat.cpu()
                work = collective(flat, group=self._nccl if by_nccl else self._messenger.group)
                pending.append((work, flat, bucket))
                if len(pending) > _IN_FLIGHT:
                    _finish(*pending.popleft())
            while pending:
                _finish(*pending.popleft())


def _kind(grad: Tensor | None) -> int:
    return _NONE if grad is None else _SPARSE if grad.is_sparse else _DENSE


def _broadcast(source: int, flat: Tensor, group: Any) -> Any:
    return dist.broadcast(flat.view(torch.uint8), source, group, async_op=True)  # of any dtype


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """A large tensor has one to itself, which saves copying it."""
    filling: dict[object, list[Tensor]] = defaultdict(list)
    sizes: dict[object, int] = defaultdict(int)
    for tensor in tensors:
        if (size := tensor.nbytes) >= BUCKET_BYTES:
            yield [tensor]
        elif size:
            filling[kind := (tensor.device, tensor.dtype)].append(tensor)
            sizes[kind] += size
            if sizes[kind] >= BUCKET_BYTES:
                del sizes[kind]
                yield filling.pop(kind)
    yield from filling.values()


def _finish(work: Any, flat: Tensor, bucket: list[Tensor]) -> None:
    if work is not None:
        work.wait()
    if flat.device != bucket[0].device or flat.data_ptr() != bucket[0].data_ptr():
        copy_all(bucket, compat.unflatten_dense_tensors(flat.to(bucket[0].device), bucket))
