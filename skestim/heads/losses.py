"""Read the `loss` argument: a name, a torch loss or a function."""

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from skestim.checks import check_choice
from skestim.runtime.mixing import MixingDevices

TORCHS_PADDING = -100
_CERTAIN = 1e4  # Log-odds whose loss and gradient are zero in every dtype.
ON_PROBABILITIES = ("BCELoss", "binary_cross_entropy")
ON_ONE_LOGIT = ("BCEWithLogitsLoss", "binary_cross_entropy_with_logits")
ON_CLASSES = ("CrossEntropyLoss", "cross_entropy", "NLLLoss", "nll_loss")
# The best prediction under these does not depend on the unit of the target.
UNITLESS = ("MSELoss", "L1Loss", "mse_loss", "l1_loss")
# These depend on the error alone, and compare it with a threshold in the unit of the target.
WITH_THRESHOLD = ("HuberLoss", "SmoothL1Loss", "huber_loss", "smooth_l1_loss")
ON_LOG_RATES = ("PoissonNLLLoss", "poisson_nll_loss")


class Loss:
    """A loss that is not reduced over rows.

    Attributes
    ----------
    name : str or None
        Its name among the head's own losses, if it is one.
    torch_name : str or None
        The name of its class or function, if it is torch's.
    ignore_index : int or None
        The ``ignore_index`` that the user set. The head masks that label in place of the loss.
    takes_module : bool
        Whether it has an argument named ``module``. It is then given the attribute `module`.
    """

    def __init__(self, loss: Any, named: Mapping[str, Callable[..., Tensor]]) -> None:
        self.name = self.torch_name = None
        self.ignore_index: int | None = None
        self.takes_module = self._is_shared = False
        self.module: nn.Module | None = None
        self._placed: dict[Any, nn.Module] = {}
        if not named:  # A user's head has its loss in `row_losses`.
            self.name = "row_losses"
            return
        if loss is None or isinstance(loss, str):
            self.name = check_choice("loss", loss or next(iter(named)), named)
            self.mean = named[self.name]
            self.fn: Any = partial(self.mean, reduction="none")
            return
        loss = loss() if isinstance(loss, type) else loss
        if not callable(loss):
            raise TypeError(f"loss must be a name, a torch loss or a function, got {loss!r}.")
        origin = type(loss) if isinstance(loss, nn.Module) else getattr(loss, "func", loss)
        if getattr(origin, "__module__", "").startswith("torch.nn."):
            self.torch_name = origin.__name__
        self.fn = _unreduced(loss)
        self.takes_module = "module" in _arguments_of(loss)[2:]
        settings = (
            vars(self.fn) if isinstance(self.fn, nn.Module) else getattr(self.fn, "keywords", {})
        )
        if self.torch_name and settings.get("ignore_index", TORCHS_PADDING) != TORCHS_PADDING:
            self.ignore_index, settings["ignore_index"] = settings["ignore_index"], TORCHS_PADDING

    def share(self, loss: Any) -> None:
        """Call the user's own object from now on, and not a copy, since a hook may change it."""
        self._is_shared, self.fn = True, loss
        if not isinstance(loss, nn.Module):
            self.fn = _without_reduction(loss)
        elif hasattr(loss, "reduction"):
            # It has the very attributes of `loss`, but for those that its class overrides.
            fixed = {"reduction": property(lambda _: "none")}
            if self.ignore_index is not None:
                fixed["ignore_index"] = property(lambda _: TORCHS_PADDING)
            self.fn = object.__new__(type(type(loss).__name__, (type(loss),), fixed))
            self.fn.__dict__ = loss.__dict__

    def refuse(self, torch_names: tuple[str, ...], reason: str) -> None:
        """Refuse torch losses that would train one thing while the head predicts another."""
        if self.torch_name in torch_names:
            raise ValueError(f"{self.torch_name} does not suit this task. {reason}")

    @property
    def is_users_own(self) -> bool:
        return self.name is None and self.torch_name is None

    def __call__(self, output: Tensor, target: Tensor) -> Tensor:
        if self.name is not None:
            return self.fn(output, target)  # type: ignore[no-any-return]
        # It may hold tensors that `to` does not reach, in a closure or a partial.
        with MixingDevices(output.device):
            extra = {"module": self.module} if self.takes_module else {}
            losses = self._placed_for(output)(output, target, **extra)
        check_per_row(losses, output, target)
        return losses.to(output.device)  # type: ignore[no-any-return]

    def _placed_for(self, output: Tensor) -> Any:
        """Return the loss with its buffers, such as class weights, placed like the output."""
        if self._is_shared or not isinstance(self.fn, nn.Module):
            return self.fn
        place = (output.device, output.dtype)
        if place not in self._placed:
            self._placed[place] = copy.deepcopy(self.fn).to(*place)
        return self._placed[place]


def _unreduced(loss: Any) -> Any:
    if isinstance(loss, nn.Module):
        if any(parameter.requires_grad for parameter in loss.parameters()):
            raise ValueError(
                f"The loss {type(loss).__name__} has parameters, which would not be trained. Move "
                f"them into the module, or turn their requires_grad off."
            )
        loss = copy.deepcopy(loss)
        if hasattr(loss, "reduction"):
            loss.reduction = "none"
        return loss
    return _without_reduction(copy.deepcopy(loss))


def _without_reduction(function: Any) -> Any:
    reduces = "reduction" in _arguments_of(function)
    return partial(function, reduction="none") if reduces else function


def _arguments_of(loss: Any) -> list[str]:
    try:
        return list(
            inspect.signature(loss.forward if isinstance(loss, nn.Module) else loss).parameters
        )
    except ValueError:
        return []


def finite_log_odds(logits: Tensor, target: Tensor) -> Tensor:
    """Replace infinite log-odds that agree with a target of 0 or 1, whose loss would be NaN."""
    sign = 2 * target - 1
    return (logits * sign).clamp(max=_CERTAIN) * sign


def check_per_row(losses: Any, output: Tensor, target: Tensor) -> None:
    """Refuse losses that have been reduced over rows, or have been broadcast."""
    if not isinstance(losses, Tensor) or losses.ndim == 0:
        raise ValueError(
            "The loss function must return a tensor with a loss per row, so that rows can be "
            "weighted and masked. Leave out the final mean() or sum()."
        )
    shape = losses.shape[:-1] if losses.ndim > 1 and losses.shape[-1] == 1 else losses.shape
    if shape not in (output.shape[: len(shape)], target.shape[: len(shape)]):
        raise ValueError(
            f"The loss function returned shape {tuple(losses.shape)} for an output of shape "
            f"{tuple(output.shape)} and a label of shape {tuple(target.shape)}. It must return a "
            f"loss per row; check it for tensors that broadcast against each other."
        )


def check_logits(output: Tensor, name: str) -> None:
    """Refuse an output whose last operation is a softmax or a sigmoid."""
    node = output.grad_fn
    # Besides reshaping, people clamp probabilities, or add a little, to keep them off zero.
    harmless = (
        "Clamp",
        "View",
        "Squeeze",
        "Unsqueeze",
        "Select",
        "Slice",
        "ToCopy",
        "Permute",
        "Clone",
    )
    while node is not None and (
        node.name().startswith(harmless)
        or (node.name().startswith("AddBackward") and node.next_functions[-1][0] is None)
    ):
        node = node.next_functions[0][0]
    if node is not None and node.name().startswith(("Softmax", "Sigmoid")):
        last = node.name().partition("Backward")[0].lower()
        raise ValueError(
            f"{name.capitalize()} ends in a {last}. Remove it and return logits: the head turns "
            f"them into probabilities, and would do so twice."
        )
