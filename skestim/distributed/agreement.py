"""Make sure that all processes make the same fit, and hold the same model."""

import torch
from torch import nn

from skestim.distributed.replicas import Replicas
from skestim.inputs.source import Feed
from skestim.model.modules import put_weights

_ADVICE = (
    "Each must pass the same settings and all of the same data, in the same order: skestim shards "
    "the rows itself, so leave out any DistributedSampler, and seed any split or shuffle."
)


def check_same_fit(replicas: Replicas, identity: dict[str, str]) -> None:
    """Refuse processes that differ in their data or settings."""
    first, *others = replicas.gather(identity)
    for rank, other in enumerate(others, start=1):
        if differences := [name for name in first | other if first.get(name) != other.get(name)]:
            raise ValueError(
                f"Processes 0 and {rank} differ in their {', '.join(differences)}. {_ADVICE}"
            )


def check_same_pass(replicas: Replicas, feed: Feed) -> None:
    """Refuse processes that have read different batches from a stream."""
    if replicas.size > 1 and feed.checksum and len(set(replicas.gather(feed.checksum()))) > 1:
        raise ValueError(f"The processes have read different labels from their streams. {_ADVICE}")


def check_own_gpus(replicas: Replicas, device: torch.device) -> None:
    """Refuse processes that share a GPU, which NCCL cannot serve."""
    properties = getattr(getattr(torch, device.type, None), "get_device_properties", None)
    uuid = str(properties(device).uuid) if properties else None
    gpus = [gpu for gpu in replicas.gather(uuid) if gpu is not None]
    if len(set(gpus)) < len(gpus):
        raise ValueError(
            'Two processes have the same GPU. Start one for each GPU, with device="auto".'
        )


def broadcast_parameters(replicas: Replicas, module: nn.Module) -> None:
    """Give every process the weights and running statistics of the first."""
    if replicas.size == 1:
        return
    replicas.copy_from_first(list(module.parameters()))
    # Buffers are sent as objects, since they may have any dtype and differ in size by process.
    stored = module.state_dict().keys()
    local = {n: b for n, b in module.named_buffers() if n in stored and b.layout == torch.strided}
    first = replicas.first(local)
    put_weights(module, {n: b for n, b in first.items() if not b.cpu().equal(local[n].cpu())})
