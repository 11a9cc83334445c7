"""Give a trained default network the features that its encoder has gained."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from skestim.inputs.schema import Ids, Schema
from skestim.tabular.members import USUAL_SHRINKAGE
from skestim.tabular.monotone import MonotoneNet
from skestim.tabular.network import TabularNet, across_inputs

# By tensor, an axis and what each position along it stands for.
Labels = dict[str, tuple[int, list[Hashable]]]
# These tensors say where columns are, and so come from the new schema.
_OF_COLUMNS = ("columns", "sources", "offsets", "groups", "others", "column_signs")


@torch.no_grad()
def grow(network: TabularNet, schemas: list[Schema], places: np.ndarray) -> None:
    """Rebuild a network for wider inputs, in which its columns are at `places`.

    It then gives what it gave, whatever the new columns hold. This draws from torch's generator.
    """
    knots, ids, dates = across_inputs(schemas)
    n_columns = sum(schema.shape[0] or 0 for schema in schemas)
    old, old_labels = network.state_dict(), _labels(network, places)
    halves = _shrinkage(network, places)
    dim = 0 if network.embedding is None else network.embedding.weight.shape[2]
    hidden = [len(layer.weight[0]) for layer in network.layers]  # type: ignore[index]
    n_outputs = len(network.skip[0])
    if isinstance(network, MonotoneNet):
        signs = dict(zip(places.tolist(), network.signs, strict=True))
        network.signs = tuple(signs.get(column, 0) for column in range(n_columns))
        n_outputs, dim = network.n_predicted, network.embedding_dim
    times = [places[group.time] for group in network._dates]
    network._dates = [group for group in dates if group.time in times]
    drifts = network._parts("drifts")

    # Layers of words keep their order, and only those levels are crossed that were.
    read = places[[i for words in network._parts("words") for i in words.columns.tolist()]]
    ids = [replace(group, may_cross=group.may_cross and group.start in read) for group in ids]
    ids.sort(key=lambda group: group.is_text and group.start not in read)
    network._build([n_columns, *hidden, n_outputs], knots, ids, dim)
    network.to(old["skip"])
    if network.ids is not None:
        usual = np.full(network.n_members, USUAL_SHRINKAGE)
        ids = network._id_groups
        network.ids.shrink(ids, np.column_stack([halves.get(x.start, usual) for x in ids]))
    # The scales are shares, so those of the earlier columns stay if a new one gets their mean.
    network.scales.copy_(network.mean_scale(old["scales"]))
    first = network.get_parameter("layers.0.weight")
    start = 0 if network.embedding is None else dim * len(network.embedding.columns)
    first[..., start : start + len(network.plain_columns)] = 0
    for drift, earlier in zip(network._parts("drifts"), drifts, strict=False):
        drift.gain = earlier.gain
        drift.mix.zero_()
    labels = _labels(network, np.arange(n_columns))
    for name, tensor in network.state_dict().items():
        if name in old_labels:
            axis, now = labels[name]
            position = {label: index for index, label in enumerate(now)}
            moved = [position[label] for label in old_labels[name][1]]
            tensor.index_copy_(axis, torch.tensor(moved, device=tensor.device), old[name])
        elif name in old and not name.endswith(_OF_COLUMNS):
            tensor.copy_(old[name])


def _labels(network: TabularNet, places: np.ndarray) -> Labels:
    """Label the axes that depend on the columns, which are known by their `places`."""

    def placed(columns: Tensor) -> list[Hashable]:
        return list(places[columns.cpu().numpy()].tolist())

    plain, inputs = placed(network.plain_columns), list[Hashable]()
    labels: Labels = {"scales": (2, plain), "skip": (2, plain)}
    labels |= {f"drifts.{index}.mix": (2, plain) for index in range(len(network._parts("drifts")))}
    if (embedding := network.embedding) is not None:
        columns, dim = placed(embedding.columns), embedding.weight.shape[2]
        labels |= {f"embedding.{name}": (0, columns) for name in ("slopes", "shifts")}
        labels["embedding.weight"] = (1, columns)
        inputs += [(column, index) for column in columns for index in range(dim)]
    inputs += plain
    if network.ids is not None:
        groups = [(places[group.start], len(group.counts)) for group in network._id_groups]
        values: list[Hashable] = [(start, id) for start, n_ids in groups for id in range(n_ids)]
        labels |= dict.fromkeys(["ids.weight", "ids.gains"], (2, values))
        inputs += [(x, index) for index in range(network.ids.weight.shape[1]) for x, _ in groups]
    for index, words in enumerate(network._parts("words")):
        for name in ("weight", "gains", "idf"):
            labels[f"words.{index}.{name}"] = (-1, list(range(len(words.idf))))
    if network.trend is not None:
        labels |= dict.fromkeys(
            [f"trend.{x}" for x in network.trend.state_dict()], (0, list(places.tolist()))
        )
    return labels | {"layers.0.weight": (2, inputs)}


def _shrinkage(network: TabularNet, places: np.ndarray) -> dict[int, np.ndarray]:
    """Return, by group of ids, the rows at which each member counts an id half."""
    if network.ids is None:
        return {}
    groups: list[Ids] = network._id_groups
    gains, halves, start = network.ids.gains[:, 0].cpu().double().numpy(), {}, 0
    for group in groups:
        own, start = gains[:, start : start + len(group.counts)], start + len(group.counts)
        shares = 2 * own.max(axis=1)
        half = group.counts.max() * (1 - shares) / np.maximum(shares, 1e-12)
        halves[int(places[group.start])] = np.maximum(half, 1)
    return halves
