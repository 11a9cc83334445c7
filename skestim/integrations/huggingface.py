"""Hugging Face's transformers, peft and datasets.

transformers is imported only for its own objects, since any dataset is asked for its classes here.
"""

import json
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from skestim.arguments import parameters_of
from skestim.integrations import LABEL_NAMES, Integration
from skestim.integrations.protocols import (
    IGNORED_LABEL,
    WORD_STARTS,
    ImageProcessor,
    LastLayer,
    Task,
    Tokenizer,
    Tokens,
    Traits,
)

# The models whose loss is the cross-entropy or the squared error of their logits.
_PREDICTING = ("Classification", "ClassificationWithTeacher", "ForMultipleChoice")
_PROBLEMS = {
    "classes": "single_label_classification",
    "labels": "multi_label_classification",
    "numbers": "regression",
}
_NO_LIMIT = 10**9  # A tokenizer that has no limit gives a far greater one.
_NEW_TOKENS = 64
# A call sets the truncation in the tokenizer itself, which fails while another thread encodes.
_TOKENIZING = threading.Lock()


class _HuggingFace(Integration):
    def traits(self, module: nn.Module) -> Traits | None:
        if (model := _model_in(module)) is None:
            return None
        task, config = _task_of(model), model.config.get_text_config()
        names = _output_names(model) if task is Task.PREDICT else ()
        limit = _max_tokens(model)
        if limit is not None and model is not module:  # peft may put a learnt prompt in front.
            limit -= getattr(module.active_peft_config, "num_virtual_tokens", None) or 0
        return Traits(
            task,
            task,
            names,
            is_pretrained=bool(model.name_or_path),
            labels_tokens=_library_class(model).endswith("ForTokenClassification"),
            max_tokens=limit,
            pad_id=getattr(config, "pad_token_id", None),
        )

    def prepare(self, module: nn.Module, names: Sequence[str] | None, kind: str) -> None:
        model = _model_in(module)
        if model is None or _task_of(model) is not Task.PREDICT:
            return
        if names is not None and len(names) == model.config.num_labels:
            model.config.id2label = dict(enumerate(names))
            model.config.label2id = {name: number for number, name in enumerate(names)}
        if kind != "classes" or model.config.num_labels > 1:
            model.config.problem_type = _PROBLEMS.get(kind, model.config.problem_type)
        # A decoder finds each row's last token by this id, and GPT-2 comes without one.
        config = model.config.get_text_config()
        if getattr(config, "pad_token_id", 0) is None:
            config.pad_token_id = _first(getattr(config, "eos_token_id", None))

    def drop_training_aids(self, module: nn.Module) -> None:
        model = _model_in(module)
        model.disable_input_require_grads()
        for layer in model.modules():
            if vars(layer).pop("_gradient_checkpointing_func", None) is not None:
                layer.gradient_checkpointing = False

    def last_layer(self, module: nn.Module) -> LastLayer | None:
        model = _model_in(module)
        if model is None or _task_of(model) is not Task.PREDICT:
            return None
        name, layer = [x for x in model.named_modules() if isinstance(x[1], nn.Linear)][-1]
        is_one_of_two = "lora_" in name or _library_class(model).endswith("WithTeacher")
        if is_one_of_two or layer.out_features != model.config.num_labels:
            return None
        body = getattr(model.base_model, "decoder", model.base_model)
        norm = getattr(body, "ln_f", getattr(body, "final_layer_norm", None))
        is_adjacent = getattr(norm, "normalized_shape", None) == (layer.in_features,)
        return LastLayer(layer, getattr(norm, "bias", None) if is_adjacent else None)

    def labels(self, labels: object) -> object:
        if not isinstance(labels, list) or isinstance(labels[0], Mapping | str):
            return labels
        rows = [torch.as_tensor(row) for row in labels]
        return pad_sequence(rows, batch_first=True, padding_value=IGNORED_LABEL)

    def embed(self, module: nn.Module, *first: Tensor, **inputs: Tensor) -> Tensor:
        body = _model_in(module).base_model
        outputs = (body.get_encoder() if body.config.is_encoder_decoder else body)(*first, **inputs)
        states: Tensor = outputs.last_hidden_state
        if states.ndim == 4:  # The channels of an image.
            return states.mean(dim=(2, 3))
        mask = inputs.get("attention_mask")
        if mask is None or mask.shape != states.shape[:2]:
            return states.mean(dim=1)
        weights = mask[..., None].to(states.dtype)
        return (states * weights).sum(dim=1) / weights.sum(dim=1).clamp(min=1)

    def generate(self, module: nn.Module, *first: Tensor, **inputs: Tensor) -> list[list[int]]:
        model, n_given = _model_in(module), 1  # A decoder of its own starts from one token.
        settings, options = model.generation_config, {}
        inputs |= dict(zip([model.main_input_name], first, strict=False))
        if "token_type_ids" not in parameters_of(model):
            inputs.pop("token_type_ids", None)
        limit = _max_tokens(model) or _NO_LIMIT
        n_new = min(settings.max_new_tokens or min(_NEW_TOKENS, limit // 2), limit - 1)
        if settings.max_new_tokens is not None or settings.max_length in (None, 20):
            options["max_new_tokens"] = n_new
        if not model.config.is_encoder_decoder:  # It writes on after the last column.
            order = inputs["attention_mask"].argsort(dim=1, stable=True)[:, n_new - limit :]
            inputs = {name: values.gather(1, order) for name, values in inputs.items()}
            n_given = order.shape[1]
        ends = np.ravel(settings.eos_token_id).tolist()
        if settings.pad_token_id is None:
            options["pad_token_id"] = ends[0]
        writer: Any = module
        rows = writer.generate(**inputs, **options)[:, n_given:].tolist()
        return [row[: next((i for i, x in enumerate(row) if x in ends), None)] for row in rows]

    def tokenizer(self, encoder: object) -> Tokenizer | None:
        from transformers import PreTrainedTokenizerBase

        tokenizer = getattr(encoder, "tokenizer", encoder)  # A processor holds one.
        return _Tokenizer(tokenizer) if isinstance(tokenizer, PreTrainedTokenizerBase) else None

    def image_processor(self, encoder: object) -> ImageProcessor | None:
        from transformers import ImageProcessingMixin

        processor = getattr(encoder, "image_processor", encoder)
        return _Images(processor) if isinstance(processor, ImageProcessingMixin) else None

    def to_text(self, value: Any) -> tuple[str, str] | None:
        if _wraps_function(type(value)):
            return "function", ":".join(value.__reduce__()[1])
        import tokenizers

        if isinstance(value, tokenizers.AddedToken):
            return "token", json.dumps(value.__getstate__())
        return ("tokenizer", value.to_str()) if isinstance(value, tokenizers.Tokenizer) else None

    def from_text(self, kind: str, text: str) -> object:
        if kind == "function":  # Its file is that of a layer, which has been trusted and imported.
            file, _, name = text.partition(":")
            wrapper = type(vars(sys.modules[file])[name])
            if not _wraps_function(wrapper):
                raise ValueError(f"{text} is no function of a layer")
            return wrapper()
        import tokenizers

        if kind == "token":
            return tokenizers.AddedToken(**json.loads(text))
        return tokenizers.Tokenizer.from_str(text)

    def remedy_for_outputs(self, outputs: Mapping[str, object]) -> str | None:
        if "last_hidden_state" in outputs:
            return (
                "Load it with a head, as AutoModelForSequenceClassification does, or use "
                "TorchTransformer for its embeddings."
            )
        return None

    def class_numbers(self, dataset: object) -> Mapping[object, int]:
        features = getattr(dataset, "features", None)
        if not isinstance(features, Mapping):
            return {}
        label = next((features[name] for name in LABEL_NAMES if name in features), None)
        return {name: number for number, name in enumerate(getattr(label, "names", None) or ())}


def _model_in(module: Any) -> Any:
    """Return the transformers model that a module is, or that peft has wrapped in it."""
    from transformers import PreTrainedModel

    model = module.get_base_model() if hasattr(type(module), "get_base_model") else module
    return model if isinstance(model, PreTrainedModel) else None


def _library_class(model: nn.Module) -> str:
    """Return the name of the model's class or, for a subclass of the user's, of its base."""
    return next(x.__name__ for x in type(model).__mro__ if x.__module__.startswith("transformers."))


def _task_of(model: Any) -> Task | None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    name = _library_class(model)
    is_users = not type(model).forward.__module__.startswith("transformers.")
    if "start_positions" in parameters_of(model):
        return Task.OWN_LOSS
    if "labels" not in parameters_of(model):
        return Task.EMBED if name.endswith(("Model", "Backbone")) and not is_users else None
    if model.can_generate():
        return Task.SEQUENCE if model.config.is_encoder_decoder else Task.NEXT_TOKEN
    if name in MODEL_FOR_MASKED_LM_MAPPING_NAMES.values():
        return Task.MASKED_TOKEN
    return Task.PREDICT if name.endswith(_PREDICTING) and not is_users else Task.OWN_LOSS


def _output_names(model: Any) -> tuple[str | None, ...]:
    if _library_class(model).endswith("ForMultipleChoice"):
        return ()
    names = sorted(model.config.id2label.items())
    return tuple(None if name == f"LABEL_{number}" else str(name) for number, name in names)


def _max_tokens(model: Any) -> int | None:
    config = model.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None)
    if not isinstance(limit, int) or limit <= 0:
        return None
    # RoBERTa and its like count positions from the id of padding.
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return limit if padding is None else limit - padding - 1


def _wraps_function(cls: type) -> bool:
    """Attention layers hold their functions as modules, of classes that cannot be imported."""
    return getattr(cls.__reduce__, "__module__", "").startswith("kernels.")


def _first(ids: int | list[int] | None) -> int | None:
    return ids[0] if isinstance(ids, list) else ids


class _Tokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.pad_id: int | None = tokenizer.pad_token_id
        self.end_id: int | None = tokenizer.eos_token_id
        self.mask_id: int | None = tokenizer.mask_token_id
        self.special_ids: list[int] = tokenizer.all_special_ids
        self.n_tokens = len(tokenizer)
        limit = tokenizer.model_max_length
        self.max_tokens: int | None = limit if limit < _NO_LIMIT else None

    def _encode(self, limit: int | None, **texts: Any) -> Any:
        with _TOKENIZING:
            return self._tokenizer(
                **texts,
                truncation=limit is not None,
                max_length=limit,
                return_attention_mask=True,
                verbose=False,
            )

    def texts(self, first: list[str], second: list[str] | None, limit: int | None) -> Tokens:
        return dict(self._encode(limit, text=first, text_pair=second))

    def words(self, rows: list[list[str]], limit: int | None) -> Tokens:
        # A word that made no token would have no output.
        blank = self._tokenizer.unk_token or "?"
        # A tokenizer of bytes knows the start of a word only by the space before it.
        decoder = self._tokenizer.backend_tokenizer.decoder
        space = " " if type(decoder).__name__ == "ByteLevel" else ""
        rows = [[space + (word if word.strip() else blank) for word in row] for row in rows]
        encoded = self._encode(limit, text=rows, is_split_into_words=True)
        starts = []
        for row in range(len(rows)):
            owners = [(i, word) for i, word in enumerate(encoded.word_ids(row)) if word is not None]
            positions, words = np.array(owners, np.int64).reshape(-1, 2).T
            n_words = words[-1] + 1 if len(words) else 0
            starts.append(positions[np.searchsorted(words, np.arange(n_words))].tolist())
        return {**encoded, WORD_STARTS: starts}

    def targets(self, texts: list[str], limit: int | None, *, follow: bool) -> list[list[int]]:
        given = {"text": texts, "add_special_tokens": False} if follow else {"text_target": texts}
        return list(self._encode(limit, **given)["input_ids"])

    def decode(self, rows: Sequence[Sequence[int]]) -> list[str]:
        with _TOKENIZING:
            return [self._tokenizer.decode(list(row), skip_special_tokens=True) for row in rows]


class _Images:
    def __init__(self, processor: Any) -> None:
        self._processor = processor

    def __call__(self, images: list[object]) -> dict[str, np.ndarray]:
        from PIL import Image, ImageOps

        def opened(image: Any) -> Any:
            if isinstance(image, str | os.PathLike):
                with Image.open(image) as file:
                    return ImageOps.exif_transpose(file).convert("RGB")
            if isinstance(image, Image.Image):
                return image.convert("RGB")
            pixels = np.asarray(image)
            # The processor divides by 255, also what has been divided already.
            is_scaled = pixels.dtype.kind == "f" and pixels.min() >= 0 and pixels.max() <= 1
            is_scaled &= getattr(self._processor, "do_rescale", False)
            return (255 * pixels).round().astype(np.uint8) if is_scaled else image

        inputs = self._processor(list(map(opened, images)), return_tensors="pt")
        return {name: x.numpy() for name, x in inputs.items() if isinstance(x, Tensor)}


INTEGRATION = _HuggingFace()
