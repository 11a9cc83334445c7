"""AdamW, Adam and SGD as one call of torch's fused kernel.

`torch.optim` spends longer on checks and bookkeeping than a small network spends on its step.
The kernels behind it are private, so they are used here only, and only after they have
reproduced a known result. Otherwise `torch.optim` takes over, with the same state.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

_OPTIONS: dict[type, dict[str, Any]] = {
    torch.optim.AdamW: {"betas": (0.9, 0.999), "eps": 1e-8},
    torch.optim.Adam: {"betas": (0.9, 0.999), "eps": 1e-8},
    torch.optim.SGD: {"momentum": 0.0, "nesterov": False},
}


def can_fuse(kind: Any, options: dict[str, Any], parameters: list[Tensor]) -> bool:
    """Tell whether `FusedGroup` would do exactly what `kind` does."""
    first = parameters[0]
    return (
        kind in _OPTIONS
        and options.keys() <= {"lr", "weight_decay", *_OPTIONS[kind]}
        and _are_plain({**_OPTIONS[kind], **options})
        and first.device.type in ("cpu", "cuda")
        and first.dtype in (torch.float32, torch.float64)
        and all(type(p) is torch.nn.Parameter and p.is_contiguous() for p in parameters)
        and all((p.device, p.dtype) == (first.device, first.dtype) for p in parameters)
        and _kernel_works(kind, first.device)
    )


def _are_plain(options: dict[str, Any]) -> bool:
    """Leave odd values to `torch.optim`, which knows what to say about them."""
    shares = [*options.get("betas", ()), options.get("eps", 0), options.get("momentum", 0)]
    return (
        len(options.get("betas", (0, 0))) == 2
        and all(isinstance(share, float | int) and 0 <= share < 1 for share in shares)
        and not (options.get("nesterov") and not options["momentum"])
    )


@cache
def _kernel_works(kind: type, device: torch.device) -> bool:
    weight = torch.nn.Parameter(torch.ones(1, dtype=torch.float32, device=device))
    weight.grad = torch.ones_like(weight)
    try:
        FusedGroup(kind, {"lr": 0.25, "weight_decay": 0.0}, [weight], [{}]).step()
    except (AttributeError, RuntimeError, TypeError):
        return False
    # With a gradient of one, the first step of all three is as long as the learning rate.
    return weight.is_leaf and abs(weight.item() - 0.75) < 1e-6


class FusedGroup:
    """Parameters that share their settings. `states` are laid out as `torch.optim` has them."""

    def __init__(
        self,
        kind: type,
        options: dict[str, Any],
        parameters: list[Tensor],
        states: list[dict[str, Any]],
    ) -> None:
        options = {**_OPTIONS[kind], **options}
        device = parameters[0].device
        self.parameters = parameters
        self.base_lr = options["lr"]
        # In a tensor, a schedule can change it without the step being built again.
        lr_dtype = torch.float64 if device.type == "cpu" else torch.float32
        self.lr = torch.tensor(self.base_lr, dtype=lr_dtype, device=device)
        self.arguments = {"lr": self.lr, "weight_decay": options["weight_decay"], "maximize": False}

        def slot(name: str) -> list[Tensor]:
            for parameter, state in zip(parameters, states, strict=True):
                if state.get(name) is None:
                    state[name] = torch.zeros_like(parameter)
            return [state[name] for state in states]

        self.steps: Any = None
        if kind is torch.optim.SGD:
            self.kernel: Any = torch._fused_sgd_
            self.slots = [slot("momentum_buffer") if options["momentum"] else []]
            self.arguments |= {key: options[key] for key in ("momentum", "nesterov")}
            self.arguments |= {"dampening": 0.0, "is_first_step": False}
        else:
            self.kernel = torch._fused_adamw_ if kind is torch.optim.AdamW else torch._fused_adam_
            # The counters are views of one tensor, so that one addition moves them all.
            counts = [float(state.get("step", 0)) for state in states]
            self.steps = torch.tensor(counts, dtype=torch.float32, device=device)
            for state, step in zip(states, self.steps.unbind(), strict=True):
                state["step"] = step
            if device.type == "cpu":
                self.steps = self.steps.numpy()  # The same memory, and quicker to add to.
            self.slots = [slot("exp_avg"), slot("exp_avg_sq"), [], slot("step")]
            self.arguments |= dict(zip(("beta1", "beta2"), options["betas"], strict=True))
            self.arguments |= {"eps": options["eps"], "amsgrad": False}

    def set_lr_factor(self, factor: float) -> None:
        self.lr.fill_(self.base_lr * factor)

    def step(self) -> None:
        gradients = [parameter.grad for parameter in self.parameters]
        for gradient in gradients:
            if gradient is None or gradient.is_sparse:
                return self._step_some(gradients)
        if self.steps is not None:
            self.steps += 1
        self.kernel(self.parameters, gradients, *self.slots, **self.arguments)

    def _step_some(self, gradients: list[Tensor | None]) -> None:
        # As in `torch.optim`, a parameter that took no part in the loss stays as it is.
        used = {
            i: gradient.to_dense() for i, gradient in enumerate(gradients) if gradient is not None
        }
        if used:
            slots = [[slot[i] for i in used] if slot else [] for slot in self.slots]
            for step in slots[-1] if self.steps is not None else ():
                step.add_(1)
            parameters = [self.parameters[i] for i in used]
            self.kernel(parameters, list(used.values()), *slots, **self.arguments)
