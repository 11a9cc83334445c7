"""A saved model is whole."""

import copy
import pickle
import sys

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import skestim
from skestim import Estimator, TorchClassifier, TorchRegressor, array_input_fn, heads, metrics
from tests.support import ROOT, Net, assert_same_weights, blobs, plane, run_python, sequences

NOTEBOOK = """
    import sys, joblib, numpy as np, torch
    from skestim import TorchRegressor, metrics
    from tests.support import plane

    class Local(torch.nn.Module):
        def __init__(self, n_features, n_outputs):
            super().__init__()
            self.layer, self.drop = torch.nn.Linear(n_features, n_outputs), torch.nn.Dropout(0.2)

        def forward(self, x):
            return self.layer(self.drop(x))

    X, y = plane()
    model = TorchRegressor(
        Local,
        loss=lambda output, target: (output - target).abs(),
        scoring=metrics.custom("worst", lambda y, p: np.abs(y - p).max(), greater_is_better=False),
        max_epochs=2,
    ).fit(X, y)
    joblib.dump(model, sys.argv[1])
    print(repr(model.partial_fit(X, y).score(X, y)))
"""


def test_a_model_from_a_notebook_loads_and_trains_on_in_another_process(tmp_path):
    expected = float(run_python(NOTEBOOK, tmp_path / "model.joblib"))
    X, y = plane()
    assert joblib.load(tmp_path / "model.joblib").partial_fit(X, y).score(X, y) == expected


class Odd(nn.Module):
    """Has what plain pickling gets wrong or refuses."""

    def __init__(self, n_features, n_outputs):
        super().__init__()
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(n_features, 4))
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.last = nn.Linear(4, n_outputs)
        self.register_buffer("empty", torch.zeros(0, 3))

    def forward(self, x):
        self.kept = self.normed(x)
        return self.last(self.second(self.first(self.kept)))


def table():
    X, y = blobs()
    return pd.DataFrame(X, columns=list("abcd")).assign(kind=np.array(list("xyz"))[y]), y


CASES = {
    "table": lambda: (TorchClassifier(class_weight={0: 2}), *table()),
    "averaged": lambda: (TorchRegressor(Net, average_decay=0.9, schedule="plateau"), *plane()),
    "torch optimizer": lambda: (TorchRegressor(Net, optimizer=torch.optim.NAdam), *plane()),
    "quantiles": lambda: (TorchRegressor(loss=heads.Quantile([0.2, 0.8])), *plane()),
    "odd module": lambda: (TorchClassifier(Odd, metrics=[metrics.get("brier")]), *blobs()),
    "tagger": lambda: (TorchClassifier(skestim.nn.Recurrent), sequences(), sequences()),
    "images": lambda: (
        TorchClassifier(skestim.nn.ImageCNN),
        blobs()[0].reshape(-1, 2, 2),
        blobs()[1],
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("way", ["pickle", "joblib", "memory map", "deepcopy"])
def test_a_loaded_model_trains_on_as_if_never_saved(case, way, tmp_path):
    model, X, y = CASES[case]()
    model.set_params(max_epochs=2).fit(X, y)
    if way == "pickle":
        loaded = pickle.loads(pickle.dumps(model))
    elif way == "deepcopy":
        loaded = copy.deepcopy(model)
    else:
        joblib.dump(model, tmp_path / "model")
        loaded = joblib.load(tmp_path / "model", mmap_mode="r" if way == "memory map" else None)
    np.testing.assert_equal(loaded.predict(X), model.predict(X))
    assert_same_weights(loaded.partial_fit(X, y), model.partial_fit(X, y))
    assert loaded.history_ == model.history_


def test_the_core_goes_on_in_the_middle_of_an_epoch():
    data = array_input_fn(*blobs(), batch_size=16, shuffle=True)
    core = Estimator(Net, heads.Classification(), module_params={"dropout": 0.5}).train(
        data, steps=3
    )
    loaded = pickle.loads(pickle.dumps(core))
    assert_same_weights(loaded.train(data, steps=9), core.train(data, steps=9))


@pytest.mark.filterwarnings("ignore:The model does not get column 'name'")
def test_no_training_row_is_stored():
    def size(n_rows, early_stopping):
        X, y = plane(n_rows)
        frame = pd.DataFrame(X).assign(name=[f"person {i}" for i in range(n_rows)])
        # The seed fixes the number of terms in the model of the noise, at 32 bytes each.
        model = TorchRegressor(
            Net,
            max_epochs=1,
            early_stopping=early_stopping,
            metrics="neg_max_error",
            random_state=4,
        )
        stored = pickle.dumps(model.fit(frame.rename(columns=str), y, batch_size=4096))
        assert b"person" not in stored
        return len(stored)

    assert size(20_000, early_stopping=False) < size(2000, early_stopping=False) + 200
    # The scores behind the intervals stop growing at 8,000 validation rows.
    assert size(160_000, early_stopping=True) < size(80_000, early_stopping=True) + 200


def test_a_stored_model_names_no_internal_module():
    model, X, y = CASES["table"]()
    stored = pickle.dumps(model.set_params(max_epochs=1).fit(X, y))
    assert stored.count(b"skestim.") == stored.count(b"skestim.storage") == 1


def test_bytecode_of_another_python_is_refused_and_importable_classes_are_not():
    here = f"{sys.version_info.major}.{sys.version_info.minor}"
    _, (record,) = TorchRegressor(Net).__reduce_ex__(5)
    assert record["python"] is None
    load, (record,) = TorchRegressor(lambda: nn.Linear(1, 1)).__reduce_ex__(5)
    assert record["python"] == here
    with pytest.raises(ValueError, match=r"Python 3\.7 bytecode"):
        load({**record, "python": "3.7"})
    with pytest.raises(ValueError, match="Upgrade skestim"):
        load({**record, "version": 999})


@pytest.mark.parametrize(
    "dump", [joblib.dump, lambda model, path: path.write_bytes(pickle.dumps(model))]
)
def test_a_damaged_file_is_an_error_and_never_another_model(dump, tmp_path):
    X, y = blobs()
    model, path = TorchClassifier(Net, max_epochs=1).fit(X, y), tmp_path / "model"
    dump(model, path)
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    for size in (0, 1, 50, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="cut short or damaged"):
            skestim.load(path)
    path.write_bytes(pickle.dumps(np.zeros(0)) + whole)
    with pytest.raises(ValueError, match="ends before the file does"):
        skestim.load(path)
    n_refused = 0
    for position in rng.integers(len(whole), size=100):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :])
        try:
            loaded = skestim.load(path)
        except ValueError:
            n_refused += 1
        else:  # It hit padding.
            assert_same_weights(loaded, model)
    assert n_refused > 90


def test_a_class_that_is_gone_is_named(tmp_path, monkeypatch):
    stored = pickle.dumps(TorchClassifier(Net))
    monkeypatch.delattr("tests.support.Net")
    with pytest.raises(ValueError, match="cannot be imported here.*Net"):
        pickle.loads(stored)


def test_an_argument_that_a_stored_model_lacks_gets_its_default():
    model = TorchClassifier(Net)
    del model.compile
    assert pickle.loads(pickle.dumps(model)).get_params()["compile"] == "auto"


def test_a_model_whose_device_is_absent_predicts_on_the_cpu():
    X, y = blobs()
    model = TorchClassifier(Net, max_epochs=1, device="cpu").fit(X, y)
    expected = model.predict_proba(X)
    loaded = pickle.loads(pickle.dumps(model.set_params(device="cuda:99")))
    with pytest.warns(UserWarning, match="Predicting on the CPU"):
        np.testing.assert_array_equal(loaded.predict_proba(X), expected)
    for call in (lambda: loaded.partial_fit(X, y), lambda: model.predict(X)):
        with pytest.raises(ValueError, match="not available"):
            call()


def test_every_public_class_and_function_can_be_part_of_a_model():
    for module in (skestim, heads, skestim.hooks, metrics, skestim.nn, skestim.plot):
        public = [own for name in module.__all__ if callable(own := getattr(module, name))]
        stored = pickle.dumps(TorchClassifier(module_params={"names": public}))
        assert stored.count(b"skestim.") == stored.count(b"skestim.storage")
        assert pickle.loads(stored).module_params["names"] == public


def test_a_notebooks_class_is_not_rewritten_by_loading_and_its_data_draws_a_warning(tmp_path):
    code = """
        import warnings, joblib, torch
        from skestim import TorchRegressor
        from tests.support import plane

        X, y = plane()
        class Local(torch.nn.Linear):
            def forward(self, x):
                return super().forward(x) * 0 + SCALE

        model = TorchRegressor(Local(4, 1), scale_target=False, max_epochs=1)
        for SCALE in (1, 10):
            joblib.dump(model.fit(X, y), f"model-{SCALE}")
        assert type(joblib.load("model-1").module_) is Local
        SCALE = 5
        assert model.predict(X)[0] == 5

        with warnings.catch_warnings(record=True) as caught:
            sized = TorchRegressor(lambda: torch.nn.Linear(X.shape[1], 1), max_epochs=1)
            joblib.dump(sized.fit(X, y), "sized")
        print(caught[0].message)
    """
    assert "holds all of X" in run_python(code, cwd=tmp_path)
    models = [joblib.load(tmp_path / f"model-{scale}") for scale in (1, 10)]
    assert [model.predict(plane()[0])[0] for model in models] == [1, 10]


def test_a_hook_on_a_gradient_is_kept_by_the_fit_and_its_loss_is_announced():
    module = Net(4, 3)
    module.last.weight.register_hook(torch.zeros_like)
    model = TorchClassifier(module, max_epochs=1)
    assert torch.equal(model.fit(*blobs()).module_.last.weight, module.last.weight)
    with pytest.warns(UserWarning, match="hook on a weight"):
        pickle.dumps(model)


def test_a_class_goes_by_value_also_if_cloudpickle_changes_its_internals(tmp_path):
    code = """
        import sys, cloudpickle, joblib, torch
        from skestim import TorchClassifier

        usual = cloudpickle.Pickler.reducer_override

        def changed(self, obj):
            reduced = usual(self, obj)
            if reduced is NotImplemented or not isinstance(obj, type):
                return reduced
            return eval, ("f(*a)", {"f": reduced[0], "a": reduced[1]}), *reduced[2:]

        class Local(torch.nn.Linear):
            size = 7

        cloudpickle.Pickler.reducer_override = changed
        joblib.dump(TorchClassifier(Local(4, 3)), sys.argv[1])
    """
    run_python(code, tmp_path / "model")
    assert joblib.load(tmp_path / "model").module.size == 7


class WithHandle(TorchClassifier):
    def __getstate__(self):
        state = super().__getstate__()
        del state["handle"]
        return state


def test_a_subclass_may_leave_an_attribute_out():
    model = WithHandle(Net, max_epochs=1).fit(*blobs())
    model.handle = sys.stdout
    for loaded in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert (type(loaded), hasattr(loaded, "handle")) == (WithHandle, False)
        assert_same_weights(loaded, model)


def test_an_attribute_can_be_renamed_without_a_new_format(tmp_path):
    """Files of both versions are read by a skestim whose `Category` keeps `n_rare` elsewhere."""
    code = """
        import sys, skestim
        from skestim.storage import schema
        kind = schema.BY_NAME["column.category"]
        kind = kind._replace(fields=kind.fields.replace("n_rare", "n_rare=n_pooled"))
        schema.BY_NAME[kind.name] = schema.BY_CLASS_NAME[kind.class_name] = kind
        for path in sys.argv[1:]:
            print(*vars(skestim.load(path).encoder_._columns[2]))
    """
    old = ROOT / "tests" / "golden" / "v1" / "tabular_classifier.joblib"
    skestim.load(old).save(tmp_path / "new")
    assert (
        run_python(code, old, tmp_path / "new") == "levels n_pooled rare_share missing_share\n" * 2
    )
