"""PyTorch Geometric's graphs."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch_geometric.data import Batch
from torch_geometric.data.data import BaseData

from skestim.integrations import Integration


class _Geometric(Integration):
    def is_item(self, value: object) -> bool:
        return isinstance(value, BaseData)

    def collate(self, items: Sequence[object]) -> object:
        return Batch.from_data_list(items)

    def n_rows(self, batch: object) -> int | None:
        return getattr(batch, "num_graphs", None)

    def n_features(self, batch: object) -> int | None:
        return getattr(batch, "num_node_features", None)

    def attributes(self, batch: Any) -> Mapping[str, object]:
        return batch.to_dict() if self.is_item(batch) else {}


INTEGRATION = _Geometric()
