"""Step an optimizer's groups by kernels, which are quick and can be replayed.

`torch.optim` spends longer on checks and bookkeeping than a small network spends on its step. So
AdamW, Adam and SGD are stepped by torch's fused kernels, on the same groups and states. Those are
private, and are used here only. Another class of optimizer may offer a kernel of its own.
"""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from skestim.arguments import signature_of
from skestim.checks import first_line
from skestim.optim.options import Group, OptimizerClass, Options
from skestim.runtime.transfer import Failures, overwrite

State = dict[str, Any]
Kernel = Callable[[Tensor | None], None]
"""Updates a group's parameters from their ``grad``, unless it is given a tensor that is 1."""


class HasKernel(Protocol):
    """What a class of optimizer defines, so that its update is replayed with the rest of a step.

    A subclass must define it again, since it may have changed ``step``.

    Attributes
    ----------
    stacks : bool, default=False
        Whether a batched search may update many fits in one call. The kernel must then treat a
        further first axis as separate parameters, and keep only tensors of a parameter's shape and
        a ``"step"`` in the state. It must move a parameter by ``-lr * (direction + weight_decay *
        parameter)``, where the direction depends on neither the rate nor the parameter.
    """

    stacks: ClassVar[bool]

    @staticmethod
    def kernel(group: Options, states: list[State], lr: Tensor) -> Kernel:
        """Fill in the `states` of ``group["params"]``, and return what updates them as ``step``.

        The `group` has the arguments of the class, with their defaults. The result reads them in
        each call, but takes the rate from `lr`. It changes nothing but tensors, in place, and reads
        no tensor's value. It is not examined line by line, but its replay is checked and audited.
        """


_FUSED_OPTIONS: dict[type, tuple[str, ...]] = {
    torch.optim.AdamW: ("lr", "weight_decay", "betas", "eps"),
    torch.optim.Adam: ("lr", "weight_decay", "betas", "eps"),
    torch.optim.SGD: ("lr", "weight_decay", "momentum", "nesterov"),
}
_ERRORS = (AttributeError, RuntimeError, TypeError)


def has_kernel(kind: OptimizerClass) -> bool:
    """Tell whether a class of optimizer has a fused kernel, or one of its own."""
    return kind in _FUSED_OPTIONS or "kernel" in vars(kind)


def can_stack(kind: OptimizerClass) -> bool:
    """Tell whether a class's kernel can update the stacked weights of many fits."""
    return kind in _FUSED_OPTIONS or bool(vars(kind).get("stacks"))


def default_options(kind: OptimizerClass) -> Options:
    """Return the defaults of an optimizer's arguments, without building one."""
    if kind in _FUSED_OPTIONS:
        return _fused_defaults(kind)
    return _signature_defaults(kind)


def _signature_defaults(kind: type) -> Options:
    arguments = signature_of(kind).parameters.values()
    return {x.name: x.default for x in arguments if x.default is not x.empty}


_fused_defaults: Callable[[type], Options] = cache(_signature_defaults)


def takes_options(kind: OptimizerClass, group: Options) -> bool:
    """Tell whether a kernel does as ``step`` with these options. torch validates any odd ones."""
    if (fused := _FUSED_OPTIONS.get(kind)) is None:
        return True
    others = [(group[k], x) for k, x in default_options(kind).items() if k not in fused]
    fractions = [group["momentum"]] if "momentum" in fused else [*group["betas"], group["eps"]]
    return (
        all(value == default for value, default in others)
        and all(isinstance(value, float | int) and 0 <= value < 1 for value in fractions)
        and ("betas" not in fused or len(group["betas"]) == 2)
        and not ("nesterov" in fused and group["nesterov"] and not group["momentum"])
    )


def can_fuse(group: Group, device: torch.device) -> bool:
    """Tell whether a kernel would do exactly what the group's optimizer does."""
    kind, parameters = group.spec.kind, group.options["params"]
    return (
        has_kernel(kind)
        and takes_options(kind, group.options)
        and device.type != "meta"
        and {p.dtype for p in parameters} in ({torch.float32}, {torch.float64}, set())
        and all(type(p) is torch.nn.Parameter and p.is_contiguous() for p in parameters)
        and all(p.device == device for p in parameters)
    )


def can_skip(kind: type, device: torch.device) -> bool:
    """Tell whether a kernel skips a step when told to. The fused ones of MPS have ignored that."""
    return kind not in _FUSED_OPTIONS or _skips(kind, device)


@cache
def _skips(kind: type, device: torch.device) -> bool:
    weight = torch.nn.Parameter(torch.ones(1, dtype=torch.float32, device=device))
    weight.grad = torch.ones_like(weight)
    group, lr = {**default_options(kind), "params": [weight]}, rates_on(device, [0.25])[0]
    make_kernel(kind, group, [{}], lr, [])(torch.ones((), dtype=torch.float32, device=device))
    return bool(weight.item() == 1)


def rates_on(device: torch.device, rates: list[float]) -> Tensor:
    """Return learning rates in the dtype in which a device's kernels take them."""
    dtype = torch.float64 if device.type == "cpu" else torch.float32
    return torch.tensor(rates, dtype=dtype, device=device)


def make_kernel(
    kind: Any, group: Options, states: list[State], lr: Tensor, failures: Failures
) -> Kernel:
    """Return the kernel for a group of a class that `has_kernel`."""
    if kind in _FUSED_OPTIONS:
        return _Fused(kind, group, states, lr, failures)
    declared: type[HasKernel] = kind
    return declared.kernel(group, states, lr)


class Kernels:
    """The kernels of some groups. Their rates are in one tensor, which a replay reads."""

    def __init__(self, groups: list[Group], states: dict[Tensor, State], failures: Failures):
        self._groups = groups
        self._loaded = [group.options["lr"] for group in groups]
        self._rates = rates_on(groups[0].options["params"][0].device, self._loaded)
        self._kernels: list[Kernel] = []
        self._states: list[State] = []
        for group, lr in zip(groups, self._rates.unbind(), strict=True):
            own = [states[parameter] for parameter in group.options["params"]]
            self._kernels.append(make_kernel(group.spec.kind, group.options, own, lr, failures))
            self._states += own
        self._held = self._state_values()
        self._fixed = [
            {name: group.options[name] for name in default_options(group.spec.kind)}
            for group in groups
        ]
        for options in self._fixed:
            options.pop("lr", None)

    def load_rates(self) -> None:
        """Copy the groups' rates into the tensor."""
        if (rates := [group.options["lr"] for group in self._groups]) != self._loaded:
            self._loaded = rates
            if self._rates.is_cpu:
                self._rates.numpy()[:] = rates
            else:
                overwrite(self._rates, rates)

    def step(self, skip: Tensor | None) -> None:
        """Update the parameters, unless `skip` is 1."""
        for kernel in self._kernels:
            kernel(skip)

    def have_same_options(self) -> bool:
        """Tell whether all options but the rate are as at first. A replay has those as numbers."""
        pairs = zip(self._fixed, self._groups, strict=True)
        return all(fixed.items() <= group.options.items() for fixed, group in pairs)

    def take_their_options(self) -> bool:
        return all(takes_options(group.spec.kind, group.options) for group in self._groups)

    def have_same_states(self) -> bool:
        """Tell whether the states still hold the very tensors that the kernels update."""
        now = self._state_values()
        return len(now) == len(self._held) and all(map(operator.is_, now, self._held))

    def _state_values(self) -> list[Any]:
        return [value for state in self._states for value in state.values()]


class _Fused:
    """One of torch's fused kernels. If it fails, ``step`` takes over, with the same state."""

    def __init__(
        self, kind: type, group: Options, states: list[State], lr: Tensor, failures: Failures
    ) -> None:
        self._kind, self._group, self._states, self._lr = kind, group, states, lr
        self._name, self._failures = f"_fused_{kind.__name__.lower()}_", failures
        self._parameters: list[Tensor] = group["params"]
        self._plain: torch.optim.Optimizer | None = None
        self._steps: Tensor | None = None
        if kind is torch.optim.SGD:
            self._slots = [self._slot("momentum_buffer") if group["momentum"] else []]
            return
        # The counters are views of one tensor, so that one addition moves them all.
        counts = [float(state.get("step", 0)) for state in states]
        self._steps = torch.tensor(counts, dtype=torch.float32, device=lr.device)
        self._one = torch.ones_like(self._steps)  # Quicker to add than a Python number.
        for state, step in zip(states, self._steps.unbind(), strict=True):
            state["step"] = step
        self._slots = [self._slot("exp_avg"), self._slot("exp_avg_sq"), [], self._slot("step")]

    def _slot(self, name: str) -> list[Tensor]:
        for parameter, state in zip(self._parameters, self._states, strict=True):
            if state.get(name) is None:
                state[name] = torch.zeros_like(parameter)
        return [state[name] for state in self._states]

    def __call__(self, skip: Tensor | None) -> None:
        if self._plain is None:
            try:
                return self._launch(skip)
            except torch.OutOfMemoryError:
                raise
            except _ERRORS as error:  # A kernel checks its arguments before it changes any.
                self._failures.append(f"the fused optimizer failed ({first_line(error)})")
            self._plain = self._kind(self._parameters, foreach=False)
            self._plain.state.update(zip(self._parameters, self._states, strict=True))
        self._plain.param_groups[0].update({k: self._group[k] for k in _FUSED_OPTIONS[self._kind]})
        if skip is None or not skip.item():
            self._plain.step()

    def _arguments(self) -> Options:
        group = self._group
        shared = {"lr": self._lr, "weight_decay": group["weight_decay"], "maximize": False}
        if self._steps is not None:
            beta1, beta2 = group["betas"]
            return dict(shared, beta1=beta1, beta2=beta2, eps=group["eps"], amsgrad=False)
        if bool(group["momentum"]) != bool(self._slots[0]):
            self._slots = [self._slot("momentum_buffer") if group["momentum"] else []]
        momentum, nesterov = group["momentum"], group["nesterov"]
        return dict(
            shared, momentum=momentum, nesterov=nesterov, dampening=0.0, is_first_step=False
        )

    def _launch(self, skip: Tensor | None) -> None:
        arguments, parameters, slots = self._arguments(), self._parameters, self._slots
        gradients = [parameter.grad for parameter in parameters]
        counters = [] if self._steps is None else [(self._steps, self._one)]
        if any(gradient is None or gradient.is_sparse for gradient in gradients):
            # As in `torch.optim`, a parameter that took no part in the loss stays as it is.
            used = {i: grad.to_dense() for i, grad in enumerate(gradients) if grad is not None}
            if not used:
                return
            parameters, gradients = [parameters[i] for i in used], list(used.values())
            slots = [[slot[i] for i in used] if slot else [] for slot in slots]
            counters = counters and [(step, self._one[0]) for step in slots[-1]]
        if skip is not None:
            counters = [(counter, one - skip) for counter, one in counters]
            arguments["found_inf"] = skip
        for counter, one in counters:
            counter.add_(one)
        try:
            getattr(torch, self._name)(parameters, gradients, *slots, **arguments)
        except _ERRORS:
            for counter, one in counters:
                counter.sub_(one)
            raise
