"""Give large matrix products to numpy's OpenBLAS, on the processors where torch's MKL is slow.

MKL leaves AVX-512 unused on AMD's processors, and so has half of OpenBLAS's speed there. The
choice goes by the processor, the threads and the shapes, and never by a timing, so a seed still
repeats a fit.

torch has no public way to swap a kernel in one thread, in the backward pass too. So this uses a
dispatch mode, which calls an operator of its own. A tape records that like any other kernel.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from threadpoolctl import LibController, ThreadpoolController
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from skestim.tensors import is_plain

_AVX512_KERNELS = {"SkylakeX", "Cooperlake", "SapphireRapids"}
# In multiplications: the least product that gains, and the least work that pays for the mode's
# cost in the ten or so kernels that go with a weight.
_MIN_PRODUCT, _MIN_WORK = 500_000, 1_500_000


@cache
def _faster_libraries() -> list[LibController]:
    """Return the BLAS libraries that are loaded, if they all multiply faster than torch does."""
    is_amd = torch.cpu.get_capabilities().get("sse4a")  # No processor of Intel's has it.
    if not (is_amd and torch.backends.mkl.is_available()):
        return []
    libraries: list[LibController] = ThreadpoolController().select(user_api="blas").lib_controllers
    kernels = {library.info().get("architecture") for library in libraries}
    return libraries if kernels <= _AVX512_KERNELS else []


def is_numpy_faster() -> bool:
    """Tell whether products go to numpy. With more threads, its own would fight with torch's."""
    libraries = _faster_libraries()
    n_threads = {torch.get_num_threads(), *(library.num_threads for library in libraries)}
    return bool(libraries) and n_threads == {1}


def work_per_row(module: nn.Module) -> float:
    """Estimate a row's multiplications in float32 on the CPU, as a mean over the weights."""
    sizes = []
    for layer in module.modules():
        # These mark the layers that look rows up, as embeddings do, and convolutions.
        multiplies = not (hasattr(layer, "sparse") or hasattr(layer, "kernel_size"))
        for weight in layer.parameters(recurse=False):
            counts = multiplies and _suits_numpy(weight) and weight.ndim > 1
            sizes.append(weight.numel() if counts else 0)
    return sum(sizes) / max(len(sizes), 1)


def fast_products(work: float) -> AbstractContextManager[Any]:
    """Return the context for code that makes about `work` multiplications with each weight."""
    if work >= _MIN_WORK and is_numpy_faster():
        return _NumpyProducts()  # type: ignore[no-untyped-call]
    return nullcontext()


def bound_product(
    out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None, beta: float, alpha: float
) -> Callable[[], None]:
    """Return a call that writes ``beta * bias + alpha * left @ right`` to `out`."""
    arrays = [tensor.numpy(force=True) for tensor in (left, right, out)]

    def multiply() -> None:
        with np.errstate(all="ignore"):  # As in torch, an overflow shows only in the result.
            np.matmul(*arrays)
        if alpha != 1:
            out.mul_(alpha)
        if bias is not None:
            out.add_(bias, alpha=beta)

    return multiply


_LIBRARY = torch.library.Library("skestim", "FRAGMENT")
_LIBRARY.define(
    "product_(Tensor(a!) out, Tensor left, Tensor right, Tensor? bias, float beta, float alpha)"
    " -> ()"
)
_LIBRARY.impl("product_", lambda *arguments: bound_product(*arguments)(), "CPU")
PRODUCT = torch.ops.skestim.product_.default

aten = torch.ops.aten
_AXES = {aten.mm.default: 2, aten.addmm.default: 2, aten.bmm.default: 3, aten.baddbmm.default: 3}


class _NumpyProducts(TorchDispatchMode):
    """Calls `PRODUCT` in place of torch's products, where that is faster."""

    supports_higher_order_operators = True

    # The inherited methods also set flags of the whole process, which threads would mix up.
    def __enter__(self) -> None:
        torch._C._push_on_torch_dispatch_stack(self)

    def __exit__(self, *_: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or else the first call imports the compiler, which takes seconds.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Or else compiled parts of a module would run eagerly.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _AXES and kwargs.get("beta") != 0 and (shape := _shape(_AXES[func], *args)):
            *biases, left, right = args
            out, factors = left.new_empty(shape), (kwargs.get("beta", 1), kwargs.get("alpha", 1))
            PRODUCT(out, left, right, biases[0] if biases else None, *factors)
            return out
        return func(*args, **kwargs)


def _shape(n_axes: int, *tensors: Tensor) -> tuple[int, ...] | None:
    """Return the shape of a product that is for numpy. A wrong one is left to torch's errors."""
    left, right = tensors[-2:]
    if not (all(map(_suits_numpy, tensors)) and left.ndim == right.ndim == n_axes):
        return None
    *stack, n_rows, inner = left.shape
    n_columns = right.shape[-1]
    if right.shape != (*stack, inner, n_columns) or left.numel() * n_columns < _MIN_PRODUCT:
        return None
    return (*stack, n_rows, n_columns) if _suits_blas(left) and _suits_blas(right) else None


def _suits_numpy(tensor: Tensor) -> bool:
    return is_plain(tensor) and tensor.is_cpu and tensor.dtype == torch.float32


def _suits_blas(matrices: Tensor) -> bool:
    """Tell whether matrices lie by rows or by columns, and are not vectors. Else numpy is slow."""
    (n_rows, n_columns), (down, across) = matrices.shape[-2:], matrices.stride()[-2:]
    is_in_order = (across == 1 and down >= n_columns) or (down == 1 and across >= n_rows)
    return is_in_order and min(n_rows, n_columns) > 1 and not matrices.is_neg()
