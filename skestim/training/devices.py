"""Choose the device and the dtype."""

from typing import Any

import torch

from skestim.checks import check_choice, is_auto

_PRECISIONS = {"auto": None, "float32": torch.float32, "float64": torch.float64}


class DeviceAbsentError(ValueError):
    """The device that was asked for is not on this machine."""


def resolve_device(device: Any) -> torch.device:
    """Return the device that the `device` argument means here."""
    if is_auto(device):
        available = [kind for kind in ("cuda", "mps") if _count(kind)]
        device = available[0] if available else "cpu"
    try:
        result = torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(
            f'device must be "auto", "cpu", "cuda", "cuda:1", "mps" or the like, got {device!r}.'
        ) from None
    count = _count(result.type)
    if (result.index or 0) >= count:
        raise DeviceAbsentError(
            f"device={device!r} is not available: torch {torch.__version__} sees {count} "
            f'{result.type.upper()} devices. Use device="auto" to take what there is.'
        )
    if result.type == "cuda" and result.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return result


def _count(kind: str) -> int:
    if kind in ("cpu", "meta"):
        return 1
    backend = getattr(torch, kind, None)
    return backend.device_count() if backend is not None and backend.is_available() else 0


def resolve_precision(precision: Any) -> torch.dtype | None:
    """Return the dtype to cast the module to, or `None` to leave it as it is."""
    return _PRECISIONS[
        check_choice("precision", str(precision).removeprefix("torch."), _PRECISIONS)
    ]
