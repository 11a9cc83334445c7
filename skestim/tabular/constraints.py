"""Turn `monotonic_cst`, which is about the user's columns, into a network for the encoded ones."""

import difflib
from collections.abc import Mapping
from numbers import Real
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from skestim.checks import is_same, listing
from skestim.core.estimator import Estimator, trained_state
from skestim.inputs.nested import Key, Tree
from skestim.inputs.parts import Dense
from skestim.model.warm_start import weights_of
from skestim.tables.cells import yes_or_no
from skestim.tables.columns import Category, Ignored
from skestim.tables.encoder import Encoding
from skestim.tables.inputs import Input
from skestim.tabular.monotone import MonotoneNet
from skestim.tabular.network import TabularNet

Signs = list[int | None]  # For each feature, as `MonotoneNet` takes them.


def constrain(
    core: Estimator,
    monotonic_cst: Any,
    features: Tree,
    y: Any,
    inputs: Tree,
    is_trained: bool,
) -> None:
    """Give a core that is about to train the module that keeps to the constraints.

    `features` and y are as they were given. If the core `is_trained`, it goes on from its module.
    """
    signs = None
    if monotonic_cst is not None:
        _check_supported(core, features, inputs)
        columns = inputs.layout.columns
        # Positions count as in the first fit. Only `warm_start_from` brings another order.
        order = features.columns if not is_trained and columns is not None else columns
        wanted = _by_column(monotonic_cst, order, inputs.layout.shape[0])
        signs = _by_feature([wanted.get(title, 0) for title in _titles(inputs)], inputs)
    if is_trained and not is_same(signs, _signs_of(core.module_)):
        raise ValueError(
            "monotonic_cst has changed, or names a column that has been constant so far. A trained "
            "model cannot follow, so fit afresh."
        )
    if signs is None:
        return
    if not is_trained and core.warm_start_from is not None:
        _check_donor(core.warm_start_from, signs)
    heads = core.head.output_heads().items()
    of_classes = [head.picks_one_class and _direction(_labels_of(y, key)) for key, head in heads]
    if is_trained and (built_from := trained_state(core).built_from):
        of_classes = built_from["module_params"]["of_classes"]
    core.module = MonotoneNet
    core.module_params = {**(core.module_params or {}), "signs": signs, "of_classes": of_classes}


def _labels_of(y: Any, key: Key) -> Any:
    if key is not None:
        return y[key]
    return y.iloc[:, 0] if isinstance(y, pd.DataFrame) else y


def _direction(labels: Any) -> int:
    """Return -1 if the labels declare an order that is the reverse of that of ``classes_``."""
    labels = nw.from_native(labels, series_only=True, pass_through=True)
    if isinstance(labels, pd.Categorical):
        labels = nw.from_native(pd.Series(labels), series_only=True)
    if not isinstance(labels, nw.Series) or not nw.is_ordered_categorical(labels):
        return 1
    present = set(labels.drop_nulls().unique().to_list())
    declared = [label for label in labels.cat.get_categories().to_list() if label in present]
    return 1 if declared == sorted(declared) else -1


def _check_supported(core: Estimator, features: Tree, inputs: Tree) -> None:
    if not isinstance(features, Dense) or len(inputs.layout.shape) != 1:
        raise ValueError(
            "monotonic_cst needs X to be one dense table: a frame or a 2D array. It is not for "
            "sparse matrices, texts, sequences or several inputs."
        )
    if core.module is not TabularNet and core.module is not MonotoneNet:
        raise ValueError(
            "monotonic_cst is built into the default network, and cannot be imposed on another "
            "module. Leave module unset, and size the network with module_params."
        )
    for head in core.head.output_heads().values():
        if not head.keeps_order:
            raise ValueError(
                f"monotonic_cst cannot tell how {type(head).__name__} turns outputs into "
                f"predictions. Set keeps_order = True on it if a greater output always gives a "
                f"greater prediction."
            )


def _titles(fitted: Input) -> Any:
    return fitted.layout.columns or range(fitted.layout.shape[0] or 0)


def _by_column(given: Any, columns: tuple[Any, ...] | None, n_columns: int) -> dict[Any, int]:
    """Check the argument, and return it by each column's name, or else its position."""
    if isinstance(given, pd.Series) and not isinstance(given.index, pd.RangeIndex):
        given = given.to_dict()
    if isinstance(given, Mapping):
        _check_names(given, columns)
    elif (values := np.asarray(given, dtype=object)).ndim != 1:
        raise ValueError(
            f"monotonic_cst must be a dict such as {{'income': 1}}, or have -1, 0 or 1 for each "
            f"column of X, got {given!r}."
        )
    elif len(values) != n_columns:
        raise ValueError(
            f"monotonic_cst has {len(values)} values, and X has {n_columns} columns. Give one for "
            f"each column as it is in X, with 0 for no constraint, or a dict by name."
        )
    else:
        given = dict(zip(columns or range(n_columns), values, strict=True))
    for title, sign in given.items():
        if not isinstance(sign, Real) or sign not in (-1, 0, 1):
            raise ValueError(
                f"monotonic_cst must be 1 (rising), -1 (falling) or 0 (free) for each column, and "
                f"is {listing([sign])} for column {title!r}."
            )
    return {title: int(sign) for title, sign in given.items()}


def _check_names(given: Mapping[Any, Any], columns: tuple[Any, ...] | None) -> None:
    if given and columns is None:
        raise ValueError(
            "monotonic_cst is a dict by name, and X has no column names. Pass a frame, as a "
            "Pipeline does after set_output(transform='pandas'), or give a value for each column."
        )
    spelt = {str(title).casefold(): title for title in columns or ()}
    for name in given:
        if name not in (columns or ()):
            near = difflib.get_close_matches(str(name).casefold(), spelt, cutoff=0)
            raise ValueError(
                f"monotonic_cst names {name!r}, which is not a column of X. The nearest are "
                f"{listing(map(spelt.get, near))}."
            )


def _by_feature(by_column: list[int], fitted: Input) -> Signs | None:
    """Return the signs of the network's features, or `None` if all are free."""
    signs: Signs = list(by_column)
    if (encoding := fitted.encoding) is not None:
        signs = [0] * encoding.width
        for index in np.flatnonzero(by_column).tolist():
            for feature, sign in _directions(encoding, index, _titles(fitted)[index]).items():
                signs[feature] = None if sign is None else sign * by_column[index]
    return signs if any(signs) else None


def _directions(encoding: Encoding, index: int, title: Any) -> dict[int, int | None]:
    """Tell of each feature that changes with a column if it rises, falls or does neither."""
    column = encoding.columns[index]
    if column.numbers:
        # After the number, or a date's time, come its id or the date's seasons.
        features = encoding.numbers.features_of(index)
        return dict.fromkeys(features) | dict.fromkeys(features[:1], 1)
    if isinstance(column, Ignored):
        if column.reason in ("constant", "empty"):  # As it may be in one fold of a search.
            return {}
        raise ValueError(
            f"monotonic_cst names column {title!r}, which the model does not get "
            f"({column.reason}). Drop the constraint, or {_as_number(title)}."
        )
    if isinstance(column, Category):
        start = encoding.numbers.width + encoding.one_hot.start_of(index)
        levels = {at: key for at, key in enumerate(column.levels, start) if key is not None}
        directions = {at: yes_or_no(str(key)) for at, key in levels.items()}
        if None not in directions.values():
            return directions
    raise ValueError(
        f"monotonic_cst names column {title!r}, which is categorical or text, and so has no order. "
        f"Map its values to numbers in their order or, if they are numbers, {_as_number(title)}."
    )


def _as_number(title: Any) -> str:
    return f"set encode=TableEncoder(kinds={{{title!r}: 'number'}})"


def _signs_of(module: Any) -> Any:
    return module.signs if isinstance(module, MonotoneNet) else None


def _check_donor(donor: Any, signs: Signs) -> None:
    theirs = weights_of(donor).get("column_signs")
    if theirs is None or theirs.tolist() != [sign or 0 for sign in signs]:
        cause = "without monotonic_cst" if theirs is None else "with other constraints or columns"
        raise ValueError(
            f"warm_start_from was trained {cause}, so its weights do not keep to this "
            f"monotonic_cst. Start from a model with the same constraints, or fit afresh."
        )
