"""Make predicted counts and amounts add up to those of the rows that a fit was given.

A generalised linear model at its optimum nearly does so by itself. A network does not: it is
stopped early, its weights decay, and an ensemble averages logarithms.
"""

from collections.abc import Mapping
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from skestim.compat.reading.reader import evaluation_source
from skestim.estimator import Estimator
from skestim.heads.log_link import LogLink
from skestim.inputs.examples import Examples
from skestim.inputs.nested import Key
from skestim.inputs.source import Source
from skestim.metrics.values import spread_over
from skestim.model.inference import Inference
from skestim.model.model import Model
from skestim.runtime.randomness import Purpose, derive


def match_totals(core: Estimator, examples: Examples, batch_size: int) -> None:
    """Give each target with a log link the factor that makes its weighted total right."""
    heads = {
        key: head
        for key, head in core.head_._outputs().items()
        # With scale_target=False, the module's output is to mean just what it says.
        if isinstance(head, LogLink) and (head.scale or head._scale_is_auto)
    }
    if not heads or not len(examples):  # A dataset with no length may have no end.
        return
    model, seed = core._placed_model(), derive(core._state.progress.seed, Purpose.VALIDATION)
    with closing(evaluation_source(examples, batch_size)) as source, core._fork_rng(seed):
        totals = _totals(model, heads, source)
    for key, (actual, predicted) in totals.items():
        factors = (actual / predicted).numpy()
        # No factor helps a target of zeros, or an output that `predict` will refuse.
        heads[key]._multiply(np.where(np.isfinite(factors) & (factors > 0), factors, 1))


@torch.no_grad()
def _totals(model: Model, heads: Mapping[Key, LogLink], source: Source) -> dict[Key, Tensor]:
    """Return, by output, the weighted sums of each target's labels and of its predictions."""
    inference, totals = Inference(model), dict[Key, Tensor]()
    with closing(source.open(model.format(), training=False).batches(0)) as batches:
        for batch in (batch.gathered() for batch in batches if batch.size):
            outputs, (labels, weights) = inference.outputs(batch), batch.host_labels
            for key, head in heads.items():
                actual = labels[key].cpu()
                predicted = head.response(outputs[key], "predict").cpu().reshape(actual.shape)
                values = torch.stack([actual, predicted])
                if key in weights:
                    by_value = spread_over(weights[key].cpu(), actual.shape)
                    values = torch.where(by_value > 0, values * by_value, 0)
                sums = values.reshape(2, -1, *head._targets_shape).sum(dim=1)
                totals[key] = totals.get(key, 0) + sums
    return totals
