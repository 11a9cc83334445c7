"""`predict_proba` with the small network of `speed.py`, beside the peers."""

import common  # isort: skip

from functools import partial

import speed

MODELS = {
    "skestim": speed.skestim_model,
    "scikit-learn MLP": speed.sklearn_model,
    "skorch": speed.skorch_model,
}


def predict(model, X, n_calls):
    for _ in range(n_calls):
        model.predict_proba(X)


def main():
    common.print_machine("skorch")
    work = speed.WORKLOADS["small"]._replace(rows=100_000, epochs=1)
    X, y = speed.make_data(work)
    models = {name: make(work, "cpu").fit(X[:8192], y[:8192]) for name, make in MODELS.items()}
    rows = {name: [name] for name in models}
    for n_rows, n_calls, rounds in [(1, 200, 25), (100_000, 1, 7)]:
        runs = {name: partial(predict, m, X[:n_rows], n_calls) for name, m in models.items()}
        seconds = common.best_times(runs, rounds)
        for name, own in seconds.items():
            rows[name].append(f"{own / n_calls * 1e6:,.0f} ({own / seconds['skestim']:.2f}x)")
    print("Microseconds a call, and the multiple of skestim's:\n")
    common.print_table(["", "1 row", "100,000 rows"], rows.values())


if __name__ == "__main__":
    main()
