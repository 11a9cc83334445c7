"""Tensors on the device and on the host that are the same memory."""

import weakref

import torch
from torch import Tensor

CAPACITY = 4 << 30
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_set = torch.ops.aten.set_.source_Storage_storage_offset
_at_address = torch._C._construct_storage_from_data_pointer
_sizes = weakref.WeakKeyDictionary()


def allocated():
    return sum(_sizes.values())


def on_host(tensor):
    """Return a CPU tensor of a device tensor's memory."""
    storage = tensor.untyped_storage()
    host = getattr(storage, "host", None)
    if host is None:  # torch has wrapped an address, as it does to write a file.
        host = _at_address(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    result = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return result.set_(host, tensor.storage_offset(), tensor.shape, tensor.stride())


def device_storage(host):
    """Hand a CPU storage over to the device."""
    storage = _at_address(host.data_ptr(), torch.device("sim", 0), host.nbytes())
    storage.host = host
    _sizes[storage] = host.nbytes()
    return storage


def laid_out(storage, like, tensor=None):
    """Lay a device tensor over `storage` as the CPU tensor `like` lies in its own."""
    if tensor is None:
        tensor = torch._C._acc.create_empty_tensor((0,), like.dtype)
    # The CPU's kernel only sets sizes and strides, whatever the device.
    _set.redispatch(CPU_KEYS, tensor, storage, like.storage_offset(), like.shape, like.stride())
    return tensor


def tensors_in(value):
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def mapped(function, value):
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {name: mapped(function, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(mapped(function, x) for x in value)
    return value
