"""The limit of a step: its float32 matrix products alone, each by the library that is fastest."""

import common  # isort: skip

from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch.nn import functional as F


def candidates(left, right):
    """Return calls that work out ``left @ right``, by library."""
    out = left @ right
    calls = {"torch": partial(torch.mm, left, right, out=out)}
    if left.is_cpu and torch.get_num_threads() == 1:  # Its threads would fight with torch's.
        calls["numpy"] = partial(np.matmul, left.numpy(), right.numpy(), out.numpy())
    if left.is_cpu and torch.backends.mkldnn.is_available():
        calls["oneDNN"] = partial(F.linear, left.to_mkldnn(), right.T.to_mkldnn())
    return calls


def repeat(call, n_calls):
    for _ in range(n_calls):
        call()


def speeds(left, right):
    """Return each library's GFLOP/s."""
    flops = 2 * left.numel() * right.shape[1]
    n_calls = min(max(10**8 // flops, 1), 200)
    runs = {name: partial(repeat, call, n_calls) for name, call in candidates(left, right).items()}
    return {name: flops * n_calls / x / 1e9 for name, x in common.times(runs, 7).items()}


def fastest_products(widths, n_rows, device):
    """Return a call for each product of a forward and a backward pass."""
    calls = []
    for depth, (m, n) in enumerate(pairwise(widths)):
        shapes = [(n_rows, m), (n, m), (n_rows, n)]
        inputs, weight, gradient = (torch.randn(shape, device=device) for shape in shapes)
        pairs = [(inputs, weight.T), (gradient.T, inputs), (gradient, weight)]
        for pair in pairs if depth else pairs[:2]:
            medians = {name: np.median(x) for name, x in speeds(*pair).items()}
            calls.append(candidates(*pair)[max(medians, key=medians.get)])
    return calls


def main():
    common.print_machine()
    columns = {}
    for m, k, n in [(32, 64, 64), (256, 256, 256), (1024, 1024, 1024)]:
        found = speeds(torch.randn(m, k), torch.randn(k, n))
        columns[f"{m} x {k} x {n}"] = {name: common.cell(x) for name, x in found.items()}
    print("GFLOP/s:\n")
    common.print_columns(columns)


if __name__ == "__main__":
    main()
