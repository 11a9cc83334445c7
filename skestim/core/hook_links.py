"""Copy a fit's hooks so that what they change in a loss reaches the loss that the fit uses."""

import warnings
from types import FunctionType
from typing import Any

from torch import nn

from skestim.heads import Head
from skestim.heads.base import losses_in
from skestim.hooks.copying import refer_to
from skestim.hooks.protocol import copied
from skestim.model.model import Model
from skestim.objects.copying import copy_whole, deep_copy
from skestim.objects.references import References, changeable_parts, named_state


def copy_hooks(hooks: list[Any], head: Head) -> list[Any]:
    """Copy the hooks. A loss that they hold is copied with them, and put into `head`."""
    losses = losses_in(head)
    memo = named_state(losses) if hooks else {}
    copies = copied(hooks, memo, losses)
    for output in head.output_heads().values() if hooks else ():
        if _is_object(output) and refer_to(
            copies, changeable_parts(twin := deep_copy(output.loss, memo))
        ):
            output.loss = twin
    return copies


def copy_with_hooks(model: Model, hooks: list[Any]) -> tuple[nn.Module, list[Any]]:
    """Copy a trained module, and the hooks too if they have kept hold of any part of it."""
    module = model.module
    # The losses are not copied again, so that the hooks stay linked with them.
    memo = changeable_parts(tuple(losses_in(model.head))) if hooks else {}
    parts = set(map(id, [*module.modules(), *module.parameters(), *module.buffers()]))
    is_held = bool(hooks) and not parts.isdisjoint(References(hooks).objects)
    twin = copy_whole(module, memo)
    return twin, copied(hooks, memo) if is_held else hooks


def keep_linked_losses(hooks: list[Any], head: Head, before: Head) -> None:
    """Have `head` go on with those of an earlier call's losses that the hooks hold."""
    for output, earlier in zip(
        head.output_heads().values(), before.output_heads().values(), strict=True
    ):
        if hooks and _is_object(earlier) and refer_to(hooks, changeable_parts(earlier.loss)):
            output.loss = earlier.loss


def share_losses(hooks: list[Any], head: Head, given: Head) -> None:
    """Have each loss that the hooks get at be used as it is, and not as one more copy.

    `given` is the user's own head. A loss of theirs that learns is never trained itself.
    """
    for output in head.output_heads().values() if hooks else ():
        if not (_is_object(output) and refer_to(hooks, changeable_parts(output.loss))):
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


def warn_of_original(hooks: list[Any], module: Any) -> None:
    """Warn if a hook gets at the instance that was passed as `module`, which is not trained."""
    if not (hooks and isinstance(module, nn.Module)):
        return
    if refer_to(hooks, set(map(id, [*module.modules(), *module.parameters()]))):
        warnings.warn(
            "A hook refers to the module that you passed, but the fit trains a copy of that. Use "
            "run.module in the hook, or give it a deepcopy if it needs the starting weights.",
            stacklevel=2,
        )


def _is_object(output: Any) -> bool:
    """Tell whether a built-in head's loss is an object, which a fit would copy."""
    is_function = isinstance(output.loss, FunctionType)
    return bool(losses_in(output.loss)) and not is_function and output.prepared_loss.name is None
