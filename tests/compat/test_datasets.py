"""A torch Dataset as X."""

import os
import pickle
import random
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict
from torch import nn
from torch.nn import functional as F
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    get_worker_info,
)

from skestim import (
    BatchedGridSearchCV,
    Estimator,
    Inputs,
    TorchClassifier,
    TorchRegressor,
    array_input_fn,
    heads,
)
from skestim.hooks import Hook
from skestim.nn import MLP
from tests.inputs.two_processes import in_two_processes
from tests.plain import PLAIN, batches_of, cross_entropy, plain_loop, resumed, seeded
from tests.support import Net, Tagger, assert_same_weights, blobs, built, sequences, weights_differ

X, Y = blobs(100)
NAMES = np.array(["cat", "dog", "eel"])[Y]


class Rows(Dataset):
    def __init__(self, make=lambda x, y: (x, y), labels=Y):
        self.make, self.labels, self.n_loads = make, labels, 0

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        self.n_loads += 1
        return self.make(torch.tensor(X[row]), self.labels[row])


class Stream(IterableDataset):
    def __init__(self, rows=None):
        self.rows = rows or Rows()

    def __iter__(self):
        info = get_worker_info()
        start, step = (0, 1) if info is None else (info.id, info.num_workers)
        return (self.rows[row] for row in range(start, len(X), step))


def noisy(x, y):
    return x + torch.randn(4) + np.random.rand() + random.random(), y  # noqa: NPY002


class Seen(Hook):
    def __init__(self):
        self.rows = []

    def on_batch_end(self, run):
        distances = torch.cdist(run.batch[0], torch.tensor(X).float())
        self.rows += distances.argmin(dim=1).tolist()


@pytest.mark.parametrize(
    ("dataset", "y"),
    [
        (Rows(), None),
        (Rows(lambda x, y: x), Y),
        (Rows(lambda x, y: (x, 0)), Y),
        (Rows(lambda x, y: {"x": x, "label": y}), None),
        (Rows(lambda x, y: {"image": x.numpy(), "target": int(y)}), None),
        (list(map(Rows().__getitem__, range(100))), None),
        (TensorDataset(torch.tensor(X)), Y),
        (Stream(), None),
        (Stream(Rows(lambda x, y: (x,))), Y),
    ],
)
def test_any_form_of_item_trains_as_in_a_plain_loop(dataset, y):
    net = built(4, 3)
    model = TorchClassifier(net, **PLAIN).fit(dataset, y)
    expected = plain_loop(net, batches_of(X, Y), cross_entropy)
    assert_same_weights(model, expected, atol=1e-6)
    logits = expected(torch.tensor(X).float()).detach()
    np.testing.assert_allclose(model.predict_proba(dataset), logits.softmax(dim=1), atol=1e-5)
    assert model.score(dataset, y) == np.mean(logits.argmax(dim=1).numpy() == Y)


@pytest.mark.parametrize("module", [None, Net])
@pytest.mark.parametrize(
    ("kind", "labels", "settings"),
    [
        (TorchClassifier, NAMES, {"class_weight": "balanced"}),
        (TorchRegressor, X[:, 0] * 1000 + 5e4, {}),
    ],
)
def test_a_dataset_gives_the_fit_of_its_arrays(module, kind, labels, settings):
    model = kind(module, early_stopping=True, max_epochs=3, random_state=0, **settings)
    weights, dataset = np.arange(100.0) % 4, Rows(labels=labels)
    expected = clone(model).fit(X, labels, weights)
    model.fit(dataset, sample_weight=weights)
    assert_same_weights(model, expected, atol=1e-5)
    assert model.history_[-1]["val_loss"] == pytest.approx(expected.history_[-1]["val_loss"], 1e-4)
    assert model.score(X, labels) == pytest.approx(expected.score(dataset), abs=1e-5)
    assert model.n_features_in_ == 4


@pytest.mark.parametrize(
    ("settings", "arguments", "n_passes"),
    [
        ({}, {}, 4),
        ({}, {"y": Y}, 3),
        ({}, {"classes": [0, 1, 2]}, 3),
        ({"loss": heads.Classification(3)}, {}, 3),
    ],
)
def test_items_are_loaded_in_advance_only_to_find_the_classes(settings, arguments, n_passes):
    dataset = Rows()
    TorchClassifier(Net, **PLAIN, **settings).fit(dataset, **arguments)
    assert dataset.n_loads // len(dataset) == n_passes


@pytest.mark.parametrize("search", [GridSearchCV, BatchedGridSearchCV])
@pytest.mark.parametrize("y", [None, Y])
def test_a_search_splits_a_dataset(search, y):
    model, grid = TorchClassifier(Net, **PLAIN), {"lr": [1e-3, 0.1]}
    found = search(model, grid, cv=KFold(2)).fit(Rows(), y)
    expected = GridSearchCV(model, grid, cv=KFold(2)).fit(X, Y)
    np.testing.assert_allclose(*(s.cv_results_["mean_test_score"] for s in (found, expected)))
    loaded = pickle.loads(pickle.dumps(found))
    np.testing.assert_array_equal(loaded.predict(Rows()), expected.predict(X))


def test_items_whose_target_has_the_shape_of_their_features():
    dataset = TensorDataset(torch.tensor(X), torch.tensor(-X))
    model = TorchRegressor(Net, **PLAIN)
    predicted = cross_val_predict(model, dataset, cv=2)
    np.testing.assert_allclose(predicted, cross_val_predict(model, X, -X, cv=2), atol=1e-4)


def test_random_state_fixes_augmentation_whatever_the_workers(tmp_path):
    model = TorchClassifier(Net, **{**PLAIN, "shuffle": True})
    states = torch.get_rng_state(), random.getstate()
    alone = clone(model).fit(Rows(noisy))
    alone.predict(Rows(noisy))
    assert torch.equal(states[0], torch.get_rng_state())
    assert states[1] == random.getstate()
    assert weights_differ(alone, clone(model).fit(Rows()))
    assert_same_weights(resumed(model, tmp_path, Rows(noisy), at_step=9), alone)
    for persistent in (False, True):
        model.set_params(loader_params={"num_workers": 2, "persistent_workers": persistent})
        assert_same_weights(model.fit(Rows(noisy)), alone)
    np.testing.assert_array_equal(model.predict(Rows()), alone.predict(X))


def test_augmentation_differs_from_batch_to_batch_and_epoch_to_epoch():
    noise = []
    dataset = Rows(lambda x, y: (noise.append(np.random.rand()) or x, y))  # noqa: NPY002
    TorchClassifier(Net, **PLAIN).fit(dataset, Y)
    assert len(set(noise)) == len(noise) > 300


def share_each_batch():
    for dataset in (Rows(), Stream()):
        model = TorchClassifier(Net, **{**PLAIN, "batch_size": 33})
        alone = clone(model).fit(dataset, X_val=dataset)
        model.set_params(distributed=True, loader__pin_memory=False).fit(dataset, X_val=dataset)
        assert_same_weights(model, alone, atol=1e-6)
        assert model.history_[-1] == pytest.approx(alone.history_[-1], rel=1e-5)

        core = Estimator(Net, heads.Classification(3), optimizer="sgd", random_state=0)
        alone = clone(core).train(dataset)
        assert_same_weights(core.set_params(distributed=True).train(dataset), alone, atol=1e-6)


def test_two_processes_share_each_batch(tmp_path):
    in_two_processes(share_each_batch, tmp_path)


def test_a_sampler_keeps_its_meaning_and_never_picks_validation_rows():
    generator = torch.Generator().manual_seed(1)
    state = generator.get_state()
    sampler = WeightedRandomSampler(np.where(Y == 0, 1.0, 0.0), 200, generator=generator)
    model = TorchClassifier(
        Net, validation_fraction=0.5, max_epochs=5, random_state=0, hooks=Seen()
    )
    training_rows = set(clone(model).fit(Rows()).hooks_[0].rows)
    rows = model.set_params(loader__sampler=sampler).fit(Rows()).hooks_[0].rows
    assert set(rows) == {row for row in training_rows if Y[row] == 0}
    assert model.fit(Rows()).hooks_[0].rows == rows
    assert torch.equal(generator.get_state(), state)


def test_a_sampler_for_a_search_is_made_for_each_fold():
    model = TorchClassifier(Net, loader_params={"sampler": RandomSampler(Rows())}, **PLAIN)
    with pytest.raises(ValueError, match="lambda dataset"):
        cross_val_predict(model, Rows(), cv=2)
    model.set_params(loader__sampler=RandomSampler)
    assert np.mean(cross_val_predict(model, Rows(), cv=2) == Y) > 0.8


@pytest.mark.parametrize(
    "params", [{"drop_last": True}, {"batch_sampler": BatchSampler(range(96), 16, False)}]
)
def test_batches_are_those_of_a_data_loader(params):
    net = built(4, 3)
    model = TorchClassifier(net, loader_params=params, **PLAIN).fit(Rows())
    assert_same_weights(model, plain_loop(net, batches_of(X, Y)[:-1], cross_entropy), atol=1e-6)
    assert len(model.predict(Rows())) == 100


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(10, 2)

    def forward(self, tokens, offsets):
        return self.bag(tokens, offsets)


def in_one_row(items):
    rows, labels = zip(*items, strict=True)
    offsets = torch.tensor([0, *map(len, rows[:-1])]).cumsum(0)
    return torch.cat(list(map(torch.tensor, rows))), offsets, torch.tensor(labels)


TEXTS = [(row, row[0] % 2) for row in sequences(50)]


def test_a_collate_function_makes_inputs_with_no_axis_of_rows():
    net = seeded(Bag)
    model = TorchClassifier(net, loader_params={"collate_fn": in_one_row}, **PLAIN).fit(TEXTS)
    loader = DataLoader(TEXTS, 16, collate_fn=in_one_row)
    expected = plain_loop(net, loader, lambda net, a, b, y: F.cross_entropy(net(a, b), y))
    assert_same_weights(model, expected, atol=1e-6)
    np.testing.assert_array_equal(model.predict(TEXTS), expected(*in_one_row(TEXTS)[:2]).argmax(1))


def test_a_collate_function_that_sorts_cannot_mix_up_predictions():
    def by_length(items):
        return in_one_row(sorted(items, key=lambda item: len(item[0])))

    model = TorchClassifier(Bag, loader_params={"collate_fn": by_length}, **PLAIN).fit(TEXTS)
    assert 0 < model.score(TEXTS) <= 1
    with pytest.raises(ValueError, match="changes the order"):
        model.predict(TEXTS)


def test_sequences_with_a_label_for_each_step():
    tokens = sequences(40)
    tags = [[token % 3 for token in row] for row in tokens]
    items = [(torch.tensor(a), torch.tensor(b)) for a, b in zip(tokens, tags, strict=True)]

    def pad(items):
        fields = zip(zip(*items, strict=True), (0, -100), strict=True)
        return [nn.utils.rnn.pad_sequence(rows, True, fill) for rows, fill in fields]

    model = TorchClassifier(seeded(Tagger, 10, 3), **PLAIN)
    expected = clone(model).fit(tokens, tags)
    assert_same_weights(model.fit(items), expected, atol=1e-6)
    assert list(map(list, model.predict(items))) == list(map(list, expected.predict(tokens)))
    assert_same_weights(model.set_params(loader__collate_fn=pad).fit(items), expected, atol=1e-6)


def test_an_endless_dataset_trains_for_some_steps():
    class Endless(IterableDataset):
        def __iter__(self):
            while True:
                yield from Stream()

    model = TorchClassifier(Net, random_state=0).fit(Endless(), classes=[0, 1, 2], steps=40)
    assert model.global_step_ == 40
    assert model.score(X, Y) > 0.9
    with pytest.raises(ValueError, match="Give them to fit as classes"):
        model.fit(Endless(), steps=40)


def test_workers_read_an_iterable_for_training_and_not_for_prediction():
    model = TorchClassifier(Net, loader_params={"num_workers": 2}, hooks=Seen(), **PLAIN)
    assert sorted(model.fit(Stream()).hooks_[0].rows) == sorted(list(range(100)) * 3)
    np.testing.assert_array_equal(model.predict(Stream()), model.predict(X))


def dies(x, y):
    return os._exit(1) if get_worker_info() is not None and y == 2 else (x, y)


@pytest.mark.parametrize(
    ("dataset", "settings", "message"),
    [
        (Stream(), {"early_stopping": True}, "no length or index"),
        (Rows(lambda x, y: x), {}, "dataset X gives no labels"),
        (Rows(), {"loader__collate_fn": lambda items: items[0][0]}, "collate_fn gives no labels"),
        (Rows(), {"loader__collate_fn": lambda items: (X[:9], Y[:9])}, "9 labels for 16 items"),
        (Rows(lambda x, y: (x, y, 7)), {}, "3 fields"),
        (Rows(lambda x, y: ("text", y)), {}, "not numbers"),
        (Rows(dies), {"loader__num_workers": 1}, "worker.*exited unexpectedly"),
        (Rows(), {"loader__batch_size": 8}, "estimator's batch_size"),
        (Rows(), {"loader__workers": 8}, "no setting 'workers'"),
        (DataLoader(Rows()), {}, "Pass its dataset"),
    ],
)
def test_bad_input_is_named_and_the_earlier_fit_stays(dataset, settings, message):
    model = TorchClassifier(Net, **PLAIN).fit(X, Y)
    before = pickle.loads(pickle.dumps(model))
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        model.set_params(**settings).fit(dataset)
    assert_same_weights(model, before)


def test_a_stream_that_can_be_read_once_loses_no_item():
    class Once(IterableDataset):
        def __init__(self):
            self.items = iter(Stream())

        def __iter__(self):
            yield from self.items

    model = TorchClassifier(Net, **PLAIN)
    expected = clone(model).partial_fit(X, Y)
    assert_same_weights(model.partial_fit(Once(), classes=[0, 1, 2]), expected, atol=1e-6)
    assert model.evaluate(Once()) == pytest.approx(expected.evaluate(X, Y))
    with pytest.raises(ValueError, match="start anew"):
        model.fit(Once())


def test_a_tuple_of_labels_is_several_outputs_and_text_beside_the_features_is_left_out():
    class Two(nn.Module):
        def __init__(self, n_outputs):
            super().__init__()
            self.nets = nn.ModuleList(Net(4, n) for n in n_outputs)

        def forward(self, image):
            return tuple(net(image) for net in self.nets)

    model = TorchClassifier(Two, **PLAIN)
    expected = clone(model).fit(X, (Y, Y % 2))
    model.fit(Rows(lambda x, y: ({"image": x, "path": "a.png"}, (y, y % 2))))
    assert_same_weights(model, expected, atol=1e-6)


def test_what_may_be_a_mistake_draws_a_warning():
    with pytest.warns(UserWarning, match="differs from the labels"):
        TorchClassifier(Net, **PLAIN).fit(Rows(), Y[::-1])
    with pytest.warns(UserWarning, match="read into memory only once"):
        TorchClassifier(max_epochs=1).fit(Rows(noisy))
    model = TorchClassifier(Net, loader_params={"sampler": RandomSampler(Rows())}, **PLAIN)
    with pytest.warns(UserWarning, match="holds a whole Rows"):
        pickle.dumps(model.fit(Rows()))


def test_tuples_of_like_tensors_beside_y_are_still_the_rows_of_a_matrix():
    rows = [tuple(torch.tensor(row).view(2, 2)) for row in X]
    model = TorchClassifier(nn.Sequential(nn.Flatten(), built(4, 3)), **PLAIN)
    assert_same_weights(clone(model).fit(rows, Y), model.fit(X.reshape(-1, 2, 2), Y))


def module_with(arguments, expression):
    """Return a linear module whose ``forward`` has these arguments, and reads X as `expression`."""

    class Linear(nn.Module):
        def __init__(self, n_outputs=3):
            super().__init__()
            self.layer = built(4, n_outputs)

    namespace = {"cat": lambda *parts: torch.cat(parts, dim=1)}
    Linear.forward = eval(f"lambda self, {arguments}: self.layer({expression})", namespace)
    return Linear


def side_by_side(x, y):
    return x[:1], x[1:], y


def named(x, y):
    return {"a": x[:1], "b": x[1:], "label": y}


def lone(x, y):
    return {"image": x, "label": y, "path": "a.png"}


@pytest.mark.parametrize(
    ("make", "arguments", "expression"),
    [
        (side_by_side, "a, b", "cat(a, b)"),
        (side_by_side, "source, target", "cat(source, target)"),
        (side_by_side, "*parts", "cat(*parts)"),
        (side_by_side, "x, mask", "cat(x, mask)"),
        (lambda x, y: ((x[:1], x[1:]), y), "x, y", "cat(x, y)"),
        (named, "b, a", "cat(a, b)"),
        (named, "batch", "cat(batch['a'], batch['b'])"),
        (named, "anything", "cat(anything.a, anything.b)"),
        (lone, "x", "x"),
        (lone, "inputs", "inputs"),
        (lone, "text=None, image=None", "image"),
        (lone, "text=None, **others", "others['image']"),
        (lone, "batch", "batch['image']"),
        (lone, "anything", "cat(*anything.values())"),
    ],
)
def test_the_inputs_do_not_depend_on_names_or_on_how_the_module_is_given(
    make, arguments, expression
):
    cls, settings = module_with(arguments, expression), {**PLAIN, "max_epochs": 1}
    expected = TorchClassifier(built(4, 3), **settings).fit(X, Y).predict_proba(X)
    for module, y in [(cls, None), (cls(), Y), (partial(cls, 3), None), (lambda: cls(), Y)]:
        model = TorchClassifier(module, **settings).fit(Rows(make), y)
        np.testing.assert_allclose(model.predict_proba(Rows(make)), expected, atol=1e-5)


class ByName(Net):
    def forward(self, other=None, image=None):
        return super().forward(image)


@pytest.mark.parametrize("encode", [False, True])
def test_the_only_input_of_a_dict_is_sized_as_an_array_and_keeps_its_name(encode):
    model = TorchClassifier(ByName, encode=encode, **PLAIN).fit(Rows(lone))
    expected = TorchClassifier(Net, encode=encode, **PLAIN).fit(X, Y)
    loaded = pickle.loads(pickle.dumps(model))
    for given in (X, Inputs(image=X), {"image": X}):
        found = loaded.predict_proba(given)
        np.testing.assert_allclose(found, expected.predict_proba(X), atol=1e-5)
    loaded.partial_fit(Inputs(image=X), Y)
    assert_same_weights(loaded, expected.partial_fit(X, Y), atol=1e-5)
    for misnamed in ({"other": X}, Rows(lambda x, y: {"other": x})):
        with pytest.raises(ValueError, match="'other'"):
            loaded.predict(misnamed)


@pytest.mark.parametrize("kind", [TorchClassifier, TorchRegressor])
@pytest.mark.parametrize(
    "make", [lambda x, y: (x, y, 0.5), lambda x, y: (x, y, 2), lambda x, y: (x, x[:2], 0.5)]
)
def test_a_factory_never_learns_to_predict_the_weight_from_the_label(kind, make):
    with pytest.raises(ValueError, match="weights as sample_weight"):
        kind(lambda n_features, n_outputs: MLP(n_features, n_outputs), **PLAIN).fit(Rows(make))


@pytest.mark.parametrize("second", ["b", "y", "mask"])
def test_with_y_the_last_field_is_an_input_if_forward_requires_it(second):
    cls, pairs = module_with(f"a, {second}", f"cat(a, {second})"), Rows(lambda x, y: (x[:1], x[1:]))
    expected = TorchClassifier(built(4, 3), **PLAIN).fit(X, Y).predict_proba(X)
    model = TorchClassifier(cls, **PLAIN).fit(pairs, Y)
    np.testing.assert_allclose(model.predict_proba(pairs), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("module", "make", "message"),
    [
        (lambda: module_with("a, b", "a")(), lambda x, y: (x, x), r"as \(\(first, second\),\)"),
        (module_with("x, lengths", "x"), lambda x, y: (x, 4), "may be another label or"),
        (lambda: built(4, 3), lambda x, y: (x, y, 0.5), "weights as sample_weight"),
        (module_with("x, labels=None", "x"), lambda x, y: (x, y, 0.5), "weights as sample_weight"),
        (None, lambda x, y: (x, y, 0.5), "weights as sample_weight"),
        (built(4, 3), named, "has none of these names"),
    ],
)
def test_items_that_are_ambiguous_get_the_remedy(module, make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TorchClassifier(module, **PLAIN).fit(Rows(make), Y)


@pytest.mark.parametrize("dataset", [Rows(), Rows(lambda x, y: {"x": x, "label": y}), Stream()])
def test_the_core_reads_a_dataset_as_it_does_its_arrays(dataset):
    def trained(*data):
        core = Estimator(module_with("x", "x"), heads.Classification(3), optimizer="sgd", lr=0.05)
        return core.train(array_input_fn(*data, batch_size=16), epochs=2)

    assert_same_weights(trained(dataset), trained(X, Y), atol=1e-6)


def test_the_core_sees_a_dataset_grow():
    class Growing(Rows):
        def __len__(self):
            return self.size

    dataset, core = Growing(), Estimator(Net, heads.Classification(3))
    dataset.size = 20
    input_fn = array_input_fn(dataset, batch_size=10)
    core.train(input_fn)
    dataset.size = 50
    assert core.train(input_fn).global_step_ == 2 + 5


def jittered(x, y):
    return x + torch.randn(4), y


class NoisyStream(IterableDataset):
    def __iter__(self):
        return (jittered(*Rows()[row]) for row in torch.randperm(len(X)).tolist())


@pytest.mark.parametrize("dataset", [Rows(jittered), NoisyStream()])
def test_the_core_goes_on_within_an_epoch_of_a_random_dataset(dataset):
    whole, in_parts = (Estimator(Net, heads.Classification(3), random_state=0) for _ in range(2))
    whole.train(dataset, steps=10)
    assert_same_weights(in_parts.train(dataset, steps=6).train(dataset, steps=4), whole)
