"""Models of transformers, peft and PyTorch Geometric, with no wrapper."""

import pickle

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, KFold
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from skestim import Estimator, Inputs, TorchClassifier, heads
from tests.inputs.two_processes import in_two_processes
from tests.plain import PLAIN, plain_loop, resumed, seeded
from tests.support import assert_same_weights

WORDS = ["[PAD]", "[UNK]", "good", "bad", "film", "very"]
RNG = np.random.default_rng(0)
TEXTS = [" ".join(RNG.choice(WORDS[2:], RNG.integers(1, 12))) for _ in range(48)]
LABELS = [int("good" in text) for text in TEXTS]


@pytest.fixture(scope="module")
def tokenizer():
    transformers, tokenizers = map(pytest.importorskip, ["transformers", "tokenizers"])
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")


@pytest.fixture(params=["whole", "LoRA"])
def encoder(request):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=6,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
    )
    bert = seeded(transformers.BertForSequenceClassification, config)
    if request.param == "whole":
        return bert
    peft = pytest.importorskip("peft")
    return seeded(peft.get_peft_model, bert, peft.LoraConfig(task_type="SEQ_CLS", r=2))


@pytest.mark.parametrize("loss", [None, "module"])
def test_an_encoder_trains_as_in_a_plain_loop(encoder, tokenizer, loss, tmp_path):
    from transformers import DataCollatorWithPadding

    items = [{**tokenizer(text), "label": y} for text, y in zip(TEXTS, LABELS, strict=True)]
    pad = DataCollatorWithPadding(tokenizer)
    batches = [(batch,) for batch in DataLoader(items, 16, collate_fn=pad)]
    expected = plain_loop(encoder, batches, lambda bert, batch: bert(**batch).loss)
    model = TorchClassifier(encoder, loss=loss, loader_params={"collate_fn": pad}, **PLAIN)
    assert_same_weights(model.fit(items), expected, atol=1e-5)
    assert_same_weights(resumed(model, tmp_path, items), model)

    encoded = tokenizer(TEXTS, padding=True, return_tensors="pt")
    probabilities = expected(**encoded).logits.softmax(dim=1).detach()
    loaded = pickle.loads(pickle.dumps(model))
    np.testing.assert_allclose(loaded.predict_proba(items), probabilities, atol=1e-5)
    model.set_params(loader_params=None).fit(encoded, LABELS)
    shorter = tokenizer(TEXTS[:1], return_tensors="pt")
    np.testing.assert_allclose(model.predict_proba(shorter), probabilities[:1], atol=1e-5)


def test_an_encoder_is_searched_on_texts_and_on_tokens(encoder, tokenizer):
    def tokenize(texts):
        return tokenizer(list(texts), padding=True, return_tensors="pt")

    def scores(model, X):
        search = GridSearchCV(model, {"lr": [0.01, 0.3]}, cv=KFold(2), scoring="neg_log_loss")
        return search.fit(X, LABELS).cv_results_["mean_test_score"]

    model = TorchClassifier(encoder, **PLAIN)
    on_texts = scores(clone(model).set_params(loader__collate_fn=tokenize), TEXTS)
    np.testing.assert_allclose(on_texts, scores(model, Inputs(**tokenize(TEXTS))), atol=1e-4)


@pytest.mark.parametrize("encoder", ["whole"], indirect=True)
@pytest.mark.parametrize(("freeze", "is_low"), [(None, True), ("bert", False)])
def test_a_pretrained_encoder_gets_a_low_rate(encoder, tokenizer, freeze, is_low, tmp_path):
    encoder.save_pretrained(tmp_path)
    pretrained = type(encoder).from_pretrained(tmp_path)
    model = TorchClassifier(pretrained, freeze=freeze).partial_fit(tokenizer(TEXTS), LABELS)
    assert (model.history_[0]["lr"] == 5e-5) == is_low


def some_graphs():
    data = pytest.importorskip("torch_geometric.data")
    generator = torch.Generator().manual_seed(0)
    return [
        data.Data(
            x=torch.randn(n_nodes, 3, generator=generator),
            edge_index=torch.randint(n_nodes, (2, 8), generator=generator),
            y=torch.tensor([n_nodes % 2]),
        )
        for n_nodes in np.random.default_rng(0).integers(3, 9, 40).tolist()
    ]


@pytest.fixture(scope="module")
def graphs():
    return some_graphs()


class GraphNet(nn.Module):
    def __init__(self, n_features, n_outputs):
        from torch_geometric.nn import GCNConv, SumAggregation

        super().__init__()
        self.convolution, self.pool = GCNConv(n_features, n_outputs), SumAggregation()

    def forward(self, graphs):
        return self.pool(self.convolution(graphs.x, graphs.edge_index), graphs.batch)


def test_graphs_train_as_in_a_plain_loop(graphs, tmp_path):
    from torch_geometric.loader import DataLoader

    net, loader = seeded(GraphNet, 3, 2), DataLoader(graphs, 16)
    batches = [(batch,) for batch in loader]
    expected = plain_loop(net, batches, lambda net, batch: F.cross_entropy(net(batch), batch.y))
    model = TorchClassifier(net, **PLAIN).fit(graphs)
    assert_same_weights(model, expected, atol=1e-6)
    assert model.step_report_ == "eager: its batches hold a DataBatch"
    logits = torch.cat([expected(batch) for batch in loader])
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(model)).predict(graphs), logits.argmax(1)
    )
    assert_same_weights(resumed(model, tmp_path, graphs), model)
    core = Estimator(net, heads.Classification(2), optimizer="sgd", lr=0.05).train(loader, epochs=3)
    assert_same_weights(core, expected, atol=1e-6)


def share_graphs():
    graphs, model = some_graphs(), TorchClassifier(GraphNet, **PLAIN)
    alone = clone(model).fit(graphs)
    assert_same_weights(model.set_params(distributed=True).fit(graphs), alone, atol=1e-6)


def test_two_processes_share_graphs(graphs, tmp_path):
    in_two_processes(share_graphs, tmp_path)


def test_graphs_are_searched_and_validated(graphs):
    model = TorchClassifier(GraphNet, early_stopping=True, max_epochs=2, random_state=0)
    search = GridSearchCV(model, {"lr": [0.01, 0.1]}, cv=2, error_score="raise").fit(graphs)
    assert search.best_estimator_.n_features_in_ == 3
    assert "val_accuracy" in search.best_estimator_.history_[0]


def test_a_module_may_name_the_attributes_of_a_graph(graphs):
    class ByName(GraphNet):
        def forward(self, x, edge_index, batch):
            return self.pool(self.convolution(x, edge_index), batch)

    models = (TorchClassifier(seeded(kind, 3, 2), **PLAIN) for kind in (ByName, GraphNet))
    assert_same_weights(*(model.fit(graphs) for model in models))
