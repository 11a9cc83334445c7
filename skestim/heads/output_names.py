"""Match classes with the outputs of a pretrained model, which may have names for them already."""

from collections.abc import Sequence

import numpy as np


def matched_outputs(
    classes: np.ndarray, names: Sequence[str | None]
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the sorted classes, with any more that the model has, and the output of each.

    A class keeps the output of its name, and a number that of its position. The others take the
    outputs that are left, in order. The second result is `None` if each class is in its own place.
    """
    n_outputs = len(names)
    if n_outputs < max(len(classes), 2):
        return classes, None
    known = outputs_by_name(classes.tolist(), names)
    is_numbers = classes.dtype.kind in "iuf" and np.isin(classes, range(n_outputs)).all()
    if is_numbers and len(known) < len(classes):
        return np.arange(n_outputs).astype(classes.dtype), None
    left = [output for output in range(n_outputs) if output not in known.values()]
    if len(known) == len(classes) and classes.dtype.kind in "OU":  # y may lack some of the model's.
        known |= {name: output for output in left if (name := names[output]) is not None}
        classes = np.array(sorted(map(str, known)), object if classes.dtype == object else str)
    if len(classes) != n_outputs:
        return classes, None
    free = iter(left)
    columns = np.array([known[x] if x in known else next(free) for x in classes.tolist()])
    return classes, None if (np.diff(columns) > 0).all() else columns


def outputs_by_name(labels: Sequence[object], names: Sequence[str | None]) -> dict[object, int]:
    """Return the output of each label that is among the names, in any case of letters."""
    outputs = {name: output for output, name in enumerate(names) if name is not None}
    in_any_case = {name.casefold(): output for name, output in outputs.items()}
    found = {label: outputs[str(label)] for label in labels if str(label) in outputs}
    for label in labels:
        output = in_any_case.get(str(label).casefold())
        if output is not None and output not in found.values():
            found.setdefault(label, output)
    return found
