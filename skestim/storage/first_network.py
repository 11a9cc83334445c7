"""The default network of 0.1.0 and the recipe of 0.2.0, for their models and checkpoints."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skestim.inputs.nested import Tree
from skestim.inputs.schema import Ids
from skestim.tabular.members import MemberLinear, PiecewiseLinear
from skestim.tabular.network import TabularNet

# A run is known by its batches, and its schedule by its length.
SECOND_RECIPE = replace(TabularNet.recipe, max_batch_size=512, max_rows_seen=None)


class FirstTabularNet(TabularNet):
    """Only the embedding and the layers, of which the last is the output."""

    recipe = replace(
        SECOND_RECIPE,
        lr=0.05,
        weight_decay=0.05,
        update_rules={},
        averaged_share=None,
        epochs=170,
        late_patience=None,
        rows_to_validate=64,
        rows_to_trust=0,
        takes_ids=False,
    )

    def __init__(
        self,
        n_features: Tree,
        n_outputs: Tree,
        *,
        n_members: int = 12,
        hidden: int | Sequence[int] = (96, 96, 96),
        schema: Any = None,
        **others: Any,
    ) -> None:
        super().__init__(
            n_features, n_outputs, n_members=n_members, hidden=hidden, schema=schema, **others
        )

    def _build(
        self, widths: list[int], knots: dict[int, np.ndarray], ids: list[Ids], dim: int
    ) -> None:
        self.embedding, self.trend = PiecewiseLinear.of(self.n_members, knots, dim, 0.3), None
        pairs = pairwise([widths[0] + len(knots) * dim, *widths[1:]])
        self.layers = nn.ModuleList(MemberLinear(self.n_members, *pair) for pair in pairs)

    def start_from(self, *_: Any) -> None:
        """Keep the random weights."""

    def set_floors(self, floors: np.ndarray) -> None:
        """Have none."""

    def _outputs(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        parts = [] if self.embedding is None else [self.embedding(x)]
        first, *hidden, last = self.layers
        x = torch.cat([*parts, x.expand(self.n_members, -1, -1)], dim=1)
        return last(self._hidden(first(x), hidden))  # type: ignore[no-any-return]
