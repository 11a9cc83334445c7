"""A step that the user's `train_step` makes."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from skestim.arguments import Arguments
from skestim.core.config import TrainConfig
from skestim.core.plan import Plan
from skestim.core.progress import Progress
from skestim.core.step import OnGradients, Outputs, StepRunner, add_parts, new_sums, objective_of
from skestim.heads.forward import Forward, in_float32
from skestim.heads.goals import of_outputs
from skestim.heads.objective import Losses, Weights, add_losses, add_losses_on_cpu
from skestim.inputs.batch import AnyBatch, Batch
from skestim.inputs.nested import Tree, leaves
from skestim.model.ids import CheckedLookups
from skestim.model.model import Model
from skestim.optim.optimizers import Optimizer
from skestim.runtime.accelerator import is_accelerator
from skestim.runtime.devices import autocast
from skestim.runtime.randomness import Purpose, derive, seed_python_rngs

_ARGUMENTS = (
    *("module", "features", "target", "optimizer", "loss_fn"),
    *("sample_weight", "lengths", "global_step"),
)


class UsersStep(StepRunner):
    """Hands each batch to a function, which makes the passes and the updates of a plain loop."""

    def __init__(
        self,
        model: Model,
        optimizer: Optimizer,
        progress: Progress,
        config: TrainConfig,
        plan: Plan,
    ) -> None:
        assert config.train_step is not None
        _check_settings(model, config, plan)
        self._model, self._optimizer, self._progress = model, optimizer, progress
        self._device, self._dtype = model.device, config.autocast_dtype
        self._seeds_python, self._has_metrics = config.seeds_python, bool(of_outputs(plan.metrics))
        self.parts = {}
        self._objective, self.sums = objective_of(model, progress), new_sums(model)
        self._function, self._weights_dtype = config.train_step, model.dtype
        self._arguments = Arguments(self._function, "train_step", _ARGUMENTS)
        self._first_seed = derive(progress.seed, Purpose.STEPS)
        self._handles = [
            each.register_step_pre_hook(self._before_update) for each in leaves(optimizer.for_user)
        ]
        self._has_updated = False
        self._first_size: Tensor | None = None
        self._latest: Tensor | None = None
        self._on_gradients: OnGradients = None
        self._calls: list[tuple[Tensor, Losses, Outputs]] = []

    def begin_epoch(self, on_gradients: OnGradients) -> None:
        self._on_gradients = on_gradients

    def __call__(self, batches: Sequence[AnyBatch]) -> Outputs:
        model, batch = self._model, batches[0].gathered().copy()
        if self._first_size is None:
            self._check_weights_apply(batch)
            self._first_size = self._size_of_weights()
        values = self._values(batch)
        if self._seeds_python:
            seed_python_rngs(self._first_seed + self._progress.step)
        is_checked = model.has_embeddings and is_accelerator(self._device)
        lookups = CheckedLookups(model.module) if is_checked else nullcontext()
        with autocast(self._device, self._dtype), lookups:
            loss = self._arguments.call(self._function, values)
        self._optimizer.refresh()
        calls, self._calls = self._calls, []
        self._count(loss, calls, batch.size)
        return next((outputs for _, _, outputs in calls if outputs), ())

    def _values(self, batch: Batch) -> dict[str, Any]:
        """Count the batch's weights, and return all arguments that the function may name."""
        model, objective = self._model, self._objective
        if weights := objective.weigh(batch):
            objective.count(objective.tally([batch], [weights]))
        target = model.head.targets_of(batch, self._weights_dtype)
        by_output = {key: value.to(self._weights_dtype) for key, (value, _) in weights.items()}
        return {
            "module": model.module,
            "features": batch.features,
            "target": target,
            "optimizer": self._optimizer.for_user,
            "loss_fn": partial(self._loss, batch, weights, target),
            "sample_weight": model.head.join_outputs(by_output) if by_output else None,
            "lengths": batch.lengths,
            "global_step": self._progress.step,
        }

    def latest_loss(self) -> float:
        return math.nan if self._latest is None else self._latest.item()

    def close(self) -> None:
        self._on_gradients = None
        for handle in self._handles:
            handle.remove()

    @property
    def report(self) -> str:
        return "eager: it has a train_step"

    def end_epoch(self) -> None:
        # One that counts steps may be accumulating gradients.
        if self._first_size is None or self._has_updated or "global_step" in self._arguments.names:
            return
        if torch.equal(self._size_of_weights(), self._first_size):
            raise ValueError(
                "train_step has changed no weight in a whole epoch. It makes the whole step, as in "
                "a plain loop: optimizer.zero_grad(), loss.backward() and optimizer.step()."
            )
        self._has_updated = True

    def _size_of_weights(self) -> Tensor:
        return torch.nn.utils.get_total_norm([p.detach() for p in self._optimizer.parameters], 1)

    def _loss(
        self, batch: Batch, weights: Weights, given: Tree, outputs: Any, target: Tree = None
    ) -> Tensor:
        """Be the argument ``loss_fn``: the estimator's loss of what the module has returned."""
        is_same_target = target is None or target is given
        if not is_same_target:
            batch = self._model.head.with_targets(
                batch._replace(size=len(leaves(target)[0])), target
            )
            weights = self._objective.weigh(batch)
        with torch.autocast(self._device.type, enabled=False) if self._dtype else nullcontext():
            forward = Forward(self._model, batch, in_float32(outputs) if self._dtype else outputs)
            loss, losses = self._objective(forward, batch, weights, batch.size)
        if not self._calls:
            add_parts(self.parts, forward.part_sums())
        is_scored = self._has_metrics and is_same_target
        self._calls.append((loss.detach(), losses, [forward.scored()] if is_scored else ()))
        return loss

    def _count(self, loss: Any, calls: list[tuple[Tensor, Losses, Outputs]], n_rows: int) -> None:
        loss = calls[0][0] if loss is None and calls else loss
        loss = torch.tensor(loss, device=self._device) if isinstance(loss, float | int) else loss
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise TypeError(
                f"train_step must return its loss, a single number, for history_ to record. It "
                f"has returned {type(loss).__name__}."
            )
        loss = self._latest = loss.detach().squeeze() if loss.ndim else loss.detach()
        head = self._model.head
        if len(keys := head.output_heads()) > 1:
            loss = loss / sum(map(head.loss_weight_of, keys))
        if calls and all(output.prepared_loss.reduction == "sum" for output in keys.values()):
            loss = loss / n_rows  # The history has the sum over the number of rows.
        losses: Losses = (
            calls[0][1] if calls and len(keys) > 1 else dict.fromkeys(keys, (loss, None))
        )
        if self._device.type == "cpu":
            add_losses_on_cpu(self.sums.numpy(), losses, n_rows)
        else:
            add_losses(self.sums, losses, n_rows)

    def _before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._has_updated = True
        if self._on_gradients is not None:
            self._on_gradients()
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self._optimizer.prepare_gradients(parameters)

    def _check_weights_apply(self, batch: Batch) -> None:
        heads = self._model.head.output_heads().values()
        has_weights = any(weights.dtype != torch.bool for weights in batch.weights.values())
        has_weights |= any(head.weighs_classes for head in heads)
        if has_weights and {"loss_fn", "sample_weight"}.isdisjoint(self._arguments.names):
            raise ValueError(
                "sample_weight or class_weight would be ignored by this train_step. Have it take "
                "loss_fn, which applies them, or sample_weight."
            )


def _check_settings(model: Model, config: TrainConfig, plan: Plan) -> None:
    heads = model.head.output_heads().values()
    conflicts = {
        "several processes. Train on one device": plan.replicas.size > 1,
        "accumulate_steps. Accumulate within it, by global_step": config.accumulate_steps > 1,
        'float16, which needs a scaled loss. Use "bfloat16"': config.autocast_dtype
        == torch.float16,
        "compile=True. Compile the module or the function yourself": config.uses_torch_compile,
        "an ensemble such as the default module. Give another, such as nn.MLP": model.n_members > 1,
        "scaled targets. Scale y yourself, as TransformedTargetRegressor does": any(
            head.scales_targets for head in heads
        ),
    }
    for text in filter(conflicts.get, conflicts):
        raise ValueError(f"A train_step cannot be combined with {text}.")
