"""Register the device with torch, and give it a module like `torch.cuda` or `torch.mps`."""

import sys
from contextlib import contextmanager
from types import FunctionType, ModuleType

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests import simulator
from tests.simulator import collectives, kernels, memory, runtime, vendor
from tests.simulator.runtime import state

_libraries = []  # Kernels last as long as their library does.


def install():
    if simulator.kind() is None or _libraries:
        return
    _setup_privateuseone_for_python_backend("sim", _module())
    library = torch.library.Library("aten", "IMPL")
    _libraries.extend([library, torch.library.Library("_", "IMPL")])
    for operator, kernel in [*kernels.dense_kernels(), *vendor.kernels()]:
        is_routed = operator is torch.ops.aten.bmm.default and simulator.kind() == "cuda"
        kernel = vendor.routed_to_triton(_native(kernel)) if is_routed else _native(kernel)
        library.impl(operator, kernel, "PrivateUse1")
    for operator, choose in vendor.choices():
        for key in ("AutogradPrivateUse1", "PrivateUse1"):
            library.impl(operator, _native(choose), key)
    _libraries[1].fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in ("linear", "matmul", "conv1d", "conv2d"):
        library.impl(name, _native(_in_16_bits(name)), "AutocastPrivateUse1")

    torch._C._accelerator_exchangeDevice = torch._C._accelerator_maybeExchangeDevice = (
        _ask_for_index
    )
    # These ask for an allocator, which Python cannot register.
    torch.UntypedStorage.clone = _clone_storage
    if simulator.kind() == "cuda":
        for operator, kernel in kernels.sparse_kernels():
            library.impl(operator, _native(kernel), "SparsePrivateUse1")
        collectives.install()
        torch._C._sim_endAllocateToPool = runtime.end_allocating_to_pool
        torch._C._sim_releasePool = lambda index, pool: None
        torch.Tensor.pin_memory = _pin_memory
        torch.Tensor.record_stream = lambda tensor, stream: None


def _native(function):
    """Hide a kernel from tracers, which do not see a real one's code either."""

    def entry(*args, **kwargs):
        tracer = sys.gettrace()
        sys.settrace(None)
        try:
            with torch._C.DisableTorchFunction():
                return function(*args, **kwargs)
        finally:
            sys.settrace(tracer)

    names = {"__name__": "torch._VF.sim", "sys": sys, "torch": torch}
    return FunctionType(entry.__code__, names, closure=entry.__closure__)


def _in_16_bits(name):
    def cast(tensor):
        is_cast = tensor.dtype == torch.float32
        return tensor.to(torch.get_autocast_dtype("sim")) if is_cast else tensor

    def kernel(*args):
        with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastPrivateUse1)):
            return getattr(torch.ops.aten, name)(*memory.mapped(cast, args))

    return kernel


def _ask_for_index(index):
    """Note the index of `torch.accelerator.device_index`. Tensors are on device 0 all the same."""
    before, torch.sim.requested_index = torch.sim.requested_index, index
    return before


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    if storage.device.type != "sim":
        return clone(storage)
    return torch.empty(0, dtype=torch.uint8, device="sim").set_(storage).clone().untyped_storage()


def _pin_memory(tensor):
    runtime.may_fail("pinning")
    # It keeps the strides, and so refuses an expanded tensor.
    pinned = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)
    pinned.is_pinned_for_sim = True
    return pinned


@contextmanager
def _stream(stream):
    before, state.stream = state.stream, stream
    try:
        yield
    finally:
        state.stream = before


def _module():
    module = ModuleType("torch.sim")
    vars(module).update(
        requested_index=0,
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        synchronize=lambda device=None: runtime.wait("synchronize"),
        get_amp_supported_dtype=_native(lambda: [torch.float16, torch.bfloat16]),
        manual_seed=state.generator.manual_seed,
        manual_seed_all=state.generator.manual_seed,
        get_rng_state=lambda device=None: state.generator.get_state(),
        set_rng_state=lambda new_state, device=None: state.generator.set_state(new_state),
        memory_allocated=lambda device=None: memory.allocated(),
    )
    if simulator.kind() == "mps":
        module.recommended_max_memory = lambda: memory.CAPACITY
        module.current_allocated_memory = memory.allocated
        return module
    vars(module).update(
        SIMGraph=runtime.Graph,
        Stream=runtime.Stream,
        stream=_stream,
        current_stream=lambda device=None: state.stream,
        graph_pool_handle=object,
        get_sync_debug_mode=lambda: 0,
        set_sync_debug_mode=runtime.set_sync_debug_mode,
        mem_get_info=lambda device=None: (memory.CAPACITY - memory.allocated(), memory.CAPACITY),
        empty_cache=runtime.empty_cache,
        memory_reserved=module.memory_allocated,
        get_device_name=lambda device=None: "a simulated GPU",
    )
    return module
