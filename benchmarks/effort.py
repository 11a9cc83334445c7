"""How the default model's time grows with the rows of a table of 20 numbers."""

import common  # isort: skip

import time

from sklearn.datasets import make_friedman1

from skestim import TorchRegressor


def main():
    common.print_machine()
    X_test, y_test = make_friedman1(2000, 20, noise=1, random_state=1)
    TorchRegressor(device="cpu", max_epochs=1).fit(X_test, y_test)  # The first call imports.
    rows, before = [], None
    for n_rows in (30, 300, 3000, 30_000):
        X, y = make_friedman1(n_rows, 20, noise=1, random_state=0)
        start = time.perf_counter()
        model = TorchRegressor(device="cpu", random_state=0).fit(X, y)
        seconds = time.perf_counter() - start
        growth = f"{seconds / before:.1f}x" if before else ""
        rows.append([f"{n_rows:,}", f"{seconds:.1f}", growth, f"{model.score(X_test, y_test):.3f}"])
        before = seconds
    common.print_table(["rows", "seconds", "growth", "held-out R²"], rows)


if __name__ == "__main__":
    main()
