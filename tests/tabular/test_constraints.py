"""`monotonic_cst`: predictions keep their order, to the last digit, whatever the rest may be."""

import joblib
import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest
import torch
from scipy import sparse
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import skestim
from skestim import BatchedGridSearchCV, TableEncoder, TorchClassifier, TorchRegressor, heads
from tests.support import Net, assert_same_weights, plane

N = 240
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "town": RNG.choice(["Oslo", "Rome", None], N),
        "area": np.where(RNG.random(N) < 0.1, np.nan, RNG.normal(size=N)),
        "free": np.where(RNG.random(N) < 0.1, np.nan, RNG.normal(size=N)),
        "same": 1.0,
        "rent": [f"${value:,.2f}" for value in 1000 + 20 * (RNG.permutation(N) % 40)],  # Gets ids.
        "lift": RNG.choice(["Yes", "no", None], N),
        "new": RNG.random(N) < 0.5,
        "floor": RNG.integers(4, size=N),
        "sold": pd.Timestamp("2020-01-01") + pd.to_timedelta(RNG.uniform(0, 900, N), "D"),
    }
)
SIGNS = {"area": 1, "rent": -1, "lift": 1, "new": -1, "floor": 1, "sold": -1, "same": 1}
WIDE = np.sort([*np.linspace(-9, 9, 37), -1e30, -1e4, 1e4, 1e30, 0.1, 0.1 + 1e-7])
SWEEPS = {
    "area": WIDE,
    "rent": [f"${value:,.2f}" for value in range(500, 2500, 10)],
    "lift": ["No", "yes"],
    "new": [False, True],
    "floor": np.arange(-3, 9, 0.5),
    "sold": pd.date_range("2016-01-01", "2027-01-01", freq="2021h"),
}
OTHERS = TABLE[:12].assign(
    town=["Oslo", "Rome", "Rome", "Paris"] * 3, free=[np.nan, 0.3, -1e9, 4, 7, -5] * 2
)
OTHERS.loc[::2, "area"] = [30, -4, 5, np.nan, -1e6, 0]
# It goes against each of the constraints somewhere.
Y = (
    np.sin(3 * TABLE["area"].fillna(0)) * TABLE["free"].fillna(1)
    + TABLE["new"]
    - (TABLE["lift"] == "Yes")
    + TABLE["floor"] % 2
    + TABLE["sold"].dt.day_of_week / 3
    + TABLE["rent"].str[-5].astype(int) % 3
).to_numpy()
X, PLANE = plane()
QUICK = {"module_params": {"n_members": 2, "hidden": 12}, "max_epochs": 2, "random_state": 0}


def regressor(monotonic_cst=SIGNS, **settings):
    return TorchRegressor(monotonic_cst=monotonic_cst, **{**QUICK, "compile": False, **settings})


def classifier(monotonic_cst=SIGNS, **settings):
    return TorchClassifier(monotonic_cst=monotonic_cst, **{**QUICK, "compile": False, **settings})


def steps(respond, name):
    """Return the changes along a sweep of one column, in its direction, for each of `OTHERS`."""
    values = list(SWEEPS[name])
    rows = OTHERS.loc[OTHERS.index.repeat(len(values))].assign(**{name: values * len(OTHERS)})
    responses = np.asarray(respond(rows)).reshape(len(OTHERS), len(values), -1)
    return SIGNS[name] * np.diff(responses, axis=1)


def assert_monotone(respond, rounding=0.0):
    for name in SWEEPS:
        changes = steps(respond, name)
        assert changes.min() >= -rounding, name
        assert changes.max() > 0, name


def scrambled(model, size, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for weight in model.module_.parameters():
        weight.data.normal_(0, size, generator=generator)
    return model


@pytest.fixture(scope="module")
def fitted():
    return regressor(max_epochs=8, compile="auto").fit(TABLE, Y)


def test_it_holds_against_the_data(fitted):
    assert_monotone(fitted.predict)
    assert fitted.step_report_ == "replayed"
    free = regressor(None, max_epochs=8).fit(TABLE, Y)
    assert all(steps(free.predict, name).min() < 0 for name in ("area", "rent", "new", "sold"))


@pytest.mark.parametrize("size", [0.1, 0.5, 3])
def test_it_holds_for_any_weights(size):
    model = regressor().initialize(TABLE, y=Y)
    assert "rent id" in model.encoder_.get_feature_names_out()
    model.module_.ids.gains.fill_(1)
    for seed in range(2):
        assert_monotone(scrambled(model, size, seed).predict)


@pytest.mark.parametrize(
    ("settings", "y"),
    [
        ({"loss": "quantile"}, Y),
        ({"loss": "poisson"}, np.exp(Y / 2).round()),
        ({"loss": "mae", "precision": "float64"}, np.c_[Y, -Y]),
        ({"module_params": {"n_members": 1, "embedding_dim": 0, "dropout": 0.2}}, Y),
    ],
    ids=["quantile", "poisson", "targets", "no embedding"],
)
def test_it_holds_with_other_settings(settings, y):
    assert_monotone(regressor(**settings).fit(TABLE, y).predict, rounding=1e-6)


@pytest.mark.parametrize("n_rare", [100, 3])
def test_a_classifier_constrains_the_probability_of_its_second_class(n_rare):
    model = classifier().fit(TABLE, np.where(Y.argsort().argsort() < n_rare, "low", "high"))
    assert model.classes_[1] == "low"
    assert_monotone(lambda rows: model.predict_proba(rows)[:, 1], rounding=1e-6)


def test_each_of_several_labels_or_outputs_is_constrained():
    labels = classifier().fit(TABLE, np.c_[Y > 1, Y < 3])
    assert_monotone(labels.predict_proba, rounding=1e-6)
    both = regressor(loss={"kind": heads.Classification()}).fit(TABLE, {"y": Y, "kind": Y > 2})
    assert_monotone(lambda rows: both.predict_outputs(rows)["y"])
    assert_monotone(lambda rows: both.predict_outputs(rows)["kind"] * [-1, 1])


def test_it_holds_in_further_training():
    first = TABLE[:60].assign(new=False, floor=0)
    model = regressor().partial_fit(first, Y[:60]).partial_fit(TABLE.iloc[:, ::-1], Y)
    assert_monotone(model.set_params(warm_start=True).fit(TABLE, Y).predict)


def test_a_stored_model_keeps_it(fitted, tmp_path):
    fitted.save(tmp_path / "model")
    pickled = joblib.load(joblib.dump(fitted, tmp_path / "pickle")[0])
    for model in (skestim.load(tmp_path / "model"), pickled):
        np.testing.assert_array_equal(model.predict(OTHERS), fitted.predict(OTHERS))
        assert_monotone(model.partial_fit(TABLE, Y).predict)


@pytest.mark.slow
def test_it_holds_in_onnx(fitted, tmp_path):
    fitted.to_onnx(tmp_path / "model.onnx", TABLE.astype({"new": float, "floor": float}))
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")

    def serve(rows):
        rows = rows.assign(
            rent=rows["rent"].str.replace("[$,]", "", regex=True),
            sold=(rows["sold"] - pd.Timestamp(0)).dt.total_seconds(),
        )
        inputs = {
            port.name: rows[port.name].fillna("").to_numpy(object)
            if "string" in port.type
            else rows[port.name].to_numpy(float)
            for port in session.get_inputs()
        }
        return session.run(None, inputs)[0]

    assert_monotone(serve, rounding=1e-5)
    np.testing.assert_allclose(serve(OTHERS), fitted.predict(OTHERS), atol=1e-3)


def test_an_interaction_is_learnt_better_than_by_constrained_boosting():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"size": rng.uniform(0, 2, 1200), "shape": rng.uniform(-2, 2, 1200)})
    y = X["size"] ** 2 * (1.2 + np.sin(2 * X["shape"])) + rng.normal(0, 0.2, 1200)
    ours, theirs = (
        model.set_params(monotonic_cst={"size": 1}, random_state=0)
        .fit(X[:600], y[:600])
        .score(X[600:], y[600:])
        for model in (
            TorchRegressor(module_params={"n_members": 2}),
            HistGradientBoostingRegressor(),
        )
    )
    assert ours > theirs > 0.9


def test_trends_go_on_beyond_the_range():
    X = np.random.default_rng(0).uniform(size=(400, 3))
    model = regressor([1, -1, 0], max_epochs=30, compile="auto").fit(X, X @ [2, -1, 1])
    beyond = 0.5 + np.vstack([np.eye(3), -np.eye(3)])
    np.testing.assert_allclose(model.predict(beyond), beyond @ [2, -1, 1], atol=0.3)


@pytest.mark.parametrize("encode", ["auto", False])
def test_names_and_positions_mean_the_same(encode):
    frame = pd.DataFrame(X, columns=list("abcd"))
    by_position = regressor(np.array([0, 1, 0, -1]), encode=encode).fit(X, PLANE)
    for given, table in [
        ({"d": -1, "b": 1.0, "a": 0}, frame),
        (pd.Series({"d": -1, "b": 1}), pl.from_pandas(frame)),
        ({0: -1, 2: 1}, pd.DataFrame(X, columns=[3, 2, 1, 0])),
    ]:
        assert_same_weights(regressor(given, encode=encode).fit(table, PLANE), by_position)
    assert (by_position.predict(X + np.eye(4)[1]) >= by_position.predict(X)).all()


@pytest.mark.parametrize("nothing", [{}, {"same": 1}, [0] * 9])
def test_with_nothing_to_constrain_the_model_is_the_usual_one(nothing):
    assert_same_weights(regressor(nothing).fit(TABLE, Y), regressor(None).fit(TABLE, Y))


@pytest.mark.slow
def test_a_search_over_constraints_in_a_pipeline():
    model = make_pipeline(StandardScaler(), regressor(max_epochs=12, batch_size=8, compile="auto"))
    grid = {"torchregressor__monotonic_cst": [{"b": 1}, {"b": -1}]}
    plain, batched = (
        search(clone(model).set_output(transform="pandas"), grid, cv=2).fit(
            pd.DataFrame(X, columns=list("abcd")), PLANE
        )
        for search in (GridSearchCV, BatchedGridSearchCV)
    )
    assert plain.best_index_ == 1
    assert {row["note"] for row in batched.stacks_} == {"stacked"}
    np.testing.assert_allclose(
        *(search.cv_results_["mean_test_score"] for search in (plain, batched)), atol=1e-3
    )


def test_a_checkpoint_belongs_to_its_constraints(tmp_path):
    stopped = regressor([1, 0, 0, 0], model_dir=tmp_path, hooks=lambda run: run.stop())
    stopped.fit(X, PLANE)
    for other in ([-1, 0, 0, 0], [0, 1, 0, 0], None):
        with pytest.raises(ValueError, match="module"):
            regressor(other, model_dir=tmp_path).fit(X, PLANE, resume=True)
    resumed = regressor([1, 0, 0, 0], model_dir=tmp_path).fit(X, PLANE, resume=True)
    assert_same_weights(resumed, regressor([1, 0, 0, 0]).fit(X, PLANE))


@pytest.mark.parametrize(
    ("before", "after"), [(None, [1] * 4), ([1] * 4, None), ([1, 0, 0, 0], [-1, 0, 0, 0])]
)
def test_it_cannot_change_in_a_trained_model(before, after):
    model = regressor(before).fit(X, PLANE)
    expected = model.predict(X)
    with pytest.raises(ValueError, match="monotonic_cst has changed"):
        model.set_params(monotonic_cst=after).partial_fit(X, PLANE)
    np.testing.assert_array_equal(model.predict(X), expected)


def test_only_weights_with_the_same_constraints_can_be_started_from(fitted):
    model = regressor(warm_start_from=fitted, lr=0).fit(TABLE.iloc[:, ::-1], Y)
    np.testing.assert_allclose(model.predict(TABLE), fitted.predict(TABLE), atol=1e-5)
    with pytest.raises(ValueError, match="trained with other constraints"):
        regressor({**SIGNS, "area": -1}, warm_start_from=fitted).fit(TABLE, Y)
    with pytest.raises(ValueError, match="trained without monotonic_cst"):
        regressor(warm_start_from=regressor(None).fit(TABLE, Y)).fit(TABLE, Y)


@pytest.mark.parametrize(
    ("model", "features", "message"),
    [
        (regressor({"AREAS": 1}), TABLE, "'AREAS', which is not a column.*nearest are 'area'"),
        (regressor({"town": 1}), TABLE, "'town', which is categorical"),
        (regressor(encode=TableEncoder(kinds={"floor": "category"})), TABLE, "'floor', which is c"),
        (regressor(encode=TableEncoder(kinds={"area": "ignore"})), TABLE, "does not get"),
        (regressor({"area": 2}), TABLE, "is 2 for column 'area'"),
        (regressor({"area": "up"}), TABLE, "is 'up' for column 'area'"),
        (regressor([1, np.nan, 0, 0]), X, "is nan for column 1"),
        (regressor([1, 0]), TABLE, "has 2 values, and X has 9 columns"),
        (regressor("area"), TABLE, "must be a dict"),
        (regressor({"area": 1}), X, "X has no column names"),
        (regressor([1] * 4, module=Net, module_params=None), X, "another module"),
        (regressor([1] * 4), sparse.csr_array(X), "one dense table"),
        (regressor([1] * 4), {"a": X, "b": X}, "one dense table"),
        (regressor([1]), ["good film", "bad film"] * 60, "one dense table"),
        (classifier(), TABLE, "needs two classes, and y has 3"),
    ],
)
def test_errors_name_the_cause(model, features, message):
    with pytest.raises(ValueError, match=message):
        model.fit(features, np.arange(N if features is TABLE else len(X)) % 3)
