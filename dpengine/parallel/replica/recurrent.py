"""Dropout between the layers of an RNN, drawn from torch's generator and not from cuDNN's.

cuDNN keeps a random state of its own, which can't be saved. torch builds it anew, slowly and with a
wait for the GPU, whenever the generator has been seeded, and the Engine seeds it for every batch.
Run one layer at a time, an RNN never needs that state.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from dpengine import _torch_compat as compat
from dpengine.parallel.forward_override import forwards_replaced

_KERNELS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


def layer_by_layer(rnns: Sequence[nn.RNNBase]) -> AbstractContextManager[None]:
    """Inside, those of the modules that would use cuDNN's dropout run one layer at a time."""
    return forwards_replaced(
        (rnn, partial(_forward, rnn, rnn.forward)) for rnn in rnns if _uses_cudnn_dropout(rnn)
    )


def _uses_cudnn_dropout(rnn: nn.RNNBase) -> bool:
    weight = next(rnn.parameters())
    has_dropout = rnn.training and rnn.dropout > 0 and rnn.num_layers > 1
    return has_dropout and bool(torch.backends.cudnn.is_acceptable(weight))


def _forward(rnn: nn.RNNBase, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _LayerByLayer(rnn):
        return forward(*args, **kwargs)


class _LayerByLayer(TorchFunctionMode):
    """Replaces the RNN's kernel in this thread, which leaves a subclass the rest of its forward."""

    def __init__(self, rnn: nn.RNNBase) -> None:
        self._rnn = rnn

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _KERNELS or kwargs:
            return func(*args, **kwargs or {})
        # A packed sequence has its batch sizes in front, and no `batch_first` at the end.
        is_packed = isinstance(args[3], list | tuple)
        x, batch_sizes, batch_first = args[0], args[1 : 1 + is_packed], args[8 + is_packed :]
        state, weights, has_bias, layers, dropout, train, both_ways = args[1 + is_packed :][:7]
        states = [each.chunk(layers) for each in (state if func is torch.lstm else [state])]
        count, final_states = len(weights) // layers, []
        for layer, own in enumerate(zip(*states, strict=True)):
            x = F.dropout(x, dropout, train) if layer else x
            block = self._in_one_block(weights[layer * count :][:count])
            settings = (has_bias, 1, 0.0, train, both_ways, *batch_first)
            x, *final = func(
                x, *batch_sizes, own if func is torch.lstm else own[0], block, *settings
            )
            final_states.append(final)
        return x, *map(torch.cat, zip(*final_states, strict=True))

    def _in_one_block(self, weights: Sequence[Tensor]) -> list[Tensor]:
        """Copies of one layer's weights, laid out as cuDNN wants those of a one-layer RNN."""
        copies, layer = [weight.clone() for weight in weights], copy.copy(self._rnn)
        vars(layer).update(num_layers=1, input_size=weights[0].shape[1])
        compat.set_rnn_weights(layer, copies)
        nn.RNNBase.flatten_parameters(layer)
        return copies
