"""`save` and `load`: one file with no pickle, which runs only the code that the caller allows."""

import json
import pickle
import sys
import zlib
from datetime import date
from enum import Enum
from functools import partial
from typing import NamedTuple

import joblib
import numpy as np
import pandas as pd
import pytest
import safetensors
import safetensors.torch
import torch
from sklearn.base import clone
from torch import nn
from torch.nn import functional as F

import skestim
from skestim import TorchClassifier, TorchRegressor, metrics
from skestim.storage import kinds, schema
from tests.golden import every_class, write
from tests.support import Net, assert_same_weights, blobs, linear, plane, run_python

X, Y = blobs()
BUILT_IN = {
    name: case
    for name, case in {**write.CASES, **every_class.MODELS}.items()
    if "search" not in name and name not in ("text", "users_module")
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


def fitted(*module, y=Y, **arguments):
    return TorchClassifier(*module, max_epochs=2, random_state=0, **arguments).fit(X, y)


def header_of(path):
    with safetensors.safe_open(path, "pt") as file:
        return json.loads(file.metadata()["skestim"])


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.filterwarnings("ignore:The model does not get column 'id'")
def test_a_built_in_model_comes_back_whole_and_names_no_internal_class(name, path, monkeypatch):
    model, features, y = BUILT_IN[name]
    model = clone(model).fit(features, y)
    model.save(path)
    text = json.dumps(header_of(path))
    internal = [kind.class_name for kind in schema.BY_NAME.values() if kind.name.islower()]
    assert not [name for name in internal if name[0].isupper() and f'"{name}"' in text]
    assert "skestim." not in text

    for module, attribute in [(pickle, "Unpickler"), (pickle, "loads"), (joblib, "load")]:
        monkeypatch.delattr(module, attribute)
    loaded = skestim.load(path)
    assert write.responses(loaded, features) == write.responses(model, features)
    assert_same_weights(*(m.set_params(warm_start=True).fit(features, y) for m in (loaded, model)))
    assert loaded.history_ == model.history_


@pytest.mark.filterwarnings("ignore:The model does not get column 'id'")
def test_the_schema_has_every_attribute_of_skestims_own_objects(path):
    pytest.importorskip("torchmetrics")

    def records(node):
        children = node.values() if isinstance(node, dict) else node if type(node) is list else []
        own = [node["record"]] if isinstance(node, dict) and "record" in node else []
        return own + [record for child in children for record in records(child)]

    found = []
    holders = [clone(m).fit(x, y) for m, x, y in BUILT_IN.values()]
    holders += [
        m for name, (m, _) in every_class.updated_metrics().items() if name != "torchmetrics"
    ]
    for holder in holders:
        holder.save(path)
        found += [r for r in records(header_of(path)["model"]) if "kind" in r["class"]]
    assert len({record["class"]["kind"] for record in found}) > 50
    assert [(r["class"], list(r["attributes"])) for r in found if "attributes" in r] == []


def test_other_programs_can_read_the_weights(path):
    (model := fitted(skestim.nn.MLP)).save(path)
    tensors = safetensors.torch.load_file(path)
    for name, weight in model.module_.state_dict().items():
        assert torch.equal(tensors[f"module.{name}"], weight)


@pytest.mark.parametrize(
    "y",
    [
        np.array(["é", "b", "long name"])[Y],
        np.array(["a", "b", "c"], object)[Y],
        pd.Series(Y, dtype="category", name="kind"),
        Y.astype(np.uint16),
        Y > 0,
        {"first": Y, "second": Y > 1},
    ],
)
def test_labels_and_odd_arguments_come_back_as_they_were(y, path):
    arguments = {
        "loss": partial(F.cross_entropy, weight=None, label_smoothing=0.1),
        "optimizer": torch.optim.RAdam,
        "precision": torch.float64,
        "device": torch.device("cpu"),
        "lr": np.float32(0.01),
        "model_dir": path.parent / "runs",
    }
    model = fitted(skestim.nn.MLP, y=y, **arguments).set_params(
        random_state=np.random.RandomState(3)
    )
    model.note = {1: {float("inf")}, date(2024, 3, 1): np.datetime64("2024-03-01")}
    model.note |= {frozenset([b"a"]): slice(1, None), pd.Timestamp("2024-03-01"): pd.Interval(0, 1)}
    model.save(path)
    loaded = skestim.load(path)
    np.testing.assert_equal(loaded.predict(X), model.predict(X))
    assert repr(loaded.classes_) == repr(model.classes_)
    assert all(repr(getattr(loaded, name)) == repr(value) for name, value in arguments.items())
    assert loaded.random_state.rand() == model.random_state.rand()
    assert loaded.note == model.note


def test_a_module_of_torchs_own_layers_needs_no_trust(path):
    tied = nn.Linear(8, 8)
    layers = [nn.Linear(4, 8), nn.TransformerEncoderLayer(8, 2, 8, activation="gelu"), tied, tied]
    (model := fitted(nn.Sequential(*layers, nn.BatchNorm1d(8), nn.Linear(8, 3)))).save(path)
    loaded = skestim.load(path, trusted=False).set_params(warm_start=True)
    assert loaded.module_[2] is loaded.module_[3]
    assert_same_weights(loaded.fit(X, Y), model.set_params(warm_start=True).fit(X, Y))


@pytest.mark.parametrize("module", [Net, Net(4, 3), linear])
def test_a_users_code_is_used_only_if_it_is_trusted(module, path):
    (model := fitted(module)).save(path)
    code = module if hasattr(module, "__name__") else type(module)
    name = f"tests.support.{code.__name__}"
    for refused in (None, False, ["tests.support.Other"], [nn.Linear]):
        with pytest.raises(ValueError, match=rf"trusted=\['{name}'\]"):
            skestim.load(path, refused)
    for trusted in ([name], [code], code, True):
        np.testing.assert_array_equal(
            skestim.load(path, trusted).predict_proba(X), model.predict_proba(X)
        )


class Pooling(Enum):
    MEAN, MAX = range(2)


class Sizes(NamedTuple):
    width: int
    depth: int


def test_a_module_instance_with_odd_attributes_has_its_trained_weights_under_their_names(path):
    module = Net(4, 3)
    module.pooling, module.sizes = Pooling.MAX, Sizes(3, 4)
    (model := fitted(module)).save(path)
    loaded = skestim.load(path, [Net, Pooling, Sizes]).module_
    assert (loaded.pooling, repr(loaded.sizes)) == (Pooling.MAX, "Sizes(width=3, depth=4)")
    stored = safetensors.torch.load_file(path)["module.last.weight"]
    assert torch.equal(stored, model.module_.last.weight)
    with pytest.raises(ValueError, match=r"Pass skestim\.load\(path\)"):
        fitted(Net, warm_start_from=path)
    model.module_.last.weight.register_hook(abs)
    with pytest.raises(TypeError, match="module.last.weight has a hook on its gradient"):
        model.save(path)


def test_a_search_is_saved_with_scikit_learns_own_objects_to_trust(path):
    model, features, y = write.CASES["search"]
    (search := clone(model).set_params(param_grid={"lr": [0.1]}).fit(features, y)).save(path)
    with pytest.raises(ValueError, match="trusted=.*sklearn.metrics"):
        skestim.load(path)
    np.testing.assert_equal(skestim.load(path, trusted=True).cv_results_, search.cv_results_)


def test_nothing_is_imported_before_it_is_trusted(path, monkeypatch):
    source = "import torch\nclass Loud(torch.nn.Linear): pass\n"
    (path.parent / "loud.py").write_text(source)
    monkeypatch.syspath_prepend(path.parent)
    fitted(__import__("loud").Loud(4, 3)).save(path)
    del sys.modules["loud"]
    with pytest.raises(ValueError, match="loud.Loud"):
        skestim.load(path)
    assert "loud" not in sys.modules
    assert type(skestim.load(path, ["loud.Loud"]).module_) is sys.modules.pop("loud").Loud


def test_a_notebooks_class_is_supplied(path):
    code = """
        import sys, skestim
        from tests import support

        class Net(support.Net): ...

        model = skestim.TorchClassifier(Net, max_epochs=2).fit(*support.blobs())
        model.save(sys.argv[1])
        print(model.predict_proba(support.blobs()[0])[0, 0])
    """
    expected = float(run_python(code, path))
    with pytest.raises(ValueError, match="cannot be imported here.*pass it itself"):
        skestim.load(path, trusted=True)
    assert skestim.load(path, [Net]).predict_proba(X)[0, 0] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("arguments", "place"),
    [
        (
            {"loss": lambda output, target: F.cross_entropy(output, target, reduction="none")},
            "loss",
        ),
        ({"module": nn.utils.parametrizations.weight_norm(nn.Linear(4, 3))}, "module"),
    ],
)
def test_what_needs_a_pickle_points_to_joblib_and_leaves_the_old_file(arguments, place, path):
    path.write_text("old")
    with pytest.raises(TypeError, match=f"without a pickle: arguments.{place} is .*joblib.dump"):
        fitted(**{"module": Net, **arguments}).save(path)
    assert [(file.name, file.read_text()) for file in path.parent.iterdir()] == [("model", "old")]


def test_a_file_that_is_cut_or_altered_is_refused(path):
    fitted(skestim.nn.MLP, module_params={"hidden": 4}).save(path)
    whole = path.read_bytes()
    damaged = [whole[:size] for size in (0, 7, 40, len(whole) // 2, len(whole) - 1)]
    damaged += [whole + b"more", (1 << 60).to_bytes(8, "little") + whole[8:]]
    damaged += [whole.replace(b'hidden\\":4', b'hidden\\":9')]
    for position in np.random.default_rng(0).integers(len(whole), size=200):
        damaged.append(whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :])
    for content in damaged:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="cut short or damaged|Upgrade skestim"):
            skestim.load(path, trusted=False)


def forged(path, model, version=2, foreign=()):
    """Write a file with a checksum that is right, as docs/saving.md describes it."""
    header = {"version": version, "written_by": {}, "foreign": list(foreign), "model": model}
    header["checksum"] = zlib.crc32(json.dumps([header, []]).encode())
    safetensors.torch.save_file({}, path, {"skestim": json.dumps(header)})
    return path


def array(dtype, items, shape):
    return {"array": {"id": 0, "dtype": dtype, "items": items, "shape": shape}}


@pytest.mark.parametrize(
    "model",
    [
        array("<f8", [1.0], [10**15]),
        array("U", ["x" * 100_000] + [""] * 100_000, [100_001]),
        array("V1000000000", [0] * 100, [100]),
        {"record": {"id": 0, "class": {"library": "os.system"}}},
        {"partial": [{"kind": "load"}, {"tuple": ["a pickle"]}, {"dict": {}}]},
        {"torch_dtype": "load"},
        {"__init__": 0},
    ],
)
def test_a_forged_file_takes_no_memory_and_reaches_no_function(model, path):
    assert skestim.load(forged(path, array("<f8", [1.0], [1]))).tolist() == [1.0]
    with pytest.raises(ValueError, match="cut short or damaged"):
        skestim.load(forged(path, model))


def test_a_file_from_a_later_version_is_refused(path):
    for later in (forged(path, None, version=99), forged(path.with_name("b"), {"kind": "Forest"})):
        with pytest.raises(ValueError, match="Upgrade skestim|needs a newer skestim"):
            skestim.load(later)


def test_a_pickle_does_not_pass_for_a_saved_file(path):
    disguised = path.with_suffix(".safetensors")
    for target in (path, disguised):
        joblib.dump(TorchClassifier(), target)
    for arguments in [(path, False), (path, []), (disguised,)]:
        with pytest.raises(ValueError, match="joblib.load"):
            skestim.load(*arguments)


def test_two_classes_cannot_have_one_name():
    for row, key in [(("fit", "a.Other", ""), "name"), (("other", "a.Fitted", ""), "class_name")]:
        with pytest.raises(ValueError, match="both registered as"):
            schema.index_kinds([*kinds.KINDS, row], key)


def test_equal_models_have_one_hash_so_that_pipelines_can_cache_them():
    models = [
        TorchRegressor(max_epochs=1, random_state=0, metrics=metrics.get("mae")) for _ in "ab"
    ]
    assert len({joblib.hash(model.fit(*plane())) for model in models}) == 1


def test_values_that_are_too_long_for_the_header_take_a_pickle(path):
    model = TorchClassifier(Net, module_params={"vocabulary": "x" * 100_000_100})
    assert pickle.loads(pickle.dumps(model)).module_params == model.module_params
    with pytest.raises(TypeError, match="over 100 MB.*joblib.dump"):
        model.save(path)
