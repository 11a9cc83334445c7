"""Make sure that all processes begin the same fit from the same place."""

from typing import Any

from torch import nn

from skestim.training.distributed.replicas import Replicas
from skestim.training.identity import described
from skestim.training.modules import named_tensors


def check_same_fit(replicas: Replicas, identity: dict[str, Any]) -> None:
    """Refuse processes that differ in their data or settings."""
    first, *others = replicas.gather({name: described(value) for name, value in identity.items()})
    for rank, other in enumerate(others, start=1):
        if differences := [name for name in first | other if first.get(name) != other.get(name)]:
            raise ValueError(
                f"Processes 0 and {rank} differ in their {', '.join(differences)}. Each must pass "
                f"the same settings and all of the same data, in the same order: skestim shards "
                f"the rows itself, so leave out any DistributedSampler, and seed any split."
            )


def start_alike(replicas: Replicas, module: nn.Module) -> None:
    """Give every process the weights of the first."""
    replicas.copy_from_first(list(named_tensors(module).values()))
