"""Time and memory at ten times the rows, columns and classes. Each case has a process of its own.

A fit is two epochs with a fixed batch size, and is followed by a prediction and a score.
"""

import common  # isort: skip

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pandas as pd

from skestim import TorchClassifier

USUAL = {"rows": 20_000, "columns": 100, "classes": 100}


def make_table(rows, columns, classes):
    """Numbers, with one column in ten as categories and one in ten as numbers in text."""
    rng, table = np.random.default_rng(0), {}
    words, numbers = np.array(list("abcde"), object), np.arange(1000).astype(str).astype(object)
    for index in range(columns):
        texts = {0: words, 1: numbers}.get(index % 10)
        table[f"c{index}"] = rng.normal(size=rows) if texts is None else rng.choice(texts, rows)
    return pd.DataFrame(table, copy=False), rng.integers(classes, size=rows)


def use(X, y):
    model = TorchClassifier(max_epochs=2, batch_size=256, metrics="f1_macro").fit(X, y)
    model.predict(X)
    model.score(X, y)


def measure(sizes):
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3

    X, y = make_table(**sizes)
    use(*make_table(200, 10, 3))
    before, start = peak(), time.perf_counter()
    use(X, y)
    return time.perf_counter() - start, peak() - before


def main():
    common.print_machine()
    cases = {"Usual": USUAL} | {f"10x {name}": {**USUAL, name: 10 * n} for name, n in USUAL.items()}
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        results = list(pool.map(measure, cases.values()))
    (first_time, first_memory), rows = results[0], []
    for name, (seconds, memory) in zip(cases, results, strict=True):
        rows.append(
            [
                name,
                f"{seconds:.1f} ({seconds / first_time:.1f}x)",
                f"{memory:,.0f} ({memory / first_memory:.1f}x)",
            ]
        )
    common.print_table(["", "Seconds", "Added MB"], rows)


if __name__ == "__main__":
    main()
