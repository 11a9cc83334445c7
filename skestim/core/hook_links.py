"""Copy a fit's hooks so that what they change in a loss reaches the loss that the fit uses."""

import warnings
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from torch import nn

from skestim.heads import Head
from skestim.heads.base import losses_in
from skestim.hooks.protocol import Hook, copied
from skestim.model.model import Model
from skestim.objects.copying import copy_whole, deep_copy
from skestim.objects.references import (
    by_id,
    changeable_parts,
    layers_and_weights,
    named_by_code,
    walk,
)
from skestim.objects.user_code import is_ours


def named_by_losses(losses: list[Any]) -> dict[int, Any]:
    """Return what the code of the losses gets at by name. A hook that holds it must share it."""
    return changeable_parts(part for *_, part in named_by_code(losses))


def copy_hooks(hooks: list[Any], head: Head, module: Any) -> list[Any]:
    """Copy the hooks. A loss that they hold is copied with them, and put into `head`."""
    if not hooks:
        return []
    if isinstance(module, nn.Module) and _refer_to(
        hooks, [*module.modules(), *module.parameters()]
    ):
        warnings.warn(
            "A hook refers to the module that you passed, but the fit trains a copy of that. Use "
            "run.module in the hook, or give it a deepcopy if it needs the starting weights.",
            stacklevel=2,
        )
    memo = named_by_losses(losses_in(head))
    copies = copied(hooks, memo, losses_in(head))
    for output in head.output_heads().values():
        if _is_object(output) and _can_change(copies, twin := deep_copy(output.loss, memo)):
            output.loss = twin
    return copies


def copy_with_hooks(model: Model, hooks: list[Any]) -> tuple[nn.Module, list[Any]]:
    """Copy a trained module, and the hooks too if they have kept hold of any part of it."""
    # The losses are not copied again, so that the hooks stay linked with them.
    memo = changeable_parts(losses_in(model.head)) if hooks else {}
    twin = copy_whole(model.module, memo)
    is_held = hooks and by_id(layers_and_weights(model.module)).keys() & map(id, walk(hooks))
    return twin, copied(hooks, memo) if is_held else hooks


def keep_linked_losses(hooks: list[Any], head: Head, before: Head) -> None:
    """Have `head` go on with those of an earlier call's losses that the hooks hold."""
    for output, earlier in zip(
        head.output_heads().values(), before.output_heads().values(), strict=True
    ):
        if hooks and _is_object(earlier) and _can_change(hooks, earlier.loss):
            output.loss = earlier.loss


def share_losses(hooks: list[Any], head: Head, given: Head) -> None:
    """Have each loss that the hooks get at be used as it is, and not as one more copy.

    `given` is the user's own head. A loss of theirs that learns is never trained itself.
    """
    for output in head.output_heads().values() if hooks else ():
        if not (_is_object(output) and _can_change(hooks, output.loss)):
            continue
        if output.loss_ is None:
            output.prepared_loss.share(output.loss)
        elif any(output.loss is loss for loss in losses_in(given)):
            warnings.warn(
                "A hook refers to the loss that you passed, but the fit trains a copy of that. "
                "Give the loss to a Hook as an argument, and it is copied with the hook.",
                stacklevel=2,
            )
        else:
            output.loss.to(next(output.loss_.parameters())).load_state_dict(
                output.loss_.state_dict()
            )
            output.prepared_loss.share(output.loss)
            output.loss_ = output.prepared_loss.fn


def _can_change(hooks: list[Any], loss: Any) -> bool:
    """Tell whether the hooks get at a loss, or at anything within it that they could change."""
    return _refer_to(hooks, changeable_parts([loss]).values())


def _refer_to(hooks: list[Any], wanted: Iterable[Any]) -> bool:
    """Tell whether the hooks hold or name one of these, other than within a whole estimator."""
    hooks = [hook for hook in hooks if not is_ours(type(hook))]  # Those change no loss.
    held = list(walk(hooks, lambda part: not hasattr(type(part), "fit")))
    code = [part for part in held if isinstance(part, Hook | FunctionType)]
    named = [part for *_, part in named_by_code(hooks + code)]
    return not by_id(wanted).keys().isdisjoint(map(id, held + named))


def _is_object(output: Any) -> bool:
    """Tell whether a built-in head's loss is an object, which a fit would copy."""
    is_function = isinstance(output.loss, FunctionType)
    return bool(losses_in(output.loss)) and not is_function and output.prepared_loss.name is None
