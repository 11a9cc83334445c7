"""The keyword arguments of a call that a ``TorchFunctionMode`` has caught."""

import inspect
from traceback import walk_stack
from typing import Any

from torch.nn import functional as F


def all_keywords(function: Any, keywords: dict[str, Any] | None) -> dict[str, Any]:
    """Return them with the ``weight`` of ``l1_loss``, which torch does not pass on to a mode."""
    if function is F.l1_loss:
        for frame, _ in walk_stack(inspect.currentframe()):
            if frame.f_code is F.l1_loss.__code__:
                return {"weight": frame.f_locals["weight"], **(keywords or {})}
    return keywords or {}
