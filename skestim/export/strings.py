"""ONNX nodes that read strings as the table encoder does, step for step, and look up their hashes.

`Tokenizer` and `MurmurHash3` are onnxruntime's own operators.
"""

import unicodedata
from collections.abc import Iterator
from functools import cache
from itertools import count
from typing import Any

import numpy as np

from skestim.checks import import_extra
from skestim.privacy import text_hash
from skestim.tables import cells
from skestim.tables.columns import Category, Column
from skestim.tables.grams import MAX_PAIRED_WORDS, STEM, Grams
from skestim.tables.open_ended import OpenEnded
from skestim.tables.words import EARLIER_MARKS, SIGNS, combining_marks

RUNTIME = "com.microsoft"
OPSETS = {RUNTIME: 1, "ai.onnx.ml": 2}
_DOMAINS = {"Tokenizer": RUNTIME, "MurmurHash3": RUNTIME, "LabelEncoder": "ai.onnx.ml"}
_LAST = np.iinfo(np.int64).max
_HANGUL = "[\u1100-\u1112][\u1161-\u1175][\u11a8-\u11c2]?"
# A last row that has enough of all kinds of token, since an axis of none breaks later nodes.
_SPARE_ROW = "abc 123"


class Nodes:
    """Collects nodes. Values are known by their names, and any other input is a constant."""

    def __init__(self, prefix: str) -> None:
        self.onnx, self.nodes = import_extra("onnx", "onnx"), list[Any]()
        self._names = (f"{prefix}.{index}" for index in count())

    def name(self) -> str:
        return next(self._names)

    def several(self, operator: str, n_outputs: int, *inputs: Any, **attributes: Any) -> list[str]:
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        outputs, domain = [self.name() for _ in range(n_outputs)], _DOMAINS.get(operator)
        node = self.onnx.helper.make_node(operator, names, outputs, domain=domain, **attributes)
        self.nodes.append(node)
        return outputs

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        return self.several(operator, 1, *inputs, **attributes)[0]

    def constant(self, value: Any) -> str:
        array = np.array(value, object if isinstance(value, str) else None)
        return self("Constant", value=self.onnx.numpy_helper.from_array(array))

    def cast(self, x: str, dtype: Any) -> str:
        return self("Cast", x, to=self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def cut(self, x: str, start: int, end: int = _LAST, step: int = 1, axis: int = -1) -> str:
        return self("Slice", x, [start], [end], [axis], [step])

    def glue(self, *parts: str) -> str:
        """Concatenate strings, element by element."""
        return (
            parts[0] if not parts[1:] else self("StringConcat", self.glue(*parts[:-1]), parts[-1])
        )

    def tokens(self, x: str, pattern: str | None = None) -> str:
        """Add an axis of the longest matches, or of characters, padded with empty strings."""
        rule = {"separators": [""]} if pattern is None else {"tokenexp": pattern}
        return self("Tokenizer", x, mark=0, mincharnum=1, pad_value="", **rule)

    def first_token(self, x: str, pattern: str) -> str:
        return self("Gather", self.tokens(x, pattern), 0, axis=1)

    def matches(self, x: str, pattern: str) -> str:
        return self("RegexFullMatch", x, pattern=pattern)

    def translated(self, x: str, table: dict[str, str]) -> str:
        """Replace the strings that are in a table."""
        entries = {"keys_strings": list(table), "values_strings": list(table.values())}
        found = self("LabelEncoder", x, **entries, default_string="\1")
        return self("Where", self("Equal", found, self.constant("\1")), x, found)

    def hashes(self, x: str) -> str:
        """Return the `text_hash` of each string."""
        high, low = (self.cast(self("MurmurHash3", x, seed=i, positive=i), "i8") for i in (0, 1))
        return self("Add", self("Mul", high, 2**32), low)

    def looked_up(self, hashes: str, table: dict[int, int]) -> str:
        """Return the number that a table has for each hash, or 0."""
        entries = {"keys_int64s": [0, *table], "values_int64s": [0, *table.values()]}
        return self("LabelEncoder", hashes, **entries, default_int64=0)

    def joined(self, x: str) -> str:
        """Join each row's strings. ONNX has no such operator, so pairs are joined in a loop."""
        body, helper, types = Nodes(self.name()), self.onnx.helper, self.onnx.TensorProto
        step, goes_on, pieces = (body.name() for _ in range(3))
        blanks = body("Expand", body.constant(""), body("Shape", body.cut(pieces, 0, 1)))
        padded = body("Concat", pieces, blanks, axis=1)
        pairs = body.glue(body.cut(padded, 0, -1, 2), body.cut(padded, 1, step=2))
        is_long = body("Greater", body("Gather", body("Shape", pairs), 1), 1)

        def declared(*values: tuple[str, int]) -> list[Any]:
            return [
                helper.make_tensor_value_info(name, kind, [None] * 2 * (kind == types.STRING))
                for name, kind in values
            ]

        inputs = declared((step, types.INT64), (goes_on, types.BOOL), (pieces, types.STRING))
        outputs = declared((is_long, types.BOOL), (pairs, types.STRING))
        graph = helper.make_graph(body.nodes, self.name(), inputs, outputs)
        return self("Reshape", self("Loop", 64, True, x, body=graph), [-1])


def _characters() -> Iterator[str]:
    """Yield those that Unicode may normalise. The later planes have none."""
    return (chr(code) for code in range(0x30000) if not 0xD800 <= code < 0xE000)


@cache
def _spaces() -> str:
    return "".join(filter(str.isspace, _characters()))


@cache
def _decompositions() -> dict[str, str]:
    """Return what each character that `folded` changes becomes, with its accents apart."""
    table = dict.fromkeys(_spaces(), " ")
    for character in _characters():
        text = unicodedata.normalize("NFKC", character).replace("\N{MINUS SIGN}", "-").casefold()
        if not "\uac00" <= character <= "\ud7a3":  # Korean syllables would only be put back.
            table.setdefault(character, unicodedata.normalize("NFKD", text))
    return {character: text for character, text in table.items() if text != character}


@cache
def _compositions() -> dict[str, str]:
    """Return what each letter in lower case becomes together with its accents."""
    whole = (x for x in _characters() if unicodedata.is_normalized("NFKC", x))
    pairs = ((unicodedata.normalize("NFD", x), x.casefold()) for x in whole)
    return {parts: x for parts, x in pairs if len(parts) > 1 and parts == parts.casefold()}


def _folded(op: Nodes, x: str) -> str:
    """Do as `cells.folded` does."""
    characters = op.tokens(op.joined(op.translated(op.tokens(x), _decompositions())))
    # Unicode puts the accents of one letter in the order of their classes.
    ranks = {x: unicodedata.combining(x) for x in filter(unicodedata.combining, _characters())}
    entries = {"keys_strings": list(ranks), "values_int64s": list(ranks.values())}
    rank = op("LabelEncoder", characters, **entries, default_int64=0)
    letter = op("CumSum", op.cast(op("Equal", rank, 0), "i8"), 1)
    keys, length = op("Add", op("Mul", letter, 256), rank), op("Shape", rank, start=1)
    order = op.several("TopK", 2, keys, length, largest=0)[1]
    x = op.joined(op("GatherElements", characters, order, axis=1))

    accented = [parts for parts in _compositions() if not "\u1100" <= parts[0] <= "\u1112"]
    letters = op.tokens(x, f"(?s){'|'.join(f'[{x[0]}]{x[1:]}' for x in accented)}|{_HANGUL}|.")
    words = op.several("StringSplit", 2, op.joined(op.translated(letters, _compositions())))[0]
    later = op.cut(words, 1)
    spaced = op(
        "Where", op("Equal", later, op.constant("")), later, op.glue(op.constant(" "), later)
    )
    x = op.joined(op("Concat", op.cut(words, 0, 1), spaced, axis=1))
    return op.translated(x, cells.BOOLEANS)


def _category_key(op: Nodes, x: str) -> str:
    """Do as `cells.category_key` does."""
    text = op.constant
    sign = op("Where", op.matches(x, "-.*[1-9].*"), text("-"), text(""))
    digits = op.translated(op.first_token(x, "[1-9][0-9]*"), {"": "0"})
    is_short = op.matches(x, f".{{1,{cells.MAX_NUMBER_LENGTH}}}")
    is_whole = op("And", is_short, op.matches(x, cells.WHOLE.pattern))
    is_fraction = op("And", is_short, op.matches(x, cells.FRACTION.pattern))

    value = op.cast(op("Where", is_fraction, x, text("0")), "f8")
    exponent = op("Floor", op("Div", op("Log", op("Max", op("Abs", value), 1e-200)), np.log(10)))
    unit = op("Pow", 10.0, op("Sub", exponent, 6.0))
    value = op("Mul", op("Round", op("Div", value, unit)), unit)
    # A cast writes eight digits, and so takes to exponents later than Python does with seven.
    fraction = op.cast(value, object)
    large = op.glue(op.cast(op("Div", value, 1e7), object), text("e+07"))
    fraction = op("Where", op.matches(fraction, "-?[0-9]{8}"), large, fraction)
    return op("Where", is_whole, op.glue(sign, digits), op("Where", is_fraction, fraction, x))


def _ids_by_hash(places: dict[Any, int]) -> dict[int, int]:
    return {text_hash(x) if isinstance(x, str) else x: 1 + place for x, place in places.items()}


def _level_ids(op: Nodes, category: Category, keys: str, exact: str) -> str:
    """Return each level's position plus one, or 0, given the hashes of keys and of exact texts."""
    places = dict(category.by_key)
    if (missing := places.pop(None, None)) is not None:
        places = dict.fromkeys(sorted(cells.MISSING), missing) | places
    ids = op.looked_up(keys, _ids_by_hash(places))
    if not category.exact:
        return ids
    exact_ids = op.looked_up(exact, _ids_by_hash(category.by_text))
    return op("Where", op("Greater", exact_ids, 0), exact_ids, ids)


def _presence(op: Nodes, grams: Grams, x: str) -> str:
    """Mark the grams that each folded text holds, after a first column for all others."""
    marks, space = EARLIER_MARKS if grams.is_earlier else combining_marks(), op.constant(" ")
    x = op.translated(x, dict.fromkeys(sorted(cells.MISSING), ""))
    x = op("Concat", x, np.array([_SPARE_ROW], object), axis=0)
    words = op.tokens(x, rf"[{SIGNS}]|(?:[^\PL{SIGNS}]|[^\PN{SIGNS}]|[{marks}])+")
    padded = op.glue(space, words, space)
    letters, paired = op.tokens(padded), op.cut(words, 0, MAX_PAIRED_WORDS)
    pieces = op.glue(op.cut(letters, 0, -2), op.cut(letters, 1, -1), op.cut(letters, 2))
    pairs = op.glue(space, op.cut(paired, 0, -1), space, op.cut(paired, 1), space)
    # Of a word that is too short, this takes the space at its end, and so matches nothing.
    stems = op.glue(*(op("Gather", letters, i, axis=2) for i in range(1 + STEM)), op.constant("- "))
    found = op("Concat", padded, pairs, stems, op("Flatten", pieces), axis=1)
    table = {gram: 1 + place for place, gram in enumerate(grams.grams.tolist())}
    ids = op.cut(op.looked_up(op.hashes(found), table), 0, -1, axis=0)
    shape = op("Concat", op("Shape", ids, end=1), [1 + len(table)], axis=0)
    ones = op("Expand", np.float32(1), op("Shape", ids))
    return op("ScatterElements", op("ConstantOfShape", shape), ids, ones, axis=1)


def _grams_of(column: Column) -> Grams | None:
    return column.grams if isinstance(column, OpenEnded) else None


def category_of(column: Column) -> Category:
    """Return the levels of a column that has some."""
    category = column.category if isinstance(column, OpenEnded) else column
    assert isinstance(category, Category)
    return category


def width_of(column: Column) -> int:
    """Return how many numbers `read` makes of each string."""
    return 1 if (grams := _grams_of(column)) is None else 1 + len(grams.grams)


def read(op: Nodes, columns: dict[str, Column]) -> dict[str, str]:
    """Turn each value of strings into floats: the level's id, and then a mark for each gram."""
    results = {}
    # Columns share one pass. Texts have their own, since all strings are padded to the longest.
    for has_grams in (False, True):
        names = [x for x in columns if (_grams_of(columns[x]) is not None) == has_grams]
        if not names:
            continue
        given = op("Concat", *names, np.array([_SPARE_ROW], object), axis=0)
        folded, solid = _folded(op, given), f"[^{_spaces()}]"
        trimmed = op.first_token(given, f"(?s){solid}(.*{solid})?")
        stacks = (folded, op.hashes(_category_key(op, folded)), op.hashes(trimmed))
        by_column = (
            op.several("Split", len(names), op.cut(x, 0, -1), num_outputs=len(names))
            for x in stacks
        )
        for name, texts, keys, exact in zip(names, *by_column, strict=True):
            ids = _level_ids(op, category_of(columns[name]), keys, exact)
            results[name] = op("Unsqueeze", op.cast(ids, "f4"), [1])
            if (grams := _grams_of(columns[name])) is not None:
                presence = op.cut(_presence(op, grams, texts), 1)
                results[name] = op("Concat", results[name], presence, axis=1)
    return results
