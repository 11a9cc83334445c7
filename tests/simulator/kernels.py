"""Run an operator on the device: check its tensors, count it, and call the CPU's kernel."""

from functools import partial

import torch
from torch import Tag

from tests import simulator
from tests.simulator import memory
from tests.simulator.memory import laid_out, mapped, on_host, tensors_in
from tests.simulator.runtime import (
    breaches,
    counts,
    device_generator,
    may_fail,
    quirks,
    state,
    wait,
)

_ALLOCATIONS = {"empty", "empty_strided", "resize_"}
_SINGLE_LAUNCHES = {"convolution", "convolution_backward", "copy_"}
_INDEXING = {"index", "_index_put_impl_"}
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}
_NO_SCALARS = {"cat", "index_select", *_PRODUCTS}
_timing = torch.Generator().manual_seed(0)


def _operators():
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = full_name.partition("::")
        packet, _, overload = name.partition(".")
        if namespace == "aten":
            yield getattr(getattr(torch.ops.aten, packet), overload or "default")


def _has_kernel(operator, key):
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)


def dense_kernels():
    """Yield what the CPU has a kernel for, and what a GPU does in one launch besides."""
    for operator in _operators():
        name = operator.overloadpacket.__name__
        is_one_launch = name.startswith("_foreach_") or name in _SINGLE_LAUNCHES
        is_native = is_one_launch or _has_kernel(operator, "CPU")
        if is_native and not _has_kernel(operator, "CompositeImplicitAutograd"):
            yield operator, kernel_of(operator)


def sparse_kernels():
    """Yield the CPU's own. They are made of dense operators, or work on bare addresses."""
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.SparseCPU)
    aten = torch.ops.aten
    # The CPU's forms of these look up a helper by the type of device.
    own = {aten.sparse_mask.default: _sparse_mask, aten._coalesce.default: _coalesce}
    for operator in _operators():
        if _has_kernel(operator, "SparseCPU"):
            yield operator, own.get(operator) or partial(operator.redispatch, keys)


def _coalesce(tensor):
    indices, places = tensor._indices().unique(dim=1, return_inverse=True)
    values = tensor._values()
    sums = values.new_zeros(indices.shape[1], *values.shape[1:]).index_add_(0, places, values)
    options = {"is_coalesced": True, "check_invariants": False}
    return torch.sparse_coo_tensor(indices, sums, tensor.shape, **options)


def _sparse_mask(dense, mask):
    values = dense[tuple(mask._indices())]
    return torch.sparse_coo_tensor(mask._indices(), values, mask.shape, check_invariants=False)


def kernel_of(operator, compute=None):
    """Return the device's kernel of an operator. `compute` stands in for the CPU's."""
    name, compute = operator.overloadpacket.__name__, compute or operator
    if operator.is_view or name == "set_":
        return lambda *args, **kwargs: operator.redispatch(memory.CPU_KEYS, *args, **kwargs)

    def drawing(*args, **kwargs):
        with device_generator():
            return compute(*args, **kwargs)

    def rounding(*args, **kwargs):
        is_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        result = compute(*mapped(_in_tf32, args) if is_tf32 else args, **kwargs)
        if "atomics" in quirks:
            is_off = torch.rand(result.shape, generator=_timing) < 0.3
            result.copy_(torch.where(is_off, result.nextafter(2 * result), result))
        return result

    run = drawing if Tag.nondeterministic_seeded in operator.tags else compute
    run = rounding if name in _PRODUCTS else run

    def kernel(*args, **kwargs):
        if name == "copy_" and any(tensor.is_cpu for tensor in tensors_in(args[:2])):
            return _transfer(*args, **kwargs)
        may_fail(name)
        _check_devices(operator, name, args, kwargs)
        if simulator.kind() == "mps":
            kwargs.pop("found_inf", None)  # Its fused optimizers have ignored this.
        if "device" in kwargs:
            kwargs["device"] = "cpu"
        if name in _ALLOCATIONS:
            return _allocate(name, run, args, kwargs)
        if _reads(operator, name, args):
            wait(name)
            counts["reads"] += 1
        if state.graph is not None:
            state.graph.before_launch((args, kwargs))
        try:
            result = _call(run, args, kwargs)
        except IndexError as error:
            breaches.append(f"a device-side assertion has ended the use of the device: {error}")
            raise
        if state.graph is not None:
            state.graph.add(name, run, (args, kwargs), result)
        elif name != "_local_scalar_dense":
            counts["launches"] += 1
        return result

    return kernel


def _in_tf32(tensor):
    if tensor.dtype != torch.float32:
        return tensor
    return (tensor.view(torch.int32) & -(1 << 13)).view(torch.float32)


def _transfer(target, source, non_blocking=False):
    if not (non_blocking and getattr(source, "is_pinned_for_sim", False)):
        wait("a copy")
    counts["reads" if target.is_cpu else "transfers"] += 1
    own, given = (x if x.is_cpu else on_host(x) for x in (target, source))
    own.copy_(given.detach())
    return target


def _check_devices(operator, name, args, kwargs):
    """Like CUDA, take the CPU's tensors as indices and as scalars that are only read."""
    for position, value in enumerate([*args, *kwargs.values()]):
        for tensor in tensors_in(value):
            if not tensor.is_cpu:
                continue
            is_written = position == 0 and operator._schema.arguments[0].is_write
            if name in _INDEXING and position == 1:
                wait("a copy")
                counts["transfers"] += 1
            elif tensor.ndim or is_written or name in _NO_SCALARS:
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two "
                    f"devices, sim:0 and cpu! (when checking arguments of {name})"
                )


def _reads(operator, name, args):
    if name in _INDEXING:
        has_mask = any(index.dtype == torch.bool for index in tensors_in(args[1]))
        return has_mask and (name == "index" or args[2].numel() > 1)
    return Tag.data_dependent_output in operator.tags or Tag.dynamic_output_shape in operator.tags


def _allocate(name, run, args, kwargs):
    if name != "resize_":
        itemsize = (kwargs.get("dtype") or torch.get_default_dtype()).itemsize
        if torch.Size(args[0]).numel() * itemsize > memory.CAPACITY:
            raise torch.OutOfMemoryError("sim is out of memory.")
    return _call(run, args, kwargs)


def _call(run, args, kwargs):
    """Call a CPU kernel on the device's memory, and return its results as the device's."""
    given, storages = {}, {}

    def lent(tensor):
        if tensor.is_cpu:
            return tensor
        host = on_host(tensor)
        given[id(host)] = (tensor, host)
        if (storage := tensor.untyped_storage()).nbytes():
            storages[storage.data_ptr()] = storage
        return host

    def returned(host):
        if getattr(host, "stays_on_host", False):
            return host
        if host.is_sparse:
            return host.to("sim")
        if host.dtype == torch.float64 and simulator.kind() == "mps":
            raise TypeError("Cannot convert a sim Tensor to float64: it doesn't support float64.")
        own, address = host.untyped_storage(), host.untyped_storage().data_ptr()
        if address not in storages or not address:
            storages[address] = memory.device_storage(own)
            if state.graph is not None:
                state.graph.allocate(storages[address])
        # An argument may have been resized.
        return laid_out(storages[address], host, given.get(id(host), [None])[0])

    return mapped(returned, run(*mapped(lent, args), **mapped(lent, kwargs)))
