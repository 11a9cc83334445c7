"""Write small random modules, losses, optimizers and hooks, as a stranger might.

A fragment is the lines for ``__init__`` and those for ``forward``, in which ``h`` has six columns.
``@`` makes a name unique, ``LATE`` is a number of calls, and ``RARE`` a value that ``h`` seldom has.
"""

# ruff: noqa: E501

import random
import textwrap
from typing import Any, NamedTuple

import torch

PRELUDE = """
import collections, contextlib, dataclasses, functools, itertools, math, random, types
import numpy as np, torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from skestim.hooks import Hook
COUNT, LOG, SETTINGS = 0, [], {"gain": 1.0}
@dataclasses.dataclass
class Pair:
    first: object
    second: object
class Slotted:
    __slots__ = ("n",)
class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()
    @staticmethod
    def backward(ctx, gradient):
        return -0.5 * gradient
class Peek(Reverse):
    @staticmethod
    def backward(ctx, gradient):
        return gradient * (3 if gradient.abs().max().tolist() > 0.02 else 1)
def count(memory=[]):
    memory.append(0)
    return len(memory)
def counter():
    n = 0
    def tick():
        nonlocal n
        n += 1
        return n
    return tick
def bump():
    global COUNT
    COUNT += 1
    return COUNT
"""
WEIGHT = "nn.Parameter(torch.randn(6, 6) / 4)"

PURE = [
    ("self.a@ = nn.Linear(6, 6)", "h = self.a@(h).tanh()"),
    ("self.a@ = nn.BatchNorm1d(6)", "h = self.a@(h)"),
    ("self.a@ = nn.LayerNorm(6)", "h = h + self.a@(h)"),
    ("self.a@ = nn.PReLU()", "h = self.a@(h)"),
    ("self.a@ = nn.GRUCell(6, 6)", "h = self.a@(h)"),
    ("self.a@ = nn.Conv1d(1, 1, 3, padding=1)", "h = self.a@(h[:, None])[:, 0]"),
    (
        "self.a@ = nn.MultiheadAttention(2, 1, batch_first=True)",
        "t = h.reshape(-1, 3, 2)\nh = h + self.a@(t, t, t)[0].flatten(1)",
    ),
    ("self.a@ = parametrizations.weight_norm(nn.Linear(6, 6))", "h = self.a@(h)"),
    ("self.a@ = parametrizations.spectral_norm(nn.Linear(6, 6))", "h = self.a@(h)"),
    ("self.a@ = prune.l1_unstructured(nn.Linear(6, 6), 'weight', 0.3)", "h = self.a@(h)"),
    (
        "self.a@ = nn.ModuleList([nn.Linear(6, 6), nn.SiLU()])",
        "for i, layer in enumerate(self.a@):\n    h = layer(h) / (i + 1)",
    ),
    ("self.a@ = nn.Linear(6, 6)", "h = getattr(self, 'a' + '@')(h)"),
    ("self.a@ = nn.Linear(6, 6)", "h = h + 0 * len(self.a@.weight)"),
    ("self.k@ = 6", "h = h / np.sqrt(self.k@) * math.pi"),
    ("self.k@ = types.SimpleNamespace(gain=0.8)", "h = h * self.k@.gain"),
    ("self.k@ = np.linspace(1, 2, 6)", "h = h * torch.from_numpy(self.k@)"),
    (
        "self.k@ = None",
        "if self.k@ is None:\n    self.k@ = torch.linspace(1, 2, 6).double()\nh = h * self.k@",
    ),
    ("", "h = h[:, [1, 0, 2, 3, 5, 4]] * torch.tensor(0.9)"),
    ("", "pair = Pair(*h.chunk(2, dim=1))\nh = torch.cat([pair.second, pair.first], dim=1)"),
    ("", "h = sum(h.roll(i, 1) for i in range(3)) / 2"),
    ("", "h = h * SETTINGS['gain']"),
    ("", "h = Reverse.apply(h)"),
    ("", "h = torch.where(h > RARE, h / 2, h)"),
    ("", "if len(h) < 8:\n    h = h * 2"),
]
ALIASING = [
    (f"self.p@, self.q@ = {WEIGHT}, {WEIGHT}", "h = h.matmul(self.p@ + self.q@)"),
    (f"self.p@ = {WEIGHT}", "h = h + self.p@.sum() / 9"),
    (
        "self.a@, self.b@ = nn.Linear(6, 6), nn.Linear(6, 6)\nself.b@.weight = self.a@.weight",
        "h = self.b@(self.a@(h).tanh())",
    ),
    (
        f"self.p@ = {WEIGHT}\nself.q@ = nn.Parameter(self.p@.data.T)",
        "h = h.matmul(self.p@).matmul(self.q@)",
    ),
    (
        "self.a@ = nn.Linear(6, 6)\nself.k@ = [self.a@.bias]",
        "h = self.a@(h) + self.k@[0] * (h > RARE)",
    ),
    ("self.a@ = nn.Linear(6, 6)\nself.f@ = [lambda x: self.a@(x)]", "h = self.f@[0](h)"),
    ("self.a@ = nn.Linear(6, 6)", "h = self.a@(self.a@(h).tanh())"),
]
IN_PLACE = [
    ("", "h = h.clone()\nh[:, 0] = 0\nh += 1"),
    ("", "h = h + x.mul_(0.5)[:, :1]"),
    ("", "h = h.clone()\nh.data = h.data.round(decimals=1)"),
    (
        "self.a@ = nn.Linear(6, 6)",
        "with torch.no_grad():\n    self.a@.weight.clamp_(-0.45, 0.45)\nh = self.a@(h)",
    ),
    (
        "self.a@ = nn.Linear(6, 6)",
        "self.a@.weight.data = self.a@.weight.data.clamp(-0.45, 0.45)\nh = self.a@(h)",
    ),
    (
        "self.register_buffer('m@', torch.zeros(6))",
        "self.m@.lerp_(h.detach().mean(0), 0.1)\nh = h - self.m@",
    ),
    (
        "self.register_buffer('m@', torch.zeros(6))",
        "self.m@ = 0.9 * self.m@ + 0.1 * h.detach().mean(0)\nh = h - self.m@",
    ),
    ("self.m@ = torch.zeros(())", "h = h * (self.m@.add_(1) / LATE).clamp(max=1)"),
    (
        "self.m@ = torch.zeros(1)\nself.k@ = self.m@.numpy()",
        "self.m@.add_(1)\nh = h * (2 if self.k@[0] > LATE else 1)",
    ),
]
STATE = [
    (setup, f"{tick}\nh = h * (2 if {value} > LATE else 1)")
    for setup, tick, value in [
        ("self.n@ = 0", "self.n@ += 1", "self.n@"),
        ("self.n@ = 0", "setattr(self, 'n' + '@', self.n@ + 1)", "self.n@"),
        ("self.n@ = 0", "vars(self)['n@'] += 1", "self.n@"),
        ("self.n@ = 0", "self.n@ += len(h) < 8", "self.n@ * 9"),
        ("self.n@ = 0", "if len(h) < 8:\n    self.n@ += 9", "self.n@"),
        ("type(self).n@ = 0", "type(self).n@ += 1", "self.n@"),
        ("self.n@ = collections.Counter()", "self.n@.update(['step'])", "self.n@['step']"),
        ("self.n@ = collections.deque(maxlen=99)", "self.n@.append(0)", "len(self.n@)"),
        ("self.n@ = collections.defaultdict(int)", "self.n@[len(self.n@)]", "len(self.n@)"),
        ("self.n@ = Slotted()\nself.n@.n = 0", "self.n@.n += 1", "self.n@.n"),
        ("self.n@ = np.zeros(1)", "np.add(self.n@, 1, out=self.n@)", "self.n@[0]"),
        ("self.n@ = bytearray()", "self.n@ += b'.'", "len(self.n@)"),
        ("self.n@ = itertools.count()", "", "next(self.n@)"),
        ("self.n@ = iter(range(9999))", "for n in self.n@:\n    break", "n"),
        ("self.n@ = counter()", "", "self.n@()"),
        (
            "self.n@ = []\nself.f@ = functools.partial(self.n@.append, 0)",
            "self.f@()",
            "len(self.n@)",
        ),
        ("", "LOG.append(0)", "len(LOG)"),
        ("", "", "count()"),
        ("", "", "bump()"),
    ]
] + [
    ("", "self.kept@ = h\nh = h + self.kept@.sin()"),
    ("self.kept@ = torch.zeros(6)", "h, self.kept@ = h + self.kept@, h.detach().mean(0)"),
    ("self.kept@ = torch.zeros(8)", "h, self.kept@ = h * len(self.kept@) / 8, h.detach()"),
]
CONTROL_FLOW = [
    ("", f"h = h * (2 if {test} else 1)")
    for test in [
        "h.max() > RARE",
        "h.max().item() > RARE",
        "h.max().tolist() > RARE",
        "float(h.detach().max()) > RARE",
        "h.detach().numpy().max() > RARE",
        "np.asarray(h.detach()).max() > RARE",
        "str((h > RARE).any()) == 'tensor(True)'",
        "len(h[h > RARE])",
        "torch.equal(h, h.clamp(max=RARE))",
        "not h.requires_grad",
    ]
] + [
    ("", "h = h * torch.tensor([1 + (h.max() > RARE)])"),
    ("", "h = h * torch.Tensor([1 + (h.max() > RARE)])"),
    ("", "h = h + h[:, [(h.max() > RARE).long()] * 6 + []][:, :1]"),
    ("", "h = h + h.tensor_split((h.max() > RARE).long()[None] + 1, dim=1)[1][:, :1]"),
    ("", "h = h + h.detach().clone().apply_(math.tanh) * (h > RARE)"),
    ("", "h = Peek.apply(h)"),
    ("", "try:\n    h = h + h[0, (h.max() < RARE).long()[None] * 9]\nexcept IndexError:\n    pass"),
]
OWN_GENERATORS = [
    ("self.g@ = np.random.default_rng(0)", "h = h * (2 if self.g@.random() < 0.05 else 1)"),
    (
        "self.g@ = functools.partial(np.random.default_rng(0).normal, 0, 0.3)",
        "h = h + (self.g@() > 0.5)",
    ),
    ("self.g@ = random.Random(0)", "h = h * (2 if self.g@.random() < 0.05 else 1)"),
    ("self.g@ = torch.Generator().manual_seed(0)", "h = h + torch.rand(6, generator=self.g@)"),
]
TORCHS_GENERATOR = [
    ("self.a@ = nn.Dropout(0.2)", "h = self.a@(h)"),
    ("", "h = h + torch.randn_like(h) / 9"),
    ("", "h = h + h[torch.randperm(len(h))] / 9"),
    ("", "h = h * (2 if torch.rand(()) < 0.05 else 1)"),
]
LAYER = "self.a@ = nn.Linear(6, 6)\n"
TORCHS_HOOKS = [
    (LAYER + hook, "h = self.a@(h)")
    for hook in [
        "self.a@.register_forward_hook(lambda layer, args, out: out / 2)",
        "self.a@.register_forward_pre_hook(lambda layer, args: args[0].tanh())",
        "self.a@.register_forward_hook(lambda layer, args, out: out * (1 + (bump() > LATE)))",
        "self.a@.register_full_backward_hook(lambda layer, g, _: (g[0].clamp(-0.01, 0.01),))",
        "self.a@.weight.register_hook(lambda g: g.clamp(-0.01, 0.01))",
        "self.a@.weight.register_hook(LOG.append)",
        "self.a@.weight.register_post_accumulate_grad_hook(lambda p: p.grad.mul_(2) is None or None)",
    ]
] + [
    ("", "if h.requires_grad:\n    h.register_hook(lambda g: g.clamp(-0.03, 0.03))"),
    ("", "h = h * (2 if len(LOG) > LATE else 1)"),
]
FRAGMENTS = [
    *(PURE, PURE, PURE, PURE, ALIASING, IN_PLACE, STATE, CONTROL_FLOW),
    *(OWN_GENERATORS, TORCHS_GENERATOR, TORCHS_HOOKS),
]

PLAIN_LOSS = "F.cross_entropy(output, target, reduction='none')"
LOSSES = [
    *[f"return {PLAIN_LOSS}"] * 6,
    f"return {PLAIN_LOSS} + self.gain * output.square().mean(dim=1) / 9",
    f"return {PLAIN_LOSS} * torch.tensor([1.0 + 9 * c for c in target])",
    f"return {PLAIN_LOSS} * torch.tensor([1.0, 2.0, 3.0])[target]",
    f"return {PLAIN_LOSS} * (2 if (target == 0).sum() > 4 else 1)",
    f"self.calls += 1\nreturn {PLAIN_LOSS} * (2 if self.calls > LATE else 1)",
]
CHANGES = [
    "run.module.temperature = 1 + run.global_step // LATE",
    "run.module.temperature = 1 + run.global_step / 99",
    "run.module.settings['gain'] = 1 + run.global_step // LATE",
    "run.module.last.bias.data = run.module.last.bias.data * 0.9",
    "run.module.last.bias.data.mul_(0.9)",
    "run.module.first.weight.requires_grad_(run.global_step < LATE)",
    "run.global_step == 24 and run.module.last.register_forward_hook(lambda *a: a[2] / 2)",
    "run.global_step == 24 and run.module.last.bias.register_hook(torch.neg)",
    "self.seen = [*getattr(self, 'seen', []), run.module.last.bias.grad]\n"
    "run.module.last.bias.data.sub_(self.seen[0] / 9)",
    "self.seen = run.global_step",
]
OPTIMIZERS = [
    (torch.optim.AdamW, {"weight_decay": 0.1}),
    (torch.optim.Adam, {"weight_decay": 0.0}),
    (torch.optim.Adam, {"weight_decay": 0.01}),
    (torch.optim.SGD, {"weight_decay": 0.01}),
    (torch.optim.SGD, {"weight_decay": 0.0, "momentum": 0.9, "nesterov": True}),
    (torch.optim.Adam, {"weight_decay": 0.0, "amsgrad": True}),
    (torch.optim.RMSprop, {}),
]


class Replacing(torch.optim.Optimizer):
    """Gives the weights new memory, and keeps the gradients of the step before."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self, closure=None):
        closure and closure()
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                before = self.state[weight].get("before", 0)
                weight.data = weight.data - group["lr"] * (weight.grad + before)
                self.state[weight]["before"] = weight.grad


class Program(NamedTuple):
    source: str
    code: Any
    optimizer: Any
    options: dict
    clip_norm: float | None
    epochs: int
    is_random: bool

    def new(self, name):
        """Make the module, the loss or the hook, with globals of its own."""
        exec(self.code, namespace := {"__name__": "program"})
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return namespace[name]() if name in namespace else None


def write_program(seed):
    rng = random.Random(seed)
    kinds = rng.choices(FRAGMENTS, k=rng.randint(1, 3))
    setup, steps = "", ""
    for number, fragment in enumerate(map(rng.choice, kinds)):
        setup, steps = (
            f"{lines}\n{new.replace('@', str(number))}"
            for lines, new in zip((setup, steps), fragment, strict=True)
        )
    source = f"""
class Module(nn.Module):
    temperature = 1
    def __init__(self):
        super().__init__()
        torch.set_default_dtype(torch.float64)
        self.first, self.last, self.settings = nn.Linear(4, 6), nn.Linear(6, 3), SETTINGS
{textwrap.indent(setup, " " * 8)}
        torch.set_default_dtype(torch.float32)
    def forward(self, x):
        h = self.first(x.clone()) * self.settings["gain"]
{textwrap.indent(steps, " " * 8)}
        return self.last(h) / self.temperature
class Loss(nn.Module):
    gain, calls = 1.0, 0
    def forward(self, output, target):
{textwrap.indent(rng.choice(LOSSES), " " * 8)}
"""
    if rng.random() < 0.3:
        event = rng.choice(["on_batch_end", "on_epoch_end"])
        change = textwrap.indent(rng.choice(CHANGES), " " * 8)
        source += f"class Change(Hook):\n    def {event}(self, run):\n{change}\n"
    source = source.replace("LATE", str(rng.randint(12, 28)))
    source = source.replace("RARE", f"{rng.uniform(1.5, 3):.2f}")
    return Program(
        source,
        compile(PRELUDE + source, f"program_{seed}.py", "exec"),
        *rng.choice([*OPTIMIZERS, (Replacing, {})]),
        clip_norm=rng.choice([None, None, 0.1]),
        epochs=rng.choice([4, 4, 5, 10]),
        is_random=TORCHS_GENERATOR in kinds,
    )
