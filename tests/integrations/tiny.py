"""Hugging Face's models and a tokenizer, small enough to train in a test."""

import numpy as np
import pytest
import torch

from tests.plain import seeded

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "[END]"]
WORDS = ["good", "bad", "film", "very", "a", "the", "plot", "Oslo", "in", "##s"]
NUMBERS = ["one", "two", "three", "four", "five", "six"]
N_TOKENS, LIMIT = 40, 16

_rng = np.random.default_rng(0)
Y = np.array(["up", "down"] * 24)
TEXTS = [
    " ".join(_rng.permutation([*_rng.choice(WORDS[2:9], row % 6), WORDS[row % 2]]))
    for row in range(48)
]
COUNTS = [" ".join((NUMBERS * 2)[row % 6 :][: 3 + row % 4]) for row in range(48)]


def tokenizer(*, marks=True, pads=True):
    """One that adds [CLS] and [SEP] if it `marks`. GPT-2's does not, and has no padding."""
    ids = {word: number for number, word in enumerate(SPECIAL + WORDS + NUMBERS)}
    pieces = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token="[UNK]"))
    pieces.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if marks:
        pieces.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    names = {"unk_token": "[UNK]", "mask_token": "[MASK]", "eos_token": "[END]"}
    names |= {"cls_token": "[CLS]", "sep_token": "[SEP]", "pad_token": "[PAD]" if pads else None}
    inputs = ["input_ids", "attention_mask"] + ["token_type_ids"] * marks
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=pieces, model_input_names=inputs, **names
    )


def tokens(*texts, **kind):
    return dict(tokenizer(**kind)(*map(list, texts), padding=True, return_tensors="pt"))


def bert(task="ForSequenceClassification", **settings):
    config = transformers.BertConfig(
        vocab_size=N_TOKENS,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=LIMIT,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
        initializer_range=0.2,
        **settings,
    )
    return seeded(getattr(transformers, f"Bert{task}"), config)


def gpt(task="LMHeadModel", **settings):
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "vocab_size": N_TOKENS, "n_positions": LIMIT}
    steady = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config = transformers.GPT2Config(**sizes, **steady, bos_token_id=5, eos_token_id=5, **settings)
    return seeded(getattr(transformers, f"GPT2{task}"), config)


def llama(task="ForSequenceClassification", **settings):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    ids = {"vocab_size": N_TOKENS, "pad_token_id": 0}
    config = transformers.LlamaConfig(**sizes, **ids, num_attention_heads=2, **settings)
    return seeded(getattr(transformers, f"Llama{task}"), config)


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    ids = {"vocab_size": N_TOKENS, "decoder_start_token_id": 0, "eos_token_id": 3}
    config = transformers.T5Config(**sizes, **ids, dropout_rate=0)
    return seeded(transformers.T5ForConditionalGeneration, config)


def vit():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(**sizes, intermediate_size=16, image_size=8, patch_size=4)
    return seeded(transformers.ViTForImageClassification, config)


def own_loss(module, batch):
    return module(**batch).loss


class TextAndTable(torch.nn.Module):
    def __init__(self, n_features, n_outputs):
        super().__init__()
        self.encoder = bert("Model")
        self.last = torch.nn.Linear(16 + n_features["table"], n_outputs)

    def forward(self, text, table):
        return self.last(torch.cat([self.encoder(**text).pooler_output, table], dim=1))
