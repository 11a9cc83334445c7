"""Hugging Face's models that predict, with their tokenizers and processors."""

import copy
import gc
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from torch import nn
from torch.nn import functional as F

import skestim
from skestim import Inputs, TorchClassifier, TorchRegressor, TorchTransformer
from tests.integrations.tiny import (
    LIMIT,
    TEXTS,
    TextAndTable,
    Y,
    bert,
    gpt,
    llama,
    own_loss,
    tokenizer,
    tokenizers,
    tokens,
    transformers,
    vit,
)
from tests.plain import PLAIN, plain_loop, resumed, seeded
from tests.support import assert_same_weights

WHOLE = PLAIN | {"batch_size": 48}  # One batch, so that sorting by length changes nothing.
QUICK = {"lr": 0.01, "max_epochs": 15, "random_state": 0}
CODES = torch.tensor(Y == "up").long()
LENGTHS = np.array([len(text.split()) for text in TEXTS], float)


def classifier(module=None, **settings):
    return TorchClassifier(module or bert(), encode=tokenizer(), **settings)


def proba(module, inputs):
    return module.eval()(**inputs).logits.softmax(-1).detach().numpy()


@pytest.mark.parametrize(
    "X",
    [
        TEXTS,
        np.array(TEXTS),
        pd.Series(TEXTS, index=range(48, 0, -1)),
        pd.DataFrame({"review": TEXTS}),
    ],
)
def test_texts_train_as_in_a_plain_loop(X):
    expected = plain_loop(bert(), [({**tokens(TEXTS), "labels": CODES},)], own_loss)
    model = classifier(**WHOLE).fit(X, Y)
    assert_same_weights(model, expected, atol=1e-5)
    np.testing.assert_allclose(model.predict_proba(X), proba(expected, tokens(TEXTS)), atol=1e-5)


def test_they_train_as_under_the_trainer(tmp_path):
    pytest.importorskip("accelerate")
    settings = {"per_device_train_batch_size": 48, "learning_rate": 0.01, "use_cpu": True}
    arguments = transformers.TrainingArguments(tmp_path, lr_scheduler_type="constant", **settings)
    items = [
        {**tokenizer()(text), "label": y} for text, y in zip(TEXTS, CODES.tolist(), strict=True)
    ]
    with torch.random.fork_rng():
        trainer = transformers.Trainer(bert(), arguments, None, items, processing_class=tokenizer())
        trainer.train()
    model = classifier(**WHOLE | {"optimizer": "adamw", "lr": 0.01, "clip_norm": 1}).fit(TEXTS, Y)
    np.testing.assert_allclose(
        model.predict_proba(TEXTS), proba(trainer.model, tokens(TEXTS)), atol=1e-3
    )


@pytest.mark.parametrize("form", [list, np.array, pd.DataFrame])
def test_pairs_train_as_in_a_plain_loop(form):
    inputs = tokens(TEXTS, TEXTS[::-1])
    expected = plain_loop(bert(), [({**inputs, "labels": CODES},)], own_loss)
    X = form(list(zip(TEXTS, TEXTS[::-1], strict=True)))
    np.testing.assert_allclose(
        classifier(**WHOLE).fit(X, Y).predict_proba(X), proba(expected, inputs), atol=1e-5
    )


def test_a_dataset_of_theirs_is_taken_as_it_is():
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"idx": range(48), "text": TEXTS, "label": CODES.tolist()})
    model = classifier(**WHOLE).fit(rows)
    assert_same_weights(model, classifier(**WHOLE).fit(rows["text"], rows["label"]))
    assert model.score(rows) == np.mean(model.predict(rows) == CODES.numpy())


def test_long_empty_and_missing_texts_are_taken():
    model = classifier(**WHOLE).fit(TEXTS, Y)
    found = model.predict_proba(["good " * 100, "", None])
    expected = proba(model.module_, tokens(["good " * (LIMIT - 2), "", ""]))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_texts_are_batched_by_length():
    module, shapes = bert(), []
    module.register_forward_pre_hook(
        lambda _, __, inputs: shapes.append(inputs["attention_mask"].float().mean().item()),
        with_kwargs=True,
    )
    classifier(module, batch_size=8, max_epochs=1, early_stopping=False).fit(TEXTS * 10, [*Y] * 10)
    assert np.mean(shapes) > 0.9  # In any order, it is 0.7.


@pytest.fixture
def pretrained(tmp_path):
    bert().save_pretrained(tmp_path / "bert")
    return transformers.BertForSequenceClassification.from_pretrained(tmp_path / "bert")


class Shapes(skestim.hooks.Hook):
    def on_train_begin(self, run):
        self.shapes = []

    def on_batch_end(self, run):
        self.shapes.append(run.batch[0]["input_ids"].shape)


@pytest.mark.parametrize("batch_size", ["auto", 16])
def test_a_pretrained_models_batches_have_equal_tokens_unless_rows_are_asked_for(
    batch_size, pretrained
):
    texts = ["good " * (1 + row % 14) for row in range(448)]
    model = classifier(pretrained, hooks=Shapes(), batch_size=batch_size, max_epochs=1)
    rows, lengths = np.transpose(model.fit(texts, np.resize(Y, 448)).hooks_[0].shapes)
    assert (len(rows), rows.sum()) == (28, 448)
    if batch_size == 16:
        assert (rows == 16).all()
    else:
        assert (rows * lengths).max() < 16 * 13  # Rows have 9.5 tokens on average, and up to 16.


@pytest.mark.parametrize(
    ("settings", "holds_out"),
    [({}, False), ({"early_stopping": True}, True), ({"max_epochs": 6}, True)],
)
def test_a_short_fine_tuning_trains_on_all_rows(settings, holds_out, pretrained):
    model = classifier(pretrained, hooks=Shapes(), batch_size=500, **settings)
    shapes = model.fit(TEXTS * 25, np.tile(Y, 25)).hooks_[0].shapes
    assert ("val_loss" in model.history_[0]) == holds_out
    assert sum(rows for rows, _ in shapes) / len(model.history_) == (1080 if holds_out else 1200)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_model_that_was_stored_in_16_bits_is_trained_in_32(dtype, pretrained):
    narrow = copy.deepcopy(pretrained).to(dtype)
    expected = classifier(copy.deepcopy(narrow).float(), max_epochs=1, random_state=0).fit(TEXTS, Y)
    assert_same_weights(classifier(narrow, max_epochs=1, random_state=0).fit(TEXTS, Y), expected)
    assert classifier(narrow).initialize(TEXTS, y=Y).module_.dtype == dtype


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("make", [bert, llama])
def test_a_loaded_model_is_saved_for_serving(make, checkpoints, tmp_path):
    make().save_pretrained(tmp_path)
    module = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    if checkpoints:
        module.gradient_checkpointing_enable()
    model = classifier(module, **WHOLE).fit(TEXTS, Y)
    model.save(tmp_path / "model", training_state=False)
    loaded = skestim.load(tmp_path / "model", trusted=["transformers"])
    assert (loaded.predict_proba(TEXTS) == model.predict_proba(TEXTS)).all()
    layers = model.module_.modules()
    assert any(getattr(layer, "gradient_checkpointing", False) for layer in layers) == checkpoints


def test_a_regressor_with_no_bias_learns_large_targets_and_is_shipped_in_their_units():
    y = np.where(Y == "up", 900.0, 100.0)
    model = TorchRegressor(llama(num_labels=1), encode=tokenizer(marks=False), **QUICK)
    assert model.set_params(max_epochs=40).fit(TEXTS, y).score(TEXTS, y) > 0.8
    shipped = model.module_(**tokens(TEXTS, marks=False)).logits[:, 0].detach()
    np.testing.assert_allclose(shipped, model.predict(TEXTS), atol=0.1)


def test_a_tokenizer_of_bytes_is_told_where_words_begin():
    pieces = tokenizers.ByteLevelBPETokenizer()
    pieces.train_from_iterator([" in Oslo"] * 9, special_tokens=["<pad>"], show_progress=False)
    encoder = transformers.PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer)
    module, seen = bert("ForTokenClassification"), []
    module.resize_token_embeddings(len(encoder), mean_resizing=False)
    module.register_forward_pre_hook(lambda _, __, x: seen.append(x["input_ids"]), with_kwargs=True)
    rows, tags = [["in", "Oslo"], ["Oslo"]], [["O", "LOC"], ["LOC"]]
    TorchClassifier(module, encode=encoder, max_epochs=1).fit(rows, tags).predict(rows[:1])
    assert encoder.decode(seen[-1][0]) == " in Oslo"


def test_texts_need_a_tokenizer():
    for X in (TEXTS, pd.DataFrame({"review": TEXTS})):
        with pytest.raises(ValueError, match="tokenizer"):
            TorchClassifier(bert()).fit(X, Y)


def test_tokens_that_are_padded_to_other_lengths_are_predicted():
    model = TorchClassifier(bert(), **WHOLE).fit(Inputs(**tokens(TEXTS)), Y)
    inputs = tokens(["good", "very bad"])
    np.testing.assert_allclose(
        model.predict_proba(Inputs(**inputs)), proba(model.module_, inputs), atol=1e-5
    )


def test_a_decoder_with_no_padding_token_classifies():
    encode, module = tokenizer(marks=False, pads=False), gpt("ForSequenceClassification")
    model = TorchClassifier(module, encode=encode, **QUICK).fit(TEXTS, Y)
    alone = [proba(model.module_, tokens([text], marks=False))[0] for text in TEXTS]
    np.testing.assert_allclose(model.predict_proba(TEXTS), alone, atol=1e-5)
    assert model.score(TEXTS, Y) > 0.9
    assert (encode.pad_token, module.config.pad_token_id) == (None, None)


@pytest.mark.parametrize(
    "names", [{}, {"id2label": {0: "up", 1: "down"}}, {"id2label": {0: "UP", 1: "flat", 2: "DOWN"}}]
)
def test_the_shipped_model_names_its_classes_rightly(names, tmp_path):
    model = classifier(bert(**names), **QUICK).fit(TEXTS, Y)
    model.module_.save_pretrained(tmp_path)
    model.encoder_.save_pretrained(tmp_path)
    served = transformers.pipeline("text-classification", str(tmp_path), device="cpu")(TEXTS)
    assert [row["label"] for row in served] == model.predict(TEXTS).tolist() == Y.tolist()
    if names:
        assert model.module_.config.label2id["up"] == 0


@pytest.mark.parametrize("task", [bert, gpt])
@pytest.mark.parametrize("unit", [1e-3, 1, 1e5])
def test_the_shipped_regressor_predicts_in_the_units_of_y(task, unit, tmp_path):
    y, marks = unit * (3 + 2 * CODES.numpy()), task is bert
    module = task("ForSequenceClassification", num_labels=1)
    model = TorchRegressor(module, encode=tokenizer(marks=marks), **QUICK | {"max_epochs": 30})
    model.fit(TEXTS, y)
    loaded = pickle.loads(pickle.dumps(model)).set_params(lr=1e-4).partial_fit(TEXTS, y)
    for fitted in (model, loaded):
        shipped = [fitted.module_(**tokens([text], marks=marks)).logits.item() for text in TEXTS]
        np.testing.assert_allclose(shipped, fitted.predict(TEXTS), rtol=1e-4)
        assert fitted.score(TEXTS, y) > 0.9
    assert_same_weights(resumed(model, tmp_path, TEXTS, y), model)


def test_several_labels_are_shipped_by_name():
    y = pd.DataFrame({"is_up": CODES, "is_long": LENGTHS > 3}).astype(int)
    model = classifier(**WHOLE).fit(TEXTS, y)
    batch = {**tokens(TEXTS), "labels": torch.tensor(y.to_numpy()).float()}
    assert_same_weights(model, plain_loop(bert(), [(batch,)], own_loss), atol=1e-5)
    assert model.module_.config.id2label == {0: "is_up", 1: "is_long"}


@pytest.mark.parametrize("loss", [None, "module"])
def test_words_are_tagged(loss):
    words = [text.replace("film", "films").split() for text in TEXTS]
    tags = [["place" if word == "Oslo" else "other" for word in row] for row in words]
    encoded = tokenizer()(words, is_split_into_words=True, padding=True, return_tensors="pt")
    labels = torch.full_like(encoded["input_ids"], -100)
    for row, place in np.ndindex(labels.shape):
        word = encoded.word_ids(row)[place]
        if word is not None and word != encoded.word_ids(row)[place - 1]:
            labels[row, place] = tags[row][word] == "place"
    module = bert("ForTokenClassification")
    expected = plain_loop(module, [({**encoded, "labels": labels},)], own_loss)
    model = classifier(module, loss=loss, **WHOLE).fit(words, tags)
    assert_same_weights(model, expected, atol=1e-5)
    model.set_params(**QUICK, optimizer="adamw").fit(words, tags, X_val=words, y_val=tags)
    assert [row.tolist() for row in model.predict(words)] == tags


def test_answers_are_found_by_the_models_own_loss():
    inputs, module = tokens(TEXTS), bert("ForQuestionAnswering")
    starts = torch.tensor(
        [1 + text.split().index(["good", "bad"][i % 2]) for i, text in enumerate(TEXTS)]
    )
    y = {"start_positions": starts, "end_positions": starts}
    expected = plain_loop(module, [({**inputs, **y},)], own_loss)
    model = classifier(module, **WHOLE).fit(TEXTS, y)
    assert_same_weights(model, expected, atol=1e-5)


def test_images_come_as_pictures_arrays_or_paths(tmp_path):
    pictures = pytest.importorskip("PIL.Image")
    rng = np.random.default_rng(0)
    arrays = [
        rng.integers(128, size=(9 + i % 4, 12, 3), dtype="u1") + 127 * (i % 2) for i in range(48)
    ]
    paths = [tmp_path / f"{row}.png" for row in range(48)]
    for array, path in zip(arrays, paths, strict=True):
        pictures.fromarray(array).save(path)
    processor = transformers.ViTImageProcessorPil(size={"height": 8, "width": 8})
    inputs = processor(arrays, return_tensors="pt")
    expected = plain_loop(vit(), [({**inputs, "labels": CODES},)], own_loss)
    floats, opened = [array / 255 for array in arrays], list(map(pictures.fromarray, arrays))
    for X in (arrays, floats, opened, pd.Series(map(str, paths)), paths):
        model = TorchClassifier(vit(), encode=processor, **WHOLE).fit(X, Y)
        np.testing.assert_allclose(model.predict_proba(X), proba(expected, inputs), atol=1e-5)
    model.save(tmp_path / "model", training_state=False)
    loaded = skestim.load(tmp_path / "model", trusted=["transformers"])
    assert (loaded.predict_proba(paths) == model.predict_proba(paths)).all()
    model.to_onnx(tmp_path / "model.onnx")


def lora(module, task):
    peft = pytest.importorskip("peft")
    return seeded(peft.get_peft_model, module, peft.LoraConfig(task_type=task, r=2))


def test_peft_trains_its_adapter_alone(tmp_path):
    module = lora(bert(), "SEQ_CLS")
    expected = plain_loop(module, [({**tokens(TEXTS), "labels": CODES},)], own_loss)
    model = classifier(module, **WHOLE).fit(TEXTS, Y)
    assert_same_weights(model, expected, atol=1e-5)
    model.save(tmp_path / "model", training_state=False)
    loaded = skestim.load(tmp_path / "model", trusted=["transformers", "peft"])
    assert (loaded.predict_proba(TEXTS) == model.predict_proba(TEXTS)).all()


def test_a_module_gets_a_text_and_a_table(tmp_path):
    cities = np.array(["Oslo", "Rome", "Lima"] * 16)
    X = pd.DataFrame({"text": TEXTS, "city": cities, "age": np.where(LENGTHS > 5, np.nan, LENGTHS)})
    y = (Y == "up") & (cities != "Rome")
    model = TorchClassifier(TextAndTable, encode={"text": tokenizer(), "table": True}, **QUICK)
    search = GridSearchCV(model, {"max_epochs": [1, 40]}, cv=2, error_score="raise").fit(X, y)
    best = pickle.loads(pickle.dumps(search.best_estimator_))
    assert best.score(X[["age", "city", "text"]], y) == 1
    best.to_onnx(tmp_path / "model.onnx")


class Wrapped(nn.Module):
    def __init__(self, folder):
        super().__init__()
        self.backbone, self.last = transformers.AutoModel.from_pretrained(folder), nn.Linear(16, 2)

    def forward(self, input_ids, attention_mask):
        return self.last(self.backbone(input_ids, attention_mask).last_hidden_state[:, 0])


@pytest.mark.parametrize(("freeze", "is_low"), [(None, True), ("backbone", False)])
def test_a_backbone_within_a_module_is_fine_tuned(freeze, is_low, tmp_path):
    bert("Model").save_pretrained(tmp_path)
    model = classifier(
        Wrapped, module_params={"folder": tmp_path}, freeze=freeze, schedule="constant"
    )
    assert (model.fit([*TEXTS, "good " * 99], [*Y, "up"]).history_[0]["lr"] == 5e-5) == is_low
    assert len(model.history_) == 20


def test_a_plain_encoder_is_a_transformer():
    inputs, module = tokens(TEXTS), bert("Model")
    mask = inputs["attention_mask"][..., None]
    expected = (module(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)
    encoder = TorchTransformer(module, encode=tokenizer())
    np.testing.assert_allclose(encoder.fit_transform(TEXTS), expected.detach(), atol=1e-5)
    columns = ColumnTransformer([("text", encoder, "review")], remainder="passthrough")
    X = pd.DataFrame({"review": TEXTS, "length": LENGTHS})
    assert make_pipeline(columns, LogisticRegression(C=100)).fit(X, Y).score(X, Y) > 0.8


def test_a_plain_encoder_is_trained_by_a_loss():
    def pull(output, labels):
        similarity = F.normalize(output) @ F.normalize(output).T
        return F.mse_loss(similarity, (labels[:, None] == labels).float())

    model = TorchTransformer(bert("Model"), encode=tokenizer(), loss=pull, **QUICK).fit(TEXTS, Y)
    assert pull(torch.tensor(model.transform(TEXTS)), CODES) < 0.05


def make_bert(n_outputs):
    return bert(num_labels=n_outputs)


@pytest.mark.parametrize("search", [GridSearchCV, skestim.BatchedGridSearchCV])
@pytest.mark.parametrize("module", [bert(), make_bert])
def test_texts_are_searched_in_a_pipeline(search, module):
    pipeline = make_pipeline(
        FunctionTransformer(lambda X: X["review"]), classifier(module, **QUICK)
    )
    grid, X = {"torchclassifier__lr": [0, 0.01]}, pd.DataFrame({"review": TEXTS})
    found = search(pipeline, grid, cv=2, error_score="raise").fit(X, Y)
    assert found.best_params_ == {"torchclassifier__lr": 0.01}
    assert found.score(X, Y) == 1


@pytest.mark.parametrize("search", [GridSearchCV, skestim.BatchedGridSearchCV])
def test_a_search_holds_no_copy_for_each_candidate(search):
    def count(*_):
        gc.collect()
        return sum(type(x) is transformers.BertModel for x in gc.get_objects())

    model = classifier(max_epochs=40, batch_size=48)
    before, grid = count(), {"lr": np.geomspace(1e-4, 0.1, 6)}
    found = search(model, grid, cv=[(range(24), range(24, 48))], scoring=count, refit=False)
    assert found.fit(TEXTS, Y).best_score_ - before <= 4


def test_a_fit_is_resumed_and_goes_on_after_loading(tmp_path):
    model = classifier(**QUICK | {"max_epochs": 4}).fit(TEXTS, Y)
    assert_same_weights(resumed(model, tmp_path, TEXTS, Y), model)
    model.save(tmp_path / "model")
    copies = [skestim.load(tmp_path / "model", "transformers"), pickle.loads(pickle.dumps(model))]
    copies.append(clone(model).fit(TEXTS, Y))
    model.partial_fit(TEXTS, Y)
    for twin in copies:
        assert_same_weights(twin.partial_fit(TEXTS, Y), model)


@pytest.mark.parametrize("module", [bert(), make_bert])
def test_two_processes_share_texts(module):
    model = classifier(module, **WHOLE)
    assert_same_weights(
        clone(model).set_params(device=["cpu", "cpu"]).fit(TEXTS, Y), model.fit(TEXTS, Y), atol=1e-5
    )


@pytest.mark.parametrize("kind", ["texts", "tokens", "collated", "embeddings"])
def test_an_encoder_is_exported_for_any_length_and_batch(kind, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model, X = classifier(**WHOLE), TEXTS
    if kind == "tokens":
        model, X = TorchClassifier(bert(), **WHOLE), Inputs(**tokens(TEXTS))
    elif kind == "collated":
        model = TorchClassifier(bert(), loader_params={"collate_fn": tokens}, **WHOLE)
    elif kind == "embeddings":
        model = TorchTransformer(bert("Model"), encode=tokenizer())
    model.fit(X, Y).to_onnx(tmp_path / "model.onnx", X if kind == "collated" else None)
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    for texts in (["good"], ["bad " * 14, "", "a very good film"], TEXTS):
        served = session.run(None, {name: x.numpy() for name, x in tokens(texts).items()})[-1]
        expected = (
            model.transform(texts) if kind == "embeddings" else proba(model.module_, tokens(texts))
        )
        np.testing.assert_allclose(served, expected, atol=1e-4)
