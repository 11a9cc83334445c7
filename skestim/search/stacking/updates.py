"""One optimizer for stacked weights, with each fit's own learning rate, decay and clipping."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from skestim.optim.fused import Kernel, default_options, make_kernel, rates_on
from skestim.optim.optimizers import Optimizer
from skestim.optim.options import Group
from skestim.runtime.transfer import Failures, overwrite

# These add the decay to the gradient. For all others it is a part of the update.
_COUPLED = (torch.optim.Adam, torch.optim.SGD)


def _groups(optimizer: Optimizer) -> dict[str, tuple[Group, float]]:
    """Return the group of each parameter, and its rate without the schedule's factor."""
    pairs = zip(optimizer.groups, optimizer.base_rates, strict=True)
    by_name = {name: (group, lr) for group, lr in pairs for name in group.names}
    return {name: by_name[name] for name in optimizer.states}


def update_rules(optimizer: Optimizer) -> dict[str, tuple[Hashable, str]]:
    """Describe how each parameter is updated, but for the rate and decay. A stack has one way."""
    rules: dict[str, tuple[Hashable, str]] = {}
    for group in optimizer.groups:
        kind: Any = group.spec.kind
        shared = sorted(default_options(kind).keys() - {"lr", "weight_decay"})
        rules |= dict.fromkeys(group.names, (kind, repr([group.options[k] for k in shared])))
    return {name: rules[name] for name in optimizer.states}


class StackedOptimizer:
    """Updates `weights`, by name, as each of `optimizers` would update its own slice.

    torch's kernels take one learning rate. So they are run with a rate of 1 on a scratch tensor,
    and each fit then takes its own multiple of the change.

    `stack_views` stacks the fits' tensors in a template's layout, and makes them views of that.
    """

    def __init__(
        self,
        optimizers: list[Optimizer],
        weights: dict[str, Tensor],
        stack_views: Callable[[list[Tensor], Tensor], Tensor],
        failures: Failures,
    ) -> None:
        self._optimizers, self._weights = optimizers, list(weights.values())
        leader, template = optimizers[0], self._weights[0]
        groups = [[by_name[name] for name in weights] for by_name in map(_groups, optimizers)]
        self._base_rates = template.new_tensor([[lr for _, lr in fit] for fit in groups]).T
        decays = [[group.options.get("weight_decay", 0) for group, _ in fit] for fit in groups]
        self._has_decay = any(map(any, decays))
        self._are_coupled = [group.spec.kind in _COUPLED for group, _ in groups[0]]
        signs = template.new_tensor([[1 if x else -1] for x in self._are_coupled])
        self._decays = self._columns(signs * template.new_tensor(decays).T)
        self._rates, self._factors = self._base_rates.clone(), template.new_ones(len(optimizers))
        self._applied_factors = [1.0] * len(optimizers)
        self._rate_columns = self._columns(self._rates)
        limits = [optimizer.clip_norm or math.inf for optimizer in optimizers]
        self._clip_norms = template.new_tensor(limits) if min(limits) < math.inf else None

        self._states: dict[str, dict[str, Any]] = {}
        for name, weight in weights.items():
            self._states[name] = {
                slot: value
                if slot == "step"
                else stack_views([o.states[name][slot] for o in optimizers], weight)
                for slot, value in leader.states[name].items()
            }
        self._changes = [torch.zeros_like(weight) for weight in self._weights]
        self._kernels = self._make_kernels(dict(zip(weights, self._changes, strict=True)), failures)

    def _make_kernels(self, changes: dict[str, Tensor], failures: Failures) -> list[Kernel]:
        leader, kernels = self._optimizers[0], []
        rules, groups = update_rules(leader), _groups(leader)
        one = rates_on(self._weights[0].device, [1.0])[0]
        for rule in dict.fromkeys(rules[name] for name in changes):
            names = [name for name in changes if rules[name] == rule]
            group, _ = groups[names[0]]
            options = {**group.options, "lr": 1.0, "weight_decay": 0.0}
            options["params"] = [changes[name] for name in names]
            states = [self._states[name] for name in names]
            kernels.append(make_kernel(group.spec.kind, options, states, one, failures))
        return kernels

    def _columns(self, table: Tensor) -> list[Tensor]:
        """Return views of each row that broadcast against its weight."""
        return [
            row.view(-1, *[1] * (weight.ndim - 1))
            for row, weight in zip(table.expand(len(self._weights), -1), self._weights, strict=True)
        ]

    def apply_lr_factors(self) -> None:
        """Set the learning rates of the next step, in place, so that a replay sees them."""
        factors = [optimizer.lr_factor for optimizer in self._optimizers]
        if factors != self._applied_factors:
            overwrite(self._factors, factors)
            self._applied_factors = factors

    def step(self, gradients: list[Tensor]) -> None:
        torch.mul(self._base_rates, self._factors, out=self._rates)
        if self._clip_norms is not None:
            self._clip(gradients, self._clip_norms)

        for weight, change, gradient, decay, is_coupled in zip(
            self._weights, self._changes, gradients, self._decays, self._are_coupled, strict=True
        ):
            if self._has_decay and not is_coupled:
                torch.mul(weight, decay, out=change)
            else:
                change.zero_()
                if self._has_decay:
                    gradient.addcmul_(weight, decay)
            change.grad = gradient
        for kernel in self._kernels:
            kernel(None)
        for weight, change, rate in zip(
            self._weights, self._changes, self._rate_columns, strict=True
        ):
            weight.addcmul_(change, rate)

    def _clip(self, gradients: list[Tensor], limits: Tensor) -> None:
        norms = torch.stack([g.reshape(len(g), -1).norm(dim=1) for g in gradients]).norm(dim=0)
        factors = (limits / (norms + 1e-6)).clamp_(max=1)
        for gradient, factor in zip(gradients, self._columns(factors), strict=True):
            gradient.mul_(factor)

    def hand_back(self, optimizer: Optimizer) -> None:
        """Copy the step count back to a fit's optimizer. Its other state is shared as views."""
        for name, state in self._states.items():
            if "step" in state:
                optimizer.states[name]["step"].copy_(state["step"])
