"""Update a module's parameters by torch's optimizers, or by kernels that step them quickly."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from skestim.checks import is_same
from skestim.optim.adapters import (
    Combined,
    LazyAdam,
    has_modes,
    moved_state,
    share_states,
    step_with_gradients,
    takes_closure,
)
from skestim.optim.fused import Kernels, State, can_fuse, can_skip, default_options, has_kernel
from skestim.optim.options import Group, Grouping, OptimizerSpec, Options
from skestim.runtime.transfer import Failures

_FIRST_SCALE = 2.0**12
# The scale doubles over 1000 steps without an overflow.
_GROWTH = 2 ** (1 / 1000)
_MIN_SCALE, _MAX_SCALE = 2.0**-8, 2.0**24


class LossScale:
    """Keeps float16 gradients from vanishing, by a factor on the loss that follows their size.

    A step whose gradients overflow is skipped, and halves the factor.
    """

    def __init__(self, state: dict[str, Tensor], device: torch.device) -> None:
        first = torch.tensor(_FIRST_SCALE, dtype=torch.float32)
        self.factor = state["factor"] = state.get("factor", first).to(device)

    def unscale(self, gradients: list[Tensor]) -> Tensor:
        """Take the factor out of the gradients. Return 1 if the step is to be skipped, or 0."""
        values = [g._values() if g.is_sparse else g for g in gradients]
        is_finite = torch.nn.utils.get_total_norm(values).isfinite()
        # At the smallest scale the cause is divergence and not overflow, so let NaN through.
        overflow = (~is_finite & (self.factor > _MIN_SCALE)).float()
        for value in values:
            value.div_(self.factor)
        self.factor.mul_(torch.where(is_finite, _GROWTH, 0.5)).clamp_(_MIN_SCALE, _MAX_SCALE)
        return overflow


TorchOptimizers = torch.optim.Optimizer | dict[str, torch.optim.Optimizer]
"""What hooks and a ``train_step`` get: one optimizer, or several by their patterns."""

_TAKE_SPARSE = (torch.optim.SparseAdam, torch.optim.Adagrad, LazyAdam)


class Optimizer:
    """Updates the trainable parameters of a module, in one call of ``train``.

    The dicts of the groups and of the states are the only record. torch's optimizers are built
    around those same dicts, and kernels read them. Building one imports ``torch._dynamo``, which
    takes over a second, so it is put off until something needs the object.

    Parameters
    ----------
    grouping : Grouping
    state : dict
        What earlier steps have left, as plain data. It is updated in place.
    failures : list of str
    clip_norm : float or None
    scale : LossScale or None
    fuses : bool
        Whether kernels may be used. If not, the caller steps `for_user` itself.

    Attributes
    ----------
    states : dict
        Each trainable parameter's state, by its name.
    lr, lr_factor : float
        Their product is the rate that is reported. The factor is the schedule's.
    scheduled : set of str
        The options that a scheduler has set, and will set again in a resumed run.
    is_replayable : bool
        Whether `update` runs the same kernels in every step, and nothing else.
    unreached : list of Tensor, or None
        The parameters that have had no gradient in any update. `None` before the first.
    """

    def __init__(
        self,
        grouping: Grouping,
        state: dict[str, Any],
        failures: Failures,
        *,
        clip_norm: float | None,
        scale: LossScale | None,
        fuses: bool,
    ) -> None:
        if state.get("kind") != grouping.kind:
            state.clear()
            state.update(kind=grouping.kind, states={})
        self.grouping, self._state, self._failures = grouping, state, failures
        self.clip_norm, self.scale, self._fuses = clip_norm, scale, fuses
        self.lr, self.lr_factor, self.scheduled = grouping.lr, 1.0, set[str]()
        self.parameters = list(grouping.trainable.values())
        self.states: dict[str, State] = {
            name: moved_state(state["states"].setdefault(name, {}), parameter)
            for name, parameter in grouping.trainable.items()
        }
        self._states = dict(zip(self.parameters, self.states.values(), strict=True))
        self.groups = list(grouping.groups.values())
        self.unreached: list[Tensor] | None = None
        self._built: dict[OptimizerSpec, torch.optim.Optimizer] = {}
        self._handed_out: list[tuple[torch.optim.Optimizer, list[Options]]] = []
        self._specs = list(dict.fromkeys(group.spec for group in self.groups))
        for spec in self._specs:
            self._fill_in_defaults(spec)
        self._records = [_GroupRecord(group, state) for group in self.groups]
        for record in self._records:
            self.lr = record.base_lr if record.has_own_lr else self.lr
        self._choose_kernels()
        self.is_replayable = not self._plain

    @cached_property
    def _takes_sparse(self) -> set[Tensor]:
        """The parameters whose gradients may stay sparse."""
        groups = [group for group in self.groups if group.spec.kind in _TAKE_SPARSE]
        return {parameter for group in groups for parameter in group.options["params"]}

    def _groups_of(self, spec: OptimizerSpec) -> list[Group]:
        return [group for group in self.groups if group.spec is spec]

    def _fill_in_defaults(self, spec: OptimizerSpec) -> None:
        groups = self._groups_of(spec)
        if has_kernel(spec.kind):
            for group in groups:
                group.options.update(default_options(spec.kind) | group.options)
            return
        built = self._torch(spec).param_groups
        if [id(options) for options in built] != [id(group.options) for group in groups]:
            # It has sorted the parameters into groups of its own.
            self.groups = [group for group in self.groups if group not in groups]
            names = {parameter: name for name, parameter in self.grouping.trainable.items()}
            for options in built:
                members = [names[p] for p in options["params"] if p in names]
                pattern_index = next(
                    (g.pattern_index for g in groups if set(members) & set(g.names)), 0
                )
                self.groups.append(Group(spec, options, members, pattern_index))

    def _torch(self, spec: OptimizerSpec) -> torch.optim.Optimizer:
        if spec not in self._built:
            groups = [group.options for group in self._groups_of(spec)]
            self._built[spec] = optimizer = spec.built or spec.kind(groups, **spec.options)
            share_states(optimizer, self._states)
        return self._built[spec]

    def _choose_kernels(self) -> None:
        """Step each optimizer by kernels if all its groups can have one, or else by ``step``."""
        fused: list[Group] = []
        self._plain: list[tuple[torch.optim.Optimizer, bool]] = []
        for spec in self._specs:
            groups = self._groups_of(spec)
            if self._can_fuse(spec):
                fused += [group for group in groups if group.options["params"]]
                continue
            optimizer = self._torch(spec)
            if has_kernel(spec.kind):  # A kernel keeps its counters on the device.
                own = [p for group in groups for p in group.options["params"]]
                share_states(optimizer, {p: moved_state(self._states[p], p) for p in own})
            self._plain.append((optimizer, takes_closure(optimizer)))
        self._kernels = Kernels(fused, self._states, self._failures) if fused else None

    def _can_fuse(self, spec: OptimizerSpec) -> bool:
        device = self.parameters[0].device
        if not self._fuses or self._has_step_hooks():
            return False
        if not all(can_fuse(group, device) for group in self._groups_of(spec)):
            return False
        if self.scale is not None and not can_skip(spec.kind, device):
            self._failures.append("the fused optimizer cannot skip a step that has overflowed")
            return False
        return True

    def _has_step_hooks(self) -> bool:
        return any(
            optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
            for optimizer, _ in self._handed_out
        )

    @cached_property
    def as_one(self) -> torch.optim.Optimizer:
        """Torch's optimizer, or several combined. Call `refresh` when other code has used it."""
        parts = [self._torch(spec) for spec in self._specs]
        groups = [group.options for group in self.groups]
        return self._hand_out(Combined(parts, groups) if parts[1:] else parts[0])

    @cached_property
    def for_user(self) -> TorchOptimizers:
        """`as_one`, or a dict if the user has given one."""
        if self._specs[0].pattern is None:
            return self.as_one
        return {str(c.pattern): self._hand_out(self._torch(c)) for c in self._specs}

    def _hand_out(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        # Its ``step`` may never be called, and a scheduler would warn that it has come first.
        vars(optimizer)["_opt_called"] = True
        self._handed_out.append((optimizer, list(optimizer.param_groups)))
        return optimizer

    @property
    def is_handed_out(self) -> bool:
        return bool(self._handed_out)

    @property
    def keeps_memory(self) -> bool:
        """Whether it is known neither to replace the weights' memory nor to keep the gradients'."""
        return all(_is_known(spec) for spec in self._specs)

    @property
    def averages_weights(self) -> bool:
        """Whether it is schedule-free, and so trains other weights than those that predict."""
        return any(map(has_modes, self._built.values()))

    @property
    def base_rates(self) -> list[float]:
        """The rate of each group, without the schedule's factor."""
        return [record.base_lr for record in self._records]

    def is_out_of_date(self, module: nn.Module) -> bool:
        """Tell whether other parameters are trainable now than when this was built."""
        if self._specs[0].built is not None:  # It keeps the parameters that it was built with.
            return False
        return {p for p in module.parameters() if p.requires_grad} != set(self.parameters)

    def hand_over(self, grouping: Grouping) -> None:
        """Prepare for an `Optimizer` with another `grouping` to go on from this one.

        That gets the same dicts as its groups, so a hook's scheduler still reaches them.
        """
        self.save()
        self._state["kind"] = grouping.kind
        for key, group in grouping.groups.items() if not self.scheduled else ():
            if key in self.grouping.groups:
                self.grouping.groups[key].options.update(group.options)
                group.options = self.grouping.groups[key].options

    def set_lr_factor(self, factor: float) -> None:
        """Set the rate of each group to this multiple of its own."""
        if factor != self.lr_factor:
            self.lr_factor = factor
            for record in self._records:
                record.options["lr"] = record.lr = record.base_lr * factor

    def refresh(self) -> None:
        """Catch up with whatever the user's code has done to `for_user`."""
        if not self._handed_out:
            return
        for optimizer, groups in self._handed_out:
            self._restore_shared_dicts(optimizer, groups)
        if "lr" in self.scheduled and any(x.options["lr"] != x.lr for x in self._records):
            raise ValueError(
                "Your code sets the learning rate, and the scheduler would overwrite it. Set "
                'schedule="constant", or leave the rate to the scheduler.'
            )
        self.read_options()
        if self._kernels and (self._has_step_hooks() or not self._kernels.have_same_states()):
            self.is_replayable = False
            self._choose_kernels()

    def read_options(self) -> None:
        """Catch up with what has been set in the groups."""
        for record in self._records:
            if (lr := record.options["lr"]) is not record.lr and lr != record.lr:
                record.options["lr"] = record.lr = float(lr)
                self.lr = record.base_lr = record.lr / (self.lr_factor or 1)
                record.has_own_lr = True
        if self._kernels and not self._kernels.have_same_options():
            self.is_replayable = False
            if not self._kernels.take_their_options():
                self._choose_kernels()

    def _restore_shared_dicts(
        self, optimizer: torch.optim.Optimizer, groups: list[Options]
    ) -> None:
        """Where ``load_state_dict`` has replaced our dicts, refill them and put them back."""
        if self._fuses and len(optimizer.param_groups) != len(groups):
            raise ValueError(
                "A hook has changed the number of the optimizer's param_groups. Give the groups in "
                "the argument param_groups. A parameter joins its own once it has requires_grad."
            )
        for index, (ours, theirs) in enumerate(zip(groups, optimizer.param_groups, strict=False)):
            if theirs is not ours:
                ours.update(theirs, params=ours["params"])
                optimizer.param_groups[index] = ours
            for parameter in ours["params"]:
                state, now = self._states.get(parameter), optimizer.state.get(parameter)
                if state is not now and state is not None:
                    state.clear()
                    state.update(now or {})
                    optimizer.state[parameter] = state

    @contextmanager
    def undone(self) -> Iterator[None]:
        """After the block, put the options of the groups back."""
        before = [dict(group.options) for group in self.groups]
        try:
            yield
        finally:
            for group, options in zip(self.groups, before, strict=True):
                group.options.update(options)

    @contextmanager
    def training(self, mode: bool = True) -> Iterator[None]:
        """Give the module a schedule-free optimizer's training weights, or others, for a block."""
        self._set_mode(mode)
        try:
            yield
        finally:
            self._set_mode(not mode)
            self._save_groups()

    def _set_mode(self, training: bool) -> None:
        with_modes: list[Any] = list(filter(has_modes, self._built.values()))
        for optimizer in with_modes:
            (optimizer.train if training else optimizer.eval)()

    def save(self) -> None:
        """Bring `state` up to date, for a checkpoint."""
        self.refresh()
        self._save_groups()

    def _save_groups(self) -> None:
        for record in self._records if self._built else ():
            record.save(self.scheduled)

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def load_rates(self) -> None:
        """Give the kernels the groups' rates. This comes before `update`, and is not replayed."""
        if self._kernels:
            self._kernels.load_rates()

    def update(self) -> None:
        """Update the parameters from their gradients, while `is_replayable`."""
        assert self._kernels
        overflow = self._unscale()
        self.prepare_gradients(self.parameters)
        self._kernels.step(overflow)

    def step(self, backward: Callable[[], Tensor], on_gradients: Callable[[], None] | None) -> None:
        """Make one update. `backward` sets the gradients, and L-BFGS calls it many times."""
        overflows: list[Tensor | None] = []

        def closure() -> Tensor:
            with torch.enable_grad():
                loss = backward()
            overflows.append(self._unscale())
            if on_gradients is not None:
                on_gradients()
            self.prepare_gradients(self.parameters)
            return loss

        loss, overflow = closure(), overflows[0]
        # Only a kernel can skip its step without a read from the device.
        if self._plain and overflow is not None and not overflow.is_meta and overflow.item():
            return
        for optimizer, has_closure in self._plain:
            if has_closure and not isinstance(optimizer, LazyAdam):
                step_with_gradients(optimizer, loss, closure)
            else:
                optimizer.step()
        if self._kernels:
            self._kernels.load_rates()
            self._kernels.step(overflow)

    def _unscale(self) -> Tensor | None:
        if self.scale is None:
            return None
        return self.scale.unscale([p.grad for p in self.parameters if p.grad is not None])

    def prepare_gradients(self, parameters: list[Tensor]) -> None:
        """Make sparse gradients dense where the optimizer needs that, and clip.

        It comes before every update, also a ``train_step``'s, and may be replayed.
        """
        suspects = self.parameters if self.unreached is None else self.unreached
        self.unreached = [parameter for parameter in suspects if parameter.grad is None]
        values = []
        for parameter in parameters:
            if (gradient := parameter.grad) is not None:
                if gradient.is_sparse:
                    lazy = parameter in self._takes_sparse
                    parameter.grad = gradient = gradient.coalesce() if lazy else gradient.to_dense()
                values.append(gradient.values() if gradient.is_sparse else gradient)
        if self.clip_norm is not None:
            norm = nn.utils.get_total_norm(values)
            nn.utils.clip_grads_with_norm_(parameters, self.clip_norm, norm)


def _is_known(spec: OptimizerSpec) -> bool:
    kind = spec.kind
    return kind.__module__.startswith("torch.optim") or kind is LazyAdam or has_kernel(kind)


class _GroupRecord:
    """Keeps what has been written into a group in `state`, and puts it back from there.

    ``state["changed"]`` has what the user's code has set, which holds for one call.
    ``state["groups"]`` has the numbers that an optimizer keeps there itself, as schedule-free ones
    keep their counts. Both go by the name of one of the group's parameters.

    Attributes
    ----------
    base_lr, lr : float
        The rate without the schedule's factor, and with it.
    has_own_lr : bool
        Whether other code has set it.
    """

    def __init__(self, group: Group, state: dict[str, Any]) -> None:
        self.options, self._group, self._state = group.options, group, state
        self._at_first = dict(group.options)
        for name, value in self._stored("groups").items():
            is_tensor = isinstance(value, Tensor) and self.options["params"]
            self.options[name] = value.to(self.options["params"][0].device) if is_tensor else value
        self.options.update(changed := self._stored("changed"))
        self.lr = self.base_lr = self.options["lr"]
        self.has_own_lr = "lr" in changed

    def _key(self, table: str) -> str:
        stored, names = self._state.get(table, ()), self._group.names or [""]
        return next((name for name in names if name in stored), names[0])

    def _stored(self, table: str) -> Options:
        return self._state[table].get(self._key(table), {}) if table in self._state else {}

    def _store(self, table: str, values: Options) -> None:
        if values:
            self._state.setdefault(table, {}).setdefault(self._key(table), {}).update(values)

    def save(self, scheduled: set[str]) -> None:
        first, left_out = self._at_first, {"params", "lr", "initial_lr", *scheduled}
        options = {name: x for name, x in self.options.items() if name not in left_out}
        if self.has_own_lr and "lr" not in scheduled:
            self._store("changed", {"lr": self.base_lr})
        if _is_known(self._group.spec):
            stored = self._stored("changed")
            options = {name: x for name, x in options.items() if name in first}
            changed = [k for k, x in options.items() if k in stored or not is_same(x, first[k])]
            self._store("changed", {name: options[name] for name in changed})
            return
        stored = self._stored("groups")
        for name, value in options.items():
            is_written = name in stored or value is not first.get(name)
            if isinstance(value, Tensor) or (isinstance(value, int | float) and is_written):
                self._store("groups", {name: value})
