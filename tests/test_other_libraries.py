"""Real models and batch types by others."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dpengine as dp
from tests.oracle import assert_close, assert_same_weights, engine_for, groups, plain_loop, twins

# torch_geometric still scripts some of its functions, and reads annotations in an old way.
pytestmark = pytest.mark.filterwarnings(
    "ignore:`torch.jit.script` is (deprecated|not supported)",
    "ignore:Failing to pass a value to the 'type_params'",
)


def language_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 23, "n_positions": 16, "n_embd": 8, "n_layer": 2, "n_head": 2}
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    return GPT2LMHeadModel(GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0))


def padded(texts):
    from transformers import BatchEncoding

    labels = nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=-100)
    mask = (labels >= 0).long()
    return BatchEncoding({"input_ids": labels * mask, "attention_mask": mask, "labels": labels})


def texts():
    return [torch.randint(23, (length,)) for length in (3, 9, 5, 2, 14, 4, 6, 7, 2, 11)]


def next_token_loss(model, batch):
    """As the model's own loss, which is rounded to float32."""
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("own_loss", [False, True])
def test_a_causal_language_model(split, own_loss):
    def step(model, batch):
        loss = model(**batch).loss if own_loss else next_token_loss(model, batch)
        return dp.Mean(loss, (batch["labels"][:, 1:] != -100).sum())

    (model, reference), data = twins(language_model), texts()
    batches = [padded(own) for own in groups(data, 4 if split else 2)]
    engine_for(model, step=step, split=split).fit(batches, val_loader=batches)
    plain_loop(reference, map(padded, groups(data, 4)), next_token_loss)
    assert model.lm_head.weight is model.transformer.wte.weight
    tolerance = 1e-6 if own_loss else 1e-9
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=tolerance)


def test_model_output_is_reported_and_gathered():
    model, batch = language_model().double(), padded(texts()[:4])
    expected = model(**batch, use_cache=False, output_hidden_states=True)
    output = dp.DataParallel(model, ["cpu"] * 2)(
        **batch, use_cache=False, output_hidden_states=True
    )
    assert type(output) is type(expected)
    assert_close(
        (output.logits, output["hidden_states"]), (expected.logits, expected.hidden_states)
    )
    scores = engine_for(model).evaluate([batch, batch])
    assert scores == {"loss": pytest.approx(expected.loss.item())}


def graph_network():
    from torch_geometric import nn as gnn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm = gnn.GCNConv(3, 8), gnn.BatchNorm(8)
            self.second, self.head = gnn.GATConv(8, 4, heads=2), nn.Linear(8, 3)

        def forward(self, graphs):
            x = self.norm(self.first(graphs.x, graphs.edge_index)).relu()
            return self.head(gnn.global_mean_pool(self.second(x, graphs.edge_index), graphs.batch))

    return Net()


@pytest.mark.parametrize("split", [False, True])
def test_a_graph_network(split):
    from torch_geometric.data import Batch, Data
    from torch_geometric.loader import DataLoader

    def step(model, graphs):
        return dp.counted(F.cross_entropy, model(graphs), graphs.y)

    data = [
        Data(torch.randn(n, 3).double(), torch.randint(n, (2, 2 * n)), y=torch.tensor([n % 3]))
        for n in (4, 9, 2, 6, 13, 5, 3)
    ]
    model, reference = twins(graph_network)
    engine = engine_for(model, step=step, split=split, sync_bn=True)
    engine.fit(DataLoader(data, batch_size=4 if split else 2), epochs=2)
    steps = [Batch.from_data_list(own) for own in groups(data, 4)]
    plain_loop(reference, steps * 2, lambda model, own: F.cross_entropy(model(own), own.y))
    assert_same_weights(model, reference)
    joined = dp.gather(dp.scatter(steps[0], ["cpu"] * 3), "cpu")
    assert_close(joined.to_dict(), steps[0].to_dict())
