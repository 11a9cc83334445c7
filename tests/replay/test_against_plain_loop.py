"""Random programs train as in a plain torch loop: eagerly, replayed and stacked.

For a longer run: ``python -m tests.replay.test_against_plain_loop FIRST_SEED LAST_SEED``.
"""

import sys
import warnings
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.exceptions import FitFailedWarning

from skestim import BatchedGridSearchCV, TorchClassifier
from skestim.hooks import Hook
from tests.replay.programs import write_program
from tests.support import assert_same_weights, weights_of

X = np.random.default_rng(0).normal(size=(60, 4))
Y = X[:, :3].argmax(axis=1)
BATCH, RATES = 8, [0.01, 0.003, 0.02]


class NoteGenerator(Hook):
    def on_train_begin(self, run):
        self.states = {}

    def on_batch_begin(self, run):
        self.states.setdefault(run.epoch, torch.get_rng_state())


def plain_loop(program, generator_states):
    module, loss, hook = map(program.new, ["Module", "Loss", "Change"])
    optimizer = program.optimizer(module.parameters(), lr=RATES[0], **program.options)
    run, hook = SimpleNamespace(module=module, global_step=0), hook or Hook()
    for state in generator_states:
        torch.set_rng_state(state)
        for x, y in zip(torch.tensor(X).split(BATCH), torch.tensor(Y).split(BATCH), strict=True):
            optimizer.zero_grad()
            loss(module(x), y).mean().backward()
            if program.clip_norm:
                torch.nn.utils.clip_grad_norm_(module.parameters(), program.clip_norm)
            optimizer.step()
            run.global_step += 1
            hook.on_batch_end(run)
        hook.on_epoch_end(run)
    return weights_of(module)


def classifier(program, *hooks, **arguments):
    return TorchClassifier(
        lambda: program.new("Module"),
        loss=program.new("Loss"),
        hooks=[hook for hook in (*hooks, program.new("Change")) if hook is not None],
        optimizer=program.optimizer,
        optimizer_params=program.options,
        lr=RATES[0],
        schedule="constant",
        clip_norm=program.clip_norm,
        batch_size=BATCH,
        max_epochs=program.epochs,
        shuffle=False,
        device="cpu",
        random_state=0,
        **arguments,
    )


def check(seed):
    """Compare the three ways with the plain loop, and return which fast paths were taken."""
    program = write_program(seed)
    eager = classifier(program, NoteGenerator(), compile=False).fit(X, Y)
    with torch.random.fork_rng():
        expected = plain_loop(program, eager.hooks_[0].states.values())
    assert_same_weights(eager, expected, atol=1e-7)

    default = classifier(program).fit(X, Y)
    assert_same_weights(default, eager)
    assert default.history_ == eager.history_

    weights = {}

    def note_weights(model, X, y):
        weights[model.lr] = weights_of(model)
        return 0

    rows = np.arange(len(X))
    search = BatchedGridSearchCV(
        classifier(program),
        {"lr": RATES[::-1]},
        scoring=note_weights,
        cv=[(rows, rows)],
        refit=False,
        error_score=0,
    ).fit(X, Y)
    is_stacked = search.stacks_[0]["note"] == "stacked"
    if not (is_stacked and program.is_random):  # A stack makes random draws of its own.
        assert_same_weights(weights[RATES[0]], expected, atol=1e-7)
    return ["replayed"] * (default.step_report_ == "replayed") + ["stacked"] * is_stacked


pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:torch", "ignore::UserWarning:program", "ignore:The loss has never depended"
)


@pytest.mark.parametrize("seed", [346, 3017])
def test_programs_that_a_long_run_has_found(seed):
    """They have a numpy view of a tensor, which a copy of the module must keep."""
    assert ".numpy()" in write_program(seed).source
    check(seed)


def test_random_programs():
    taken = Counter(path for seed in range(45) for path in check(seed))
    assert taken["replayed"] >= 8
    assert taken["stacked"] >= 2


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", UserWarning)
    warnings.filterwarnings("error", "The replay")
    warnings.simplefilter("ignore", FitFailedWarning)  # The highest rate may diverge.
    counts = Counter()
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            counts.update(["passed", *check(seed)])
        except Exception as error:
            counts["failed"] += 1
            print(f"Seed {seed}: {error!r:.300}{write_program(seed).source}", flush=True)
    print(dict(counts))
    sys.exit(bool(counts["failed"]))
