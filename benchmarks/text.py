"""The ready text models at their defaults, beside simple baselines; and what bucketing saves.

DATA is a folder with mr_polarity.parquet (text, target) and ewt_upos.parquet (tokens, tags).
"""

import common  # isort: skip

import argparse
import time
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline

from skestim import TokenEncoder, TorchClassifier, nn

SEEDS = range(3)


def tagger(**arguments):
    return TorchClassifier(nn.Recurrent, module_params={"bidirectional": True}, **arguments)


def over_seeds(make, X, X_test, y, y_test):
    start = time.perf_counter()
    models = [make_pipeline(TokenEncoder(), make(random_state=seed)).fit(X, y) for seed in SEEDS]
    seconds = (time.perf_counter() - start) / len(SEEDS)
    scores = [model.score(X_test, y_test) for model in models]
    return [f"{np.mean(scores):.3f} ({min(scores):.3f} to {max(scores):.3f})", f"{seconds:.0f}"]


def most_frequent_tag(X, X_test, y, y_test):
    counts = defaultdict(Counter)
    for token, tag in zip(np.concatenate(X), np.concatenate(y), strict=True):
        counts[token][tag] += 1
    fallback = sum(counts.values(), Counter())
    guesses = [counts.get(token, fallback).most_common(1)[0][0] for token in np.concatenate(X_test)]
    return np.mean(np.concatenate(y_test) == guesses)


def padded(rows, dtype=None):
    result = np.zeros((len(rows), max(map(len, rows))), dtype or rows[0].dtype)
    for target, row in zip(result, rows, strict=True):
        target[: len(row)] = row
    return result


def bucketing(texts, labels, tokens, tags):
    """Time the same epochs on ragged rows and on rows padded to the longest of all."""
    settings = {"max_epochs": 2, "early_stopping": False, "random_state": 0}
    ids, words = (TokenEncoder().fit_transform(rows) for rows in (texts, tokens))
    codes = TokenEncoder().fit_transform(tags)
    mask = padded([np.ones(len(row)) for row in codes])
    matrices = padded(ids), padded(words), padded(codes)
    fits = {
        "TextCNN": lambda: TorchClassifier(nn.TextCNN, **settings).fit(ids, labels),
        "TextCNN padded": lambda: TorchClassifier(nn.TextCNN, **settings).fit(matrices[0], labels),
        "Tagger": lambda: tagger(**settings).fit(words, codes),
        "Tagger padded": lambda: tagger(**settings).fit(*matrices[1:], sample_weight=mask),
    }
    seconds = common.best_times(fits, rounds=2)
    pairs = {name: (seconds[name], seconds[f"{name} padded"]) for name in ("TextCNN", "Tagger")}
    return [[name, f"{a:.1f}", f"{b:.1f}", f"{b / a:.1f}x"] for name, (a, b) in pairs.items()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    data = parser.parse_args().data
    common.print_machine()

    table = pd.read_parquet(data / "mr_polarity.parquet")
    reviews = train_test_split(
        table["text"], table["target"], test_size=0.25, random_state=0, stratify=table["target"]
    )
    table = pd.read_parquet(data / "ewt_upos.parquet")
    sentences = train_test_split(
        list(table["tokens"]), list(table["tags"]), test_size=0.25, random_state=0
    )
    linear = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(*reviews[::2])
    rows = [
        [
            "mr_polarity",
            "TextCNN",
            *over_seeds(lambda **a: TorchClassifier(nn.TextCNN, **a), *reviews),
        ],
        ["mr_polarity", "TF-IDF, logistic regression", f"{linear.score(*reviews[1::2]):.3f}", ""],
        ["ewt_upos", "Recurrent, bidirectional", *over_seeds(tagger, *sentences)],
        ["ewt_upos", "each word's most frequent tag", f"{most_frequent_tag(*sentences):.3f}", ""],
    ]
    common.print_table(["data", "model", "accuracy", "seconds a fit"], rows)
    header = ["two epochs of", "bucketed, s", "padded to the longest, s", "gain"]
    common.print_table(header, bucketing(*reviews[::2], *sentences[::2]))


if __name__ == "__main__":
    main()
