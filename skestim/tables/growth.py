"""Extend a fitted encoder by what more rows have: levels, words, and columns that now vary.

No feature changes its meaning, so what a model has learnt of the earlier ones still holds.
"""

import copy
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from skestim.privacy import FEW_LEVELS, FEW_ROWS, Level, text_hash
from skestim.tables.blocks import Numbers, Places, Scan, scan, slots_of
from skestim.tables.columns import Category, Column, Ignored
from skestim.tables.encoder import Encoding, TableEncoder, encoding_of
from skestim.tables.kinds import MAX_LEVELS, KindInference
from skestim.tables.levels import Levels
from skestim.tables.open_ended import OpenEnded
from skestim.tables.repeats import with_values_of
from skestim.tables.scaling import Scaling, blurred
from skestim.tables.table import RawColumn, Table

Rows = np.ndarray | slice


def grown(
    encoder: TableEncoder, table: Table, places: Places | None, weights: np.ndarray | None
) -> TableEncoder:
    """Return a copy of a default network's encoder that knows the rows with some weight too."""
    old, result = encoding_of(encoder), copy.copy(encoder)
    rows = slice(None) if weights is None else np.flatnonzero(weights)
    table, columns = _in_order(table, places), old.columns
    with warnings.catch_warnings(action="ignore"):  # They come when the rows are encoded.
        if not table.is_matrix or encoder.kinds:
            inference, kinds = encoder._inference(with_ids=True), encoder.kinds or {}
            columns = [
                _chosen_anew(column, raw, rows, inference, kinds.get(raw.title))
                if index in old.unused
                else _with_levels(column, raw, rows, inference)
                for index, (column, raw) in enumerate(zip(columns, table.raw, strict=True))
            ]
        seen = scan(table, columns, weights, keep=False)
    _learn_numbers(result, old.numbers, columns, seen)
    return result


def feature_places(old: Encoding, new: Encoding) -> np.ndarray:
    """Return where each feature of an encoding is in one that has grown from it."""
    place_of = {key: place for place, key in enumerate(_keys(new))}
    return np.array([place_of[key] for key in _keys(old)], np.int64)


def _keys(encoding: Encoding) -> list[str]:
    """Name the features by the positions of columns and levels, which never change."""

    def numbered(column: Any) -> Any:
        if isinstance(column, OpenEnded):
            return replace(column, category=numbered(column.category))
        is_category = isinstance(column, Category)
        return replace(column, levels=(0,) * len(column.levels)) if is_category else column

    columns = list(map(numbered, encoding.columns))
    return Encoding(columns, encoding.numbers, None).names([f"{i}:" for i in range(len(columns))])


def earlier_row(old: TableEncoder, new: TableEncoder) -> np.ndarray:
    """Return what the features that an encoder has gained were in all earlier rows."""
    before, now = encoding_of(old), encoding_of(new)
    names, slots = [], slots_of(before.columns)
    for index in before.unused - now.unused - set(slots[list(old._constants)].tolist()):
        column, level = now.columns[index], getattr(before.columns[index], "level", None)
        place = _place_of(level, column) if isinstance(column, Category) else None
        if place is not None:
            names.append(f"{index}:=#{place}")
        elif column.numbers:
            names.append(f"{index}: {column.numbers[0]}".strip() + " is missing")
    return np.isin(_keys(now), names) * 1.0


def _in_order(table: Table, places: Places | None) -> Table:
    """Return the columns in the order of `fit`. Those that are absent are empty."""
    if places is None:
        return table
    frame = table.as_frame().iloc[:, list(places)]
    for index in np.flatnonzero(np.less(places, 0)):
        frame.isetitem(index, pd.Series(np.nan, frame.index))
    return Table(table.name, frame, frame)


def _chosen_anew(
    column: Column, raw: RawColumn, rows: Rows, inference: KindInference, kind: str | None
) -> Column:
    """Look again at a column that has been constant or empty."""
    if isinstance(column, Ignored) and column.reason not in ("constant", "empty"):
        return column
    earlier = getattr(column, "level", None)
    if not raw.cells().tally(rows).keys() - {None}:
        return column
    chosen = replace(inference, keep_constant=True).choose(raw, rows, kind)
    if not isinstance(chosen, Category):
        return chosen
    if _place_of(earlier, chosen) is None:  # What it has been is a level too, even if missing.
        return replace(chosen, levels=(*chosen.levels, earlier), missing_share=0.5)
    return column if len(chosen.levels) == 1 else chosen


def _place_of(earlier: Level, category: Category) -> int | None:
    """Find the level of a column that was constant, which is known by its hash."""
    hashes = [text_hash(x) if isinstance(x, str) else x for x in (earlier, *category.levels)]
    return hashes.index(hashes[0], 1) - 1 if hashes[0] in hashes[1:] else None


def _with_levels(column: Column, raw: RawColumn, rows: Rows, inference: KindInference) -> Column:
    if isinstance(column, OpenEnded) and column.grams is not None:
        column = replace(column, grams=column.grams.with_words_of(raw.cells().tally(rows)))
    category = column.category if isinstance(column, OpenEnded) else column
    if not isinstance(category, Category):
        return column
    cells, n_known = raw.cells(), len(category.levels)
    by_value, places = cells.counts(rows), np.array(category.places(cells))
    levels = Levels.of(raw, by_value * (places < 0))
    are_many = n_known + category.n_rare + len(levels.counts) > FEW_LEVELS
    # Where levels have been left out as rare, so is a new one that comes once.
    new = [x for x in levels.common() if levels.counts[x] > 1 or not category.n_rare]
    if not (new := new[: max(MAX_LEVELS - n_known, 0)]):
        return column
    exact = levels.stored(sorted(levels.exact.intersection(new)), are_many=are_many)
    if are_many and n_known + category.n_rare <= FEW_LEVELS:
        # The list has been short, so its levels are readable. Only these rows can show them common.
        category = category.with_rare_hidden(np.bincount(places + 1, by_value, n_known + 1)[1:])
    known = category.levels + levels.stored(new, are_many=are_many)
    category = replace(category, levels=known, exact=category.exact + exact)
    counts = np.array([levels.counts[level] for level in new])
    if isinstance(column, OpenEnded):
        # The frequency of a level is relative to that of the commonest, which must stay so.
        counts = np.append(column.counts, counts.clip(max=column.counts.max(initial=2)))
        return replace(column, category=category, counts=counts)
    if len(known) <= inference.max_categories:
        return category
    return OpenEnded(category, n_known, np.append(np.full(n_known, FEW_ROWS), counts), None)


def _learn_numbers(encoder: TableEncoder, old: Numbers, columns: list[Column], seen: Scan) -> None:
    """Keep the scaling of the numbers that varied, and learn that of those that do now."""
    before, slots = slots_of(encoder._columns), slots_of(columns)
    # Where each unscaled number is now. A column that has changed its kind has no earlier ones.
    moved = slots.searchsorted(before) + np.arange(len(before)) - before.searchsorted(before)
    is_same = np.array([columns[i].kind == encoder._columns[i].kind for i in before], bool)
    constants = {int(moved[i]): x for i, x in encoder._constants.items() if is_same[i]}
    earlier = np.array([constants.get(slot, np.nan) for slot in range(len(slots))])
    flagged = np.union1d(moved[old.flagged], seen.flagged(columns, even_if_empty=False))
    seen = seen._replace(low=np.fmin(seen.low, earlier), high=np.fmax(seen.high, earlier))
    is_new = (seen.high > seen.low) & ~np.isin(np.arange(len(slots)), moved[old.varying])
    parts = np.array([part for column in columns for part in column.numbers])
    added = np.flatnonzero(is_new & (parts != "day of year"))
    varying = np.union1d(moved[old.varying], added)
    kept, places = varying.searchsorted(moved[old.varying]), varying.searchsorted(added)

    centre, scale = np.zeros((2, len(varying)))
    centre[kept], scale[kept] = old.scaling.centre, old.scaling.scale
    # A value that has been constant is to be encoded as zero, which the network does not feel.
    fresh = seen.scaling(added, centre=earlier[added])
    centre[places], scale[places] = fresh.centre, fresh.scale
    knots = {int(kept[i]): x for i, x in old.scaling.knots.items()}
    knots |= {int(places[i]): x for i, x in fresh.knots.items() if knots or not len(kept)}
    scaling = Scaling(centre, scale, dict(sorted(knots.items())))
    extremes = scaling.apply(np.array([seen.low, seen.high])[:, varying])
    for place in scaling.knots.keys() & np.flatnonzero(parts[varying] == "time").tolist():
        scaling.knots[place] = _widened(scaling.knots[place], extremes[:, place])

    # A column that was empty has been missing in all earlier rows.
    unused = list(
        set(slots[added].tolist()) - set(old.sources) - set(slots[list(constants)].tolist())
    )
    were_empty = slots.searchsorted(unused)
    flagged = np.union1d(flagged, were_empty)
    shares = np.where(np.isin(flagged, were_empty), 0.5, seen.n_missing[flagged] / seen.n_rows)
    shares[flagged.searchsorted(moved[old.flagged])] = encoder._missing_shares
    repeated = {
        int(kept[i]): with_values_of(known, seen.sample[:, varying[kept[i]]])
        for i, known in old.repeated.items()
    }
    encoder._constants = seen.constants(varying) | {
        i: x for i, x in constants.items() if i not in varying
    }
    encoder._learn(columns, varying, flagged, scaling, shares, repeated)


def _widened(knots: np.ndarray, extremes: np.ndarray) -> np.ndarray:
    """Move the ends of a date's knots, which tell later rows from those that were trained on."""
    low, high = blurred(extremes)
    return np.array([min(low, knots[0]), *knots[1:-1], max(high, knots[-1])])
