"""Read the arguments that choose the optimizers and their options."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from skestim.arguments import signature_of
from skestim.checks import check_choice, check_number, is_auto, listing, unless_auto
from skestim.model.patterns import matching
from skestim.recipe import Recipe

_NAMED = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam, "sgd": torch.optim.SGD}
_SGD_LR = 0.05


class Choice(NamedTuple):
    """One optimizer: its class, the options that came with that, and what it is to train."""

    kind: Any
    options: dict[str, Any]
    parameters: list[Tensor]


def choose_optimizers(module: nn.Module, optimizer: Any) -> dict[str | None, Choice]:
    """Read the `optimizer` argument. Several go by their patterns, and a lone one by `None`."""
    rest: list[Tensor] = [p for p in module.parameters() if p.requires_grad]
    if not rest:
        raise ValueError("There is nothing to train: the module has no parameter that is free.")
    if not isinstance(optimizer, Mapping):
        return {None: Choice(*_class_and_options(optimizer), rest)}
    named, choices = dict(module.named_parameters(remove_duplicate=False)), {}
    for pattern, choice in optimizer.items():
        matched = {named[name] for name in matching(pattern, named, "optimizer")}
        if parameters := [p for p in rest if p in matched]:
            choices[pattern] = Choice(*_class_and_options(choice), parameters)
        rest = [p for p in rest if p not in matched]
    if left := [name for name, p in named.items() if p in set(rest)]:
        raise ValueError(
            f"No pattern in optimizer matches {listing(left)}, which would not be trained. Add "
            f'one, such as "*" for all the rest, or freeze them.'
        )
    return choices


def needs_no_schedule(optimizer: Any) -> bool:
    """Tell whether the `optimizer` argument is schedule-free, as one with modes is."""
    choices = optimizer.values() if isinstance(optimizer, Mapping) else [optimizer]
    return any(has_modes(getattr(choice, "func", choice)) for choice in choices)


def has_modes(optimizer: Any) -> bool:
    """Tell whether an optimizer keeps other weights for training than for evaluation."""
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


def _class_and_options(optimizer: Any) -> tuple[Any, dict[str, Any]]:
    if isinstance(optimizer, str):
        name = check_choice("optimizer", optimizer.lower(), ["auto", *_NAMED])
        return _NAMED[unless_auto(name, "adamw")], {}
    kind, options = optimizer, {}
    if isinstance(optimizer, partial) and not optimizer.args:
        kind, options = optimizer.func, optimizer.keywords
    if not (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)):
        raise TypeError(
            f"optimizer must be {listing(_NAMED)} or a class such as torch.optim.RMSprop, "
            f"got {optimizer!r}."
        )
    return kind, options


def given_options(optimizer_params: Any, **arguments: Any) -> dict[str, Any]:
    """Join `optimizer_params` and the estimator's arguments that are options of the optimizer."""
    options = dict(optimizer_params or {})
    for name, value in arguments.items():
        if not is_auto(value):
            if name in options:
                raise ValueError(f"{name} is set twice: on the estimator and in optimizer_params.")
            options[name] = value
    return options


def with_defaults(kind: Any, options: dict[str, Any], recipe: Recipe, lr: float) -> dict[str, Any]:
    """Fill in the options that the user has left out."""
    accepted = signature_of(kind).parameters
    if recipe.betas and kind in (torch.optim.AdamW, torch.optim.Adam):
        options.setdefault("betas", recipe.betas)
    if recipe.eps and kind in (torch.optim.AdamW, torch.optim.Adam):
        options.setdefault("eps", recipe.eps)
    # A recipe's values are for the Adam family, and its decay is the decoupled kind.
    if kind in _NAMED.values():
        options.setdefault("lr", _SGD_LR if kind is torch.optim.SGD else lr)
        options.setdefault("weight_decay", recipe.weight_decay if kind is torch.optim.AdamW else 0)
    elif "lr" not in options:
        options["lr"] = accepted["lr"].default if "lr" in accepted else lr
    if options.get("weight_decay") == 0 and "weight_decay" not in accepted:
        del options["weight_decay"]
    return checked(kind, options)


def checked(kind: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Refuse options that this class of optimizer does not have."""
    accepted = signature_of(kind).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
    if not takes_any and (unknown := [name for name in options if name not in accepted]):
        raise ValueError(
            f"{kind.__name__} has no setting {listing(unknown)}. It has "
            f"{listing(list(accepted)[1:], limit=20)}."
        )
    rates = {
        name: check_number(name, options[name]) for name in options.keys() & {"lr", "weight_decay"}
    }
    return {**options, **rates}


def by_pattern(module: nn.Module, param_groups: Any) -> list[dict[str, Any]]:
    """Return each pattern's options and parameters, frozen or not, and then any other parameters.

    The first matching pattern wins.
    """
    if not isinstance(param_groups or {}, Mapping):
        raise TypeError('param_groups must be a dict such as {"encoder.*": {"lr": 1e-5}}.')
    named = dict(module.named_parameters(remove_duplicate=False))
    rest, groups = dict.fromkeys(module.parameters()), []
    for pattern, options in (param_groups or {}).items():
        matched = {named[name] for name in matching(pattern, named, "param_groups")}
        groups.append({**options, "params": [p for p in rest if p in matched]})
        rest = {p: None for p in rest if p not in matched}
    return [*groups, {"params": list(rest)}] if rest else groups
