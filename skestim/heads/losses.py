"""Read the `loss` argument: a name, a torch loss or a function."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from skestim.arguments import Arguments, parameters_of
from skestim.checks import check_choice
from skestim.heads.broadcasts import RowByRow
from skestim.heads.outputs import returned_loss, tensor_tree
from skestim.inputs.nested import leaves
from skestim.integrations.protocols import IGNORED_LABEL
from skestim.objects.copying import deep_copy
from skestim.runtime.modes import MixingDevices
from skestim.runtime.randomness import fork_rng
from skestim.tensors import tensors_in

ARGUMENTS = ("output", "outputs", "target", "features", "module")
OF_MODULE = "module"  # The name of the loss that the module itself returns.
PARTS = "parts"  # Beside the arguments: the dict that gets the named parts of a loss.
_OF_HEAD = "row_losses"
_NONE = MappingProxyType[str, Any]({})
_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "mean": torch.mean,
    "sum": torch.sum,
    "batchmean": lambda losses: losses.sum() / len(losses),
}
_MAX_CHECKS = 16
_CERTAIN = 1e4  # Log-odds whose loss and gradient are zero in every dtype.
ON_PROBABILITIES = ("BCELoss", "binary_cross_entropy")
ON_ONE_LOGIT = ("BCEWithLogitsLoss", "binary_cross_entropy_with_logits")
ON_CLASSES = ("CrossEntropyLoss", "cross_entropy", "NLLLoss", "nll_loss")
# The best prediction under these does not depend on the unit of the target.
UNITLESS = ("MSELoss", "L1Loss", "mse_loss", "l1_loss")
# These depend on the error alone, and compare it with a threshold in the unit of the target.
WITH_THRESHOLD = ("HuberLoss", "SmoothL1Loss", "huber_loss", "smooth_l1_loss")
ON_LOG_RATES = ("PoissonNLLLoss", "poisson_nll_loss")
_DIVIDING_BY_WEIGHTS = (nn.CrossEntropyLoss.forward, nn.NLLLoss.forward)


class Loss:
    """A loss, whose reduction is turned off if it is torch's, or if rows are weighted or masked.

    One that is taken `as_is` is only ever called.

    Attributes
    ----------
    name : str or None
        Its name among the head's own losses, if it is one.
    torch_name : str or None
        The name of its class or function, if it is torch's.
    ignore_index : int or None
        The ``ignore_index`` that the user set. The head masks that label in place of the loss.
    reduction : str or None
        The ``reduction`` that the user set.
    divides_by_weights : bool
        Whether that is torch's mean over classes, which divides by the weights of the labels.
    takes : list of str
        Which of `ARGUMENTS` it is called with.
    learns : bool
        Whether it has parameters to train. `fn` is then the module that holds them.
    is_scalar : bool
        Whether it has been seen to return one number for a whole batch.
    """

    def __init__(
        self,
        loss: Any,
        named: Mapping[str, Callable[..., Tensor]],
        *,
        is_copy: bool = False,
        as_is: bool = False,
    ) -> None:
        self.name: str | None = None
        self.torch_name: str | None = None
        self.ignore_index: int | None = None
        self.takes = ["output", "target"]
        self.learns = self.is_scalar = self.divides_by_weights = self._is_shared = False
        self._is_watched = True  # Until a batch of several rows has shown how it treats shapes.
        self._takes_given_shape = False
        self.reduction: Any = None
        self._placed: dict[Any, nn.Module] = {}
        self._is_unreduced = self._has_been_asked = self._must_check_reduction = False
        self._n_classes = 0
        if as_is:
            self._take_callable(
                returned_loss if loss == OF_MODULE else _built(loss), is_copy=is_copy
            )
            self.torch_name, self._is_watched, self._has_been_asked = None, False, True
        elif not named:  # A user's head has its loss in `row_losses`.
            self.name = _OF_HEAD
        elif loss is None or (isinstance(loss, str) and loss != OF_MODULE):
            self.name = check_choice("loss", loss or next(iter(named)), [*named, OF_MODULE])
            self.mean = named[self.name]
            self.fn: Any = partial(self.mean, reduction="none")
        else:
            loss = returned_loss if isinstance(loss, str) else _built(loss)
            self._take_callable(loss, is_copy=is_copy)
            self._read_reduction(loss)

    def _take_callable(self, loss: Any, *, is_copy: bool) -> None:
        if not callable(loss):
            raise TypeError(f"loss must be a name, a torch loss or a function, got {loss!r}.")
        origin = type(loss) if isinstance(loss, nn.Module) else getattr(loss, "func", loss)
        if getattr(origin, "__module__", "").startswith("torch.nn."):
            self.torch_name = origin.__name__
        self.fn = loss if is_copy else copy.deepcopy(loss)
        self.learns = is_copy or bool(trained_parameters(loss))
        self._arguments = Arguments(loss, "The loss", ARGUMENTS, ["output", "target"])
        self.takes = self._arguments.names

    def _read_reduction(self, loss: Any) -> None:
        """Note how it reduces its rows, and take that over where torch's way is known."""
        default = getattr(parameters_of(loss).get("reduction"), "default", None)
        self.reduction = loss.reduction if _has_reduction(loss) else default
        inherited = getattr(type(loss), "forward", None) in _DIVIDING_BY_WEIGHTS
        is_on_classes = inherited or self.torch_name in ON_CLASSES
        self.divides_by_weights = is_on_classes and self.reduction == "mean"
        # With a weight for each value, these are no mean over the rows.
        weighs_values = self.torch_name in UNITLESS and _settings(loss).get("weight") is not None
        is_known = self.divides_by_weights or (self.torch_name and not weighs_values)
        if is_known or self.reduction not in _REDUCTIONS:
            self._turn_reduction_off()
        settings = _settings(self.fn)
        if self.torch_name and settings.get("ignore_index", IGNORED_LABEL) != IGNORED_LABEL:
            self.ignore_index, settings["ignore_index"] = settings["ignore_index"], IGNORED_LABEL

    def reduced(self, losses: Tensor) -> Tensor:
        """Return the one number that its `reduction` makes of these."""
        return _REDUCTIONS[self.reduction](losses)

    def ask_for_rows(self, n_classes: int) -> None:
        """Have it return the loss of each row from now on, if it is their mean or their sum."""
        if self.name is None and not (self._is_unreduced or self._has_been_asked):
            self._has_been_asked = self._must_check_reduction = True
            self._n_classes, self.is_scalar = n_classes, False

    def share(self, loss: Any) -> None:
        """Call the user's own object from now on, and not a copy, since a hook may change it."""
        self._is_shared, self.fn, self._placed = True, loss, {}
        if self._is_unreduced:
            self._turn_reduction_off()

    @property
    def in_use(self) -> Any:
        """The copy that is being called, in which the loss's own code keeps any state."""
        return next(reversed(self._placed.values()), self.fn)

    def gather_state(self) -> None:
        """Go on from the copy `in_use` alone, so that a change to it holds on every device."""
        if self._placed:
            self.fn, self._placed = self.in_use, {}

    def _turn_reduction_off(self) -> None:
        self.gather_state()
        loss, self._is_unreduced = self.fn, True
        if not (self._is_shared and isinstance(loss, nn.Module)):
            self.fn = _without_reduction(loss)
        elif _has_reduction(loss):
            # It has the very attributes of `loss`, but for those that its class overrides.
            fixed = {"reduction": property(lambda _: "none")}
            if self.ignore_index is not None:
                fixed["ignore_index"] = property(lambda _: IGNORED_LABEL)
            self.fn = object.__new__(type(type(loss).__name__, (type(loss),), fixed))
            self.fn.__dict__ = loss.__dict__

    def warn_of_surprises(self) -> None:
        """Warn where this loss does not mean what it does in a plain loop."""
        if self.is_users_own and next(iter(parameters_of(self.fn)), None) == "y_true":
            warnings.warn(
                "The loss's first argument is named y_true, and gets the module's output, as in "
                "torch. Swap the arguments, or name them target and output.",
                stacklevel=2,
            )

    def refuse(self, library_names: tuple[str, ...], reason: str) -> None:
        """Refuse torch losses that would train one thing while the head predicts another."""
        if self.torch_name in library_names:
            raise ValueError(f"{self.torch_name} does not suit this task. {reason}")

    @property
    def module(self) -> nn.Module | None:
        """The copy that the fit calls, if the loss is a torch module."""
        return self.fn if self.name is None and isinstance(self.fn, nn.Module) else None

    @property
    def is_users_own(self) -> bool:
        return self.name is None and self.torch_name is None

    @property
    def may_change(self) -> bool:
        """Whether it is code of the user's, or an object that a hook has hold of."""
        return self.is_users_own or self.name == _OF_HEAD or self._is_shared

    @property
    def adds_up(self) -> bool:
        """Whether the loss of a row is the sum of its values, and not their mean."""
        return self.reduction in ("sum", "batchmean")

    @property
    def class_weights(self) -> Tensor | None:
        """The ``weight`` of a loss that `divides_by_weights`."""
        if not self.divides_by_weights:
            return None
        is_module = isinstance(self.fn, nn.Module)
        return self.fn.weight if is_module else self.fn.keywords.get("weight")  # type: ignore[no-any-return]

    def __call__(
        self,
        output: Tensor,
        target: Tensor,
        more: Mapping[str, Any] = _NONE,
        as_given: Tensor | None = None,
    ) -> Tensor:
        """Return the losses of one output. `more` has the other arguments that it `takes`."""
        if self.name is not None:
            return self.fn(output, target)  # type: ignore[no-any-return]
        values = {"output": output, "outputs": output, "target": target, **more}
        losses = self.call(values, output, as_given)
        check_per_row(losses, output, target if as_given is None else as_given)
        return losses

    def call(self, values: Mapping[str, Any], like: Tensor, as_given: Any = None) -> Tensor:
        """Call a loss of the user's or of torch's, on the device of `like`.

        A target that has been shaped like the output comes with the target `as_given`.
        """
        if self._takes_given_shape and as_given is not None:
            values = {**values, "target": as_given}
        if self.torch_name or not self._is_watched:
            return self._call(values, like)
        return self._watched_call(values, like, as_given)

    def _watched_call(self, values: Mapping[str, Any], like: Tensor, as_given: Any) -> Tensor:
        """Call it, and settle which shape of target it gets from now on."""
        targets, given = (tensors_in(leaves(x)) for x in (values["target"], as_given))
        added_axes = sum(new.ndim - old.ndim for new, old in zip(targets, given, strict=False))
        outputs = tensors_in(leaves(tensor_tree((values["output"], values["outputs"]))))
        watch, was_scalar = RowByRow(outputs, targets, added_axes), self.is_scalar
        try:
            with watch:
                losses = self._call(values, like)
        except Exception as error:
            if not watch.wants_given_shape:
                self._explain_arguments(error, values["outputs"], is_reshaped=bool(added_axes))
                raise
        else:
            if like.shape[:1] == (1,):  # One row has all shapes alike.
                return losses
            if not (watch.wants_given_shape and watch.has_used_new_shape):
                self._takes_given_shape |= watch.wants_given_shape
                self._is_watched = False
                return losses
        # It has worked on the target in a shape that it was not written for.
        self._takes_given_shape, self.is_scalar = True, was_scalar
        return self.call(values, like, as_given)

    def _explain_arguments(self, error: Exception, outputs: object, *, is_reshaped: bool) -> None:
        if "output" not in self.takes and not isinstance(outputs, Tensor):
            error.add_note(
                f"The loss names its argument outputs, and so gets the {type(outputs).__name__} "
                f"that the module has returned. Name it output to get the first alone."
            )
        if is_reshaped:
            error.add_note(
                "The loss gets its target in the shape of the output. To get it as it is in y, "
                "give its shape as label_shapes."
            )

    def _call(self, values: Mapping[str, Any], like: Tensor) -> Tensor:
        if self._must_check_reduction and not like.is_meta:
            if all(self._reduces_as_it_says(each, like) for each in self._with_every_class(values)):
                self._turn_reduction_off()
            self._must_check_reduction = False
        # It may hold tensors that `to` does not reach, in a closure or a partial.
        with MixingDevices(like.device):
            losses = self._arguments.call(self._placed_for(like), values)
        losses = without_parts(losses, values.get(PARTS, {}))
        if not isinstance(losses, Tensor):
            raise ValueError(
                f"The loss must return a tensor, with one number or one for each row, and it has "
                f"returned {type(losses).__name__}."
            )
        self.is_scalar = self.is_scalar or not losses.ndim
        return losses.to(like.device)

    def _with_every_class(self, values: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
        """Yield the arguments, and then the same with other classes as the target."""
        yield values
        target = values["target"]
        # The batch may lack the very class that the loss weights or ignores.
        if self._n_classes and isinstance(target, Tensor) and target.dtype == torch.int64:
            labels = torch.arange(self._n_classes, device=target.device)
            for some in labels.split(max(target.numel(), 1))[:_MAX_CHECKS]:
                yield {**values, "target": some[_cycle(target, len(some))]}

    def _reduces_as_it_says(self, values: Mapping[str, Any], like: Tensor) -> bool:
        """Tell whether it is the mean or the sum of its rows, which a root of the mean is not."""
        results = []
        for twin in (self._copy(), _without_reduction(self._copy())):
            placed = twin.to(like.device, like.dtype) if isinstance(twin, nn.Module) else twin
            with fork_rng(like.device, 0, python=False), MixingDevices(like.device):
                results.append(without_parts(self._arguments.call(placed, values), {}))
        whole, rows = results
        if not (isinstance(whole, Tensor) and isinstance(rows, Tensor)) or whole.ndim:
            return True
        reduced = self.reduced(rows) if rows.ndim else rows
        return bool(torch.isclose(whole, reduced.to(whole), rtol=1e-4, equal_nan=True))

    def _copy(self) -> Any:
        # One that has been called may hold a tensor with a history, which `deepcopy` refuses.
        return deep_copy(self.fn, {}) if self.may_change else copy.deepcopy(self.fn)

    def _placed_for(self, output: Tensor) -> Any:
        """Return the loss with its buffers, such as class weights, placed like the output."""
        if self._is_shared or self.learns or not isinstance(self.fn, nn.Module):
            return self.fn
        place = (output.device, output.dtype)
        if place not in self._placed:
            self._placed[place] = self._copy().to(*place)
        return self._placed[place]


def without_parts(losses: Any, parts: dict[str, Any]) -> Any:
    """Return what is to be minimised. The other entries of a dict go into `parts`."""
    if not isinstance(losses, Mapping):
        return losses
    if "loss" not in losses:
        raise ValueError(
            f'The loss has returned a dict of {list(losses)}. It needs an entry "loss", which is '
            f"minimised. The others are recorded."
        )
    parts.update({name: value for name, value in losses.items() if name != "loss"})
    return losses["loss"]


def is_class(loss: Any) -> bool:
    """Tell whether a loss is yet to be built: a class, perhaps in a partial with its arguments."""
    return isinstance(loss.func if isinstance(loss, partial) else loss, type)


def _built(loss: Any) -> Any:
    # Its weights come from the fit's seed, and leave the module's as they would be without it.
    with torch.random.fork_rng(devices=[]):
        return loss() if is_class(loss) else loss


def trained_parameters(loss: Any) -> list[nn.Parameter]:
    """Return the parameters of a loss that learns."""
    parameters = loss.parameters() if isinstance(loss, nn.Module) else ()
    return [parameter for parameter in parameters if parameter.requires_grad]


def _has_reduction(loss: Any) -> bool:
    """Tell whether it has that attribute, other than as a constant of TorchScript's."""
    return hasattr(loss, "reduction") and not isinstance(loss, torch.jit.ScriptModule)


def _cycle(like: Tensor, n: int) -> Tensor:
    """Return a tensor that counts from 0 to n - 1, over and over."""
    return torch.arange(like.numel(), device=like.device).remainder(n).view_as(like)


def _settings(loss: Any) -> dict[str, Any]:
    return vars(loss) if isinstance(loss, nn.Module) else getattr(loss, "keywords", {})


def _without_reduction(loss: Any) -> Any:
    """Turn the reduction off. A module is changed in place."""
    if not isinstance(loss, nn.Module):
        return partial(loss, reduction="none") if "reduction" in parameters_of(loss) else loss
    if _has_reduction(loss):
        loss.reduction = "none"  # type: ignore[assignment]
    return loss


def finite_log_odds(logits: Tensor, target: Tensor) -> Tensor:
    """Replace infinite log-odds that agree with a target of 0 or 1, whose loss would be NaN."""
    sign = 2 * target.round() - 1
    return (logits * sign).clamp(max=_CERTAIN) * sign


def check_per_row(losses: Any, output: Tensor, target: Tensor) -> None:
    """Refuse losses that have been broadcast."""
    shape = losses.shape[:-1] if losses.ndim > 1 and losses.shape[-1] == 1 else losses.shape
    if shape not in (output.shape[: len(shape)], target.shape[: len(shape)]):
        raise ValueError(
            f"The loss function returned shape {tuple(losses.shape)} for an output of shape "
            f"{tuple(output.shape)} and a label of shape {tuple(target.shape)}. It must return a "
            f"loss per row; check it for tensors that broadcast against each other."
        )
