"""Fused attention, cuDNN's RNNs and Triton, with the habits that make CUDA's hard to use."""

from contextlib import contextmanager
from types import FunctionType

import torch
from torch._C import DispatchKey, DispatchKeySet

from tests.simulator.kernels import kernel_of
from tests.simulator.runtime import breaches, quirks, state

aten = torch.ops.aten
_MODES = {"rnn_relu": 0, "rnn_tanh": 1, "lstm": 2, "gru": 3}


@contextmanager
def _autograd():
    """Undo what torch has turned off on the way down to a kernel."""
    included = DispatchKeySet(DispatchKey.BackendSelect).add(DispatchKey.ADInplaceOrView)
    excluded = DispatchKeySet(DispatchKey.AutocastCPU)
    with torch.inference_mode(False), torch._C._ForceDispatchKeyGuard(included, excluded):
        yield


def _gradients(function, inputs, output_gradients):
    with _autograd():
        inputs = [tensor.clone().requires_grad_() for tensor in inputs]
        pairs = zip(function(*inputs), output_gradients, strict=False)
        total = sum((output * given.clone()).sum() for output, given in pairs if given is not None)
        return torch.autograd.grad(total, inputs, materialize_grads=True)


def _attend(query, key, value, bias, seed, dropout, is_causal, scale):
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    if is_causal:
        scores = scores + torch.full(scores.shape[-2:], -torch.inf).triu(1)
    weights = (scores if bias is None else scores + bias).softmax(dim=-1)
    if dropout:
        noise = torch.rand(weights.shape, generator=torch.Generator().manual_seed(int(seed)))
        weights = weights * (noise >= dropout) / (1 - dropout)
    return weights @ value


def _attention(query, key, value, bias, _, dropout=0.0, is_causal=False, *, scale=None):
    seed = torch.randint(1 << 62, ()) if dropout else torch.tensor(0)
    offset = torch.tensor(0)
    # The backward pass draws the same noise again. The seed is on the device only in a graph.
    seed.stays_on_host = offset.stays_on_host = state.graph is None
    output = _attend(query, key, value, bias, seed, dropout, is_causal, scale)
    return output, query.new_zeros(query.shape[:-1]), seed, offset


def _attention_backward(gradient, query, key, value, bias, *rest, scale=None):
    _, _, seed, _, dropout, wanted, is_causal = (*rest, False)[:7]

    def forward(query, key, value, bias=bias):
        return [_attend(query, key, value, bias, seed, dropout, is_causal, scale)]

    if bias is not None and wanted[3]:
        return _gradients(forward, (query, key, value, bias), [gradient])
    return *_gradients(forward, (query, key, value), [gradient]), None


def _choose_attention(query, key, value, mask=None, dropout=0.0, is_causal=False, **options):
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
    return aten._scaled_dot_product_efficient_attention(
        query, key, value, mask, True, dropout, is_causal, scale=options.get("scale")
    )[0]


def _recur(inputs, weights, per_layer, hidden, mode, settings):
    n_layers, batch_first, dropout, train, bidirectional, batch_sizes = settings
    function = getattr(torch, next(name for name, number in _MODES.items() if number == mode))
    hidden = hidden if mode == _MODES["lstm"] else hidden[0]
    common = (hidden, weights, per_layer > 3, n_layers, dropout, train, bidirectional)
    if batch_sizes:
        return function(inputs, torch.tensor(batch_sizes), *common)
    return function(inputs, *common, batch_first)


def _rnn(inputs, weights, per_layer, buffer, hx, cx, mode, _, __, *settings):
    reserve = torch.get_rng_state()
    with _autograd():
        output, *last = _recur(inputs, weights, per_layer, (hx, cx), mode, settings[:6])
    return output, *(*last, hx.new_empty(0))[:2], reserve, buffer


def _rnn_backward(inputs, weights, per_layer, _, hx, cx, __, *rest):
    gradients, (mode, _, _, *settings, _, reserve, _) = rest[:3], rest[3:]
    if not settings[3]:
        breaches.append("cudnn RNN backward can only be called in training mode")

    def forward(inputs, hx, cx, *weights):
        with torch.random.fork_rng([]):
            torch.set_rng_state(reserve.clone())
            return _recur(inputs, weights, per_layer, (hx, cx), mode, settings)

    found = _gradients(forward, (inputs, hx, hx if cx is None else cx, *weights), gradients)
    # The weights' gradients are views of one buffer.
    pieces = torch.cat([own.flatten() for own in found[3:]]).split([w.numel() for w in weights])
    views = [piece.view_as(weight) for piece, weight in zip(pieces, weights, strict=True)]
    return *found[:2], None if cx is None else found[2], views


def _choose_rnn(mode, is_packed):
    def choose(inputs, *rest):
        batch_sizes, rest = (rest[0].tolist(), (*rest[1:], False)) if is_packed else ([], rest)
        hidden, weights, has_biases, n_layers, dropout, train, bidirectional, batch_first = rest
        hx, cx = hidden if mode == _MODES["lstm"] else (hidden, None)
        buffer = weights[0].new_empty(0).set_(weights[0].untyped_storage())
        results = aten._cudnn_rnn(
            *(inputs, weights, 4 if has_biases else 2, buffer, hx, cx, mode, hx.shape[2], 0),
            *(n_layers, batch_first, dropout, train, bidirectional, batch_sizes, None),
        )
        return results[: 2 + (cx is not None)]

    return choose


def routed_to_triton(bmm):
    """Wrap the kernel as torch does from 2.13: in Python code, which a tracer sees."""

    def run(left, right):
        if "a C compiler" not in quirks:
            breaches.append("a bmm of inner size 1 goes to Triton, which needs a C compiler")
        left.data_ptr()  # Triton takes its arguments by their addresses.
        return bmm(left, right)

    launch = _in_module("triton.runtime.jit", run)

    def route(left, right):
        return launch(left, right) if left.shape[2] == 1 else bmm(left, right)

    return _in_module("torch._native.registry", route)


def _in_module(name, function):
    names = {**globals(), "__name__": name}
    return FunctionType(function.__code__, names, closure=function.__closure__)


def kernels():
    """Yield operators with their kernels."""
    for packet, compute in {
        aten._scaled_dot_product_efficient_attention: _attention,
        aten._scaled_dot_product_efficient_attention_backward: _attention_backward,
        aten._cudnn_rnn: _rnn,
        aten._cudnn_rnn_backward: _rnn_backward,
    }.items():
        yield packet.default, kernel_of(packet.default, compute)


def choices():
    """Yield the operators that choose those kernels, each with its function."""
    yield aten.scaled_dot_product_attention.default, _choose_attention
    for name, mode in _MODES.items():
        yield getattr(aten, name).input, _choose_rnn(mode, is_packed=False)
        yield getattr(aten, name).data, _choose_rnn(mode, is_packed=True)
