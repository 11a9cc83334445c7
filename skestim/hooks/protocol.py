"""The hook protocol, and what a hook may see."""

import time
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple, Protocol, Self

from torch import nn

from skestim.checks import check_count, check_number
from skestim.heads.goals import Goal, Watched
from skestim.hooks.copying import copy_hook, note_assigned, note_given


class Run(Protocol):
    """A call of ``train`` or ``fit`` as hooks see it. Read these, and do not set them.

    Attributes
    ----------
    module : torch.nn.Module
        The module in training.
    optimizer : torch.optim.Optimizer, or a dict of several
        What you set in its ``param_groups`` holds for the rest of the call, and `schedule`
        multiplies a rate as before.
    batch : tuple or None
        A copy of the ``(features, labels)`` of the step that is being made or has just been
        made, after any ``batch_transform``.
    global_step : int
        The optimizer steps made so far, in this call and in earlier ones.
    epoch : int
        The number, from 1, of the epoch that is running or has just ended.
    last_step, last_epoch : int or None
        Where this call will end at the latest, if that is known.
    lr : float
        The learning rate of the latest step.
    loss : float
        The loss of the latest step. Reading it makes the host wait for a GPU.
    history : list of dict
        A row for each epoch. In `Hook.on_epoch_end` the last is that epoch's.
    rank : int
        Which of several processes this is, from 0. Hooks are called in each of them.
    error : BaseException or None
        What ended training, in `Hook.on_train_end`, if it did not end well.
    """

    epoch: int
    rank: int
    last_step: int | None
    last_epoch: int | None
    error: BaseException | None

    @property
    def module(self) -> nn.Module: ...

    @property
    def optimizer(self) -> Any: ...

    @property
    def batch(self) -> tuple[Any, Any] | None: ...

    @property
    def global_step(self) -> int: ...

    @property
    def lr(self) -> float: ...

    @property
    def loss(self) -> float: ...

    @property
    def history(self) -> list[dict[str, Any]]: ...

    def stop(self) -> None:
        """End training before the next step."""


class RunView:
    """Shows a hook the part of the loop that `Run` describes."""

    __slots__ = ("_loop",)

    def __init__(self, loop: Run) -> None:
        self._loop = loop

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not (hasattr(Run, name) or name in Run.__annotations__):
            raise AttributeError(f"A run has no {name!r}. See skestim.hooks.Run for what it has.")
        return getattr(self._loop, name)


class CallInfo(NamedTuple):
    """What built-in hooks may know of a call of ``train``, beyond its `Run`.

    Attributes
    ----------
    first_epoch : int
        How many epochs came before the call. One that is resumed began with its first attempt.
    n_epochs : int or None
        How many the call has at most, if that is known.
    n_processes : int
    goal : Goal
        What early stopping watches.
    validated : dict or None
        The metrics of the validation rows, if there are any such rows.
    ending : str or None
        In `Hook.on_train_end`: why training has stopped, and which weights it has kept.
    """

    first_epoch: int
    n_epochs: int | None
    n_processes: int
    goal: Goal
    validated: Watched | None
    ending: str | None


def call_info(run: Run) -> CallInfo:
    """Look behind the view that a hook was given."""
    return run._loop.call_info()  # type: ignore[attr-defined, no-any-return]


class Hook:
    """Base class of hooks. Override the methods that you need; the others cost nothing.

    Each takes the `Run`. A plain function serves as a hook too, for `on_epoch_end`. Whatever a
    hook draws from the global generators does not change the fit.

    Each fit works on a copy of the hook. That has its own lists, dicts, arrays, tensors and
    modules, and its own copy of what it has made. Any other object that the hook was
    given, such as a tracker or a file, is shared.

    Attributes
    ----------
    only_observes : bool, default=False
        Set it in a class that changes nothing and draws no random numbers. Such a hook is no part
        of what ``resume="auto"`` compares. A subclass must set it again.
    rank_zero_only : bool, default=False
        Whether, of several processes, only the first calls the hook, as suits a logger.

    Examples
    --------
    >>> from skestim.hooks import Hook
    >>> class StopWhenGood(Hook):
    ...     def on_epoch_end(self, run):
    ...         if run.history[-1]["loss"] < 0.1:
    ...             run.stop()
    """

    only_observes: ClassVar[bool] = False
    rank_zero_only: ClassVar[bool] = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Note the arguments, which copies of the hook are to share."""
        if (args or kwargs) and cls.__init__ is object.__init__:
            raise TypeError(f"{cls.__name__}() takes no arguments")
        note_given([args, kwargs])
        return super().__new__(cls)

    def __setattr__(self, name: str, value: object) -> None:
        note_assigned(self, Hook, name, value)
        super().__setattr__(name, value)

    def on_train_begin(self, run: Run) -> None:
        """Called first."""

    def on_epoch_begin(self, run: Run) -> None:
        """Called before an epoch, or before the rest of one that was cut short."""

    def on_batch_begin(self, run: Run) -> None:
        """Called before each optimizer step."""

    def on_gradients(self, run: Run) -> None:
        """Called when the parameters have their ``grad``, before clipping and the update."""

    def on_batch_end(self, run: Run) -> None:
        """Called after each optimizer step."""

    def on_epoch_end(self, run: Run) -> None:
        """Called after an epoch's validation, also if the epoch was cut short."""

    def on_train_end(self, run: Run) -> None:
        """Called last, with the best weights restored; also after an error or Ctrl-C."""

    def __sklearn_clone__(self) -> Self:
        return copied([self])[0]  # type: ignore[no-any-return]


def as_list(hooks: Any) -> list[Any]:
    """Read a `hooks` argument."""
    listed = list(hooks) if isinstance(hooks, list | tuple) else [] if hooks is None else [hooks]
    for hook in listed:
        if isinstance(hook, type) or not (isinstance(hook, Hook) or callable(hook)):
            raise TypeError(
                f"A hook must be a skestim.hooks.Hook object or a function, got {hook!r}."
            )
        if isinstance(hook, Hook) and (odd := [n for n in dir(hook) if _is_misspelt(hook, n)]):
            events = [name for name in vars(Hook) if name.startswith("on_")]
            raise TypeError(
                f"{type(hook).__name__}.{odd[0]} would never be called. There are {events}."
            )
    return listed


def _is_misspelt(hook: Hook, name: str) -> bool:
    return name.startswith("on_") and not hasattr(Hook, name) and callable(getattr(hook, name))


def copied(hooks: list[Any], memo: dict[int, Any] | None = None, losses: Any = ()) -> list[Any]:
    """Copy the hooks' own state and any of the `losses`, and share all else."""
    memo = {} if memo is None else memo
    return [copy_hook(hook, Hook, memo, losses) for hook in hooks]


def listeners(hooks: Iterable[Any], event: str) -> list[Callable[[Any], Any]]:
    """Return what to call for one event."""
    callbacks = []
    for hook in hooks:
        if not isinstance(hook, Hook):
            callbacks += [hook] * (event == "on_epoch_end")
        elif getattr(getattr(hook, event), "__func__", None) is not getattr(Hook, event):
            callbacks.append(getattr(hook, event))
    return callbacks


def interfering(hooks: Iterable[Any]) -> list[Any]:
    """Return the hooks that may change the fit. `only_observes` is not inherited."""
    return [hook for hook in hooks if not vars(type(hook)).get("only_observes")]


def called_by_rank(hooks: Iterable[Any], rank: int) -> list[Any]:
    """Return the hooks that one of several processes calls."""
    return [hook for hook in hooks if not (rank and getattr(hook, "rank_zero_only", False))]


def setting_up(hooks: Iterable[Any]) -> list[Hook]:
    """Return those of the user's hooks that are called as training or an epoch begins."""
    events = ("on_train_begin", "on_epoch_begin")
    return [hook for hook in interfering(hooks) if any(listeners([hook], e) for e in events)]


class Validate(Hook):
    """Validate every so many steps, as well as after each epoch.

    Each validation adds a row to ``history_``, with the loss of its epoch so far. It counts for
    ``patience``, and early stopping keeps the weights of the best one.

    Parameters
    ----------
    steps : int, default=200

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skestim import TorchClassifier, hooks, nn
    >>> model = TorchClassifier(nn.MLP, hooks=hooks.Validate(steps=4), max_epochs=1)
    >>> [row["global_step"] for row in model.fit(*load_iris(return_X_y=True)).history_]
    [4, 8, 9]
    """

    def __init__(self, steps: int = 200) -> None:
        self.steps = check_count("steps", steps)

    def __repr__(self) -> str:
        return f"Validate(steps={self.steps})"


class TimeLimit(Hook):
    """Stops training at the first step that ends after `seconds`."""

    only_observes = True
    has_expired = False

    def __init__(self, seconds: float) -> None:
        self._deadline = time.monotonic() + check_number("max_time", seconds, above=True)

    def on_batch_end(self, run: Run) -> None:
        if time.monotonic() >= self._deadline:
            self.has_expired = True
            run.stop()
