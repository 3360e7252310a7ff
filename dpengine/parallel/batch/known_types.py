"""Batch types from torch and from other libraries, none of which is imported for this."""

import copy
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, pad_packed_sequence

from dpengine.parallel.batch.registry import BatchType, register_batch_type
from dpengine.parallel.device.transfer import to_device


def _sequences(packed: PackedSequence) -> list[Tensor]:
    padded, lengths = pad_packed_sequence(packed, batch_first=True)
    return [row[:length] for row, length in zip(padded, lengths.tolist(), strict=True)]


def _move_packed(packed: PackedSequence, device: torch.device) -> PackedSequence:
    data, batch_sizes, *orders = packed  # the sizes must stay on the CPU
    moved = [None if order is None else to_device(order, device) for order in orders]
    return PackedSequence(to_device(data, device), batch_sizes, *moved)


def _select_packed(packed: PackedSequence, start: int, stop: int) -> PackedSequence:
    return pack_sequence(_sequences(packed)[start:stop], packed.sorted_indices is None)


def _join_packed(parts: Sequence[PackedSequence]) -> PackedSequence:
    return pack_sequence([each for part in parts for each in _sequences(part)], False)


def _move_graphs(graphs: Any, device: torch.device) -> Any:
    return copy.copy(graphs).apply(lambda x: to_device(x, device) if isinstance(x, Tensor) else x)


def _batch_of(graphs: Sequence[Any], like: Any) -> Any:
    # Loaders can be asked for a `<key>_batch` vector beside an attribute.
    followed = [key.removesuffix("_batch") for key in like.keys() if key.endswith("_batch")]  # noqa: SIM118
    return sys.modules["torch_geometric.data"].Batch.from_data_list(graphs, followed)


register_batch_type(
    PackedSequence,
    BatchType(
        move=_move_packed,
        size=lambda packed: int(packed.batch_sizes[0]),
        select=_select_packed,
        join=_join_packed,
    ),
)
register_batch_type(
    "torch_geometric.data.batch.Batch",
    BatchType(
        move=_move_graphs,
        size=lambda graphs: graphs.num_graphs,
        select=lambda graphs, start, stop: _batch_of(graphs[start:stop], graphs),
        join=lambda parts: _batch_of([g for part in parts for g in part.to_data_list()], parts[0]),
    ),
)
