"""One optimizer for stacked weights, with each fit's own learning rate, decay and clipping."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from skestim.optim.fused import FusedGroup, rate_dtype
from skestim.optim.optimizers import Optimizer
from skestim.runtime.transfer import Failures, overwrite
from skestim.tabular.muon import Muon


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
        self._is_decoupled = leader.kind is torch.optim.AdamW

        def table(option: str) -> Tensor:
            return template.new_tensor(
                [[o.options[name][option] for o in optimizers] for name in weights]
            )

        self._base_rates, decays = table("lr"), table("weight_decay")
        self._rates, self._factors = self._base_rates.clone(), template.new_ones(len(optimizers))
        self._applied_factors = [1.0] * len(optimizers)
        self._rate_columns = self._columns(self._rates)
        self._decays = self._columns(-decays if self._is_decoupled else decays)
        self._has_decay = bool(decays.any())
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
        options = {**(leader.shared_options or {}), "lr": 1.0, "weight_decay": 0.0}
        one = torch.ones((), dtype=rate_dtype(template.device), device=template.device)
        changes = dict(zip(weights, self._changes, strict=True))

        def share(*, orthogonal: bool) -> tuple[list[Tensor], list[dict[str, Any]]]:
            names = [name for name in weights if (name in leader.orthogonal) == orthogonal]
            return [changes[name] for name in names], [self._states[name] for name in names]

        self._kernels: list[FusedGroup | Muon] = [Muon(0, one, *share(orthogonal=True))]
        if (others := share(orthogonal=False))[0]:
            self._kernels.append(FusedGroup(leader.kind, options, one, *others, failures))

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

        for weight, change, gradient, decay in zip(
            self._weights, self._changes, gradients, self._decays, strict=True
        ):
            if self._has_decay and self._is_decoupled:
                torch.mul(weight, decay, out=change)
            else:
                change.zero_()
                if self._has_decay:
                    gradient.addcmul_(weight, decay)
            change.grad = gradient
        for kernel in self._kernels:
            kernel.step()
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
