"""Why a fit cannot be stacked, or would not gain by it."""

import math

from skestim.core.config import STEP_SETTINGS, TrainConfig
from skestim.core.loop import Loop
from skestim.core.step import Step
from skestim.objects.references import gradient_hooks
from skestim.optim.fused import can_stack
from skestim.optim.optimizers import Optimizer
from skestim.replay.tape import Tape

# On a CPU, a stack gains only while the arithmetic is not most of a step.
_FIT_BYTES_CPU = 1 << 20
_NO_FASTER = "a stack would be no faster"
# Setting a stack up costs as much as this many steps of each fit.
_MIN_STEPS = 30
# A stack applies these. A fit is trained alone if any other setting of the step is not its default.
_STACKED_SETTINGS = {
    *("optimizer", "optimizer_params", "lr", "weight_decay", "param_groups", "clip_norm"),
    *("schedule", "schedule_params", "average_decay", "freeze"),
}


def obstacle(loop: Loop) -> str | None:
    """Say why a fit cannot be stacked, if its settings show that."""
    plan, config = loop.plan, loop.config
    for name in STEP_SETTINGS:
        if name not in _STACKED_SETTINGS and getattr(config, name) != getattr(TrainConfig, name):
            return f"it sets {name}"
    assert isinstance(loop.step, Step)
    obstacles = {
        "it has hooks, callbacks, verbose or max_time": plan.hooks,
        "it is distributed": plan.replicas.size > 1,
        "it writes checkpoints": plan.checkpoints is not None,
        "its data is a stream": plan.feed.examples is None,
        "it goes on from an earlier fit": loop.progress.step,
        "its schedule is a scheduler of torch's": loop.rates.scheduler is not None,
        "its optimizer is not plain AdamW, Adam or SGD": not _stacks(loop.optimizer),
        "its weights have hooks": any(map(gradient_hooks, loop.model.module.parameters())),
        "its loss takes the module": any(
            "module" in head.prepared_loss.takes for head in loop.model.head.output_heads().values()
        ),
        "its loss has parameters": loop.model.trainable is not loop.model.module,
        "it has a library's model": loop.model.traits.inner_task is not None,
        "it trains in 16 bits": config.autocast_dtype is not None,
        "it is too short to gain": (loop.last_step or math.inf) < _MIN_STEPS,
        _NO_FASTER: loop.model.device.type == "cpu" and _least_bytes(loop) > _FIT_BYTES_CPU,
    }
    return next((text for text, holds in obstacles.items() if holds), loop.step.replayer.why_eager)


def _stacks(optimizer: Optimizer) -> bool:
    return optimizer.is_replayable and all(can_stack(g.spec.kind) for g in optimizer.groups)


def obstacle_in(tape: Tape) -> str | None:
    """Say why a fit would not gain, if its recorded step shows that."""
    # Stacked convolutions are grouped ones, which a CPU runs no faster.
    convolves = any("convolution" in str(kernel.operator) for kernel in tape.kernels)
    is_slow = sum(tape.sizes) > _FIT_BYTES_CPU or convolves
    return _NO_FASTER if is_slow and tape.device.type == "cpu" else None


def _least_bytes(loop: Loop) -> float:
    """Underestimate the bytes that a step touches, to rule out a large fit before it waits."""
    feed, total = loop.plan.feed, 0.0
    n_rows = len(feed.examples or ()) / (feed.n_batches or 1)
    for weight in loop.optimizer.parameters:
        activations = n_rows * min(weight.shape) if weight.ndim == 2 else 0
        total += 2 * (weight.numel() + activations) * weight.itemsize  # With their gradients.
    return total
