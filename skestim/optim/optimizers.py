"""Build the optimizer from its settings and from the state that earlier steps have left."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from skestim.checks import check_choice, check_number, is_auto, listing
from skestim.model.modules import sparse_tables
from skestim.model.patterns import fits, matching
from skestim.nn.recipe import Recipe
from skestim.optim.fused import FusedGroup, can_fuse, rate_dtype
from skestim.optim.loss_scale import LossScale
from skestim.optim.torch_scheduler import TorchScheduler
from skestim.runtime.transfer import Failures, overwrite

_NAMED = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam, "sgd": torch.optim.SGD}
_SGD_LR = 0.05


class Optimizer:
    """Updates the trainable parameters of a module.

    It is built anew for each call of ``train``, so that changed settings take effect. Its state
    is kept in `state` by parameter name, and updated in place. The keywords are the estimator's.

    Attributes
    ----------
    lr_factor : float
        The schedule's factor on every group's learning rate for the next step.
    is_fused : bool
        Whether `step` runs only fused kernels, and so can be replayed.
    states, options : dict
        Each trainable parameter's optimizer state and group options, by its name.
    shared_options : dict or None
        All options but the rate and the decay, if one fused kernel could update all parameters.
    """

    def __init__(
        self,
        module: nn.Module,
        recipe: Recipe,
        state: dict[str, Any],
        failures: Failures,
        *,
        optimizer: Any,
        optimizer_params: Any,
        lr: Any,
        weight_decay: Any,
        param_groups: Any,
        clip_norm: float | None,
        has_constant_lr: bool,
        scheduler: TorchScheduler | None,
    ) -> None:
        kind = self.kind = _optimizer_class(optimizer)
        options = _given_options(optimizer_params, lr=lr, weight_decay=weight_decay)
        has_given_lr = "lr" in options
        default_lr = recipe.learning_rate(module, constant=has_constant_lr)
        options = _with_defaults(kind, options, recipe, default_lr)
        if state.get("kind") != kind.__name__:
            state.update(kind=kind.__name__, states={})
        named: dict[str, Tensor] = {n: p for n, p in module.named_parameters() if p.requires_grad}
        if not named:
            raise ValueError("There is nothing to train: the module has no parameter that is free.")
        self.parameters = list(named.values())
        self.lr = options["lr"]
        self.clip_norm = clip_norm
        states = {p: _placed(state["states"].setdefault(n, {}), p) for n, p in named.items()}
        patterns = _by_pattern(module, kind, param_groups)
        if scheduler is not None and not scheduler.groups:
            scheduler.build(
                [{**options, **pattern} for pattern in patterns],
                kind(self.parameters, **options).defaults,
                has_given_lr=has_given_lr or any("lr" in pattern for pattern in patterns),
            )
        self._places = {
            p: place for place, pattern in enumerate(patterns) for p in pattern["params"]
        }
        self._exempt = {
            parameter
            for name, parameter in named.items()
            if "weight_decay" in options.keys() - patterns[self._places[parameter]].keys()
            and any(fits(name, pattern) for pattern in recipe.without_decay)
        }
        groups = self._groups(options, patterns, merges=scheduler is None)
        by_parameter = {parameter: group for group in groups for parameter in group["params"]}
        self.states = {name: states[parameter] for name, parameter in named.items()}
        self.options = {name: by_parameter[parameter] for name, parameter in named.items()}

        self._fused: list[FusedGroup] = []
        self._unfused: list[torch.optim.Optimizer] = []
        self._main: torch.optim.Optimizer | None = None
        self._sparse: set[Tensor] = set()
        if kind in (torch.optim.AdamW, torch.optim.Adam):
            self._sparse = sparse_tables(module)
            if tables := _restricted(groups, self._sparse.__contains__):
                lazy = [
                    {k: g[k] for k in g.keys() & {"params", "lr", "betas", "eps"}} for g in tables
                ]
                # SparseAdam refuses to start from a rate of zero, though its groups may have one.
                self._unfused.append(torch.optim.SparseAdam(lazy, lr=1.0))
                groups = _restricted(groups, lambda p: p not in self._sparse)
        elif kind in (torch.optim.SparseAdam, torch.optim.Adagrad):
            self._sparse = set(self.parameters)

        split = [(group.pop("params"), group) for group in map(dict, groups)]
        device = self.parameters[0].device
        self._fused_places = [self._places[params[0]] for params, _ in split]
        if (scheduler is None or scheduler.moves_only_rates) and all(
            can_fuse(kind, group, ps) and ps[0].device == device for ps, group in split
        ):
            # One tensor for all groups, which a schedule moves in one launch.
            rates = [group["lr"] for _, group in split]
            self._base_rates = torch.tensor(rates, dtype=rate_dtype(device), device=device)
            self._rates = self._base_rates.clone()
            self._fused = [
                FusedGroup(kind, group, lr, params, [states[p] for p in params], failures)
                for (params, group), lr in zip(split, self._rates.unbind(), strict=True)
            ]
        else:
            self._main = kind(groups, **options)
        self._unfused += [] if self._main is None else [self._main]
        for optimizer in self._unfused:
            _share_states(optimizer, states)
        self._base_lrs = [(g, g["lr"]) for unfused in self._unfused for g in unfused.param_groups]
        self.lr_factor = self._applied_factor = 1.0
        other_options = [
            {k: g[k] for k in sorted(g.keys() - {"lr", "weight_decay"})} for _, g in split
        ]
        self.is_fused = not self._unfused
        is_uniform = self.is_fused and all(other == other_options[0] for other in other_options)
        self.shared_options = other_options[0] if is_uniform else None
        if scheduler is not None:
            self.follow(scheduler)

    def _groups(
        self, options: dict[str, Any], patterns: list[dict[str, Any]], *, merges: bool
    ) -> list[dict[str, Any]]:
        """Sort the trainable parameters into groups. If it `merges`, equal options share one."""
        groups: dict[Any, dict[str, Any]] = {}
        for parameter in self.parameters:
            place, is_exempt = self._places[parameter], parameter in self._exempt
            no_decay = {"weight_decay": 0.0} if is_exempt else {}
            merged = {**options, **no_decay, **patterns[place]}
            del merged["params"]
            key = repr(merged) if merges else (place, is_exempt)
            groups.setdefault(key, {**merged, "params": []})["params"].append(parameter)
        return list(groups.values())

    @property
    def current_lr(self) -> float:
        return float(self.lr * self.lr_factor)

    @property
    def has_fused_groups(self) -> bool:
        return bool(self._fused)

    def is_out_of_date(self, module: nn.Module) -> bool:
        """Tell whether other parameters are trainable now than when this was built."""
        return {p for p in module.parameters() if p.requires_grad} != set(self.parameters)

    def apply_lr_factor(self) -> None:
        """Set the learning rates of the next step, in place, so that a replay sees them."""
        if self.lr_factor == self._applied_factor:
            return
        factor = self._applied_factor = self.lr_factor
        if self._fused:
            torch.mul(self._base_rates, factor, out=self._rates)
        for group, lr in self._base_lrs:
            group["lr"] = lr * factor

    def follow(self, scheduler: TorchScheduler) -> None:
        """Take over a scheduler's rates, in place, and the other options that it has changed."""
        sources = scheduler.groups
        self.lr = float(sources[-1]["lr"])
        if self._fused:
            overwrite(self._rates, [float(sources[place]["lr"]) for place in self._fused_places])
        for group, _ in self._base_lrs:
            first = group["params"][0]
            for name in ("lr", *scheduler.moved):
                if name != "weight_decay" or first not in self._exempt:
                    group[name] = sources[self._places[first]][name]

    def step(self, differentiate: Callable[[], Tensor], scale: LossScale | None) -> None:
        """Make one update. `differentiate` sets the gradients; L-BFGS calls it many times."""
        overflows: list[Tensor] = []

        def closure() -> Any:
            loss = differentiate()
            if scale is not None:
                overflows.append(
                    scale.unscale([p.grad for p in self.parameters if p.grad is not None])
                )
            self._tidy_gradients()
            return loss

        if self._main is not None and scale is None:
            self._main.step(closure)
        else:
            losses = [closure()]
            # Only a fused kernel can skip its step without a read from the device.
            if self._unfused and overflows and not overflows[0].is_meta and overflows[0].item():
                return
            if self._main is not None:
                self._main.step(lambda: losses.pop() if losses else closure())
        for group in self._fused:
            group.step(*overflows)
        for optimizer in self._unfused:
            if optimizer is not self._main:
                optimizer.step()

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def _tidy_gradients(self) -> None:
        """Make sparse gradients dense where the optimizer needs that, and clip."""
        values = []
        for parameter in self.parameters:
            if (gradient := parameter.grad) is not None:
                if gradient.is_sparse:
                    lazy = parameter in self._sparse
                    parameter.grad = gradient = gradient.coalesce() if lazy else gradient.to_dense()
                values.append(gradient.values() if gradient.is_sparse else gradient)
        if self.clip_norm is not None:
            norm = nn.utils.get_total_norm(values)
            nn.utils.clip_grads_with_norm_(self.parameters, self.clip_norm, norm)


def _optimizer_class(optimizer: Any) -> Any:
    if isinstance(optimizer, str):
        return _NAMED[check_choice("optimizer", optimizer.lower(), _NAMED)]
    if not (isinstance(optimizer, type) and issubclass(optimizer, torch.optim.Optimizer)):
        raise TypeError(
            f"optimizer must be {listing(_NAMED)} or a class such as torch.optim.RMSprop, "
            f"got {optimizer!r}."
        )
    return optimizer


def _given_options(optimizer_params: Any, **arguments: Any) -> dict[str, Any]:
    """Join `optimizer_params` and the estimator's arguments that are options of the optimizer."""
    options = dict(optimizer_params or {})
    for name, value in arguments.items():
        if not is_auto(value):
            if name in options:
                raise ValueError(f"{name} is set twice: on the estimator and in optimizer_params.")
            options[name] = value
    return options


def _with_defaults(kind: Any, options: dict[str, Any], recipe: Recipe, lr: float) -> dict[str, Any]:
    accepted = inspect.signature(kind).parameters
    if recipe.betas and kind in (torch.optim.AdamW, torch.optim.Adam):
        options.setdefault("betas", recipe.betas)
    # A recipe's values are for the Adam family, and its decay is the decoupled kind.
    if kind in _NAMED.values():
        options.setdefault("lr", _SGD_LR if kind is torch.optim.SGD else lr)
        options.setdefault("weight_decay", recipe.weight_decay if kind is torch.optim.AdamW else 0)
    elif "lr" not in options:
        options["lr"] = accepted["lr"].default if "lr" in accepted else lr
    if options.get("weight_decay") == 0 and "weight_decay" not in accepted:
        del options["weight_decay"]
    return _checked(kind, options)


def _checked(kind: Any, options: dict[str, Any]) -> dict[str, Any]:
    accepted = inspect.signature(kind).parameters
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


def _by_pattern(module: nn.Module, kind: Any, param_groups: Any) -> list[dict[str, Any]]:
    """Return each pattern's options and parameters, frozen or not, and then any other parameters.

    The first matching pattern wins.
    """
    if not isinstance(param_groups or {}, Mapping):
        raise TypeError('param_groups must be a dict such as {"encoder.*": {"lr": 1e-5}}.')
    named = dict(module.named_parameters(remove_duplicate=False))
    rest, groups = dict.fromkeys(module.parameters()), []
    for pattern, options in (param_groups or {}).items():
        matched = {named[name] for name in matching(pattern, named, "param_groups")}
        groups.append({**_checked(kind, options), "params": [p for p in rest if p in matched]})
        rest = {p: None for p in rest if p not in matched}
    return [*groups, {"params": list(rest)}] if rest else groups


def _restricted(
    groups: list[dict[str, Any]], keep: Callable[[Tensor], bool]
) -> list[dict[str, Any]]:
    groups = [{**group, "params": list(filter(keep, group["params"]))} for group in groups]
    return [group for group in groups if group["params"]]


def _placed(state: dict[str, Any], parameter: Tensor) -> dict[str, Any]:
    """Bring a parameter's state to its device and dtype, in place. Counters stay on the CPU."""

    def placed(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(placed, value))
        if not isinstance(value, Tensor):
            return value
        return value.to(parameter.device, parameter.dtype if value.is_floating_point() else None)

    for name, value in state.items():
        is_counter = name in ("step", "mu_product", "eta", "mu") and isinstance(value, Tensor)
        state[name] = value.to("cpu", copy=True) if is_counter else placed(value)
    return state


def _share_states(optimizer: torch.optim.Optimizer, states: dict[Tensor, dict[str, Any]]) -> None:
    """Make a torch optimizer keep its state in the dicts of `states`."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            state = states[parameter]
            for name, value in optimizer.state.get(parameter, {}).items():
                state.setdefault(name, value)
            if "step" in state and (group.get("fused") or group.get("capturable")):
                state["step"] = state["step"].to(parameter.device)
            if "exp_avg_sq" in state and group.get("amsgrad"):
                state.setdefault("max_exp_avg_sq", state["exp_avg_sq"].clone())
            optimizer.state[parameter] = state
