"""A fitted `TableEncoder` as tensor operations, and rows that put it to the test."""

import unicodedata

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from skestim.export import strings
from skestim.inputs.schema import CLIP
from skestim.tables import dates
from skestim.tables.blocks import Numbers
from skestim.tables.columns import Category, Column, Date
from skestim.tables.dates import SECONDS_A_DAY
from skestim.tables.encoder import Encoding
from skestim.tables.open_ended import OpenEnded
from skestim.tables.scaling import FAR

_DAYS_IN_400_YEARS = 146_097
_DAYS_FROM_YEAR_1_TO_1970 = 719_162
_CLOCK_YEARS = np.array(["1850", "2200"], "datetime64[s]")
_MAX_CHECKED_LEVELS = 250


def has_levels(column: Column) -> bool:
    """Tell whether a column is looked up as strings."""
    return isinstance(column, Category | OpenEnded)


def encoded(encoding: Encoding, numbers: list[Tensor], categories: list[Tensor]) -> Tensor:
    """Encode the columns of numbers or seconds, and what `strings.read` makes of the others."""
    blocks = []
    if numbers:
        kinds = [column for column in encoding.columns if column.numbers]
        if len(kinds) == len(numbers):
            numbers = [
                _date_parts(x, kind) if isinstance(kind, Date) else x
                for kind, x in zip(kinds, numbers, strict=True)
            ]
        blocks += _number_features(encoding.numbers, torch.cat(numbers, dim=1))
    pairs = list(zip(filter(has_levels, encoding.columns), categories, strict=True))
    blocks += [_one_hot(x, len(kind.levels)) for kind, x in pairs if isinstance(kind, Category)]
    for column, x in pairs:
        if isinstance(column, OpenEnded):
            blocks += _open_ended(column, x[:, :1], x[:, 1:])
    return torch.cat([block.double() for block in blocks], dim=1)


def _number_features(numbers: Numbers, values: Tensor) -> list[Tensor]:
    """Return the scaled numbers, the flags of missing ones, and the ids of repeated ones."""
    blocks = []
    if len(numbers.varying):
        varying = values[:, torch.tensor(numbers.varying)]
        centre, scale = torch.tensor(numbers.scaling.centre), torch.tensor(numbers.scaling.scale)
        scaled = ((varying - centre) / scale).clamp(-FAR, FAR)
        clipped = scaled / (1 + scaled * scaled / CLIP**2).sqrt()
        blocks.append(torch.where(varying.isnan(), 0, clipped))
    if len(numbers.flagged):
        blocks.append(values[:, torch.tensor(numbers.flagged)].isnan())
    for place, (known, _) in numbers.repeated.items():
        matches = _hashes(varying[:, place, None]) == torch.tensor(known)
        blocks.append((matches * torch.arange(1.0, len(known) + 1)).amax(dim=1, keepdim=True))
    return blocks


def _hashes(values: Tensor) -> Tensor:
    """Return the hashes by which `ExactValues` knows numbers."""
    values = torch.where(values == values.floor(), values, values.float().double())
    values = torch.where(values == 0, 0, values)
    high, low = (
        torch.onnx.ops.symbolic(
            f"{strings.RUNTIME}::MurmurHash3",
            [values],
            {"seed": seed, "positive": 0},
            dtype=torch.int32,
            shape=values.shape,
            version=1,
        ).long()
        for seed in (0, 1)
    )
    return (high + (low < 0).long()) * 2**32 + low


def _one_hot(ids: Tensor, n_levels: int) -> Tensor:
    return ids == torch.arange(1.0, n_levels + 1)


def _open_ended(column: OpenEnded, ids: Tensor, presence: Tensor) -> list[Tensor]:
    blocks, grams = [_one_hot(ids, column.n_hot)] if column.n_hot else [], column.grams
    if column.has_ids:
        blocks += [torch.tensor(column.frequencies)[ids.long()], ids]
    if grams is not None:
        lengths = (presence @ torch.tensor(grams.idf[:, None] ** 2)).clamp(min=1).sqrt()
        used = presence.index_select(1, torch.tensor(np.flatnonzero(grams.idf)))
        blocks.append(used @ torch.tensor(grams.loadings) / lengths - torch.tensor(grams.centre))
        if grams.n_slots:
            words = presence[:, : len(grams.word_counts)]
            blocks.append((words * torch.arange(1.0, words.shape[1] + 1)).topk(grams.n_slots)[0])
    return blocks


def _clock_changes(zone: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the instants at which a zone's offset changes, and by how much."""
    first, last = _CLOCK_YEARS.astype(np.int64)
    days = np.arange(first, last, SECONDS_A_DAY, dtype=np.float64)
    offsets = dates.zone_offsets(days, zone)
    changed = np.flatnonzero(np.diff(offsets))
    before, after = days[changed], days[changed + 1]
    while (after - before > 1).any():
        middle = (before + after) // 2
        is_before = dates.zone_offsets(middle, zone) == offsets[changed]
        before, after = np.where(is_before, middle, before), np.where(is_before, after, middle)
    return np.append(-np.inf, after), np.append(offsets[0], np.diff(offsets)[changed])


def _date_parts(instants: Tensor, column: Date) -> Tensor:
    def floor_div(values: Tensor, divisor: int) -> Tensor:
        return (values / torch.tensor(divisor, dtype=torch.float64)).floor()

    changes, sizes = map(torch.tensor, _clock_changes(column.zone if column.is_local else "UTC"))
    seconds = instants + ((instants >= changes) * sizes).sum(dim=1, keepdim=True)
    days = floor_div(seconds, SECONDS_A_DAY)
    # Subtract cycles of 400, 100, 4 and 1 years. A cycle's last century or year is a day longer.
    rest = days + _DAYS_FROM_YEAR_1_TO_1970
    for length, most in [(_DAYS_IN_400_YEARS, None), (36_524, 3), (1461, None), (365, 3)]:
        cycles = floor_div(rest, length)
        rest = rest - length * (cycles if most is None else cycles.clamp(max=most))
    weekday = days + 3 - 7 * floor_div(days + 3, 7)
    parts = [instants, rest, weekday, seconds - days * SECONDS_A_DAY]
    if column.years:
        n_cycles, phases = np.array(list(dates.WAVES.values())).T
        speeds = torch.tensor(n_cycles * 2 * np.pi / dates.DAYS_A_YEAR)
        parts.append((rest * speeds + torch.tensor(phases)).sin())
    return torch.cat(parts, dim=1)


def spellings(column: Column, rng: np.random.Generator) -> list[str]:
    """Return the levels that a model can name in several spellings, and some that it lacks."""
    levels = [level for level in strings.category_of(column).levels if isinstance(level, str)]
    texts = ["", "None", "never seen", *levels]
    for level in rng.permutation(np.array(levels, object))[:_MAX_CHECKED_LEVELS]:
        texts += [f" {level.upper()}\t", unicodedata.normalize("NFD", level.title())]
    return texts


def random_column(
    encoding: Encoding, index: int, dtype: str | None, n_rows: int, rng: np.random.Generator
) -> pd.Series:
    """Return cells that test a column's encoding, in an integer `dtype` if it is given."""
    column = encoding.columns[index]
    if has_levels(column):
        texts = spellings(column, rng)
        if dtype is not None:
            whole = [0, 1, *(int(text) for text in texts if text.lstrip("-").isdigit())]
            return pd.Series(np.resize(np.array(whole, dtype), n_rows))
        return pd.Series(np.resize(np.array(texts, object), n_rows))
    values = rng.normal(*encoding.numbers.usual_range(index), n_rows)
    if dtype is not None:
        return pd.Series(values.round().clip(-(2**62), 2**62).astype(np.int64).astype(dtype))
    values[rng.random(n_rows) < 0.1] = np.nan
    if isinstance(column, Date):
        return pd.Series(values.round().astype("datetime64[s]")).dt.tz_localize("UTC")
    return pd.Series(values)
