"""What it takes to run any `torch.optim.Optimizer`: stored state, closures, and several as one."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from skestim.arguments import parameters_of


class Combined(torch.optim.Optimizer):
    """Several optimizers as one. Its ``param_groups`` and its states are their own dicts."""

    def __init__(self, parts: list[torch.optim.Optimizer], groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, parts[0].defaults)
        self.parts = parts
        for part in parts:
            self.state.update(part.state)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step each of them."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for part in self.parts:
            part.step()
        return loss


class LazyAdam(torch.optim.SparseAdam):
    """torch's ``SparseAdam``, but quick for a stack of tables, whose rows have two indices."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update the rows that have a gradient, which must be coalesced."""
        pairs = [(p, g) for g in self.param_groups for p in g["params"] if p.grad is not None]
        if not all(p.grad.is_sparse and p.grad.sparse_dim() == 2 < p.ndim for p, _ in pairs):
            super().step()  # type: ignore[no-untyped-call]
            return
        for parameter, group in pairs:
            _update_rows(parameter, parameter.grad, self.state[parameter], group)


def _update_rows(
    table: Tensor, gradient: Tensor, state: dict[str, Any], group: dict[str, Any]
) -> None:
    if not state:
        state.update(step=0, exp_avg=torch.zeros_like(table), exp_avg_sq=torch.zeros_like(table))
    state["step"] += 1
    (members, slots), values = gradient.indices(), gradient.values()
    rows, (beta1, beta2) = members * table.shape[1] + slots, group["betas"]
    wholes = [x.view(-1, *x.shape[2:]) for x in (table, state["exp_avg"], state["exp_avg_sq"])]
    weight, mean, square = parts = [whole.index_select(0, rows) for whole in wholes]
    mean.lerp_(values, 1 - beta1)
    square.mul_(beta2).addcmul_(values, values, value=1 - beta2)
    rate = group["lr"] * math.sqrt(1 - beta2 ** state["step"]) / (1 - beta1 ** state["step"])
    weight.addcdiv_(mean, square.sqrt().add_(group["eps"]), value=-rate)
    for whole, part in zip(wholes, parts, strict=True):
        whole.index_copy_(0, rows, part)


def has_modes(optimizer: Any) -> bool:
    """Tell whether an optimizer keeps other weights for training than for evaluation."""
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


def takes_closure(optimizer: torch.optim.Optimizer) -> bool:
    """Tell whether an optimizer's ``step`` has any argument."""
    return len(parameters_of(type(optimizer).step)) > 1


def step_with_gradients(
    optimizer: torch.optim.Optimizer, loss: Tensor, closure: Callable[[], Any]
) -> None:
    """Step an optimizer whose gradients are there already.

    Most call the closure to get those, and it then need not run. SAM takes them as given, clears
    them, and calls it for new ones.
    """
    gradients = [p for g in optimizer.param_groups for p in g["params"] if p.grad is not None][:1]
    unused = [[(p.grad, p._version) for p in gradients]]

    def again() -> Any:
        before = unused.pop() if unused else None
        is_current = before is not None and all(
            p.grad is gradient and p._version == version
            for p, (gradient, version) in zip(gradients, before, strict=True)
        )
        return loss if is_current else closure()

    optimizer.step(again)


def moved_state(state: dict[str, Any], parameter: Tensor) -> dict[str, Any]:
    """Bring a parameter's state to its device and dtype, in place. Counters stay on the CPU."""

    def moved(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(moved, value))
        if isinstance(value, dict):
            return moved_state(value, parameter)
        if not isinstance(value, Tensor):
            return value
        return value.to(parameter.device, parameter.dtype if value.is_floating_point() else None)

    for name, value in state.items():
        is_counter = name in ("step", "mu_product", "eta", "mu") and isinstance(value, Tensor)
        state[name] = value.to("cpu", copy=True) if is_counter else moved(value)
    return state


def share_states(optimizer: torch.optim.Optimizer, states: dict[Tensor, dict[str, Any]]) -> None:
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
    for name, inner in vars(optimizer).items():  # One such as SAM wraps another.
        if isinstance(inner, torch.optim.Optimizer) and inner.state is not optimizer.state:
            wrapped = [p for group in inner.param_groups for p in group["params"] if p in states]
            share_states(inner, {p: states[p].setdefault(name, {}) for p in wrapped})
