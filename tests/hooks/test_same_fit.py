"""`resume="auto"` resumes only the same fit, and `resume=True` refuses edited code."""

import json
import random
import shutil
import sys
from collections import defaultdict
from functools import partial
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from torch.utils.data import DataLoader, TensorDataset

from skestim import Estimator, Recipe, TorchClassifier, TorchRegressor, array_input_fn, heads, nn
from skestim.hooks import Hook
from tests.golden import write
from tests.support import Net, assert_same_weights, blobs, built, plane, run_python, weights_differ

X, Y = blobs(48)
SCRIPT = """
import argparse, torch
from skestim.hooks import Hook

SCALE, SETTINGS, UNUSED = 1.0, {"shift": 0.0, "kinds": {"a", "b", "c"}}, []
args = argparse.Namespace(gain=1.0, run_name="monday")

def squash(x):
    return torch.tanh(x)

class Block(torch.nn.Linear):
    slope = 1.0

    def forward(self, x):
        return super().forward(x) * self.slope

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.activation = Block(4, 3), torch.sin
        self.block.register_forward_hook(lambda layer, inputs, output: output + 0)

    def forward(self, x):
        return self.activation(squash(self.block(x))) * SCALE * args.gain + SETTINGS["shift"]

def penalty(output):
    return output.square().sum(1)

class Loss:
    def __init__(self, weight):
        self.weight = weight

    def __call__(self, output, target):
        losses = torch.nn.functional.cross_entropy(output, target, reduction="none")
        return losses + self.weight * penalty(output)

    def __repr__(self):
        return "Loss"

class Descent(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1, weight_decay=0):
        super().__init__(params, {"lr": lr})

    def step(self, closure):
        closure()
        for group in self.param_groups:
            for weight in group["params"]:
                weight.data -= group["lr"] * weight.grad

def decay(done):
    return 1 - done

class Shrink(Hook):
    def __init__(self, factor):
        self.factor = factor

    def on_epoch_begin(self, run):
        run.module.block.bias.data *= self.factor

def anneal(run):
    SETTINGS["shift"] = 0.0 * run.epoch

arguments = dict(
    module=Net, loss=Loss(0.01), optimizer=Descent, schedule=lambda done: decay(done), lr=0.1,
    hooks=[Shrink(0.9), anneal, lambda run: "watching"], max_epochs=2, random_state=0,
)
"""


class Counting(Hook):
    steps = 0

    def on_batch_end(self, run):
        self.steps += 1


def scripted(folder, *edit):
    assert not edit or edit[0] in SCRIPT
    exec(SCRIPT.replace(*edit) if edit else SCRIPT, namespace := {"__name__": "__main__"})
    namespace["arguments"]["hooks"].append(Counting())
    return TorchClassifier(**namespace["arguments"], model_dir=folder)


def is_resumed(model, *data):
    return not model.fit(*data or (X, Y), resume="auto").hooks_[-1].steps


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return scripted(tmp_path_factory.mktemp("runs")).fit(X, Y).model_dir


@pytest.fixture
def runs(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "runs")


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("* SCALE", "* -SCALE", "Net.forward"),
        ("torch.tanh", "torch.sigmoid", "squash"),
        ("* self.slope", "/ self.slope", "Block.forward"),
        ("output + 0", "output + 1", "<lambda>', 'Net.__init__"),
        ("torch.sin", "torch.cos", "Net.__init__"),
        ("square()", "abs()", "penalty"),
        ("-= group", "+= group", "Descent.step"),
        ("1 - done", "1 - done / 2", "decay"),
    ],
)
def test_edited_code_is_another_fit(runs, old, new, named):
    with pytest.raises(ValueError, match=f"the code of '{named}' has changed.*warm_start_from"):
        scripted(runs, old, new).fit(X, Y, resume=True)
    fresh = scripted(None, old, new).fit(X, Y)
    assert_same_weights(scripted(runs, old, new).fit(X, Y, resume="auto"), fresh)
    assert len(list(runs.iterdir())) == 2


@pytest.mark.parametrize(
    "edit",
    [
        ("= 1.0, {", "= 2.0, {"),
        ('"shift": 0.0', '"shift": 0.5'),
        ("gain=1.0", "gain=2.0"),
        ("slope = 1.0", "slope = 2.0"),
        ("Loss(0.01)", "Loss(0.02)"),
        ("Shrink(0.9)", "Shrink(0.5)"),
        ("*= self.factor", "/= self.factor"),
        ("0.0 * run.epoch", "0.1 * run.epoch"),
        ("monday", "tuesday"),
        ('"watching"', '"looking"'),
        ("max_epochs=2", "max_epochs=3"),
        ("max_epochs=2", "max_epochs=2, max_time=100"),
    ],
)
def test_other_values_hooks_or_budgets_are_another_fit(runs, edit):
    assert scripted(runs, *edit).fit(X, Y, resume="auto").hooks_[-1].steps
    assert len(list(runs.iterdir())) == 2


@pytest.mark.parametrize(
    "edit",
    [
        ("def squash(x):", '\n\n# A comment.\ndef squash(x):\n    """A docstring."""\n'),
        ("tanh(x)", "tanh(\n        x,\n    )"),
        ("}, []", "}, [1, 2]"),
        ("lr=0.1,\n", "lr=0.1, verbose=True, metrics='accuracy', keep_checkpoints=1,\n"),
    ],
)
def test_what_does_not_change_the_fit_does_not_stop_it_from_resuming(runs, edit):
    assert is_resumed(scripted(runs, *edit))


def test_the_same_classes_are_the_same_fit_once_they_have_been_used(tmp_path):
    class Inheriting(torch.optim.SGD):
        pass

    for model in (scripted(tmp_path), small(tmp_path, optimizer=Inheriting)):
        assert [is_resumed(model), is_resumed(model)] == [False, True]


def test_another_process_resumes(runs):
    code = """
        import sys
        from tests.hooks.test_same_fit import is_resumed, scripted
        print(is_resumed(scripted(sys.argv[1])))
    """
    assert run_python(code, runs, env={"PYTHONHASHSEED": "7"}) == "True\n"


def test_edited_code_can_be_resumed_on_purpose(runs):
    path = next(runs.glob("*/run.json"))
    run = json.loads(path.read_text())
    edited = scripted(runs, "torch.tanh(x)", "x.tanh()")
    path.write_text(json.dumps(run | {"python": "3.8"}))
    with pytest.warns(UserWarning, match="Python 3.8, so skestim cannot tell"):
        edited.fit(X, Y, resume=True)
    del run["code"]
    path.write_text(json.dumps(run))
    assert edited.fit(X, Y, resume=True).hooks_[-1].steps == 0


def small(folder, module=Net, **arguments):
    settings = {"max_epochs": 2, "random_state": 0, "hooks": Counting(), **arguments}
    return TorchClassifier(module, model_dir=folder, **settings)


def test_a_grid_over_the_budget_has_the_scores_of_fresh_fits(tmp_path):
    def scores(folder, **arguments):
        search = GridSearchCV(small(folder), {"max_epochs": [3, 1]}, cv=2, scoring="neg_log_loss")
        return search.fit(X, Y, **arguments).cv_results_["mean_test_score"]

    for _ in range(2):
        np.testing.assert_array_equal(scores(tmp_path, resume="auto"), scores(None))
    assert len(list(tmp_path.iterdir())) == 5


def test_a_fit_that_was_made_longer_is_not_the_long_fit(tmp_path):
    small(tmp_path).fit(X, Y).set_params(max_epochs=4).fit(X, Y, resume=True)
    long = small(tmp_path, max_epochs=4).fit(X, Y, resume="auto")
    assert_same_weights(long, small(None, max_epochs=4).fit(X, Y))


@pytest.mark.parametrize("seed", [0, None])
@pytest.mark.parametrize("as_module", [lambda net: net, lambda net: lambda: net])
def test_other_starting_weights_are_another_fit(tmp_path, seed, as_module):
    modules = [as_module(built(4, 3, seed=start)) for start in (1, 2, 1)]
    models = [small(tmp_path, module, random_state=seed) for module in modules]
    assert list(map(is_resumed, models)) == [False, False, True]


def test_a_warm_fit_does_not_resume_the_fit_before_it(tmp_path):
    warm, plain = (small(folder, warm_start=True).fit(X, Y) for folder in (tmp_path, None))
    assert_same_weights(warm.fit(X, Y, resume="auto"), plain.fit(X, Y))


def test_tables_that_are_encoded_alike_are_other_data(tmp_path):
    tables = [pd.DataFrame({"kind": np.array(list(names))[Y]}) for names in ("abc", "abd", "abc")]
    resumed = [is_resumed(small(tmp_path, random_state=None), table, Y) for table in tables]
    assert resumed == [False, False, True]


def train(folder, input_fn):
    core = Estimator(Net, heads.Classification(3), model_dir=folder, hooks=Counting())
    return core.train(input_fn, resume="auto").hooks_[0].steps


def test_every_row_of_a_dataset_of_tensors_counts(tmp_path):
    def loader(rows):
        return DataLoader(TensorDataset(torch.tensor(rows), torch.tensor(Y)), 16, shuffle=True)

    other = X + (np.arange(48) == 1)[:, None]
    assert [train(tmp_path, loader(rows)) for rows in (X, other, X)] == [3, 3, 0]


def test_a_generator_is_never_taken_for_the_same_data(tmp_path):
    assert train(tmp_path, lambda: iter([(X, Y)])) == 1
    with pytest.warns(UserWarning, match="starts afresh, since a generator.*resume=True"):
        assert train(tmp_path, lambda: iter([(-X, Y)])) == 1


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_run_of_an_earlier_release_is_resumed_only_on_request(version, tmp_path):
    model = write.checkpointed(shutil.copytree(write.ROOT / version / "runs", tmp_path / "runs"))
    data = write.X, write.X[:, 0], write.ROWS + 1
    for change in ({"module__dropout": 0.1}, {"lr": 0.5}):
        with pytest.raises(ValueError, match="were made with other (model|lr)"):
            clone(model).set_params(**change).fit(*data, resume=True)
    with pytest.warns(UserWarning, match="starts afresh, since an earlier skestim.*resume=True"):
        model.fit(*data, resume="auto")
    assert model.checkpoint_dir_.name != "run"


def test_a_run_goes_on_in_its_own_units(tmp_path):
    def positive(n_features):
        return torch.nn.Sequential(torch.nn.Linear(n_features, 1), torch.nn.Softplus())

    features, y = plane()
    model = TorchRegressor(positive, max_epochs=3, model_dir=tmp_path / "a", random_state=0)
    expected = clone(model).set_params(scale_target=True).fit(features, y + 9).predict(features)
    for _ in range(2):
        predictions = model.fit(features, y + 9, resume=True).predict(features)
        np.testing.assert_array_equal(predictions, expected)
    model.set_params(model_dir=tmp_path / "b").fit(features, y + 9)
    with pytest.raises(ValueError, match="were made with other.*scale_target"):
        model.set_params(scale_target=True).fit(features, y + 9, resume=True)


def test_a_run_of_the_second_release_goes_on_in_the_units_that_it_noted(tmp_path):
    runs = shutil.copytree(write.ROOT / "v2" / "runs", tmp_path / "runs")
    run = json.loads((path := runs / "run" / "run.json").read_text())
    run["identity"]["scale_target"] = "{None: 'none'}"
    path.write_text(json.dumps(run))
    model = write.checkpointed(runs).fit(write.X, write.X[:, 0], write.ROWS + 1, resume=True)
    outputs = model.predict_outputs(write.X)
    np.testing.assert_allclose(model.predict(write.X), np.ravel(outputs), atol=1e-6)


@pytest.mark.parametrize("module", [Net, nn.MLP])
def test_a_module_is_not_known_by_how_it_prints(module, tmp_path, monkeypatch):
    small(tmp_path, module).fit(X, Y)
    monkeypatch.setattr(torch.nn.Linear, "extra_repr", lambda _: "as another torch prints it")
    assert not small(tmp_path, module).fit(X, Y, resume=True).hooks_[0].steps


@pytest.mark.parametrize("other", [torch.nn.Dropout(0.2), torch.nn.AlphaDropout(0.1)])
def test_an_instance_is_known_by_its_layers_and_their_arguments(other, tmp_path):
    def model(layer):
        return small(tmp_path, torch.nn.Sequential(layer, built(4, 3)))

    model(torch.nn.Dropout(0.1)).fit(X, Y)
    with pytest.raises(ValueError, match="other model"):
        model(other).fit(X, Y, resume=True)


def test_a_partial_is_known_by_its_positional_arguments_too(tmp_path):
    def scaled(factor):
        net = Net(4, 3)
        net.factor = factor
        return net

    small(tmp_path, partial(scaled, 1)).fit(X, Y)
    with pytest.raises(ValueError, match="other model"):
        small(tmp_path, partial(scaled, 2)).fit(X, Y, resume=True)


def test_a_factorys_recipe_is_part_of_the_fit(tmp_path):
    def model(lr):
        (factory := partial(Net, hidden=4)).recipe = Recipe(lr=lr)
        return small(tmp_path, factory)

    assert [is_resumed(model(lr)) for lr in (0.1, 0.2, 0.1)] == [False, False, True]
    with pytest.raises(ValueError, match="other recipe"):
        model(0.3).fit(X, Y, resume=True)


def test_what_an_object_has_counted_does_not_stop_it_from_being_resumed(tmp_path):
    class Shift:
        def __init__(self, by):
            self.by, self.n_calls = by, 0

        def __call__(self, x, y):
            self.n_calls += 1
            return x + self.by, y

    model = small(tmp_path, batch_transform=Shift(1)).fit(X, Y)
    assert not model.fit(X, Y, resume=True).hooks_[0].steps
    with pytest.raises(ValueError, match="other batch_transform"):
        model.set_params(batch_transform=Shift(2)).fit(X, Y, resume=True)


class WithPrior(Net):
    def forward(self, x):
        return super().forward(x) * self.prior.stddev


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net.body.requires_grad_(False),
        lambda net: setattr(net, "prior", torch.distributions.Normal(0, 2.0)),
    ],
)
def test_an_instance_that_differs_in_more_than_weights_is_another_fit(change, tmp_path):
    net = WithPrior(4, 3)
    net.prior = torch.distributions.Normal(0, 1.0)
    model = TorchClassifier(net, max_epochs=2, random_state=0, model_dir=tmp_path).fit(X, Y)
    change(net)
    expected = clone(model).set_params(model_dir=None).fit(X, Y)
    assert_same_weights(model.fit(X, Y, resume="auto"), expected)


class SetsRate(Hook):
    def __init__(self, lr):
        self._lr = lr

    def on_epoch_begin(self, run):
        run.optimizer.param_groups[0]["lr"] = self._lr


class Settings(dict):
    pass


def set_rate(run, lr):
    run.optimizer.param_groups[0]["lr"] = lr


def with_attribute(lr):
    def hook(run):
        set_rate(run, hook.lr)

    hook.lr = lr
    return hook


def by_computed_name(lr):
    settings = SimpleNamespace(rate=lr)
    return lambda run: set_rate(run, getattr(settings, "etar"[::-1]))


def in_dict_subclass(lr):
    (settings := Settings()).lr = lr
    return lambda run: set_rate(run, settings.lr)


def in_array(lr):
    rates = np.array([lr])
    return lambda run: set_rate(run, rates.item())


def holding(value, read):
    return lambda run: set_rate(run, read(value))


HOOKS = {
    "private attribute": SetsRate,
    "closure": lambda lr: lambda run: set_rate(run, lr),
    "default": lambda lr: lambda run, lr=lr: set_rate(run, lr),
    "partial": lambda lr: partial(set_rate, lr=lr),
    "method": lambda lr: SetsRate(lr).on_epoch_begin,
    "function attribute": with_attribute,
    "computed name": by_computed_name,
    "dict subclass": in_dict_subclass,
    "array": in_array,
    "generator": lambda lr: holding((lr for _ in range(9)), next),
    "index": lambda lr: holding(pd.Series([0], [lr]), lambda rates: rates.index[0]),
    "defaultdict": lambda lr: holding(defaultdict(lambda: lr), lambda rates: rates["any"]),
    "proxy": lambda lr: holding(MappingProxyType({0: lr}), lambda rates: rates[0]),
}


@pytest.mark.parametrize("kind", HOOKS)
def test_every_hook_counts_with_its_arguments(kind, tmp_path):
    def model(lr, folder):
        return small(folder, hooks=[HOOKS[kind](lr), Counting()], schedule="constant")

    slow, quick = model(1e-5, tmp_path), model(0.1, tmp_path)
    assert [is_resumed(slow), is_resumed(quick)] == [False, False]
    assert weights_differ(quick, slow)
    assert is_resumed(model(1e-5, tmp_path))


def test_a_hook_that_is_given_to_train_counts_too(tmp_path):
    def n_steps(lr):
        core = Estimator(Net, heads.Classification(3), model_dir=tmp_path, hooks=Counting())
        return core.train(array_input_fn(X, Y), hooks=SetsRate(lr), resume="auto").hooks_[0].steps

    assert [bool(n_steps(lr)) for lr in (0.1, 0.2, 0.1)] == [True, True, False]


def test_settings_that_a_function_imports_as_it_runs_count(tmp_path, monkeypatch):
    def hook(run):
        from my_settings import RATE

        set_rate(run, RATE)

    def model(rate):
        (tmp_path / "my_settings.py").write_text(f"RATE = {rate}")
        sys.modules.pop("my_settings", None)
        return small(tmp_path / "runs", hooks=[hook, Counting()])

    monkeypatch.syspath_prepend(tmp_path)
    assert [is_resumed(model(rate)) for rate in (0.1, 0.25, 0.1)] == [False, False, True]


def test_the_state_of_the_global_generators_does_not_count(tmp_path):
    draws = [random.random, np.random.rand]

    def jitter(x, y):
        return x + sum(draw() for draw in draws), y

    assert not is_resumed(small(tmp_path, batch_transform=jitter))
    jitter(0, 0)
    assert is_resumed(small(tmp_path, batch_transform=jitter))
