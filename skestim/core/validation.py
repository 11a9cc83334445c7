"""Score a fit's weights on its validation rows, and stop early."""

import math
import statistics
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from skestim.checks import check_count
from skestim.core.config import Budget, TrainConfig
from skestim.core.evaluation import Evaluation
from skestim.core.plan import Plan
from skestim.core.replicas import check_same_pass
from skestim.heads.goals import with_defaults
from skestim.inputs.source import Feed
from skestim.model.inference import Inference, over_feed, predictions_of
from skestim.model.model import Model
from skestim.model.modules import copy_weights, named_tensors, put_weights
from skestim.runtime.randomness import Purpose, derive, fork_rng
from skestim.runtime.transfer import ReadQueue


class EarlyStopping:
    """Keeps the weights of the best validation in `state`, and counts the validations since.

    An ensemble that is validated `by_member` is stopped so too, if its recipe can take it apart.
    """

    def __init__(
        self,
        model: Model,
        config: TrainConfig,
        budget: Budget,
        state: dict[str, Any],
        by_member: bool,
    ) -> None:
        self._recipe, self._state = config.recipe, state
        self._late_patience, self._budget = config.late_patience, budget
        self._by_member = by_member and bool(
            self._recipe.member_weights(model.module, named_tensors(model.module), 0)
        )
        # A loss that learns belongs to none of the members.
        self._module = model.module if self._by_member else model.trainable
        self._patience = check_count("patience", config.patience)
        self._cut_short: tuple[list[float], int, int, list[float] | None] | None = None

    @property
    def waited(self) -> int:
        """The validations since any member was last better."""
        return int(min(self._state.get("waited", [0])))

    @property
    def is_out_of_patience(self) -> bool:
        return self.waited >= self._patience or self._is_out_of_late_patience()

    def _is_out_of_late_patience(self) -> bool:
        n_steps, last_step = self._budget.n_steps, self._budget.last_step
        best = self._state.get("step")
        if self._late_patience is None or n_steps is None or last_step is None or best is None:
            return False
        now = self._state["latest_step"]
        return bool(last_step - now <= n_steps / 2 and now - best >= self._late_patience * n_steps)

    @property
    def has_best(self) -> bool:
        return "weights" in self._state

    @contextmanager
    def best_weights(self, predictions: Callable[[], list[Tensor]]) -> Iterator[None]:
        """Give the module the best weights for the block, to be scored by the loss as it is now.

        An untrained number that has no part in the `predictions` belongs to the loss, and stays.
        """
        now, best = copy_weights(self._module), self._state["weights"]
        numbers = [
            name
            for name, tensor in named_tensors(self._module).items()
            if tensor.numel() == 1 and not tensor.requires_grad
            if name in best and not name.endswith("num_batches_tracked")
        ]
        try:
            put_weights(self._module, best)
            changed = [name for name in numbers if now[name].tolist() != best[name].tolist()]
            expected = predictions() if changed else []
            for name in changed:
                put_weights(self._module, {name: now[name]})
                if not all(map(torch.allclose, predictions(), expected)):
                    put_weights(self._module, {name: best[name]})
            yield
        finally:
            put_weights(self._module, now)

    def observe(
        self,
        scores: list[float],
        epoch: int,
        step: int,
        *,
        whole: bool,
        of_best: list[float] | None = None,
    ) -> None:
        """Take note of validation scores, for which greater is better.

        `of_best` are the scores that the `best_weights` get now, if those may have changed.
        An epoch that was cut short counts only at the end, so that a checkpoint has no trace of
        it, and a resumed run goes on as if unbroken.
        """
        if any(map(math.isnan, scores)):
            raise ValueError(
                "The monitored metric is NaN on the validation rows, so it cannot pick an epoch. "
                "Validate on more rows, or monitor the loss."
            )
        if not self._by_member:
            scores, of_best = [statistics.fmean(scores)], of_best and [statistics.fmean(of_best)]
        self._cut_short = None if whole else (scores, epoch, step, of_best)
        if whole:
            self._keep_better(scores, epoch, step, of_best)

    def _keep_better(
        self, scores: list[float], epoch: int, step: int, of_best: list[float] | None
    ) -> None:
        state, n_members = self._state, len(scores)
        if not state:
            state.update(
                scores=[-math.inf] * n_members, epochs=[epoch] * n_members, waited=[0] * n_members
            )
        if state.get("latest_step") == step:  # These weights have been counted.
            return
        state["latest_step"] = step
        if of_best is not None:
            state["scores"] = [-math.inf if math.isnan(score) else score for score in of_best]
        better = []
        for member, score in enumerate(scores):
            best = state["scores"][member]
            # On a member's few rows ties are common, and the earliest is the least trained.
            is_better = score > best or (score == best and n_members > 1)
            if is_better and state["waited"][member] < self._patience:
                better.append(member)
                state["scores"][member], state["epochs"][member] = score, epoch
                state["step"], state["waited"][member] = step, 0
            else:
                state["waited"][member] += 1
        if "weights" not in state or len(better) == n_members:
            state.pop("weights", None)  # First, so that there is never a third copy.
            state["weights"] = copy_weights(self._module)
        elif better:
            self._keep_members(better)

    def _keep_members(self, members: list[int]) -> None:
        now = {name: tensor.detach() for name, tensor in named_tensors(self._module).items()}
        kept = self._state["weights"]
        # A checkpoint has put them on the CPU.
        kept.update({name: kept[name].to(tensor.device) for name, tensor in now.items()})
        for member in members:
            parts = (
                self._recipe.member_weights(self._module, weights, member)
                for weights in ({name: kept[name] for name in now}, now)
            )
            for best, weight in zip(*(part or [] for part in parts), strict=True):
                best.copy_(weight)

    def restore_best(self) -> int | None:
        """Put the best weights back, and return their epoch, or the median of the members'."""
        if self._cut_short is not None:
            self._keep_better(*self._cut_short)
        if "weights" not in self._state:
            return None
        put_weights(self._module, self._state.pop("weights"))
        return int(statistics.median_high(self._state["epochs"]))


class Validation:
    """The passes over `feed` in one call of ``train``. Each draws the same random numbers."""

    def __init__(
        self, model: Model, feed: Feed, config: TrainConfig, plan: Plan, seed: int
    ) -> None:
        self._model, self._feed, self._config, self._plan = model, feed, config, plan
        self._seed = derive(seed, Purpose.VALIDATION)

    def run(self, read_queue: ReadQueue) -> Evaluation:
        """Make a pass, which has its `results` once the queue has been drained."""
        plan = self._plan
        metrics = with_defaults(self._model.head, plan.metrics)
        member_goal = plan.goal if plan.validates_members else None
        evaluation = Evaluation(Inference(self._model), metrics, member_goal)
        with self._fork_rng():
            evaluation.run(self._feed, read_queue)
        check_same_pass(plan.replicas, self._feed)
        return evaluation

    def run_best(self, stopping: EarlyStopping | None, read_queue: ReadQueue) -> Evaluation | None:
        """Make one with the best weights so far, if the loss that they won by may have changed."""
        heads = self._model.head.output_heads().values()
        is_librarys = self._model.has_librarys_loss
        may_change = not is_librarys and any(head.prepared_loss.may_change for head in heads)
        if stopping is None or not stopping.has_best or not may_change or self._plan.goal.metrics:
            return None
        with stopping.best_weights(self._first_predictions):
            return self.run(read_queue)

    def results(self, evaluation: Evaluation) -> tuple[dict[str, Any], list[float]]:
        """Return the results of a pass, and its score, or that of each member."""
        results, scores = evaluation.results(self._plan.replicas)
        if scores and self._feed.examples is not None:
            scores = self._config.recipe.member_scores(scores, self._feed.examples.n_independent())
        return results, scores or [self._plan.goal.score(results)]

    def _first_predictions(self) -> list[Tensor]:
        batches = over_feed(self._feed, partial(predictions_of, self._model))
        with self._fork_rng(), closing(batches):
            return next(batches, [])

    def _fork_rng(self) -> AbstractContextManager[None]:
        return fork_rng(self._model.device, self._seed, python=self._config.seeds_python)
