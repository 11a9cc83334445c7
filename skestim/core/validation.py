"""Score a fit's weights on its validation rows."""

from contextlib import AbstractContextManager, closing
from functools import partial
from typing import Any

from torch import Tensor

from skestim.core.config import TrainConfig
from skestim.core.evaluation import Evaluation
from skestim.core.plan import Plan
from skestim.core.replicas import check_same_pass
from skestim.core.stopping import EarlyStopping
from skestim.heads.goals import with_defaults
from skestim.inputs.source import Feed
from skestim.model.inference import Inference, over_feed, predictions_of
from skestim.model.model import Model
from skestim.runtime.randomness import Purpose, derive, fork_rng
from skestim.runtime.transfer import Backlog


class Validation:
    """The passes over `feed` in one call of ``train``. Each draws the same random numbers."""

    def __init__(
        self, model: Model, feed: Feed, config: TrainConfig, plan: Plan, seed: int
    ) -> None:
        self._model, self._feed, self._config, self._plan = model, feed, config, plan
        self._seed = derive(seed, Purpose.VALIDATION)

    def run(self, backlog: Backlog) -> Evaluation:
        """Make a pass, which has its `results` once the backlog has been drained."""
        plan = self._plan
        metrics = with_defaults(self._model.head, plan.metrics)
        member_goal = plan.goal if plan.validates_members else None
        evaluation = Evaluation(Inference(self._model), metrics, member_goal)
        with self._fork_rng():
            evaluation.run(self._feed, backlog)
        check_same_pass(plan.replicas, self._feed)
        return evaluation

    def run_best(self, stopping: EarlyStopping | None, backlog: Backlog) -> Evaluation | None:
        """Make one with the best weights so far, if the loss that they won by may have changed."""
        heads = self._model.head.output_heads().values()
        may_change = any(head.prepared_loss.may_change for head in heads)
        if stopping is None or not stopping.has_best or not may_change or self._plan.goal.metrics:
            return None
        with stopping.best_weights(self._first_predictions):
            return self.run(backlog)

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
