"""An RNN that runs one layer at a time, as it does under cuDNN, is still the same RNN."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from dpengine.parallel.replica import recurrent
from tests.oracle import assert_close

KINDS = [(nn.LSTM, {}), (nn.LSTM, {"proj_size": 2}), (nn.GRU, {"bias": False}), (nn.RNN, {})]


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(("kind", "options"), KINDS)
@pytest.mark.parametrize("both_ways", [False, True])
@pytest.mark.parametrize("layout", ["time first", "batch first", "packed"])
def test_against_torchs_own_kernel(monkeypatch, kind, options, both_ways, layout):
    options = options | {"bidirectional": both_ways, "batch_first": layout == "batch first"}
    rnn = kind(5, 4, num_layers=3, dropout=0.4, **options).double()
    x = torch.randn(6, 3, 5).double()
    x = pack_sequence([x[:, 0], x[:4, 1], x[:1, 2]]) if layout == "packed" else x
    # Masks are drawn in memory order, which differs. So the masks are left out.
    dropped = []
    monkeypatch.setattr(recurrent.F, "dropout", lambda x, p, train: dropped.append(p) or x)

    def results():
        output, state = rnn(x)
        outputs = [output.data if layout == "packed" else output, *state]
        loss = sum(each.sin().sum() for each in outputs)
        return outputs, torch.autograd.grad(loss, list(rnn.parameters()))

    with monkeypatch.context() as patch:
        patch.setattr(torch.backends.cudnn, "is_acceptable", lambda _: True)
        with recurrent.layer_by_layer([rnn]):
            found = results()
    rnn.eval()
    assert_close(found, results())
    assert dropped == [0.4, 0.4]
