"""Build a new module from the `module` argument, and copy modules and their weights."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from skestim.arguments import signature_of, unwrapped
from skestim.checks import check_count, listing
from skestim.objects.copying import copy_whole
from skestim.objects.references import attributes_of, is_a, memory_of, named_by_code, walk
from skestim.objects.user_code import is_ours
from skestim.recipe import carried_recipe
from skestim.runtime.interrupts import interruptible

SIZES = ("n_features", "n_outputs", "schema")
"""The arguments of a class or a factory that the data fills in."""


def build_module(module: Any, params: dict[str, Any] | None, sizes: dict[str, Any]) -> nn.Module:
    """Return a module that shares no weights with anything of the caller's.

    `sizes` are passed to a class or factory that names them, unless the user has set them.
    """
    check_not_scripted(module)
    if isinstance(module, nn.Module):
        if params:
            raise ValueError(
                f"The module is already built, so its parameters {listing(params)} would be "
                f"ignored. Pass its class instead: module={type(module).__name__}."
            )
        return copy_whole(module)
    if not callable(module):
        raise TypeError(f"module must be a torch module, its class or a factory, got {module!r}.")

    built = _call_factory(module, params, sizes)
    if is_ours(unwrapped(module)):  # It builds all of its own layers.
        return built
    try:
        return copy_whole(built, borrowed=_held_by(module))  # Its layers may be the caller's.
    except Exception:
        # One that cannot be copied will do if all its layers are new, which building again shows.
        again = _call_factory(module, params, sizes)
        if _layers_and_memory(built) & _layers_and_memory(again):
            raise
        return again


def _call_factory(module: Any, params: dict[str, Any] | None, sizes: dict[str, Any]) -> nn.Module:
    arguments = _arguments(module, copy_whole(params) if params else {}, sizes)
    try:
        with interruptible():  # It may be downloading weights.
            built = module(**arguments)
    except Exception as error:
        if isinstance(n_features := arguments.get("n_features"), tuple | dict):
            error.add_note(
                f"X has several inputs, so n_features is {n_features}. In a dataset's item, all "
                f"but the label are inputs; weights go in sample_weight."
            )
        elif n_features is not None and (keyword := getattr(sizes["schema"], "keyword", None)):
            error.add_note(
                f"The dataset's only input, {keyword!r}, counts as a single array, so n_features "
                f"is {n_features} and not a dict."
            )
        raise
    if not isinstance(built, nn.Module):
        raise TypeError(f"{_name(module)} must return a torch module, got {type(built).__name__}.")
    check_not_scripted(built)
    return built


def _layers_and_memory(module: nn.Module) -> set[int]:
    parts = [part for part in walk([module]) if is_a(part, nn.Module | torch.Tensor)]
    return {id(part) if is_a(part, nn.Module) else memory_of(part) for part in parts}


def _held_by(factory: Any) -> set[int]:
    """Return the ids of what a class or a factory holds or names, except layers and tensors."""
    function = unwrapped(factory)
    owner = getattr(function, "__self__", function)
    held = [*factory.args, *factory.keywords.values()] if isinstance(factory, partial) else []
    held += attributes_of(owner).values()
    code = [getattr(function, "__func__", function), owner, *held]
    named = [part for *_, part in named_by_code(code, ("__init__", "__call__"))]
    return {id(part) for part in held + named if not is_a(part, nn.Module | torch.Tensor)}


def check_not_scripted(module: Any) -> None:
    """Refuse a module that is TorchScript as a whole. Its layers may be."""
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError(
            "The module is scripted or traced, and TorchScript does not show its arguments. Pass "
            "the plain module. A scripted one can also be wrapped, as in nn.Sequential(scripted)."
        )


def _name(module: Any) -> str:
    return str(getattr(unwrapped(module), "__name__", module))


def _arguments(module: Any, params: dict[str, Any], sizes: dict[str, Any]) -> dict[str, Any]:
    signature = signature_of(module)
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


def declared_members(module: Any, params: dict[str, Any] | None) -> int | None:
    """Return how many members a module will have, or `None` if only building it can tell."""
    if isinstance(module, nn.Module):
        return members_of(module)
    target = unwrapped(module)
    if isinstance(target, type) and not hasattr(target, "forward_members"):
        return 1
    if not isinstance(target, type) and carried_recipe(module) is None:
        return 1
    declared = signature_of(module).parameters.get("n_members")
    default = None if declared is None or declared.default is declared.empty else declared.default
    given = (params or {}).get("n_members", default)
    return None if given is None else check_count("n_members", given)


def members_of(module: nn.Module) -> int:
    """Return how many networks a module holds as an ensemble, or 1 if it is none."""
    return check_count("n_members", module.n_members) if hasattr(module, "forward_members") else 1


def named_tensors(module: nn.Module, *, aliases: bool = False) -> dict[str, torch.Tensor]:
    """Return the parameters and buffers themselves; tied ones once, unless with `aliases`."""
    parameters = module.named_parameters(remove_duplicate=not aliases)
    return dict((*parameters, *module.named_buffers(remove_duplicate=not aliases)))


def move_module(module: nn.Module, device: torch.device) -> None:
    """Do as ``module.to(device)`` does, but keep tied weights tied on every kind of device."""
    first_names = {weight: name for name, weight in module.named_parameters()}
    weights = module.named_parameters(remove_duplicate=False)
    aliases = {name: first_names[weight] for name, weight in weights if first_names[weight] != name}
    module.to(device)
    moved = dict(module.named_parameters(remove_duplicate=False))
    for alias, name in aliases.items():
        if moved[alias] is not moved[name]:
            layer, _, own_name = alias.rpartition(".")
            setattr(module.get_submodule(layer), own_name, moved[name])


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
