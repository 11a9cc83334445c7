"""Build a new module from the `module` argument, and copy modules and their weights."""

import inspect
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from skestim.checks import listing
from skestim.model.copying import copy_whole
from skestim.model.references import References
from skestim.nn.recipe import unwrapped


def build_module(module: Any, params: dict[str, Any] | None, sizes: dict[str, Any]) -> nn.Module:
    """Return a module that shares no weights with anything of the caller's.

    `sizes` are passed to a class or factory that names them, unless the user has set them.
    """
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError(
            "A scripted or traced module cannot be copied for training. Pass the plain one."
        )
    if isinstance(module, nn.Module):
        if params:
            raise ValueError(
                f"The module is already built, so its parameters {listing(params)} would be "
                f"ignored. Pass its class instead: module={type(module).__name__}."
            )
        return copy_module(module)
    if not callable(module):
        raise TypeError(f"module must be a torch module, its class or a factory, got {module!r}.")

    arguments = _arguments(module, copy_whole(params or {}), sizes)
    registered: set[tuple[int, str]] = set()

    def note(layer: nn.Module, name: str, _: Any) -> None:
        registered.add((id(layer), name))

    with (
        register_module_parameter_registration_hook(note),
        register_module_buffer_registration_hook(note),
    ):
        built = module(**arguments)
    if not isinstance(built, nn.Module):
        raise TypeError(f"{_name(module)} must return a torch module, got {type(built).__name__}.")
    return built if _renew_weights(built, registered) else copy_module(built)


def _renew_weights(module: nn.Module, registered: set[tuple[int, str]]) -> bool:
    """Replace each weight by a copy, since it may be the caller's, and tell if that could be done.

    It is far quicker than copying the module. But it needs layers that have just `registered` all
    their weights, and so are new, and plain weights to which nothing else refers.
    """
    graph = References(module)
    tables: dict[int, Any] = {}
    for layer in map(graph.objects.__getitem__, graph.of_type(nn.Module)):
        for table in filter(None, (layer._parameters, layer._buffers)):
            if any(table[n] is not None and (id(layer), n) not in registered for n in table):
                return False
            tables[id(table)] = table
    renewed: dict[int, torch.Tensor] = {}
    for key in graph.of_type(torch.Tensor):
        tensor, in_tables = graph.objects[key], [holder in tables for holder in graph.holders[key]]
        if not (any(in_tables) or tensor.requires_grad):
            continue
        if not all(in_tables) or key in graph.held or vars(tensor):
            return False
        if type(tensor) is nn.Parameter:
            renewed[key] = nn.Parameter(tensor.data.clone(), tensor.requires_grad)
        elif type(tensor) is torch.Tensor and not tensor.requires_grad:
            renewed[key] = tensor.clone()
        else:
            return False
    for table in tables.values():
        table.update({name: renewed.get(id(tensor)) for name, tensor in table.items()})
    return True


def _name(module: Any) -> str:
    return str(getattr(unwrapped(module), "__name__", module))


def _arguments(module: Any, params: dict[str, Any], sizes: dict[str, Any]) -> dict[str, Any]:
    signature = inspect.signature(module)
    taken = {**getattr(module, "keywords", {}), **params}
    wanted = {k: v for k, v in sizes.items() if k in signature.parameters and k not in taken}
    arguments = {**{k: v for k, v in wanted.items() if v is not None}, **params}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise TypeError(
            f"Cannot build {_name(module)}, which takes {listing(signature.parameters, 20)}: "
            f"{error}. skestim fills in n_features, n_outputs and schema where the data tell them; "
            f"give the rest in module_params."
        ) from None
    return arguments


def copy_module(module: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
    """Copy a module with its weights, cast to `dtype` if one is given."""
    copied: nn.Module = copy_whole(module)
    return copied if dtype is None else copied.to(dtype)


def named_tensors(module: nn.Module, *, aliases: bool = False) -> dict[str, torch.Tensor]:
    """Return the parameters and buffers themselves; tied ones once, unless with `aliases`."""
    parameters = module.named_parameters(remove_duplicate=not aliases)
    return dict((*parameters, *module.named_buffers(remove_duplicate=not aliases)))


def sparse_tables(module: nn.Module) -> set[torch.Tensor]:
    """Return the weights whose gradients are sparse, such as ``nn.Embedding(sparse=True)``'s."""
    layers = [layer for layer in module.modules() if getattr(layer, "sparse", False) is True]
    weights = [getattr(layer, "weight", None) for layer in layers]
    return {weight for weight in weights if isinstance(weight, torch.Tensor)}


def copy_weights(module: nn.Module) -> dict[str, torch.Tensor]:
    """Return a copy of the parameters and buffers, for `put_weights`."""
    copies = {tensor: tensor.detach().clone() for tensor in named_tensors(module).values()}
    return {name: copies[tensor] for name, tensor in named_tensors(module, aliases=True).items()}


def put_weights(module: nn.Module, weights: dict[str, torch.Tensor]) -> None:
    """Overwrite the parameters and buffers that `weights` names."""
    for name, tensor in named_tensors(module).items():
        if name in weights and weights[name].shape == tensor.shape:
            tensor.detach().copy_(weights[name])  # In place: cuDNN keeps an RNN's in one block.
        elif name in weights:
            tensor.data = weights[name].to(tensor)
    recompute_weights(module)


def recompute_weights(module: nn.Module) -> None:
    """Update each ``weight`` that pruning or a norm works out only when its layer is called."""
    for layer in module.modules():
        for hook in layer._forward_pre_hooks.values():
            with torch.no_grad():
                if isinstance(hook, SpectralNorm):
                    setattr(layer, hook.name, hook.compute_weight(layer, do_power_iteration=False))
                elif isinstance(hook, BasePruningMethod | WeightNorm):
                    hook(layer, ())
