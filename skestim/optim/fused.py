"""AdamW, Adam and SGD as one call of torch's fused kernel.

`torch.optim` spends longer on checks and bookkeeping than a small network spends on its step.
The kernels behind it are private, so they are used here only, and only after they have
reproduced a known result. If one fails, `torch.optim` takes over, with the same state.
"""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from skestim.checks import first_line
from skestim.runtime.transfer import Failures

_OPTIONS: dict[type, dict[str, Any]] = {
    torch.optim.AdamW: {"betas": (0.9, 0.999), "eps": 1e-8},
    torch.optim.Adam: {"betas": (0.9, 0.999), "eps": 1e-8},
    torch.optim.SGD: {"momentum": 0.0, "nesterov": False},
}
_ERRORS = (AttributeError, RuntimeError, TypeError)


def can_fuse(kind: Any, options: dict[str, Any], parameters: list[Tensor]) -> bool:
    """Tell whether `FusedGroup` would do exactly what `kind` does."""
    first = parameters[0]
    return (
        kind in _OPTIONS
        and options.keys() <= {"lr", "weight_decay", *_OPTIONS[kind]}
        and _are_plain({**_OPTIONS[kind], **options})
        and not first.is_meta
        and first.dtype in (torch.float32, torch.float64)
        and all(type(p) is torch.nn.Parameter and p.is_contiguous() for p in parameters)
        and all((p.device, p.dtype) == (first.device, first.dtype) for p in parameters)
    )


def _are_plain(options: dict[str, Any]) -> bool:
    """Tell whether the options are ordinary. Others go to `torch.optim`, which validates them."""
    fractions = [*options.get("betas", ()), options.get("eps", 0), options.get("momentum", 0)]
    return (
        len(options.get("betas", (0, 0))) == 2
        and all(isinstance(value, float | int) and 0 <= value < 1 for value in fractions)
        and not (options.get("nesterov") and not options["momentum"])
    )


def rate_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype in which a device's kernels take the learning rate."""
    return torch.float64 if device.type == "cpu" else torch.float32


@cache
def _check_kernel(kind: type, device: torch.device, *, skips: bool = False) -> None:
    weight = torch.nn.Parameter(torch.ones(1, dtype=torch.float32, device=device))
    weight.grad = torch.ones_like(weight)
    lr = torch.full((), 0.25, dtype=rate_dtype(device), device=device)
    kernel = _Kernel(kind, {"weight_decay": 0.0}, lr, [weight], [{}])
    if skips:  # The kernels of MPS have taken this argument and ignored it.
        kernel([weight.grad], torch.ones((), dtype=torch.float32, device=device))
        if weight.item() != 1:
            raise RuntimeError("it cannot skip a step that has overflowed")
    kernel([weight.grad])
    # With a gradient of one, the first step of all three is as long as the learning rate.
    if not (weight.is_leaf and abs(weight.item() - 0.75) < 1e-6):
        raise RuntimeError("it gave a wrong result")


class FusedGroup:
    """Parameters that share their settings. `states` are laid out as `torch.optim` has them.

    The learning rate is the tensor `lr`, so that a schedule can change it under a replay.
    """

    def __init__(
        self,
        kind: type,
        options: dict[str, Any],
        lr: Tensor,
        parameters: list[Tensor],
        states: list[dict[str, Any]],
        failures: Failures,
    ) -> None:
        self._kind, self._parameters, self._lr, self._failures = kind, parameters, lr, failures
        self._kernel = _Kernel(kind, options, lr, parameters, states)
        self._make_plain = partial(_plain_optimizer, kind, options, parameters, states)
        self._plain: torch.optim.Optimizer | None = None
        try:
            _check_kernel(kind, parameters[0].device)
        except _ERRORS as error:
            self._fall_back(error)

    def step(self, skip: Tensor | None = None) -> None:
        """Update the parameters, unless `skip` is 1."""
        if self._plain is None:
            try:
                if skip is not None:
                    _check_kernel(self._kind, skip.device, skips=True)
                return self._kernel([parameter.grad for parameter in self._parameters], skip)
            except torch.OutOfMemoryError:
                raise
            except _ERRORS as error:  # A kernel checks its arguments before it changes any.
                self._fall_back(error)
        assert self._plain is not None
        self._plain.param_groups[0]["lr"] = self._lr.item()
        if skip is None or not skip.item():
            self._plain.step()

    def _fall_back(self, error: Exception) -> None:
        self._failures.append(f"the fused optimizer failed ({first_line(error)})")
        self._plain = self._make_plain()


def _plain_optimizer(
    kind: type, options: dict[str, Any], parameters: list[Tensor], states: list[dict[str, Any]]
) -> torch.optim.Optimizer:
    optimizer: torch.optim.Optimizer = kind(parameters, **options, foreach=False)
    optimizer.state.update(zip(parameters, states, strict=True))
    return optimizer


class _Kernel:
    """One of torch's fused kernels, with all its arguments but the gradients."""

    def __init__(
        self,
        kind: type,
        options: dict[str, Any],
        lr: Tensor,
        parameters: list[Tensor],
        states: list[dict[str, Any]],
    ) -> None:
        options = {**_OPTIONS[kind], **options}
        self._name, self._parameters = f"_fused_{kind.__name__.lower()}_", parameters
        self._arguments = {"lr": lr, "weight_decay": options["weight_decay"], "maximize": False}

        def slot(name: str) -> list[Tensor]:
            for parameter, state in zip(parameters, states, strict=True):
                if state.get(name) is None:
                    state[name] = torch.zeros_like(parameter)
            return [state[name] for state in states]

        self._steps: Tensor | None = None
        if kind is torch.optim.SGD:
            self._slots = [slot("momentum_buffer") if options["momentum"] else []]
            self._arguments |= {key: options[key] for key in ("momentum", "nesterov")}
            self._arguments |= {"dampening": 0.0, "is_first_step": False}
        else:
            # The counters are views of one tensor, so that one addition moves them all.
            counts = [float(state.get("step", 0)) for state in states]
            self._steps = torch.tensor(counts, dtype=torch.float32, device=parameters[0].device)
            self._one = torch.ones_like(self._steps)  # Quicker to add than a Python number.
            for state, step in zip(states, self._steps.unbind(), strict=True):
                state["step"] = step
            self._slots = [slot("exp_avg"), slot("exp_avg_sq"), [], slot("step")]
            self._arguments |= dict(zip(("beta1", "beta2"), options["betas"], strict=True))
            self._arguments |= {"eps": options["eps"], "amsgrad": False}

    def __call__(self, gradients: list[Tensor | None], skip: Tensor | None = None) -> None:
        parameters, slots = self._parameters, self._slots
        counters = [] if self._steps is None else [(self._steps, self._one)]
        if any(gradient is None or gradient.is_sparse for gradient in gradients):
            # As in `torch.optim`, a parameter that took no part in the loss stays as it is.
            used = {i: grad.to_dense() for i, grad in enumerate(gradients) if grad is not None}
            if not used:
                return
            parameters, gradients = [parameters[i] for i in used], list(used.values())
            slots = [[slot[i] for i in used] if slot else [] for slot in slots]
            counters = counters and [(step, self._one[0]) for step in slots[-1]]
        arguments = self._arguments
        if skip is not None:
            counters = [(counter, one - skip) for counter, one in counters]
            arguments = {**arguments, "found_inf": skip}
        for counter, one in counters:
            counter.add_(one)
        try:
            getattr(torch, self._name)(parameters, gradients, *slots, **arguments)
        except _ERRORS:
            for counter, one in counters:
                counter.sub_(one)
            raise
