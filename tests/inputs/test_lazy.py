"""Cross-validation and searches keep a `LazyDataset` lazy, and its augmentation fresh."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.model_selection import (
    GridSearchCV,
    KFold,
    cross_val_predict,
    cross_val_score,
    cross_validate,
    train_test_split,
)
from torch.utils.data import Dataset, Subset

from skestim import BatchedGridSearchCV, LazyDataset, TorchClassifier
from tests.inputs.test_loader_traps import Lines, Seen
from tests.support import Net, blobs

X, Y = blobs(60)
MODEL = TorchClassifier(Net, max_epochs=2, batch_size=10, early_stopping=False, random_state=0)


class Jittered(Dataset):
    def __init__(self, noise=0.1):
        self.noise, self.n_read = noise, 0

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        self.n_read += 1
        return np.float32(X[row] + np.random.normal(0, self.noise)), Y[row]  # noqa: NPY002


def test_a_split_loads_nothing():
    training, test = train_test_split(LazyDataset(data := Jittered(0)), stratify=Y)
    assert data.n_read == 0
    assert sorted([*training.indices, *test.indices]) == list(range(60))
    assert [label for _, label in test] == Y[test.indices].tolist()


@pytest.mark.parametrize("y", [None, Y])
def test_each_epoch_of_a_fold_has_new_items(y):
    model = clone(MODEL).set_params(hooks=Seen())
    folds = cross_validate(model, LazyDataset(Jittered()), y, cv=2, return_estimator=True)
    for fitted in folds["estimator"]:
        assert np.unique(fitted.hooks_[0].epochs).size == 60


def test_predictions_are_those_of_a_loop_over_subsets():
    data, expected = Jittered(0), np.zeros((60, 3))
    for train, test in KFold(3).split(X):
        expected[test] = clone(MODEL).fit(Subset(data, train)).predict_proba(Subset(data, test))
    predicted = cross_val_predict(MODEL, LazyDataset(data), Y, cv=KFold(3), method="predict_proba")
    np.testing.assert_allclose(predicted, expected, atol=1e-6)


@pytest.mark.parametrize(("kind", "n_jobs"), [(GridSearchCV, 2), (BatchedGridSearchCV, 1)])
def test_a_search_has_the_scores_of_cross_validation(kind, n_jobs):
    data, model = LazyDataset(Jittered()), clone(MODEL).set_params(scoring="log_loss", lr=0.01)
    search = kind(model, {"lr": [0.01, 0.1]}, cv=2, n_jobs=n_jobs).fit(data)
    expected = cross_val_score(model, data, cv=2).mean()
    assert search.cv_results_["mean_test_score"][0] == pytest.approx(expected, rel=1e-4)
    assert search.predict(data).shape == (60,)


@pytest.mark.parametrize("kind", [GridSearchCV, BatchedGridSearchCV])
def test_a_plain_dataset_warns_only_if_its_items_are_random(kind):
    search = kind(MODEL, {"lr": [0.01]}, cv=2, error_score="raise")
    with pytest.warns(UserWarning, match=r"same ones. Pass it as skestim.LazyDataset\(dataset\)"):
        search.fit(Jittered())
    search.fit(Jittered(0))


def test_a_stream_is_refused():
    with pytest.raises(TypeError, match="no index"):
        LazyDataset(Lines())
