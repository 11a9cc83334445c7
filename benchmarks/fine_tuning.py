"""Fine-tune MiniLM beside the Hugging Face Trainer, both at their defaults. Linux only.

    python benchmarks/fine_tuning.py DATA [--rows 1200] [--seeds 3]

DATA is a folder with mr_polarity.parquet. Each fit has a new process, and its time includes
loading and tokenizing. The model is downloaded once.
"""

import common  # isort: skip

import argparse
import contextlib
import io
import multiprocessing
import os
import re
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import transformers

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TEST_ROWS = 3000
os.environ["TOKENIZERS_PARALLELISM"] = "false"


def with_skestim(load, tokenizer, texts, labels, seed):
    from skestim import TorchClassifier

    model = TorchClassifier(load(), encode=tokenizer, random_state=seed, device="cpu")
    return model.fit(texts, labels).predict


def with_trainer(load, tokenizer, texts, labels, seed):
    def items(texts):
        return [dict(tokenizer(text, truncation=True)) for text in texts]

    rows = [item | {"label": label} for item, label in zip(items(texts), labels, strict=True)]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        arguments = transformers.TrainingArguments(
            folder, seed=seed, use_cpu=True, disable_tqdm=True
        )
        trainer = transformers.Trainer(load(), arguments, None, rows, processing_class=tokenizer)
        trainer.train()
    return lambda texts: trainer.predict(items(texts)).predictions.argmax(axis=1)


def measure(fit, data, n_rows, seed):
    """Return the seconds of the fit and of prediction, the accuracy, and the peak memory in MB."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.set_seed(seed)
    table = pd.read_parquet(data / "mr_polarity.parquet").sample(frac=1, random_state=seed)
    texts, labels = table["text"].tolist(), pd.factorize(table["target"], sort=True)[0].tolist()
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    load = partial(transformers.AutoModelForSequenceClassification.from_pretrained, NAME)
    load()  # So that no contender's time includes the import of the model's code.

    start = time.perf_counter()
    predict = fit(load, tokenizer, texts[:n_rows], labels[:n_rows], seed)
    fitted = time.perf_counter()
    accuracy = np.mean(predict(texts[-TEST_ROWS:]) == labels[-TEST_ROWS:])
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    return fitted - start, time.perf_counter() - fitted, accuracy, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=int, default=1200)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    common.print_machine("transformers")
    contenders = {"skestim": with_skestim, "Trainer": with_trainer}
    results = {name: [] for name in contenders}
    for seed in range(options.seeds):
        for name, fit in contenders.items():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                results[name].append(pool.apply(measure, (fit, options.data, options.rows, seed)))
            print(name, seed, np.round(results[name][-1], 3).tolist(), flush=True)
    rows = []
    for name, runs in results.items():
        fit, predict, accuracy, _ = np.mean(runs, axis=0)
        rows.append(
            [name, f"{fit:.0f}", f"{predict:.1f}", f"{accuracy:.3f}", f"{np.max(runs, 0)[3]:.0f}"]
        )
    common.print_table(["", "Fit, s", "Prediction, s", "Accuracy", "Peak memory, MB"], rows)


if __name__ == "__main__":
    main()
