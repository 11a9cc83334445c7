"""Build a new module from the `module` argument, and copy modules and their weights."""

from functools import partial
from types import FunctionType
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

from skestim.arguments import signature_of, unwrapped
from skestim.checks import check_count, listing
from skestim.objects.copying import copy_whole
from skestim.objects.references import (
    References,
    extras_of,
    gradient_hooks,
    holds_objects,
    memory_of,
)
from skestim.objects.user_code import defaults_of, variables_of
from skestim.recipe import carried_recipe
from skestim.runtime.interrupts import interruptible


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
        return copy_module(module)
    if not callable(module):
        raise TypeError(f"module must be a torch module, its class or a factory, got {module!r}.")

    params = copy_whole(params) if holds_objects(params) else params or {}
    arguments = _arguments(module, params, sizes)
    registered: set[tuple[int, str]] = set()

    def note(layer: nn.Module, name: str, _: Any) -> None:
        registered.add((id(layer), name))

    with (
        register_module_parameter_registration_hook(note),
        register_module_buffer_registration_hook(note),
        interruptible(),  # It may be downloading weights.
    ):
        built = module(**arguments)
    if not isinstance(built, nn.Module):
        raise TypeError(f"{_name(module)} must return a torch module, got {type(built).__name__}.")
    check_not_scripted(built)
    is_new = not _borrows_layers(module, built) and _renew_weights(built, registered)
    return built if is_new else copy_module(built)


def check_not_scripted(module: Any) -> None:
    """Refuse a module that is TorchScript as a whole. Its layers may be."""
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError(
            "The module is scripted or traced, and TorchScript does not show its arguments. Pass "
            "the plain module. A scripted one can also be wrapped, as in nn.Sequential(scripted)."
        )


def _borrows_layers(factory: Any, built: nn.Module) -> bool:
    """Tell whether `built` has a layer that its factory had at hand, even one with no weights."""
    function = unwrapped(factory)
    function = function.__init__ if isinstance(function, type) else function  # type: ignore[misc]
    values = [*factory.args, *factory.keywords.values()] if isinstance(factory, partial) else []
    if type(function) is FunctionType:
        values += [*variables_of(function).values(), *defaults_of(function)]
    given = [value for value in values if isinstance(value, nn.Module)]
    return any(not set(built.modules()).isdisjoint(module.modules()) for module in given)


def _renew_weights(module: nn.Module, registered: set[tuple[int, str]]) -> bool:
    """Replace each weight by a copy, since it may be the caller's, and tell if that could be done.

    It is far quicker than copying the module. But it needs layers that have just `registered` all
    their weights, and so are new, and plain weights to which nothing else refers.
    """
    layers = list(module.modules())
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in layers):
        return False
    tables: list[tuple[nn.Module, Any]] = [
        (layer, table) for layer in layers for table in (layer._parameters, layer._buffers) if table
    ]
    slots = [(layer, t, name) for layer, t in tables for name in t if t[name] is not None]
    if not all((id(layer), n) in registered and _is_plain(t[n]) for layer, t, n in slots):
        return False
    weights = {id(table[name]): table[name] for _, table, name in slots}
    tensors = list(weights.values())
    if extras := [part for layer in layers for part in extras_of(layer)]:
        graph = References(extras, known=set(map(id, layers)))
        others = [graph.objects[key] for key in graph.of_type(torch.Tensor)]
        if graph.of_type(nn.Module) or any(tensor.requires_grad for tensor in others):
            return False
        tensors += others
    if len(set(map(memory_of, tensors))) < len(tensors):
        return False
    for key, weight in weights.items():
        values, is_buffer = weight.data.clone(), type(weight) is torch.Tensor
        weights[key] = values if is_buffer else nn.Parameter(values, weight.requires_grad)
    for _, table, name in slots:
        table[name] = weights[id(table[name])]
    return True


def _is_plain(weight: torch.Tensor) -> bool:
    if vars(weight) or gradient_hooks(weight):
        return False
    return type(weight) is nn.Parameter or (
        type(weight) is torch.Tensor and not weight.requires_grad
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


def copy_module(module: nn.Module) -> nn.Module:
    """Copy a module with its weights."""
    return copy_whole(module)  # type: ignore[no-any-return]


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
