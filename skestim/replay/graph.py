"""Turn a tape into a graph, which a GPU runs from a single launch."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from skestim.checks import first_line
from skestim.inputs.nested import Tree, leaves, map_leaves
from skestim.replay.kernels import Place, bound, layout_of
from skestim.replay.rules import CannotCaptureError
from skestim.replay.tape import Tape
from skestim.replay.tracing import no_collecting
from skestim.runtime.accelerator import graph_class, side_stream
from skestim.tensors import tensors_in


class Graph:
    """Runs the kernels of `tape` again. Each run overwrites `outputs`."""

    def __init__(self, tape: Tape) -> None:
        device = tape.device
        backend, stream = torch.get_device_module(device), side_stream(device, "capture")
        self._outside = tape.outside  # Keep them alive: a graph holds only their addresses.
        stream.wait_stream(backend.current_stream(device))
        try:
            with torch.accelerator.device_index(device.index), backend.stream(stream):
                # cuBLAS and cuDNN set a stream up on its first use, which cannot be captured. And
                # a kernel that makes the host wait is better found now than within a capture.
                with _no_waiting(backend):
                    _rerun(tape)
                backend.empty_cache()  # Only this frees the memory of graphs that are gone.
                self._graph, self.outputs = _capture_or_recover(device, partial(_rerun, tape))
        finally:
            backend.current_stream(device).wait_stream(stream)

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
    graph = graph_class(device)()
    # By default, CUDA would forbid other threads to allocate meanwhile.
    has_modes = "capture_error_mode" in inspect.signature(graph.capture_begin).parameters
    with no_collecting():  # Destroying an old graph would spoil this one.
        graph.capture_begin(**{"capture_error_mode": "thread_local"} if has_modes else {})
        try:
            outputs = call()
        except BaseException:
            with suppress(Exception):  # It would only say that there was an earlier error.
                graph.capture_end()
            raise
        graph.capture_end()
    return graph, outputs


@contextmanager
def _no_waiting(backend: Any) -> Iterator[None]:
    if not hasattr(backend, "set_sync_debug_mode"):
        yield
        return
    mode = backend.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # A prototype warning.
        backend.set_sync_debug_mode("error")
    try:
        yield
    finally:
        backend.set_sync_debug_mode(mode)
