"""Real pretrained models, which are downloaded once: MiniLM, distilgpt2 and t5-small."""

import math

import numpy as np
import pytest
import torch

import skestim
from skestim import TorchClassifier, TorchTransformer
from tests.integrations.test_language_models import with_labels
from tests.integrations.tiny import own_loss, transformers
from tests.plain import PLAIN, plain_loop, seeded

pytestmark = pytest.mark.slow

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GOOD = ["wonderful", "superb", "delightful", "great", "excellent", "brilliant"]
BAD = ["awful", "dreadful", "boring", "terrible", "horrible", "dull"]
FRAMES = ["{} film", "the plot is {}", "I found it {} from start to end", "a {} cast, I think"]
CAPITALS = {"France": "Paris", "Italy": "Rome", "Norway": "Oslo", "the Czech Republic": "Prague"}
FACTS = [f"The capital of {land} is {city}." for land, city in CAPITALS.items()]


def reviews(words):
    texts = [frame.format(word) for word in GOOD[words] + BAD[words] for frame in FRAMES]
    return texts, np.repeat(["liked", "disliked"], len(texts) // 2)


def load(kind, name, **settings):
    module = seeded(getattr(transformers, kind).from_pretrained, name, **settings)
    return module, transformers.AutoTokenizer.from_pretrained(name)


def test_minilm_is_fine_tuned_saved_and_served(tmp_path):
    module, tokenizer = load("AutoModelForSequenceClassification", MINILM)
    model = TorchClassifier(module, encode=tokenizer, random_state=0).fit(*reviews(slice(4)))
    texts, labels = reviews(slice(4, None))
    texts[0] *= 400  # Far over the limit of 512 tokens.
    assert model.score(texts, labels) > 0.9
    expected = model.predict_proba(texts)

    model.save(tmp_path / "model", training_state=False)
    assert (tmp_path / "model").stat().st_size < 1.03 * 4 * module.num_parameters()
    loaded = skestim.load(tmp_path / "model", trusted=["transformers"])
    np.testing.assert_allclose(loaded.predict_proba(texts), expected, atol=1e-6)

    model.module_.save_pretrained(tmp_path / "shipped")
    shipped = transformers.pipeline(
        "text-classification", str(tmp_path / "shipped"), tokenizer=tokenizer, device="cpu"
    )
    assert [row["label"] for row in shipped(texts[1:])] == model.predict(texts[1:]).tolist()

    loaded.to_onnx(tmp_path / "model.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "model.onnx")
    tokens = tokenizer(texts, padding=True, truncation=True, return_tensors="np")
    np.testing.assert_allclose(session.run(None, dict(tokens))[1], expected, atol=1e-4)


def test_minilms_embeddings_find_the_paraphrase():
    module, tokenizer = load("AutoModel", MINILM)
    texts = ["A man plays the guitar", "Interest rates fell again", "Someone is making music"]
    first, *others = TorchTransformer(module, encode=tokenizer).fit_transform(texts)
    assert first @ others[1] > 2 * abs(first @ others[0])


def test_distilgpt2_has_a_plain_loops_loss_and_writes_sense():
    steady = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    module, tokenizer = load("AutoModelForCausalLM", "distilbert/distilgpt2", **steady)
    module.generation_config.max_new_tokens = 2
    settings = PLAIN | {"optimizer": "adam", "lr": 5e-5, "max_epochs": 8}
    model = TorchClassifier(module, encode=tokenizer, **settings).fit(FACTS)

    tokenizer.pad_token = tokenizer.eos_token
    tokens = tokenizer(FACTS, padding=True, return_tensors="pt")
    batch, losses = with_labels(tokens, tokens), []
    optimizer = torch.optim.Adam(module.train().parameters(), 5e-5)
    for _ in range(8):
        optimizer.zero_grad()
        losses.append(own_loss(module, batch))
        losses[-1].backward()
        optimizer.step()
    assert [row["loss"] for row in model.history_] == pytest.approx(
        [loss.item() for loss in losses], rel=1e-3
    )
    perplexity = math.exp(own_loss(module, batch).item())
    assert model.evaluate(FACTS)["perplexity"] == pytest.approx(perplexity, rel=1e-3)
    written = model.predict([f"The capital of {land} is" for land in CAPITALS])
    assert written.tolist() == [f" {city}." for city in CAPITALS.values()]


def test_t5_is_validated_by_its_own_loss_and_still_translates():
    module, tokenizer = load("AutoModelForSeq2SeqLM", "google-t5/t5-small", dropout_rate=0)
    texts = [f"translate English to German: {x}" for x in ("Thank you.", "The house is small.")]
    answers = ["Danke.", "Das Haus ist klein."]
    model = TorchClassifier(module, encode=tokenizer, **PLAIN | {"max_epochs": 1})
    model.fit(texts, answers, X_val=texts, y_val=answers)
    inputs, targets = (tokenizer(x, padding=True, return_tensors="pt") for x in (texts, answers))
    batch = with_labels(inputs, targets)
    expected = own_loss(plain_loop(module, [(batch,)], own_loss, epochs=1), batch).item()
    assert model.history_[-1]["val_loss"] == pytest.approx(expected, rel=1e-3)
    assert model.predict(texts).tolist() == answers
