"""Read the arguments that choose the optimizers, and sort the parameters into their groups."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from skestim.arguments import signature_of, unwrapped
from skestim.checks import check_choice, check_number, is_auto, listing, unless_auto
from skestim.model.modules import sparse_tables
from skestim.model.patterns import matches_pattern, matching
from skestim.optim.adapters import LazyAdam, has_modes
from skestim.recipe import Recipe

OptimizerClass = type[torch.optim.Optimizer]
OneOptimizer = str | Callable[..., torch.optim.Optimizer]
OptimizerArgument = OneOptimizer | Mapping[str, OneOptimizer]
"""A name, a class or a partial of one; or a dict of these by pattern of parameters."""
Options = dict[str, Any]

_NAMED = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam, "sgd": torch.optim.SGD}
_ADAMS = (torch.optim.AdamW, torch.optim.Adam)
_SGD_LR = 0.05


@dataclass(frozen=True, eq=False)
class OptimizerSpec:
    """An optimizer's class and arguments. One of several that the user gave has a `pattern`.

    One that a module has `built` itself is used as it is.
    """

    kind: OptimizerClass
    options: Options
    pattern: str | None = None
    built: torch.optim.Optimizer | None = None


@dataclass(eq=False)
class Group:
    """One of an optimizer's ``param_groups``.

    Attributes
    ----------
    spec : OptimizerSpec
    options : dict
        The very dict that torch's optimizer has. Its ``"params"`` are the trainable ones.
    names : list of str
        Of its parameters, frozen or not.
    pattern_index : int
        The position of its pattern in the argument ``param_groups``. Other parameters come last.
    """

    spec: OptimizerSpec
    options: Options
    names: list[str]
    pattern_index: int


class Grouping(NamedTuple):
    """How the parameters of a module are to be optimized.

    Attributes
    ----------
    trainable : dict
        The parameters that require gradients, by name.
    groups : dict
        By a key that a group keeps when parameters are frozen or unfrozen.
    kind : str
        The names of the classes. A stored state is used only with the same.
    lr : float
        The rate outside of any pattern.
    has_given_lr : bool
        Whether the user has set any rate.
    n_patterns : int
        The patterns in ``param_groups``, and one more if there are other parameters.
    """

    trainable: dict[str, Tensor]
    groups: dict[object, Group]
    kind: str
    lr: float
    has_given_lr: bool
    n_patterns: int


def group_parameters(
    module: nn.Module,
    recipe: Recipe,
    optimizer: OptimizerArgument,
    given: Options,
    param_groups: Mapping[str, Options] | None,
    *,
    default_lr: float,
    for_scheduler: bool,
    for_train_step: bool,
) -> Grouping:
    """Sort the parameters into groups. `given` is the result of `given_options`.

    Groups with equal options are merged, and those with nothing to train are left out. But a
    scheduler sees those of each pattern, in their order.
    """
    named: dict[str, Tensor] = dict(module.named_parameters())
    trainable = {name: weight for name, weight in named.items() if weight.requires_grad}
    if not trainable:
        raise ValueError("There is nothing to train: the module has no parameter that is free.")
    arguments = optimizer if isinstance(optimizer, Mapping) else {None: optimizer}
    asked = {pattern: _class_and_options(argument) for pattern, argument in arguments.items()}
    specs = [
        OptimizerSpec(kind, _with_defaults(kind, options | given, recipe, default_lr), pattern)
        for pattern, (kind, options) in asked.items()
    ]
    chosen = _specs_by_parameter(module, specs)
    used = [spec for spec in specs if any(chosen[p] is spec for p in trainable.values())]
    main = used[0]
    if main.pattern is None and main.kind in _ADAMS and not for_train_step:
        # SparseAdam refuses to start from a rate of zero, though its groups may have one.
        chosen |= dict.fromkeys(sparse_tables(module), OptimizerSpec(LazyAdam, {"lr": 1.0}))
    ruled = _ruled_parameters(named, recipe, main) if is_auto(optimizer) else {}
    patterns, indices = _patterns(module, param_groups)

    groups: dict[object, Group] = {}
    for name, weight in (trainable | named).items():
        if (spec := ruled.get(weight) or chosen.get(weight)) is None:
            continue
        index = indices[weight]
        is_exempt = any(matches_pattern(name, pattern) for pattern in recipe.without_decay)
        options = _group_options(spec, main, patterns[index], is_exempt=is_exempt)
        key = spec.kind, spec.pattern, repr(options), index if for_scheduler else None
        if key not in groups:
            groups[key] = Group(spec, {**_checked(spec.kind, options), "params": []}, [], index)
        groups[key].names.append(name)
        if weight.requires_grad:
            groups[key].options["params"].append(weight)

    groups = _in_order(groups, for_scheduler=for_scheduler)
    kinds = ", ".join(spec.kind.__name__ for spec in [*used, *dict.fromkeys(ruled.values())])
    has_lr = any("lr" in x for x in [given, *patterns, *(options for _, options in asked.values())])
    return Grouping(trainable, groups, kinds, main.options["lr"], has_lr, len(patterns))


def grouping_of(module: nn.Module, optimizer: torch.optim.Optimizer) -> Grouping:
    """Take over the groups of an optimizer that the module has built."""
    spec, groups = OptimizerSpec(type(optimizer), {}, built=optimizer), dict[object, Group]()
    names: dict[Tensor, str] = {weight: name for name, weight in module.named_parameters()}
    for index, options in enumerate(optimizer.param_groups):
        if any(weight not in names for weight in options["params"]):
            raise ValueError(
                "The module's optimizer has a parameter that is not the module's. A fit trains a "
                "copy of the module, so build the optimizer from self."
            )
        groups[index] = Group(spec, options, [names[p] for p in options["params"]], index)
    stepped = {name for group in groups.values() for name in group.names}
    trainable = {name: p for p, name in names.items() if p.requires_grad or name in stepped}
    lr = float(optimizer.param_groups[0]["lr"])
    return Grouping(trainable, groups, type(optimizer).__name__, lr, True, len(groups))


def _in_order(groups: dict[object, Group], *, for_scheduler: bool) -> dict[object, Group]:
    if for_scheduler:
        return dict(sorted(groups.items(), key=lambda item: item[1].pattern_index))
    kept = [(key, group) for key, group in groups.items() if group.options["params"]]
    return dict(sorted(kept, key=lambda item: item[1].spec.kind is LazyAdam))


def _specs_by_parameter(
    module: nn.Module, specs: list[OptimizerSpec]
) -> dict[Tensor, OptimizerSpec]:
    if specs and specs[0].pattern is None:
        return dict.fromkeys(module.parameters(), specs[0])
    named = dict(module.named_parameters(remove_duplicate=False))
    chosen: dict[Tensor, OptimizerSpec] = {}
    for spec in specs:
        for name in matching(str(spec.pattern), named, "optimizer"):
            chosen.setdefault(named[name], spec)
    if left := [name for name, p in named.items() if p.requires_grad and p not in chosen]:
        raise ValueError(
            f"No pattern in optimizer matches {listing(left)}, which would not be trained. Add "
            f'one, such as "*" for all the rest, or freeze them.'
        )
    return chosen


def _ruled_parameters(
    named: dict[str, Tensor], recipe: Recipe, main: OptimizerSpec
) -> dict[Tensor, OptimizerSpec]:
    """Return the parameters that the recipe's `update_rules` take from the `main` optimizer."""
    ruled: dict[Tensor, OptimizerSpec] = {}
    for pattern, rule in recipe.update_rules.items():
        kind, options = _class_and_options(rule)
        shared = {name: main.options[name] for name in ("lr", "weight_decay")}
        spec = OptimizerSpec(kind, _checked(kind, _accepted_of(kind, shared) | options))
        for name, weight in named.items():
            if matches_pattern(name, pattern):
                ruled.setdefault(weight, spec)
    return ruled


def _patterns(
    module: nn.Module, param_groups: Mapping[str, Options] | None
) -> tuple[list[Options], dict[Tensor, int]]:
    """Return each pattern's options, and for each parameter the index of its first match."""
    if not isinstance(param_groups or {}, Mapping):
        raise TypeError('param_groups must be a dict such as {"encoder.*": {"lr": 1e-5}}.')
    named = dict(module.named_parameters(remove_duplicate=False))
    patterns: list[Options] = []
    indices: dict[Tensor, int] = {}
    for pattern, options in (param_groups or {}).items():
        for name in matching(pattern, named, "param_groups"):
            indices.setdefault(named[name], len(patterns))
        patterns.append(options)
    if rest := [weight for weight in named.values() if weight not in indices]:
        indices |= dict.fromkeys(rest, len(patterns))
        patterns.append({})
    return patterns, indices


def _group_options(
    spec: OptimizerSpec, main: OptimizerSpec, pattern: Options, *, is_exempt: bool
) -> Options:
    if spec.kind is LazyAdam:
        options = main.options | _checked(main.kind, pattern)
        return {name: options[name] for name in ("lr", "betas", "eps") if name in options}
    if spec is not main and spec.pattern is None:  # A rule takes the options that it has.
        own = _accepted_of(spec.kind, pattern)
        _checked(main.kind, {name: x for name, x in pattern.items() if name not in own})
        pattern = own
    no_decay = {"weight_decay": 0.0} if is_exempt and "weight_decay" in spec.options else {}
    return {**spec.options, **no_decay, **pattern}


def needs_no_schedule(optimizer: OptimizerArgument) -> bool:
    """Tell whether the `optimizer` argument is schedule-free, as one with modes is."""
    specs = optimizer.values() if isinstance(optimizer, Mapping) else [optimizer]
    return any(has_modes(unwrapped(spec)) for spec in specs)


def _class_and_options(optimizer: Any) -> tuple[OptimizerClass, Options]:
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


def given_options(optimizer_params: Options | None, **arguments: float | str) -> Options:
    """Join `optimizer_params` and the estimator's arguments that are options of the optimizer."""
    options = dict(optimizer_params or {})
    for name, value in arguments.items():
        if not is_auto(value):
            if name in options:
                raise ValueError(f"{name} is set twice: on the estimator and in optimizer_params.")
            options[name] = value
    return options


def _with_defaults(kind: OptimizerClass, options: Options, recipe: Recipe, lr: float) -> Options:
    """Fill in the options that the user has left out."""
    accepted = signature_of(kind).parameters
    if recipe.betas and kind in _ADAMS:
        options.setdefault("betas", recipe.betas)
    if recipe.eps and kind in _ADAMS:
        options.setdefault("eps", recipe.eps)
    # A recipe's values are for the Adam family, and its decay is the decoupled kind.
    if kind in _NAMED.values():
        options.setdefault("lr", _SGD_LR if kind is torch.optim.SGD else lr)
        options.setdefault("weight_decay", recipe.weight_decay if kind is torch.optim.AdamW else 0)
    elif "lr" not in options:
        options["lr"] = accepted["lr"].default if "lr" in accepted else lr
    if options.get("weight_decay") == 0 and "weight_decay" not in accepted:
        del options["weight_decay"]
    return _checked(kind, options)


def _accepted_of(kind: OptimizerClass, options: Options) -> Options:
    """Return those of the options that this class of optimizer has."""
    accepted = signature_of(kind).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
    return {name: value for name, value in options.items() if takes_any or name in accepted}


def _checked(kind: OptimizerClass, options: Options) -> Options:
    """Refuse options that this class of optimizer does not have."""
    accepted = _accepted_of(kind, options)
    if unknown := [name for name in options if name not in accepted]:
        raise ValueError(
            f"{kind.__name__} has no setting {listing(unknown)}. It has "
            f"{listing(list(signature_of(kind).parameters)[1:], limit=20)}."
        )
    rates = {
        name: check_number(name, options[name]) for name in options.keys() & {"lr", "weight_decay"}
    }
    return {**options, **rates}
