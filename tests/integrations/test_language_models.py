"""Language models train by their own loss, and all that is measured agrees with it."""

import math
import pickle

import pytest
import torch
from sklearn.model_selection import GridSearchCV

import skestim
from skestim import Inputs, TorchClassifier, TorchTransformer
from tests.integrations.test_pretrained import QUICK, WHOLE, lora
from tests.integrations.tiny import COUNTS, bert, gpt, own_loss, t5, tokenizer, tokens, transformers
from tests.plain import plain_loop, resumed
from tests.support import assert_same_weights

BARE = tokenizer(marks=False, pads=False)
LAST_WORDS = [text.split()[-1] for text in COUNTS]


def with_labels(inputs, targets):
    return {
        **inputs,
        "labels": targets["input_ids"].masked_fill(targets["attention_mask"] == 0, -100),
    }


CAUSAL = with_labels(tokens(COUNTS, marks=False), tokens(COUNTS, marks=False))
ITEMS = [{"input_ids": ids, "labels": ids} for ids in BARE(COUNTS)["input_ids"]]
COLLATOR = transformers.DataCollatorForLanguageModeling(tokenizer(marks=False), mlm=False)
PADDED = {name: CAUSAL[name] for name in ("input_ids", "attention_mask")}


@pytest.mark.parametrize("estimator", [TorchClassifier, skestim.TorchRegressor])
@pytest.mark.parametrize(
    ("settings", "data"),
    [
        ({"encode": BARE}, (COUNTS,)),
        ({}, (ITEMS,)),
        ({"loss": "module"}, (Inputs(**PADDED), CAUSAL["labels"])),
        ({"loader_params": {"collate_fn": COLLATOR}}, ([BARE(text) for text in COUNTS],)),
    ],
)
@pytest.mark.parametrize("module", [gpt(), gpt])
def test_a_causal_model_trains_and_scores_as_in_a_plain_loop(estimator, module, settings, data):
    expected = plain_loop(gpt(), [(CAUSAL,)], own_loss)
    model = estimator(module, **WHOLE, **settings).fit(*data)
    assert_same_weights(model, expected, atol=1e-5)
    loss = own_loss(expected, CAUSAL).item()
    in_batches = estimator(expected, **WHOLE | {"batch_size": 5, "lr": 0}, **settings).fit(*data)
    results = in_batches.evaluate(*data)
    assert (results["loss"], results["perplexity"]) == pytest.approx((loss, math.exp(loss)), 1e-4)
    assert in_batches.history_[0]["loss"] == pytest.approx(loss, 1e-4)
    assert in_batches.score(*data) == pytest.approx(-loss, 1e-4)


def test_accumulated_batches_count_by_their_tokens():
    settings = WHOLE | {"batch_size": 16, "accumulate_steps": 3}
    model = TorchClassifier(gpt(), encode=BARE, **settings).fit(COUNTS)
    assert_same_weights(model, plain_loop(gpt(), [(CAUSAL,)], own_loss), atol=1e-5)


def test_it_writes_on_and_learns_answers_to_prompts():
    model = TorchClassifier(gpt(), encode=BARE, **QUICK).fit(COUNTS)
    written = model.predict(["one two", "three four five"])
    assert [text.split()[0] for text in written] == ["three", "six"]
    model.set_params(max_epochs=60).fit(COUNTS, LAST_WORDS)
    assert model.predict(COUNTS).tolist() == LAST_WORDS


def test_a_long_prompt_loses_its_start():
    prompts = ["the plot " * 10 + text for text in COUNTS]
    model = TorchClassifier(gpt(), encode=BARE, **QUICK | {"max_epochs": 60})
    model.module.generation_config.max_new_tokens = 2
    assert model.fit(prompts, LAST_WORDS).predict(prompts).tolist() == LAST_WORDS


def test_early_stopping_goes_by_the_models_loss():
    backwards = [" ".join(text.split()[::-1]) for text in COUNTS]
    model = TorchClassifier(gpt(), encode=BARE, patience=2, metrics="accuracy", **QUICK)
    losses = [row["val_loss"] for row in model.fit(COUNTS, X_val=backwards).history_]
    batch = with_labels(*[tokens(backwards, marks=False)] * 2)
    assert len(losses) < 15
    assert own_loss(model.module_, batch).item() == pytest.approx(min(losses), 1e-4)
    predicted, labels = model.module_(**batch).logits.argmax(-1)[:, :-1], batch["labels"][:, 1:]
    accuracy = (predicted == labels)[labels >= 0].float().mean().item()
    assert model.evaluate(backwards)["accuracy"] == pytest.approx(accuracy)


def test_a_sequence_model_trains_as_in_a_plain_loop_and_translates():
    inputs = tokens(COUNTS)
    del inputs["token_type_ids"]
    batch = with_labels(inputs, tokens(COUNTS[::-1]))
    expected = plain_loop(t5(), [(batch,)], own_loss)
    model = TorchClassifier(t5(), encode=tokenizer(), **WHOLE)
    model.fit(COUNTS, COUNTS[::-1], X_val=COUNTS, y_val=COUNTS[::-1])
    assert_same_weights(model, expected, atol=1e-5)
    assert model.history_[-1]["val_loss"] == pytest.approx(own_loss(expected, batch).item(), 1e-4)
    model = TorchClassifier(t5(), encode=tokenizer(), **QUICK | {"max_epochs": 60})
    written = model.fit(COUNTS, LAST_WORDS).predict(COUNTS)
    assert (written == LAST_WORDS).mean() > 0.7  # Chance is a sixth.
    ids = model.module_.generate(**inputs, max_new_tokens=8)
    assert written.tolist() == tokenizer().batch_decode(ids, skip_special_tokens=True)


def test_a_masked_model_trains_by_a_collators_labels_or_masks_texts_itself():
    inputs, module = tokens(COUNTS), bert("ForMaskedLM")
    labels = torch.full_like(inputs["input_ids"], -100)
    labels[:, 2], inputs["input_ids"][:, 2] = inputs["input_ids"][:, 2], 4
    expected = plain_loop(module, [({**inputs, "labels": labels},)], own_loss)
    model = TorchClassifier(module, **WHOLE).fit(Inputs(**inputs), labels)
    assert_same_weights(model, expected, atol=1e-5)

    model = TorchTransformer(module, encode=tokenizer(), **QUICK).fit(COUNTS)
    assert model.transform(COUNTS).shape == (48, 16)
    model = TorchClassifier(module, encode=tokenizer(), **QUICK | {"max_epochs": 150}).fit(COUNTS)
    assert model.predict(["one [MASK] three"]).tolist() == ["one two three"]
    assert model.score(COUNTS) == model.score(COUNTS)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_peft_trains_a_causal_model():
    module = lora(gpt(), "CAUSAL_LM")
    model = TorchClassifier(module, encode=BARE, **WHOLE).fit(COUNTS)
    assert_same_weights(model, plain_loop(module, [(CAUSAL,)], own_loss), atol=1e-5)
    assert len(model.predict(["one two"])) == 1


@pytest.mark.parametrize(
    ("module", "data"),
    [(gpt(), (COUNTS,)), (bert("ForMaskedLM"), (COUNTS,)), (t5(), (COUNTS, LAST_WORDS))],
)
def test_they_are_searched_resumed_and_stored(module, data, tmp_path):
    model = TorchClassifier(module, encode=tokenizer(), **QUICK | {"max_epochs": 4})
    search = GridSearchCV(model, {"lr": [0, 0.01]}, cv=2, error_score="raise").fit(*data)
    assert search.best_params_ == {"lr": 0.01}
    best = search.best_estimator_
    assert_same_weights(resumed(model, tmp_path, *data), best)
    best.save(tmp_path / "model", training_state=False)
    for copy in (
        skestim.load(tmp_path / "model", "transformers"),
        pickle.loads(pickle.dumps(best)),
    ):
        assert copy.score(*data) == best.score(*data)
        assert copy.predict(COUNTS[:3]).tolist() == best.predict(COUNTS[:3]).tolist()
    with pytest.raises(ValueError, match="save_pretrained"):
        best.to_onnx(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("module", "y", "message"),
    [
        (gpt(), [0, 1] * 24, "AutoModelForSequenceClassification"),
        (t5(), None, "texts to write"),
        (bert("ForMaskedLM"), LAST_WORDS, "left out"),
    ],
)
def test_labels_of_another_task_are_refused(module, y, message):
    with pytest.raises(ValueError, match=message):
        TorchClassifier(module, encode=tokenizer()).fit(COUNTS, y)
