"""A fitted `TableEncoder` as tensor operations, and its categories as regular expressions."""

import math
import re
import unicodedata

import numpy as np
import torch
from torch import Tensor

from skestim.inputs.schema import CLIP
from skestim.tables import cells
from skestim.tables.blocks import FAR, Numbers
from skestim.tables.columns import Category, Column, Date
from skestim.tables.dates import SECONDS_A_DAY
from skestim.tables.encoder import Encoding
from skestim.tables.open_ended import SIGNS, SYLLABLES, OpenEnded

_SPACE = r"[\s\p{Z}]"
_BREAK, _NOTHING = rf"(?:[^\pL\pN{SYLLABLES}]|[{SIGNS}])", r"[^\s\S]"
_DAYS_IN_400_YEARS = 146_097
_DAYS_FROM_YEAR_1_TO_1970 = 719_162


def encoded(encoding: Encoding, numbers: list[Tensor], categories: list[Tensor]) -> Tensor:
    """Encode the columns of numbers or seconds, and the matches of each category's `patterns`."""
    blocks = []
    if numbers:
        kinds = [column for column in encoding.columns if column.n_numbers]
        if len(kinds) == len(numbers):
            numbers = [
                _date_parts(x) if isinstance(kind, Date) else x
                for kind, x in zip(kinds, numbers, strict=True)
            ]
        blocks += _number_features(encoding.numbers, torch.cat(numbers, dim=1))
    columns = [column for column in encoding.columns if column.kind == "category"]
    pairs = list(zip(columns, categories, strict=True))
    blocks += [matches for column, matches in pairs if isinstance(column, Category)]
    for column, matches in pairs:
        if isinstance(column, OpenEnded):
            blocks += _open_ended(column, matches)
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
    for place, (repeated, _) in numbers.repeated.items():
        value = varying[:, place, None]
        compared = torch.where(value == value.floor(), value, value.float().double())
        blocks.append(_position(compared == torch.tensor(repeated)))
    return blocks


def _position(matches: Tensor) -> Tensor:
    """Return a column with the number, from 1, of each row's last match, or else 0."""
    return (matches.float() * torch.arange(1.0, matches.shape[1] + 1)).amax(dim=1, keepdim=True)


def _side(column: OpenEnded) -> int:
    """Return the side of a square that holds the levels.

    A level is found by its row and its column in that square, which takes far fewer patterns.
    """
    return math.ceil(math.sqrt(len(column.category.levels)))


def _open_ended(column: OpenEnded, matches: Tensor) -> list[Tensor]:
    blocks, side, grams = [], _side(column), column.grams
    if side:
        row, place = _position(matches[:, :side]), _position(matches[:, side : 2 * side])
        ids = ((row - 1) * side + place).clamp(0, len(column.counts))
        if column.n_hot:
            blocks.append(ids == torch.arange(1.0, column.n_hot + 1))
        if column.has_ids:
            blocks += [torch.tensor(column.frequencies)[ids.long()], ids]
    if grams is not None:
        presence = (matches[:, 2 * side : -1] & ~matches[:, -1:]).float()
        lengths = (presence @ torch.tensor(grams.idf[:, None] ** 2)).clamp(min=1).sqrt()
        blocks.append(
            presence @ torch.tensor(grams.loadings) / lengths - torch.tensor(grams.centre)
        )
        if grams.n_slots:
            words = presence[:, : len(grams.word_counts)]
            blocks.append((words * torch.arange(1.0, words.shape[1] + 1)).topk(grams.n_slots)[0])
    return blocks


def patterns(column: Column) -> list[str]:
    """Return the regular expressions that a column of categories is matched against."""
    if isinstance(column, Category):
        return level_patterns(column)
    assert isinstance(column, OpenEnded)
    levels, side = level_patterns(column.category), _side(column)
    rows = [levels[index * side : (index + 1) * side] or [_NOTHING] for index in range(side)]
    groups = [*rows, *(levels[index::side] for index in range(side))]
    result = list(map("|".join, groups))
    if column.grams is not None:
        # Marks of missing values, such as "none", hold no grams. They are told by the last pattern.
        result += [*map(_gram_pattern, column.grams.grams), _missing_pattern()]
    return result


def _missing_pattern() -> str:
    return f"(?i){_SPACE}*(?:{'|'.join(_spellings(None, ()))}){_SPACE}*"


def _gram_pattern(gram: str) -> str:
    """Match a text that holds a gram. Its spaces stand for the ends of a word."""
    if re.fullmatch(f" [{SIGNS}] ", gram):
        return f"(?s).*{_literal(gram.strip())}.*"
    before = f"(?:.*{_BREAK})?" if gram[0] == " " else ".*"
    after = f"(?:{_BREAK}.*)?" if gram[-1] == " " else ".*"
    text = gram.strip()
    # An "s" at an open end may be half of a "ß".
    forms = {text}
    if gram[0] == "s":
        forms.add("s" + text)
    if gram[-1] == "s":
        forms.add(text + "s")
    return f"(?is){before}(?:{'|'.join(map(_literal, sorted(forms)))}){after}"


def _date_parts(seconds: Tensor) -> Tensor:
    def floor_div(values: Tensor, divisor: int) -> Tensor:
        return (values / torch.tensor(divisor, dtype=torch.float64)).floor()

    days = floor_div(seconds, SECONDS_A_DAY)
    # Subtract cycles of 400, 100, 4 and 1 years. A cycle's last century or year is a day longer.
    rest = days + _DAYS_FROM_YEAR_1_TO_1970
    for length, most in [(_DAYS_IN_400_YEARS, None), (36_524, 3), (1461, None), (365, 3)]:
        cycles = floor_div(rest, length)
        rest = rest - length * (cycles if most is None else cycles.clamp(max=most))
    weekday = days + 3 - 7 * floor_div(days + 3, 7)
    return torch.cat([seconds, rest, weekday, seconds - days * SECONDS_A_DAY], dim=1)


def level_patterns(column: Category) -> list[str]:
    """Return, in the syntax of RE2, the spellings that the encoder takes for each level."""
    spellings: list[list[str]] = [[] for _ in column.levels]
    for key, place in column.by_key.items():
        spellings[place] += [f"(?i:{spelling})" for spelling in _spellings(key, column.exact)]
    for text, place in column.by_text.items():
        spellings[place].append("".join(rf"\x{{{ord(character):x}}}" for character in text))
    return [f"{_SPACE}*(?:{'|'.join(forms)}){_SPACE}*" for forms in spellings]


def _spellings(level: str | None, exact: tuple[str, ...]) -> list[str]:
    if level is None:
        return list(map(_literal, sorted(cells.MISSING - set(map(cells.folded, exact)))))
    if number := re.fullmatch(r"(-?)(\d+)(?:\.(\d+))?", level, re.ASCII):
        sign, whole, fraction = number.groups()
        tail = rf"\.{fraction}0*" if fraction else r"(?:\.0*)?"
        words = [word for word, value in cells.BOOLEANS.items() if value == level]
        digits = whole.lstrip("0") or ("0?" if fraction else "0")
        return [f"{sign or '[+]?'}0*{digits}{tail}", *words]
    forms = dict.fromkeys([level, unicodedata.normalize("NFD", level)])
    return list(map(_literal, forms))


def _literal(text: str) -> str:
    def escaped(character: str) -> str:
        if character == " ":
            return f"{_SPACE}+"
        return character if character.isalnum() else rf"\x{{{ord(character):x}}}"

    # Python's casefold turns "ß" into "ss", and RE2 does not.
    return "(?:ss|ß)".join("".join(map(escaped, piece)) for piece in text.split("ss"))


def random_column(
    encoding: Encoding, index: int, n_rows: int, rng: np.random.Generator
) -> np.ndarray:
    """Return random cells that test a column's encoding: usual, missing and unknown ones."""
    column = encoding.columns[index]
    texts = []
    if isinstance(column, OpenEnded):
        grams = [gram for gram in getattr(column.grams, "grams", ()) if gram.isascii()]
        if grams:
            texts = [",".join(rng.choice(grams, 5)).title() for _ in range(100)]
        column = column.category
    if isinstance(column, Category):
        texts += [
            level if level in column.exact else (level or "").upper() for level in column.levels
        ]
        return rng.choice(np.array([*texts, "never seen"], dtype=object), n_rows)
    centre, scale = encoding.numbers.usual_range(index)
    values = np.where(rng.random(n_rows) < 0.1, np.nan, rng.normal(centre, scale, n_rows))
    return values.round().astype("datetime64[s]") if isinstance(column, Date) else values
