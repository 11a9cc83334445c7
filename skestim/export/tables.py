"""A fitted `TableEncoder` as tensor operations, and its categories as regular expressions."""

import re
import unicodedata

import numpy as np
import torch
from torch import Tensor

from skestim.compat.tables import cells
from skestim.compat.tables.columns import SECONDS_A_DAY, Category, Date
from skestim.compat.tables.encoder import TableEncoder
from skestim.compat.tables.scaling import CLIP, FAR

_SPACE = r"[\s\p{Z}]"
_DAYS_IN_400_YEARS = 146_097
_DAYS_FROM_YEAR_1_TO_1970 = 719_162


def encoded(encoder: TableEncoder, numbers: list[Tensor], categories: list[Tensor]) -> Tensor:
    """Encode the columns of numbers or seconds, as matrices, beside the one-hot `categories`."""
    blocks = []
    if numbers:
        kinds = [column for _, column in encoder._numeric(encoder._columns)]
        if len(kinds) == len(numbers):
            numbers = [
                _date_parts(x) if isinstance(k, Date) else x
                for k, x in zip(kinds, numbers, strict=True)
            ]
        values, scaling = torch.cat(numbers, dim=1), encoder._scaling
        if len(encoder._varying):
            varying = values[:, torch.tensor(encoder._varying)]
            scaled = ((varying - torch.tensor(scaling.centre)) / torch.tensor(scaling.scale)).clamp(
                -FAR, FAR
            )
            blocks.append(
                torch.where(varying.isnan(), 0, scaled / (1 + scaled * scaled / CLIP**2).sqrt())
            )
        if len(encoder._flagged):
            blocks.append(values[:, torch.tensor(encoder._flagged)].isnan())
    return torch.cat([block.double() for block in (*blocks, *categories)], dim=1)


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
    return [f"(?i){_SPACE}*(?:{'|'.join(_spellings(level))}){_SPACE}*" for level in column.levels]


def _spellings(level: str | None) -> list[str]:
    if level is None:
        return list(map(_literal, sorted(cells.MISSING)))
    if number := re.fullmatch(r"(-?)(\d+)(?:\.(\d+))?", level, re.ASCII):
        sign, whole, fraction = number.groups()
        tail = rf"\.{fraction}0*" if fraction else r"(?:\.0*)?"
        words = [word for word, value in cells.BOOLEANS.items() if value == level]
        return [
            f"{sign or '[+]?'}0*{whole.lstrip('0') or '0?' * bool(fraction) or '0'}{tail}",
            *words,
        ]
    forms = dict.fromkeys([level, unicodedata.normalize("NFD", level)])
    return list(map(_literal, forms))


def _literal(text: str) -> str:
    def escaped(character: str) -> str:
        if character == " ":
            return f"{_SPACE}+"
        return character if character.isalnum() else rf"\x{{{ord(character):x}}}"

    # Python's casefold turns "ß" into "ss", and RE2 does not.
    return "(?:ss|ß)".join("".join(map(escaped, piece)) for piece in text.split("ss"))


def made_up_column(
    encoder: TableEncoder, index: int, n_rows: int, rng: np.random.Generator
) -> np.ndarray:
    """Return random cells that test a column's encoding: usual, missing and unknown ones."""
    column = encoder._columns[index]
    if isinstance(column, Category):
        texts = [str(level or "?").upper() for level in column.levels]
        return rng.choice(np.array([*texts, "never seen"], dtype=object), n_rows)
    centre, scale = encoder._usual_range(index)
    values = np.where(rng.random(n_rows) < 0.1, np.nan, rng.normal(centre, scale, n_rows))
    return values.round().astype("datetime64[s]") if isinstance(column, Date) else values
