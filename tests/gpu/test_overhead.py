"""What a fit asks of a GPU besides its graphs, as the simulated device counts it."""

from collections import Counter

import numpy as np
import pytest
from sklearn.model_selection import ShuffleSplit

from skestim import BatchedGridSearchCV, TorchClassifier, TorchRegressor, nn
from tests.support import REPLAY, Net, blobs

pytestmark = [pytest.mark.gpu, pytest.mark.simulated("cuda")]


def alone(kind, *module, **arguments):
    def fit(X, y, **budget):
        model = kind(*module, **arguments, **budget, **REPLAY, random_state=0)
        assert model.fit(X, y, 1 + y).step_report_ == "replayed"
        return model.global_step_

    return fit


def stack_of_20(**arguments):
    def fit(X, y, **budget):
        model = TorchClassifier(Net, **arguments, **budget, **REPLAY, random_state=0)
        grid, splits = {"lr": np.linspace(0.001, 0.01, 10)}, ShuffleSplit(2, random_state=0)
        search = BatchedGridSearchCV(model, grid, cv=splits, refit=False, scoring=steps).fit(X, y)
        assert search.stacks_ == [{"n_fits": 20, "note": "stacked"}]
        return search.best_score_

    return fit


def steps(model, X, y):
    assert model.step_report_ == "replayed"
    return model.global_step_


WATCHED = {"early_stopping": True, "patience": 100, "metrics": ["roc_auc", "f1_macro"]}
FITS = {
    "an MLP": alone(TorchClassifier, nn.MLP),
    "an MLP with clipping and metrics": alone(TorchClassifier, nn.MLP, clip_norm=1, **WATCHED),
    "the default classifier": alone(TorchClassifier),
    "the default regressor": alone(TorchRegressor),
    "a stack of 20": stack_of_20(),
    "a stack of 20 with clipping and metrics": stack_of_20(clip_norm=1, **WATCHED),
}


def counted(sim, case, batch_size, n_epochs):
    sim.counts.clear()
    # A stack needs more steps, to outweigh those that its fits make alone.
    n_steps = FITS[case](
        *blobs(480 if "stack" in case else 240), batch_size=batch_size, max_epochs=n_epochs
    )
    return Counter(sim.counts, steps=n_steps)


@pytest.mark.parametrize("case", FITS)
def test_a_step_is_a_graph_and_three_launches_and_an_epoch_two_reads(case, sim):
    base, more_epochs = counted(sim, case, 16, 3), counted(sim, case, 16, 6)
    # The same rows, so that the passes for validation and for intervals cancel out. Members copy
    # their weights in some epochs and not in others, which more steps even out.
    more_steps = counted(sim, case, 2 if "default" in case else 6 if "stack" in case else 4, 3)

    by_step = more_steps - base
    assert by_step["replays"] >= by_step["steps"] - 3 > 100  # A last batch may be short.
    # Rounded, since a schedule may repeat a rate in one of the fits, and so skip a launch.
    assert round((by_step["launches"] + by_step["transfers"]) / by_step["steps"], 1) <= 3
    assert 3 <= more_epochs["reads"] - base["reads"] <= 2 * 3


def test_the_streams_of_graphs_that_are_gone_are_used_again(sim):
    for _ in range(3):
        TorchClassifier(Net, batch_size=50, max_epochs=12, **REPLAY).fit(*blobs())
    assert sim.counts["graphs"] == 6
    assert sim.counts["streams"] <= 3  # One of them copies.
