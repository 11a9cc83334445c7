"""Turn a tape into a graph, which a GPU runs from a single launch."""

import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from skestim.checks import first_line
from skestim.inputs.nested import Tree, leaves, map_leaves
from skestim.replay.known import CannotCaptureError
from skestim.replay.tape import Place, Tape, bound, layout_of
from skestim.replay.tracing import no_collecting
from skestim.runtime.accelerator import graph_class, unused_stream
from skestim.tensors import tensors_in

# By device, the streams whose graphs are gone. They are reused, since each has a cuBLAS workspace.
_FREE_STREAMS = defaultdict[torch.device, list[Any]](list)
# torch's allocator of pinned memory goes on asking a graph that it takes to be capturing.
_NEVER_ENDED: list[Any] = []


class Graph:
    """Runs the kernels of `tape` again. Each run overwrites `outputs`."""

    def __init__(self, tape: Tape) -> None:
        device = tape.device
        self._outside = tape.outside  # Keep them alive: a graph holds only their addresses.
        with torch.accelerator.device_index(device.index):
            _rerun(tape)  # cuBLAS and cuDNN set a thread up on first use, which cannot be captured.
            torch.get_device_module(device).empty_cache()  # Only this frees graphs that are gone.
            self._graph, self.outputs = _capture_or_recover(device, partial(_rerun, tape))

    def __call__(self) -> None:
        try:
            self._graph.replay()
        except RuntimeError as error:  # A graph is launched whole or not at all.
            raise CannotCaptureError(f"launching its graph failed ({first_line(error)})") from error


@torch.no_grad()
def _rerun(tape: Tape) -> Tree:
    """Call the tape's kernels as autograd and the module did, each allocating its own results."""
    outputs = map_leaves(lambda tensor: [tape.place(tensor)], tape.outputs)
    output_blocks = {place.block for (place,) in leaves(outputs)}
    storages = dict(tape.outside)

    def tensor_at(place: Place) -> Tensor:
        # The device can differ from the tape's: attention's seed is on the CPU, except in a graph.
        return place.within(storages[place.block])

    for kernel, ended in zip(tape.kernels, tape.last_uses(), strict=True):
        args, kwargs = bound(kernel.args, tensor_at), bound(kernel.kwargs, tensor_at)
        results = tensors_in(kernel.operator(*args, **kwargs))
        for place, result in zip(filter(None, kernel.results), results, strict=True):
            if layout_of(result) != place[1:]:
                raise CannotCaptureError(f"{kernel.operator} lays its result out in different ways")
            storages.setdefault(place.block, result.untyped_storage())
        for block in ended - output_blocks:
            del storages[block]
    return map_leaves(lambda places: tensor_at(places[0]), outputs)


def _capture_or_recover(device: torch.device, call: Callable[[], Tree]) -> tuple[Any, Tree]:
    try:
        return _capture(device, call)
    except Exception:
        # After a failed capture, CUDA's generator cannot draw until another capture has succeeded.
        with suppress(Exception):
            _capture(device, partial(torch.zeros, 1, device=device))
        raise


def _capture(device: torch.device, call: Callable[[], Tree]) -> tuple[Any, Tree]:
    backend, graph = torch.get_device_module(device), graph_class(device)()
    options = {"pool": backend.graph_pool_handle()}
    if "capture_error_mode" in inspect.signature(graph.capture_begin).parameters:
        # By default, CUDA would forbid other threads to allocate meanwhile.
        options["capture_error_mode"] = "thread_local"
    # The collector might destroy an old graph, which would spoil this one.
    with backend.stream(_stream_for(graph, device)), no_collecting():
        graph.capture_begin(**options)
        try:
            outputs = call()
        except BaseException:
            _abandon(graph, device, options["pool"])
            raise
        graph.capture_end()
    return graph, outputs


def _stream_for(graph: Any, device: torch.device) -> Any:
    """Return a stream that is this graph's alone for as long as it lives.

    From torch 2.12, destroying a graph frees the cuBLAS workspace of its stream, and any other
    graph of that stream would go on writing to it.
    """
    free = _FREE_STREAMS[device]
    stream = free.pop() if free else unused_stream(device)
    if stream is None:
        raise CannotCaptureError("other graphs have taken all of the device's streams")
    weakref.finalize(graph, free.append, stream)
    return stream


def _abandon(graph: Any, device: torch.device, pool: Any) -> None:
    """End a capture that has failed."""
    with suppress(RuntimeError):  # It would only say that there was an earlier error.
        graph.capture_end()
        return
    # Up to torch 2.12, the allocator is then left capturing, and frees no memory. Only private
    # functions end that. In later versions the first of them raises.
    with suppress(AttributeError, RuntimeError):
        getattr(torch._C, f"_{device.type}_endAllocateToPool")(device.index, pool)
        _NEVER_ENDED.append(graph)
        getattr(torch._C, f"_{device.type}_releasePool")(device.index, pool)
