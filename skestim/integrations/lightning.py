"""Run the training code of a ``LightningModule``, with skestim's loop in the trainer's place."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from skestim.arguments import parameters_of
from skestim.checks import listing
from skestim.integrations import Integration
from skestim.integrations.protocols import OwnScheduler, OwnTraining, Position

# The module's hooks, by the event of a fit at which they are called.
_HOOKS = {
    "on_train_begin": ("on_fit_start", "on_train_start"),
    "on_epoch_begin": ("on_train_epoch_start",),
    "on_epoch_end": ("on_train_epoch_end",),
    "on_train_end": ("on_train_end", "on_fit_end"),
}
# Those that would change a fit, and have no place in this loop.
_REFUSED = (
    *("backward", "optimizer_step", "optimizer_zero_grad", "lr_scheduler_step"),
    *("configure_callbacks", "configure_gradient_clipping", "configure_model"),
    *("transfer_batch_to_device", "on_before_batch_transfer", "on_after_batch_transfer"),
    "on_before_zero_grad",
    *("on_validation_model_eval", "on_validation_model_train", "on_validation_model_zero_grad"),
)
# The module's attribute for the names of its layers that train in evaluation mode. A fitted module
# is in that mode as a whole, so the modes themselves would not last.
_IN_EVAL = "_layers_in_eval"
_REDUCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mean": torch.add,
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}


def _overrides(cls: type, name: str) -> bool:
    owner = next((base for base in cls.__mro__ if name in vars(base)), None)
    package = "" if owner is None else owner.__module__.partition(".")[0]
    return owner is not None and package not in ("lightning", "pytorch_lightning")


def _note_modes(module: nn.Module) -> None:
    if module.training:
        vars(module)[_IN_EVAL] = [name for name, x in module.named_modules() if not x.training]


class _Lightning(Integration):
    def class_traits(self, cls: type) -> dict[str, bool]:
        return {
            "has_own_step": _overrides(cls, "training_step"),
            "has_own_validation": _overrides(cls, "validation_step"),
            "has_own_optimizer": _overrides(cls, "configure_optimizers"),
        }

    def prepare(self, module: Any, names: Sequence[str] | None, kind: str) -> None:
        cls = type(module)
        if refused := [name for name in _REFUSED if _overrides(cls, name)]:
            raise ValueError(
                f"{cls.__name__} has {listing(refused)}, which skestim would not call. Remove "
                f"that, and use the estimator's arguments, such as clip_norm, batch_transform and "
                f"hooks."
            )
        if not module.automatic_optimization:
            raise ValueError(
                f"{cls.__name__} sets automatic_optimization to False, and skestim makes the "
                f"updates itself. To make them yourself, give a plain module and a train_step."
            )
        _Training(module).call("setup", "fit")  # It may add layers.
        _note_modes(module)

    def own_training(self, module: nn.Module) -> OwnTraining:
        return _Training(module)


class _Log:
    """What a module logs in one pass. It stays on the device until it is read."""

    def __init__(self) -> None:
        self.latest: dict[str, Any] = {}
        self.n_rows = 1
        self._totals: dict[str, tuple[Tensor, float]] = {}
        self._metrics: dict[str, Any] = {}

    def add(self, name: str, value: Any, *flags: Any, **options: Any) -> None:
        """Be the module's ``log``."""
        self.latest[name] = value
        if isinstance(value, nn.Module):  # One of torchmetrics, which adds up by itself.
            self._metrics[name] = value
            return
        reduction = options.get("reduce_fx", "mean")
        reduction = getattr(reduction, "__name__", reduction)
        if reduction not in _REDUCTIONS:
            raise ValueError(f"log takes a reduce_fx of {listing(_REDUCTIONS)}, got {reduction!r}.")
        value = torch.as_tensor(value).detach().float()
        if value.numel() != 1:
            raise ValueError(f"log takes one number, and {name!r} has {value.numel()}.")
        weight = (options.get("batch_size") or self.n_rows) if reduction == "mean" else 0
        total = value.reshape(()) * (weight or 1)
        if name in self._totals:
            before, weight_before = self._totals[name]
            total, weight = _REDUCTIONS[reduction](before, total), weight_before + weight
        self._totals[name] = total, weight

    def read(self) -> dict[str, float]:
        """Return the results, and begin anew."""
        results = {name: x.item() / (weight or 1) for name, (x, weight) in self._totals.items()}
        results |= {name: float(metric.compute()) for name, metric in self._metrics.items()}
        for metric in self._metrics.values():
            metric.reset()
        self._totals, self._metrics = {}, {}
        return results


class _Trainer:
    """What the module finds as ``self.trainer``."""

    def __init__(self, training: "_Training", is_validating: bool) -> None:
        at, optimizers = training.position, training.optimizers
        self._stop = at.stop
        self.current_epoch, self.global_step = at.epoch, at.step
        self.max_epochs, self.max_steps = at.n_epochs, -1
        self.estimated_stepping_batches = at.n_steps or float("inf")
        self.num_training_batches = at.n_batches or float("inf")
        self.accumulate_grad_batches = at.batches_per_step
        self.global_rank = self.local_rank = at.rank
        self.world_size, self.is_global_zero = at.n_processes, not at.rank
        self.training, self.validating = not is_validating, is_validating
        self.sanity_checking = self.testing = self.predicting = False
        self.logger = self.progress_bar_callback = None
        self.loggers: list[object] = []
        self.optimizers, self.lr_scheduler_configs = optimizers, training.schedulers
        self.strategy = SimpleNamespace(_lightning_optimizers=optimizers)
        self.callback_metrics = self.logged_metrics = training.results

    @property
    def should_stop(self) -> bool:
        return False

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        if value:
            self._stop()

    def __getattr__(self, name: str) -> Any:
        # An AttributeError would be taken for a missing attribute of the module.
        error = AttributeError if name.startswith("_") else NotImplementedError
        raise error(
            f"The module uses trainer.{name}, and skestim has no such thing. Pass what it needs "
            f"to its constructor."
        )


class _Training:
    """The `OwnTraining` of a module, which is tied to it only while its code runs."""

    def __init__(self, module: Any) -> None:
        self._module, self.position = module, Position()
        self.optimizers: list[Optimizer] = []
        self.schedulers: list[OwnScheduler] = []
        self.results: dict[str, Tensor] = {}
        self._training_log = self._log = _Log()
        self._stepped: list[tuple[Any, object, int]] = []
        self._n_validated, self._is_resumed = 0, False

    def call(self, name: str, *arguments: Any) -> Any:
        """Call a method of the module's, if it has its own."""
        module = self._module
        if not _overrides(type(module), name):
            return None
        # Its parts may be LightningModules too, and log through it.
        parts = [part for part in module.modules() if "_trainer" in vars(part)]
        trainer = _Trainer(self, self._log is not self._training_log)
        for part in parts:
            vars(part).update(_trainer=trainer, log=self._log.add)
        try:
            return getattr(module, name)(*arguments)
        finally:
            for part in parts:
                vars(part).pop("log", None)
                vars(part)["_trainer"] = None

    def _step(self, name: str, batch: object, index: int) -> Any:
        takes_index = len(parameters_of(getattr(self._module, name))) > 1
        return self.call(name, batch, index) if takes_index else self.call(name, batch)

    def loss(self, batch: object, n_rows: int) -> Tensor:
        self._log.n_rows, self._log.latest = n_rows, {}
        if not self._module.training:
            return self._validation_loss(batch)
        index = self.position.batch + len(self._stepped) % self.position.batches_per_step
        if self.call("on_train_batch_start", batch, index) == -1:
            raise ValueError("on_train_batch_start has returned -1, and skestim skips no batches.")
        returned = self._step("training_step", batch, index)
        loss = self._loss_in(returned)
        self.call("on_before_backward", loss)
        others = returned if isinstance(returned, Mapping) else {}
        self._stepped.append(({**others, "loss": loss.detach()}, batch, index))
        return loss

    def _loss_in(self, returned: Any) -> Tensor:
        loss = returned.get("loss") if isinstance(returned, Mapping) else returned
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise ValueError(
                f'training_step must return its loss, alone or under the name "loss", for every '
                f"batch. It has returned {type(returned).__name__}."
            )
        return loss.reshape(())

    def _validation_loss(self, batch: object) -> Tensor:
        index, self._n_validated = self._n_validated, self._n_validated + 1
        self.call("on_validation_batch_start", batch, index)
        returned = self._step("validation_step", batch, index)
        self.call("on_validation_batch_end", returned, batch, index)
        named = {**(returned if isinstance(returned, Mapping) else {}), **self._log.latest}
        losses = {k: x for k, x in named.items() if "loss" in k and isinstance(x, Tensor | float)}
        if "val_loss" in losses or len(losses) == 1:
            loss = losses.get("val_loss", next(iter(losses.values())))
            return torch.as_tensor(loss, device=self._module.device).reshape(())
        log, self._log = self._log, _Log()  # What it logs here is not of training.
        try:
            return self._loss_in(self._step("training_step", batch, index))
        finally:
            self._log.read()
            self._log = log

    @contextmanager
    def validating(self) -> Iterator[dict[str, float]]:
        results: dict[str, float] = {}
        self._log, self._n_validated = _Log(), 0
        try:
            with torch.no_grad():
                self.call("on_validation_start")
                self.call("on_validation_epoch_start")
            yield results
            with torch.no_grad():
                self.call("on_validation_epoch_end")
                results |= self._read()
                self.call("on_validation_end")
        finally:
            self._log = self._training_log

    def notify(self, event: str) -> None:
        if event == "on_gradients":
            self.call("on_after_backward")
            self.call("on_before_optimizer_step", *self.optimizers)
        if event == "on_batch_end":
            for arguments in self._stepped[: self.position.batches_per_step]:
                self.call("on_train_batch_end", *arguments)
            _note_modes(self._module)
        if event != "on_gradients":
            self._stepped = []
        if event == "on_epoch_begin":
            self._is_resumed = self.position.batch > 0
        if event in _HOOKS:
            with self._in_training_mode():
                for name in _HOOKS[event]:
                    self.call(name)
        if event == "on_train_end":
            self.call("teardown", "fit")
            self.position, self.optimizers, self.schedulers = Position(), [], []

    def layers_in_eval(self) -> list[nn.Module]:
        names = set(vars(self._module).get(_IN_EVAL, ()))
        return [layer for name, layer in self._module.named_modules() if name in names]

    @contextmanager
    def _in_training_mode(self) -> Iterator[None]:
        """Let the module's hooks see and change the modes that its layers train in."""
        was_training = self._module.training
        if not was_training:
            self._module.train()
            for layer in self.layers_in_eval():
                layer.training = False
        try:
            yield
            _note_modes(self._module)
        finally:
            if not was_training:
                self._module.eval()

    def logged(self) -> dict[str, float]:
        results = self._read()
        if not self._is_resumed:
            return results
        # They cover only the rest of the epoch, but a scheduler cannot do without its own.
        return {x.monitor: results[x.monitor] for x in self.schedulers if x.monitor in results}

    def _read(self) -> dict[str, float]:
        results = self._log.read()
        self.results |= {name: torch.tensor(value) for name, value in results.items()}
        return results

    def optimizer(self) -> tuple[Optimizer, list[OwnScheduler]]:
        optimizers, schedulers = _optimizers_in(self.call("configure_optimizers"))
        if len(optimizers) != 1 or not isinstance(optimizers[0], Optimizer):
            raise ValueError(
                f"configure_optimizers must return one optimizer, and has returned "
                f"{listing(type(x).__name__ for x in optimizers)}. For several, give a plain "
                f"module, with a dict as optimizer and a train_step."
            )
        self.optimizers, self.schedulers = optimizers, list(map(_scheduler, schedulers))
        return optimizers[0], self.schedulers


def _optimizers_in(configured: Any) -> tuple[list[Any], list[Any]]:
    """Read each form in which ``configure_optimizers`` may return optimizers and schedulers."""
    if isinstance(configured, Mapping):
        scheduler = configured.get("lr_scheduler")
        if scheduler is not None and not isinstance(scheduler, Mapping):
            scheduler = {"scheduler": scheduler, "monitor": configured.get("monitor")}
        return [configured.get("optimizer")], [] if scheduler is None else [scheduler]
    if not isinstance(configured, list | tuple):
        return [configured], []
    if len(configured) == 2 and isinstance(configured[0], list):
        schedulers = configured[1]
        return configured[0], schedulers if isinstance(schedulers, list) else [schedulers]
    pairs = list(map(_optimizers_in, configured))
    return [x for first, _ in pairs for x in first], [x for _, second in pairs for x in second]


def _scheduler(given: Any) -> OwnScheduler:
    settings = given if isinstance(given, Mapping) else {"scheduler": given}
    scheduler = settings["scheduler"]
    on_plateau = isinstance(scheduler, ReduceLROnPlateau) or settings.get("reduce_on_plateau")
    monitor = settings.get("monitor") if on_plateau else None
    if on_plateau and (monitor is None or settings.get("interval") == "step"):
        raise ValueError(
            'A scheduler for plateaus in configure_optimizers needs a "monitor", and the interval '
            '"epoch".'
        )
    return OwnScheduler(
        scheduler, settings.get("interval", "epoch"), settings.get("frequency", 1), monitor
    )


INTEGRATION = _Lightning()
