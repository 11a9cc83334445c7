"""What a vendor's driver keeps: counts, the generator, streams and graphs, with CUDA's rules."""

import itertools
import weakref
from collections import Counter
from contextlib import contextmanager

import torch

from tests.simulator.memory import mapped, on_host, tensors_in

counts = Counter()
"""Of "launches" outside graphs, "replays" of graphs, "transfers" to the device, "reads" from it,
and of the "graphs" and "streams" that were made."""

faults = {}
"""By the name of a kernel, or "capture", "replay" or "pinning": how many more times it works."""

breaches = []
"""The rules that were broken, where a real device would crash. Each fails its test. They are not
raised, since a fallback might hide the error, and one in a backward pass here aborts Python."""

quirks = set()
"""With "frozen noise", a graph draws the same each time. With "spent noise", it draws the right
numbers and does not move the generator on. With "atomics", sums vary in their last bit. With
"skewed graphs", a graph's sums are off by one part in ten thousand. With "a C compiler", Triton
works. With "an old card", torch has no kernels for the device."""


def may_fail(name):
    if "an old card" in quirks:
        raise RuntimeError("sim error: no kernel image is available for execution on the device")
    if name in faults:
        faults[name] -= 1
        if faults[name] < 0:
            raise RuntimeError(f"sim error: {name} is out of order")


class Stream:
    """One of a pool of 32, which are handed out in turn."""

    _numbers = itertools.cycle(range(32))

    def __init__(self, device=None, number=None):
        counts["streams"] += 1
        self.number = next(self._numbers) if number is None else number

    def __eq__(self, other):
        return self.number == other.number

    def __hash__(self):
        return self.number

    def wait_stream(self, other):
        """Kernels run as they are launched, so there is nothing to wait for."""


class State:
    def __init__(self):
        self.default_stream = self.stream = Stream(number=-1)
        self.generator = torch.Generator()
        self.graph = None  # The one that is being captured.
        # As in torch 2.11, a capture that fails leaves this set until another has succeeded.
        self.generator_is_capturing = False
        # It also leaves the allocator capturing into its pool.
        self.open_pools = set()
        self.workspaces = {}  # cuBLAS has one for each stream.


state = State()


def wait(name):
    """Make the host wait for the device."""
    if state.graph is not None:
        state.graph.is_invalid = True
        raise RuntimeError(f"sim error: {name} is not permitted when stream is capturing")


def set_sync_debug_mode(mode):
    breaches.append("the sync debug mode holds for the whole process, and so for other threads")


def empty_cache():
    if state.open_pools:
        breaches.append("the allocator cannot free memory while it takes a capture to be going on")


def end_allocating_to_pool(index, pool):
    if pool not in state.open_pools:
        raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
    state.open_pools.remove(pool)


@contextmanager
def device_generator():
    """Let the CPU's kernels draw from the device's generator."""
    if state.generator_is_capturing and state.graph is None:
        raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
    host = torch.get_rng_state()
    torch.set_rng_state(state.generator.get_state())
    try:
        yield
    finally:
        state.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host)


class Graph:
    """Replays kernels on the addresses that they had, and with the host's values as they were."""

    def __init__(self):
        self._kernels, self._before = [], {}
        self._foreign = []  # Memory from outside, which a graph does not keep alive.
        self.is_invalid = self._is_ready = False

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if state.stream is state.default_stream or state.graph is not None:
            raise RuntimeError("sim graphs must be captured on a stream of their own.")
        counts["graphs"] += 1
        state.graph, state.generator_is_capturing = self, True
        self._stream, self._generator = state.stream, state.generator.get_state()
        self._pool = pool or object()
        state.open_pools.add(self._pool)
        # As from torch 2.12, a graph's destructor frees the workspace of its stream.
        self._workspace = state.workspaces.setdefault(self._stream, object())
        weakref.finalize(self, state.workspaces.pop, self._stream, None)

    def before_launch(self, arguments):
        if self.is_invalid or state.stream is not self._stream:
            self.is_invalid = True
            raise RuntimeError("sim error: operation failed due to a previous error during capture")
        try:
            may_fail("capture")
        except RuntimeError:
            self.is_invalid = True
            del faults["capture"]
            raise
        for tensor in tensors_in(arguments):
            storage = tensor.untyped_storage()
            if not tensor.is_cpu and storage.host not in self._before:
                self._before[storage.host] = storage.host.clone()
                self._foreign.append(weakref.ref(storage))

    def allocate(self, storage):
        """Take note of memory from the graph's pool, which holds garbage until a replay."""
        self._before[storage.host] = storage.host.clone().fill_(255)

    def add(self, name, kernel, arguments, results):
        def frozen(tensor):
            return tensor.clone() if tensor.is_cpu else on_host(tensor)

        self._kernels.append((name, kernel, mapped(frozen, arguments), mapped(frozen, results)))

    def capture_end(self):
        state.graph = None
        # The kernels ran only to show their shapes. A capture changes nothing.
        for host, before in self._before.items():
            host.copy_(before)
        self._before.clear()
        state.generator.set_state(self._generator)
        if self.is_invalid:
            raise RuntimeError("sim error: operation failed due to a previous error during capture")
        state.open_pools.remove(self._pool)
        state.generator_is_capturing, self._is_ready = False, True

    @torch.inference_mode()
    def replay(self):
        assert self._is_ready
        assert all(storage() is not None for storage in self._foreign), "memory has been freed"
        if state.workspaces.get(self._stream) is not self._workspace:
            breaches.append("a graph has written to a cuBLAS workspace that another one has freed")
        may_fail("replay")
        counts["replays"] += 1
        before = state.generator.get_state()
        if "frozen noise" in quirks:
            state.generator.set_state(self._generator)
        for name, kernel, (args, kwargs), results in self._kernels:
            new = tensors_in(kernel(*args, **kwargs))
            for target, result in zip(tensors_in(results), new, strict=True):
                if target.data_ptr() != result.data_ptr():
                    is_skewed = "skewed graphs" in quirks and name == "sum"
                    target.copy_(result * 1.0001 if is_skewed else result)
        if "spent noise" in quirks:
            state.generator.set_state(before)
