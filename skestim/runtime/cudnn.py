"""Differentiate an RNN that is in evaluation mode."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from skestim.runtime.accelerator import is_accelerator
from skestim.runtime.keywords import all_keywords

_RNNS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


def differentiable_rnns(device: torch.device) -> AbstractContextManager[Any]:
    """Return the context for a forward pass in evaluation mode that a backward pass follows."""
    return _TrainingWithoutDropout() if is_accelerator(device) else nullcontext()


class _TrainingWithoutDropout(TorchFunctionMode):
    """cuDNN has a backward pass only in training mode. With no dropout, the result is the same."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _RNNS and not kwargs and torch.is_grad_enabled():
            place = 5 if isinstance(args[3], bool) else 6  # Packed rows come with their sizes.
            _dropout, is_training = args[place : place + 2]
            if not is_training:
                args = (*args[:place], 0.0, True, *args[place + 2 :])
        return func(*args, **all_keywords(func, kwargs))
