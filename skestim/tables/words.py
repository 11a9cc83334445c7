"""What counts as a word, in any script."""

import re
import unicodedata
from functools import cache

# Chinese characters and emoji are words by themselves.
SIGNS = "\u2600-\u27bf\u3400-\u9fff\U0001f300-\U0001faff"
# Before format 3, only the marks of Indian scripts and of Thai were parts of words.
EARLIER_MARKS = "\u0900-\u0963\u0966-\u0eff"


@cache
def combining_marks() -> str:
    r"""Return accents and vowel signs as the content of a character class. ``\w`` lacks them."""
    codes = range(0x300, 0x1F000)  # Beyond are only variation selectors.
    marks = [code for code in codes if unicodedata.category(chr(code))[0] == "M"]
    marks = [code for code in marks if not 0xFE00 <= code <= 0xFE0F]
    starts = [code for i, code in enumerate(marks) if code != marks[i - 1] + 1]
    ends = [marks[marks.index(start) - 1] for start in starts[1:]] + marks[-1:]
    return "".join(f"{chr(start)}-{chr(end)}" for start, end in zip(starts, ends, strict=True))


@cache
def word_pattern(marks: str) -> re.Pattern[str]:
    """Match a sign, or a run of letters, digits and these marks."""
    return re.compile(rf"[{SIGNS}]|(?:[^\W_{SIGNS}]|[{marks}])+")
