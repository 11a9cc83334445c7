"""Limits that lie far above real use, so that a mistake is refused before it fills the memory."""

MAX_DEPTH = 32
"""How deep dicts and tuples of inputs, labels or weights may nest."""

MAX_CLASSES = 1_000_000
"""The classes of one output."""

MAX_IDS = 1 << 28
"""The size of a vocabulary that is inferred from the largest id."""
