"""Let a fit that goes on from another learn what is new in its table."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from skestim.analysis.novelty import time_features
from skestim.checks import is_same, listing
from skestim.core.estimator import Estimator, continued, replace_state, trained_state
from skestim.inputs.examples import Examples
from skestim.inputs.nested import Tree, leaves, map_leaves, matched
from skestim.inputs.parts import Dense, Part
from skestim.inputs.schema import Schema, without_keyword
from skestim.layers import in_name_order
from skestim.objects.copying import copy_whole
from skestim.optim.options import needs_no_schedule
from skestim.runtime.randomness import fork_rng
from skestim.tables.dates import DAYS_A_YEAR, SECONDS_A_DAY
from skestim.tables.growth import earlier_row, feature_places, grown
from skestim.tables.inputs import Input
from skestim.tables.kinds import SEASONAL_YEARS
from skestim.tables.table import Table
from skestim.tabular.growth import grow
from skestim.tabular.monotone import MonotoneNet
from skestim.tabular.network import TabularNet


class Growth(NamedTuple):
    """The inputs before and after."""

    before: Tree
    inputs: Tree

    def places(self, order: Callable[[Tree], list[Input]] = leaves) -> np.ndarray:
        """Return where each earlier feature is now, with the inputs side by side in this order."""
        places, start = [], 0
        for old, new in zip(order(self.before), order(self.inputs), strict=True):
            assert old.encoding is not None
            assert new.encoding is not None
            places.append(start + feature_places(old.encoding, new.encoding))
            start += new.width
        return np.concatenate(places)

    def earlier_row(self) -> np.ndarray:
        """Return what the new features were in the earlier rows, and zeros for the others."""
        pairs = zip(leaves(self.before), leaves(self.inputs), strict=True)
        return np.concatenate([earlier_row(old.encoder, new.encoder) for old, new in pairs])


@contextmanager
def unwatched(core: Estimator) -> Iterator[Estimator]:
    """Yield a twin to train on. The core takes its weights, and keeps its history and hooks."""
    quiet = {"hooks": None, "model_dir": None, "checkpoint_steps": None, "verbose": 0}
    schedule = "constant" if needs_no_schedule(core.optimizer) else "cosine"
    twin = continued(core, quiet | {"schedule": schedule, "schedule_params": None}, restarts=True)
    yield twin
    before, after = trained_state(core), trained_state(twin)
    kept = {name: getattr(before.progress, name) for name in ("history", "epoch", "best_epoch")}
    core.module_params = twin.module_params  # A network that has grown may have others.
    replace_state(
        core,
        model=after.model,
        progress=replace(after.progress, **kept),
        built_from=before.built_from | {"module_params": after.built_from["module_params"]},
    )


def learn_new_features(
    core: Estimator, inputs: Tree, examples: Examples, owner: str, *, takes_ids: bool
) -> Growth | None:
    """Extend the encoders by these rows, and the module of a core that is about to train with them.

    Only the default network can grow. For other modules, return `None`.
    """
    encodings = [fitted.encoding for fitted in leaves(inputs)]
    can_grow = takes_ids and isinstance(core.module_, TabularNet)
    can_grow = can_grow and all(x is not None and x.width for x in encodings)
    if not examples.is_dense or not (can_grow or any(x and x.unused for x in encodings)):
        return None
    features, weights = examples.features, examples.row_weights()
    if isinstance(inputs, Input):
        features = without_keyword(features, inputs.layout.keyword)

    def extended(part: Part, fitted: Input) -> Input:
        if fitted.encoder is None or fitted.encoding is None or not isinstance(part, Dense):
            return fitted
        with warnings.catch_warnings(action="ignore"):  # They come when the rows are encoded.
            places = fitted.layout.places(part, owner, fitted.encoding.unused)
        if places is None and part.shape != fitted.layout.shape:
            return fitted
        return replace(fitted, encoder=grown(fitted.encoder, Table.of(part), places, weights))

    new = map_leaves(extended, matched(features, inputs, "X"), inputs)
    if not can_grow:
        map_leaves(_warn_of_unused, inputs, new)
        return None
    map_leaves(_warn_of_season, new)
    growth = Growth(inputs, new)
    _grow_network(core, growth)
    return growth


def _warn_of_unused(old: Input, new: Input) -> None:
    if old.encoding and new.encoding and (varying := old.encoding.unused - new.encoding.unused):
        titles = old.layout.columns or range(len(old.encoding.columns))
        warnings.warn(
            f"The columns {listing(titles[i] for i in sorted(varying))} were constant or empty in "
            f"the first fit, and this module has no input for them. Fit afresh to learn from them.",
            stacklevel=2,
        )


def _warn_of_season(fitted: Input) -> None:
    assert fitted.encoding is not None
    scaling, titles = fitted.encoding.numbers.scaling, fitted.layout.columns
    for index, dates in fitted.encoding.dates.items():
        span = np.ptp(time_features(fitted).get(dates.time, 0)) * scaling.scale[dates.time]
        is_new = dates in fitted.encoding.described["dates"]
        if is_new and not dates.years and span / SECONDS_A_DAY / DAYS_A_YEAR > SEASONAL_YEARS:
            warnings.warn(
                f"The dates in column {titles[index] if titles else index!r} now span over a year. "
                f"They did not in the first fit, so the model has no season. Fit afresh for one.",
                stacklevel=2,
            )


def _grow_network(core: Estimator, growth: Growth) -> None:
    state = trained_state(core)
    schema = map_leaves(_widened, state.model.schema, growth.inputs)
    if is_same(map_leaves(_sizes, schema), map_leaves(_sizes, state.model.schema)):
        return
    network = copy_whole(state.model.module)
    assert isinstance(network, TabularNet)
    with fork_rng(torch.device("cpu"), state.progress.seed, python=False):
        grow(network, in_name_order(schema), growth.places(in_name_order))

    # What training remembers of a weight that has changed its shape starts anew.
    before, progress = dict(state.model.module.named_parameters()), state.progress.copy()
    for name, weight in network.named_parameters():
        if name in before and weight.shape != before[name].shape:
            progress.optimizer.get("states", {}).pop(name, None)
    progress.averaging, built_from = {}, state.built_from
    if isinstance(network, MonotoneNet) and built_from:
        params = built_from["module_params"] | {"signs": list(network.signs)}
        built_from = built_from | {"module_params": params}
    model = replace(state.model, module=network, schema=schema)
    replace_state(core, model=model, progress=progress, built_from=built_from)


def _widened(schema: Schema, fitted: Input) -> Schema:
    assert fitted.encoding is not None
    return replace(schema, shape=(fitted.encoding.width,), **fitted.encoding.described)


def _sizes(schema: Schema) -> list[int | None]:
    return [*schema.shape, *(len(group.counts) for group in schema.ids)]
