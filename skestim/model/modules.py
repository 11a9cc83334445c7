"""Build a new module from the `module` argument, and copy modules and their weights."""

import copy
import inspect
from types import CellType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from skestim.checks import listing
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

    arguments = _arguments(module, copy.deepcopy(params or {}), sizes)
    new_ids: set[int] = set()
    with register_module_parameter_registration_hook(lambda _, __, p: new_ids.add(id(p))):
        built = module(**arguments)
    if not isinstance(built, nn.Module):
        raise TypeError(f"{_name(module)} must return a torch module, got {type(built).__name__}.")
    if any(id(parameter) not in new_ids for parameter in built.parameters()):
        return copy_module(built)  # It holds a module that was there before.
    for parameter in built.parameters():
        if not nn.parameter.is_lazy(parameter):
            parameter.data = parameter.data.clone()  # It may wrap a tensor of the caller's.
    return built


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
    # `deepcopy` fails on non-leaf tensors, which a module may have kept from a forward pass.
    memo: dict[int, Any] = {
        id(value): value.detach().clone()
        for layer in module.modules()
        for value in vars(layer).values()
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    lazy = (buffer for buffer in module.buffers() if nn.parameter.is_lazy(buffer))
    memo |= {id(buffer): nn.UninitializedBuffer() for buffer in lazy}
    copied = copy.deepcopy(module, memo)
    for original, weight in zip(module.parameters(), copied.parameters(), strict=True):
        for hook in (getattr(original, "_backward_hooks", None) or {}).values():
            weight.register_hook(hook)
    for layer in copied.modules():
        for name, value in vars(layer).items():
            if isinstance(value, FunctionType) and value.__closure__:
                vars(layer)[name] = _rebound(value, memo)
    return copied if dtype is None else copied.to(dtype)


def _rebound(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    """Point a function such as ``lambda x: self.layer(x)`` at the copy, as `deepcopy` does not."""
    cells = tuple(
        CellType(copies[id(cell.cell_contents)]) if id(cell.cell_contents) in copies else cell
        for cell in function.__closure__ or ()
    )
    code, defaults = function.__code__, function.__defaults__
    result = FunctionType(code, function.__globals__, function.__name__, defaults, cells)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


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
