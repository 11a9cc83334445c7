"""Build the optimizer from its settings and from the state that earlier steps have left."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from skestim.checks import is_auto, is_same, listing
from skestim.model.modules import sparse_tables
from skestim.model.patterns import fits
from skestim.optim.closures import step_with_gradients, takes_closure
from skestim.optim.fused import FusedGroup, can_fuse, rate_dtype
from skestim.optim.lazy_adam import LazyAdam
from skestim.optim.loss_scale import LossScale
from skestim.optim.options import (
    Choice,
    by_pattern,
    checked,
    choose_optimizers,
    given_options,
    has_modes,
    with_defaults,
)
from skestim.optim.states import GroupState, placed, share_states
from skestim.optim.torch_scheduler import TorchScheduler
from skestim.recipe import Recipe
from skestim.runtime.transfer import Failures, overwrite
from skestim.tabular.muon import Muon

_Group = dict[str, Any]


class Optimizer:
    """Updates the trainable parameters of a module.

    It is built anew for each call of ``train``, so that changed settings take effect. Its state
    is kept in `state` by parameter name, and updated in place. The keywords are the estimator's;
    it is `for_user` if a ``train_step`` is to get torch's optimizers and make the updates.

    Attributes
    ----------
    lr_factor : float
        The schedule's factor on every group's learning rate for the next step.
    is_fused : bool
        Whether `step` runs only fused kernels, and so can be replayed.
    is_torchs : bool
        Whether all its classes are from ``torch.optim``.
    orthogonal : list of str
        The names of the parameters that Muon updates, where the others have fused kernels.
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
        for_user: bool,
    ) -> None:
        given = given_options(optimizer_params, lr=lr, weight_decay=weight_decay)
        default_lr = recipe.learning_rate(module, constant=has_constant_lr)
        chosen = choose_optimizers(module, optimizer)
        choices = {
            name: Choice(kind, with_defaults(kind, options | given, recipe, default_lr), params)
            for name, (kind, options, params) in chosen.items()
        }
        self._first = first = next(iter(choices.values()))
        self.kind, self.lr, self.clip_norm = first.kind, first.options["lr"], clip_norm
        self.is_torchs = all(c.kind.__module__.startswith("torch.optim") for c in choices.values())
        kinds = ", ".join(choice.kind.__name__ for choice in choices.values())
        self.orthogonal = [
            name
            for name, _ in module.named_parameters()
            if is_auto(optimizer) and any(fits(name, pattern) for pattern in recipe.update_rules)
        ]
        kinds += ", Muon" * bool(self.orthogonal)
        if state.get("kind") != kinds:
            state.clear()
            state.update(kind=kinds, states={})
        self._state, self._scheduler = state, scheduler
        named: dict[str, Tensor] = {n: p for n, p in module.named_parameters() if p.requires_grad}
        self.parameters = list(named.values())
        self._states = {p: placed(state["states"].setdefault(n, {}), p) for n, p in named.items()}
        self.states = {name: self._states[parameter] for name, parameter in named.items()}

        patterns = by_pattern(module, param_groups)
        if scheduler is not None and not scheduler.groups:
            sources = [given, *patterns, *(choice.options for choice in chosen.values())]
            _build_scheduler(scheduler, choices, patterns, any("lr" in s for s in sources))
        self._places = {
            p: place for place, pattern in enumerate(patterns) for p in pattern["params"]
        }
        self._exempt = {
            parameter
            for name, parameter in named.items()
            if "weight_decay" not in patterns[self._places[parameter]]
            and any(fits(name, pattern) for pattern in recipe.without_decay)
        }
        self._names = {parameter: name for name, parameter in named.items()}
        groups = {name: self._groups(choice, patterns) for name, choice in choices.items()}
        by_parameter = {p: group for gs in groups.values() for group in gs for p in group["params"]}
        self.options = {name: by_parameter[parameter] for name, parameter in named.items()}

        self._fused: list[FusedGroup | Muon] = []
        self._fused_groups: list[_Group] = []
        self._mains: dict[str | None, torch.optim.Optimizer] = {}
        self._for_tables: list[torch.optim.Optimizer] = []
        self._sparse: set[Tensor] = {
            parameter
            for choice in choices.values()
            if choice.kind in (torch.optim.SparseAdam, torch.optim.Adagrad)
            for parameter in choice.parameters
        }
        if None in choices and not for_user:
            groups[None] = self._without_tables(module, groups[None])
            self._fuse(groups[None], failures)
        for name, (kind, options, _) in choices.items() if not self._fused else ():
            self._mains |= {name: kind(groups[name], **options)} if groups[name] else {}
        self._note_optimizers()
        self._group_states = [
            GroupState(group, state.setdefault("groups", {}).setdefault(self._key(group), {}))
            for main in (() if self.is_torchs else self._mains.values())
            for group in main.param_groups
        ]
        self._view: torch.optim.Optimizer | None = None
        self._shown: list[_Group] | None = None
        self.lr_factor = self._applied_factor = 1.0
        others = [
            {k: group[k] for k in sorted(group.keys() - {"params", "lr", "weight_decay"})}
            for group in self._fused_groups
        ]
        is_uniform = self.is_fused and all(other == others[0] for other in others)
        self.shared_options = others[0] if is_uniform else None
        if scheduler is not None:
            self.follow(scheduler)

    def _key(self, group: _Group) -> str:
        return self._names[group["params"][0]]

    def _groups(self, choice: Choice, patterns: list[_Group]) -> list[_Group]:
        """Sort an optimizer's parameters into groups. With no scheduler, equal ones are merged."""
        groups: dict[Any, _Group] = {}
        for parameter in choice.parameters:
            place = self._places[parameter]
            is_exempt = parameter in self._exempt and "weight_decay" in choice.options
            no_decay = {"weight_decay": 0.0} if is_exempt else {}
            merged = {**choice.options, **no_decay, **patterns[place]}
            del merged["params"]
            is_orthogonal = self._names[parameter] in self.orthogonal
            key = (place, is_exempt) if self._scheduler else repr(merged), is_orthogonal
            if key not in groups:
                groups[key] = {**checked(choice.kind, merged), "params": []}
            groups[key]["params"].append(parameter)
        for group in groups.values():
            group.update(changed := self._state.get("changed", {}).get(self._key(group), {}))
            self.lr = changed.get("lr", self.lr)
        return list(groups.values())

    def _without_tables(self, module: nn.Module, groups: list[_Group]) -> list[_Group]:
        """Hand the weights with sparse gradients to SparseAdam, where Adam was asked for."""
        if self.kind not in (torch.optim.AdamW, torch.optim.Adam):
            return groups
        self._sparse = sparse_tables(module)
        if tables := _restricted(groups, self._sparse.__contains__):
            lazy = [{k: g[k] for k in g.keys() & {"params", "lr", "betas", "eps"}} for g in tables]
            # SparseAdam refuses to start from a rate of zero, though its groups may have one.
            self._for_tables.append(LazyAdam(lazy, lr=1.0))
        return _restricted(groups, lambda p: p not in self._sparse)

    def _fuse(self, groups: list[_Group], failures: Failures) -> None:
        """Make a fused kernel for each group, if all can have one."""
        split = [(group.pop("params"), group) for group in map(dict, groups)]
        device = self.parameters[0].device
        if (self._scheduler is None or self._scheduler.moves_only_rates) and all(
            can_fuse(self.kind, group, ps) and ps[0].device == device for ps, group in split
        ):
            # One tensor for all groups, which a schedule moves in one launch.
            rates = [group["lr"] for _, group in split]
            self._base_rates = torch.tensor(rates, dtype=rate_dtype(device), device=device)
            self._rates, self._fused_groups = self._base_rates.clone(), groups
            self._fused = [
                Muon(group["weight_decay"], lr, ps, [self._states[p] for p in ps])
                if self._names[ps[0]] in self.orthogonal
                else FusedGroup(self.kind, group, lr, ps, [self._states[p] for p in ps], failures)
                for (ps, group), lr in zip(split, self._rates.unbind(), strict=True)
            ]

    def _note_optimizers(self) -> None:
        unfused = [*self._for_tables, *self._mains.values()]
        for optimizer in unfused:
            share_states(optimizer, self._states)
        self._base_lrs = [(g, g["lr"]) for optimizer in unfused for g in optimizer.param_groups]
        self.is_fused = not unfused
        self._without_closure = [main for main in self._mains.values() if not takes_closure(main)]

    @property
    def current_lr(self) -> float:
        return float(self.lr * self.lr_factor)

    @property
    def has_fused_groups(self) -> bool:
        return bool(self._fused)

    @property
    def averages_weights(self) -> bool:
        """Whether it is schedule-free, and so trains other weights than those that predict."""
        return any(map(has_modes, self._mains.values()))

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
            places = [self._places[group["params"][0]] for group in self._fused_groups]
            overwrite(self._rates, [float(sources[place]["lr"]) for place in places])
        for group, _ in self._base_lrs:
            first = group["params"][0]
            for name in ("lr", *scheduler.moved):
                if name != "weight_decay" or first not in self._exempt:
                    group[name] = sources[self._places[first]][name]

    def for_user(self) -> Any:
        """Return torch's optimizer, or a dict of several by their patterns.

        Fused kernels are shown as an optimizer that has their state and settings.
        """
        if self._fused and self._view is None:
            self._view = self.kind(list(map(dict, self._fused_groups)), **self._first.options)
            share_states(self._view, self._states)
            # The kernels make its steps. Without this mark, a hook's scheduler would miss them.
            self._view._opt_called = True
            for group in self._view.param_groups:
                self._base_lrs.append((group, group["lr"]))
                group["lr"] *= self._applied_factor
            if self._scheduler is not None:
                self.follow(self._scheduler)
        if self._shown is None:
            self._shown = [dict(group) for group, _ in self._base_lrs]
        if self._view is not None:
            return self._view
        return self._mains.get(None) or dict(self._mains) or self._for_tables[0]

    @contextmanager
    def taking_changes(self, *, undoes: bool = False) -> Iterator[None]:
        """Let what the user's code sets in the groups hold for the rest of this call."""
        if self._shown is not None:
            self.apply_lr_factor()
            self._shown = [dict(group) for group, _ in self._base_lrs]
        try:
            yield
        except KeyboardInterrupt:  # A checkpoint follows.
            self._take_changes(undoes=undoes)
            raise
        self._take_changes(undoes=undoes)

    def _take_changes(self, *, undoes: bool) -> None:
        for index, before in enumerate(self._shown or ()):
            group = self._base_lrs[index][0]
            if all(map(operator.is_, before.values(), group.values())):
                continue
            names = [n for n in before if n != "params" and not is_same(before[n], group[n])]
            if undoes:  # The checkpoint has the values, but not that a fused kernel was given up.
                group.update(before)
                names = [name for name in names if name != "lr"]
            if names:
                self._take_change(index, group, {name: group[name] for name in names})

    def _take_change(self, index: int, group: _Group, changed: _Group) -> None:
        if "lr" in changed:
            if self._scheduler is not None:
                raise ValueError(
                    "Your code sets the learning rate, and the scheduler would overwrite it. Set "
                    'schedule="constant", or leave the rate to the scheduler.'
                )
            self.lr = changed["lr"] = float(group["lr"]) / (self._applied_factor or 1)
            self._base_lrs[index] = (group, self.lr)
        if self.is_torchs or "lr" in changed:  # Others write their own state there too.
            kept = changed if self.is_torchs else {"lr": changed["lr"]}
            self._state.setdefault("changed", {}).setdefault(self._key(group), {}).update(kept)
        if not self._fused or self._view is None:
            return
        if changed.keys() == {"lr"}:
            overwrite(self._base_rates, [lr for _, lr in self._base_lrs[-len(self._fused) :]])
            torch.mul(self._base_rates, self._applied_factor, out=self._rates)
        elif self.orthogonal:
            raise ValueError(
                f"Your code sets {listing(changed)}, but of the default network's own optimizer "
                f'only the rate can change during a fit. Set optimizer="adamw".'
            )
        else:  # A fused kernel's other options are fixed.
            for parameter in self.parameters:
                placed(self._states[parameter], parameter)
            share_states(self._view, self._states)
            self._fused, self._mains, self.is_fused = [], {None: self._view}, False

    @contextmanager
    def training(self) -> Iterator[None]:
        """Give the module a schedule-free optimizer's training weights for the block."""
        with_modes: list[Any] = list(filter(has_modes, self._mains.values()))
        for main in with_modes:
            main.train()
        try:
            yield
        finally:
            for main in with_modes:
                main.eval()
            self.save_groups()

    def save_groups(self) -> None:
        """Bring `state` up to date with what optimizers keep in their groups."""
        for group_state in self._group_states:
            group_state.save()

    def step(
        self,
        differentiate: Callable[[], Tensor],
        scale: LossScale | None,
        on_gradients: Callable[[], None] | None = None,
    ) -> None:
        """Make one update. `differentiate` sets the gradients; L-BFGS calls it many times."""
        overflows: list[Tensor] = []

        def closure() -> Any:
            with torch.enable_grad():
                loss = differentiate()
            if scale is not None:
                overflows.append(
                    scale.unscale([p.grad for p in self.parameters if p.grad is not None])
                )
            if on_gradients is not None:
                on_gradients()
            self.tidy_gradients(self.parameters)
            return loss

        loss = closure()
        # Only a fused kernel can skip its step without a read from the device.
        if not self.is_fused and overflows and not overflows[0].is_meta and overflows[0].item():
            return
        for main in self._mains.values():
            if main in self._without_closure:
                main.step()
            else:
                step_with_gradients(main, loss, closure)
        for group in self._fused:
            group.step(*overflows)
        for optimizer in self._for_tables:
            optimizer.step()

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def tidy_gradients(self, parameters: list[Tensor]) -> None:
        """Make sparse gradients dense where the optimizer needs that, and clip."""
        values = []
        for parameter in parameters:
            if (gradient := parameter.grad) is not None:
                if gradient.is_sparse:
                    lazy = parameter in self._sparse
                    parameter.grad = gradient = gradient.coalesce() if lazy else gradient.to_dense()
                values.append(gradient.values() if gradient.is_sparse else gradient)
        if self.clip_norm is not None:
            norm = nn.utils.get_total_norm(values)
            nn.utils.clip_grads_with_norm_(parameters, self.clip_norm, norm)


def _build_scheduler(
    scheduler: TorchScheduler,
    choices: dict[str | None, Choice],
    patterns: list[_Group],
    has_given_lr: bool,
) -> None:
    (kind, options, parameters), *others = choices.values()
    if any(other.options["lr"] != options["lr"] for other in others):
        raise ValueError(
            "A scheduler of torch's takes its rates from lr and param_groups, and these optimizers "
            "have rates of their own. Set lr, and give other rates in param_groups."
        )
    groups = [{**options, **pattern} for pattern in patterns]
    scheduler.build(groups, kind(parameters, **options).defaults, has_given_lr=has_given_lr)


def _restricted(
    groups: list[dict[str, Any]], keep: Callable[[Tensor], bool]
) -> list[dict[str, Any]]:
    groups = [{**group, "params": list(filter(keep, group["params"]))} for group in groups]
    return [group for group in groups if group["params"]]
