"""The built-in network for tables."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skestim.checks import check_count, check_number
from skestim.inputs.nested import Tree, leaves
from skestim.inputs.schema import Dates, Ids, Schema
from skestim.layers import (
    in_name_order,
    in_whole_vectors,
    layer_widths,
    side_by_side,
    split_outputs,
)
from skestim.storage.upgrades import upgrade_network
from skestim.tabular.drift import Drift
from skestim.tabular.members import IdEmbedding, MemberLinear, PiecewiseLinear
from skestim.tabular.muon import Muon
from skestim.tabular.recipe import TabularRecipe
from skestim.tabular.shrinkage import Sample, date_scales, log_scales, prior_strengths, residuals_of
from skestim.tabular.trend import Trend
from skestim.tabular.words import WordRule, word_layers
from skestim.tensors import matrix_product

# Wide tables get smaller embeddings, so that all of them together have no more values than this.
_MAX_EMBEDDED_VALUES = 256
_ID_DIM = 2
# Under Adam, these act as factors on the learning rate.
_EMBEDDING_GAIN, _SCALE_GAIN = 1.0, 2.0


class TabularNet(nn.Module):
    """The default network for dense tables: an ensemble of small MLPs, trained as one.

    Each number enters as it is, and through a few learnt piecewise-linear functions whose knots
    lie at its quantiles. Each column has a learnt scale, and a linear path to the output. The
    members run side by side in batched products. Under early stopping without ``X_val``, each
    validates on its own share of the rows and is kept at its own best epoch, so that no row is
    lost to training. The output is the members' mean, which is carried on in a straight line
    beyond the range of the training rows.

    Parameters
    ----------
    n_features, n_outputs : int, or dict or tuple of int
    n_members : int, default=8
        Time grows in proportion.
    hidden : int or sequence of int, default=(96, 96)
        The width of each member's hidden layers.
    embedding_dim : int, default=4
        The piecewise-linear functions for each number; fewer if there are over 64 numbers, and
        none if there are over 256, or if X did not pass through the table encoder.
    dropout : float, default=0.0
    schema : Schema, optional
        Filled in by the estimator.
    """

    recipe = TabularRecipe(
        lr=0.03,
        constant_lr=0.01,
        betas=(0.9, 0.95),
        weight_decay=0.15,
        without_decay=(
            "words.*.weight",
            "embedding.*",
            "ids.*",
            "scales",
            "skip",
            "*.bias",
            "drifts.*",
        ),
        update_rules={"layers.*.weight": Muon, "words.*.weight": WordRule},
        warmup=0.1,
        averaged_share=0.1,
        max_batch_size=2048,
        epochs=100,
        max_rows_seen=1_800_000,
        # An interaction may be found after a long plateau, but seldom in the second half.
        patience=60,
        late_patience=1 / 8,
        validation_fraction=1 / 12,
        rows_to_validate=16,
        rows_to_trust=50,
        encode=True,
        takes_ids=True,
    )
    plain_columns: Tensor
    sources: Tensor
    _dates: Sequence[Dates] = ()

    def __init__(
        self,
        n_features: Tree,
        n_outputs: Tree,
        *,
        n_members: int = 8,
        hidden: int | Sequence[int] = (96, 96),
        embedding_dim: int = 4,
        dropout: float = 0.0,
        schema: Any = None,
    ) -> None:
        super().__init__()
        self.n_members = check_count("n_members", n_members)
        self.n_outputs = n_outputs
        self.dropout = check_number("dropout", dropout, high=1)
        widths = layer_widths(n_features, hidden, schema)
        schemas = in_name_order(schema)
        if any(part.sparse or part.labels_per_step for part in schemas):
            raise ValueError(
                "TabularNet takes dense rows with one label each, or one for each output. For "
                "sparse X use skestim.nn.MLP; give several columns of classes as a dict."
            )
        knots, ids, self._dates = across_inputs(schemas)
        dim = min(
            check_count("embedding_dim", embedding_dim, minimum=0),
            _MAX_EMBEDDED_VALUES // max(len(knots), 1),
        )
        self._build([*widths, sum(leaves(n_outputs))], knots, ids, dim)

    def _build(
        self, widths: list[int], knots: dict[int, np.ndarray], ids: list[Ids], dim: int
    ) -> None:
        n_members, (n_columns, *hidden, n_outputs) = self.n_members, widths
        plain = np.setdiff1d(np.arange(n_columns), [c for group in ids for c in group.columns])
        every_id, ids = ids, [group for group in ids if not group.is_text]
        drifting = {dates.time: dates for dates in self._dates if dates.years}
        drifting = {time: dates for time, dates in drifting.items() if time in knots}
        embedded = {column: knots[column] for column in knots if column not in drifting}
        # The column whose scale each input of the first layer has. Ids have none: the last.
        sources = np.searchsorted(plain, [*np.repeat(list(embedded), dim), *plain])
        sources = np.pad(sources, (0, _ID_DIM * len(ids)), constant_values=len(plain))
        self.register_buffer("plain_columns", torch.tensor(plain))
        self.register_buffer("sources", torch.tensor(sources))
        self.scales = nn.Parameter(torch.zeros(n_members, 1, len(plain)))
        self.skip = nn.Parameter(torch.zeros(n_members, n_outputs, len(plain)))
        self.embedding = PiecewiseLinear.of(n_members, embedded, dim, _EMBEDDING_GAIN)
        self.ids = IdEmbedding(n_members, ids, _ID_DIM) if ids else None
        pairs = pairwise([len(sources), *hidden])
        self.layers = nn.ModuleList(MemberLinear(n_members, *pair) for pair in pairs)
        # With a small start, what is linear is learnt first.
        self.output = MemberLinear(n_members, hidden[-1], n_outputs, gain=0.1)
        if words := word_layers(n_members, every_id, hidden[0], n_outputs):
            self.words = nn.ModuleList(words)
        if drifting:
            self.drifts = nn.ModuleList(
                Drift(n_members, n_outputs, dates, knots[time], plain)
                for time, dates in drifting.items()
            )
        self.trend = Trend(n_columns, knots) if knots else None
        if self.trend is not None and drifting:
            self.trend.probe_by_years({time: dates.years for time, dates in drifting.items()})
        self._id_groups = ids

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        upgrade_network(self)

    @staticmethod
    def mean_scale(scales: Tensor) -> Tensor:
        """Return, by member, the value in `scales` that would leave a column as it is."""
        gain = 2 * _SCALE_GAIN
        return ((scales * gain).logsumexp(dim=2, keepdim=True) - math.log(scales.shape[2])) / gain

    def _parts(self, name: str) -> list[Any]:
        """Return the "drifts" or the "words", which only some networks have."""
        return list(self._modules.get(name) or ())  # type: ignore[arg-type]

    def start_from(self, sample: Sample, baseline: np.ndarray, rng: np.random.Generator) -> None:
        """Start from the `baseline` outputs, and the columns and ids that the targets speak for."""
        if baseline.shape == self.output.bias.shape[:2]:  # The user may have set `n_outputs`.
            self.output.bias.copy_(torch.tensor(baseline[..., None]))
        plain = self.plain_columns.cpu().numpy()
        scales = log_scales(sample._replace(features=sample.features[:, plain]), rng)
        if self._dates:
            scales += date_scales(sample, self._dates, plain)
        for drift in self._parts("drifts"):
            drift.start_from(sample.features)
        self.scales.copy_(torch.tensor(scales / _SCALE_GAIN)[:, None])
        if len(plain) == sample.features.shape[1]:
            return
        residuals = [residuals_of(sample, member, plain) for member in range(self.n_members)]
        if self.ids is not None:
            halves = [prior_strengths(sample.features, self._id_groups, own) for own in residuals]
            self.ids.shrink(self._id_groups, np.array(halves))
        for words in self._parts("words"):
            words.start_from(self.skip.new_tensor(sample.features.T[None]), residuals)

    def set_floors(self, floors: np.ndarray) -> None:
        """Add these to the probabilities of the classes, outside training."""
        if floors.shape == self.output.bias.shape[1:2]:
            self.register_buffer("floors", self.skip.new_tensor(floors), persistent=False)

    def adapt_to(self, chunks: Iterable[Tensor]) -> None:
        """Take more training rows into the range that the trend begins at."""
        if (floors := self._buffers.get("floors")) is not None:
            floors.zero_()  # They stand only for the rows of a fit from scratch.
        if self.trend is None:
            return
        for x in chunks:
            if x.shape[1] == len(self.trend.low):  # The first step refuses other rows.
                self.trend.widen(x)
        for drift in self._parts("drifts"):
            time = int(drift.columns[0])
            drift.widen(self.trend.low[time].item(), self.trend.high[time].item())

    def forward(self, /, *inputs: Tree, **named: Tree) -> Tree:
        x = side_by_side(inputs, named)
        trend = None if self.training else self.trend
        outputs = self._mean(x) if trend is None else trend(self._mean, x)
        if not self.training and (floors := self._buffers.get("floors")) is not None:
            outputs = (outputs.softmax(dim=1) + floors).clamp(min=1e-30).log()
        return split_outputs(outputs, self.n_outputs)

    def forward_members(self, /, *inputs: Tree, **named: Tree) -> Tree:
        """Run each member on its own rows: the first member's come first, and so on."""
        x = side_by_side(inputs, named).unflatten(0, (self.n_members, -1))
        return split_outputs(self._outputs(x.mT).mT.flatten(0, 1), self.n_outputs)

    def _mean(self, x: Tensor) -> Tensor:
        return in_whole_vectors(lambda rows: self._outputs(rows.T[None]).mean(dim=0).T, x)  # type: ignore[no-any-return]

    def _outputs(self, x: Tensor) -> Tensor:
        """Go from (members or 1, columns, rows) to (members, outputs, rows).

        With the rows last, the embedding needs no copy between its two products.
        """
        x = x.contiguous()
        parts = [] if self.embedding is None else [self.embedding(x)]
        has_ids = len(self.plain_columns) < x.shape[1]
        plain = x.index_select(1, self.plain_columns) if has_ids else x
        parts.append(plain := plain.expand(self.n_members, -1, -1))
        parts += [] if self.ids is None else [self.ids(x)]
        # The scales have a mean square of 1, so that columns compete for them.
        shares = F.log_softmax(self.scales * (2 * _SCALE_GAIN), dim=2)
        scales = shares.add(math.log(max(plain.shape[1], 1))).mul(0.5).exp()
        first, *others = cast(list[MemberLinear], list(self.layers))
        weight = first.weight * F.pad(scales, (0, 1), value=1).index_select(2, self.sources)
        sums = matrix_product(weight, torch.cat(parts, dim=1) if parts[1:] else plain, first.bias)
        texts = [words(x) for words in self._parts("words")]
        sums = sum((of_hidden for of_hidden, _ in texts), sums)
        outputs = matrix_product(self.skip * scales, plain, self.output(self._hidden(sums, others)))
        outputs = sum((of_outputs for _, of_outputs in texts), outputs)
        for drift in self._parts("drifts"):
            outputs = drift(x, plain, outputs)
        return outputs

    def _hidden(self, x: Tensor, layers: Sequence[nn.Module]) -> Tensor:
        """Go on from the first layer's sums to what the output layer gets."""
        for layer in (None, *layers):
            x = F.silu(x if layer is None else layer(x))
            if self.dropout:
                x = F.dropout(x, self.dropout, self.training)
        # Without this bound, a member can be hundreds of deviations off on an unusual row.
        return x * (x * x).mean(dim=1, keepdim=True).add(1).rsqrt()


def across_inputs(schemas: list[Schema]) -> tuple[dict[int, np.ndarray], list[Ids], list[Dates]]:
    """Return the knots by column, the ids and the dates, with columns counted across all inputs."""
    knots: dict[int, np.ndarray] = {}
    ids, dates, start = [], [], 0
    for schema in schemas:
        knots |= {start + column: values for column, values in schema.knots.items()}
        ids += [replace(group, start=start + group.start) for group in schema.ids]
        dates += [group.shifted(start) for group in schema.dates]
        start += math.prod(size or 1 for size in schema.shape)
    return knots, ids, dates
