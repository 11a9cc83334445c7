"""Choose a head from an estimator's arguments and labels, and set it up by them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import clone

from skestim.checks import check_choice, is_auto
from skestim.heads.base import Head
from skestim.heads.classification import Classification, are_shares
from skestim.heads.language import Language
from skestim.heads.log_link import Gamma, Poisson, Tweedie
from skestim.heads.losses import OF_MODULE, ON_CLASSES, ON_ONE_LOGIT
from skestim.heads.multi import Multi
from skestim.heads.multilabel import Multilabel
from skestim.heads.raw import Raw
from skestim.heads.regression import Numeric, Quantile, Regression
from skestim.heads.single import SingleHead
from skestim.heads.unlabelled import Unlabelled
from skestim.inputs.nested import Key, Tree
from skestim.inputs.parts import Dense, Part, Ragged, Sparse
from skestim.integrations.protocols import LANGUAGE_TASKS, Task, Traits
from skestim.objects.user_code import is_ours
from skestim.tensors import to_numpy

_HEADS_BY_LOSS: dict[str, type[Numeric]] = {
    "poisson": Poisson,
    "tweedie": Tweedie,
    "gamma": Gamma,
    "quantile": Quantile,
}
_GIVE_LABELS = "Give some, as in initialize(X, y=y)."


def regressor_head(loss: Any) -> SingleHead:
    """Return the head for a regressor's `loss`."""
    if isinstance(loss, str):
        check_choice("loss", loss, [*Regression._named_losses, *_HEADS_BY_LOSS, OF_MODULE])
        if loss in _HEADS_BY_LOSS:
            return _HEADS_BY_LOSS[loss]()
    return Regression(loss=loss)


def classifier_head(loss: Any, labels: Part | None, previous: Head | None) -> SingleHead:
    """Return the head for a classifier's labels, or else of the kind of a `previous` fit's."""
    if previous is None:
        is_multilabel = _is_multilabel(labels, loss)
    else:
        is_multilabel = isinstance(previous, Multilabel)
    return Multilabel(loss=loss) if is_multilabel else Classification(loss=loss)


def _is_multilabel(labels: Any, loss: Any) -> bool:
    if not isinstance(labels, Part) or not labels.is_numeric or labels.row_size < 2:
        return False
    if isinstance(labels, Sparse):
        return True
    values = to_numpy(labels.values)
    if len(labels.shape) != 1 + isinstance(labels, Ragged) or ((values < 0) | (values > 1)).any():
        return False
    torch_name = Classification(loss=loss).prepared_loss.torch_name if callable(loss) else None
    if are_shares(labels):
        return torch_name in ON_ONE_LOGIT
    # Under a loss of one class among several, zeros and ones are the classes of steps. One-hot
    # rows are left to the multilabel head, which says what to do with them.
    return torch_name not in ON_CLASSES or bool((values.sum(axis=-1) == 1).all())


def head_for(head: Head, traits: Traits, labels: Tree = None) -> Head:
    """Return the head for a module of which this much is known: `head`, or one made from it."""
    if traits.has_own_step:
        head = _with_module_loss(head)
    if traits.task is Task.OWN_LOSS and isinstance(head, Multi):
        return (
            Raw()
            if all(x.loss in (None, OF_MODULE) for x in head.output_heads().values())
            else head
        )
    if not isinstance(head, Classification | Multilabel | Regression | Raw | Unlabelled):
        return head
    task = traits.task
    if task is None and head.has_module_loss and not head.is_raw:
        task = traits.inner_task if _may_be_tokens(labels, traits.inner_task) else None
    if task is None:
        return head
    leaves_loss = head.has_module_loss or (head.loss is None and is_ours(type(head)))
    if task in LANGUAGE_TASKS and leaves_loss:
        language = Language(task.name, metrics=head.metrics or "perplexity")
        language.embeds = head.embeds
        return language
    if head.embeds:
        return head
    if task is Task.OWN_LOSS and leaves_loss and not head.has_module_loss:
        return _by_module_loss(head)
    if traits.output_names != head.output_names and not head.is_raw:
        head = clone(head)
        head.output_names = traits.output_names
    return head


def _with_module_loss(head: Head) -> Head:
    """Return the head for a module that makes its own training step."""
    outputs = head.output_heads().values()
    if all(output.has_module_loss for output in outputs):
        return head
    is_usual = all(type(x) in (Classification, Multilabel, Regression, Unlabelled) for x in outputs)
    if not is_usual or any(output.loss is not None for output in outputs):
        raise ValueError("loss would be ignored: the module has a training_step. Leave it unset.")
    changed = {k: _by_module_loss(x) for k, x in head.output_heads().items()}
    if isinstance(head, Multi):
        return Multi(head.join_outputs(changed), loss_weights=head.loss_weights)
    return changed[None]


def _by_module_loss(head: SingleHead) -> SingleHead:
    changed: SingleHead = clone(head).set_params(loss=OF_MODULE)
    return changed


def _may_be_tokens(labels: Tree, task: Task | None) -> bool:
    """Tell whether labels are those of a language model that the user's module holds."""
    if not isinstance(labels, Dense | Ragged):
        return not isinstance(labels, dict | tuple)
    is_ids = labels.is_integer and len(labels.shape) == 1
    return is_ids or (task is Task.SEQUENCE and not labels.is_numeric)


def configured_head(head: Head, class_weight: Any, scale_target: Any, classes: Any) -> Head:
    """Return a copy of `head` with these arguments of `SKCompat` set on its outputs."""
    outputs: dict[Key, SingleHead] = {
        key: clone(output) for key, output in head.output_heads().items()
    }
    for key, given in _by_output("classes", classes, head, _takes_classes).items():
        outputs[key]._take_classes(given)
    for key, given in _by_output("class_weight", class_weight, head, _takes_class_weight).items():
        outputs[key].set_params(class_weight=given)

    regressors = [output for output in outputs.values() if isinstance(output, Numeric)]
    check_choice("scale_target", scale_target, ["auto", True, False])
    if not is_auto(scale_target) and scale_target and not regressors:
        raise ValueError("scale_target would be ignored: there is no regression output.")
    for h in regressors:
        h._set_scale_target(scale_target)
    if isinstance(head, Multi):
        return Multi(head.join_outputs(outputs), loss_weights=head.loss_weights)
    return outputs[None]


def _takes_classes(head: SingleHead) -> bool:
    return head.estimator_type == "classifier" or head.language_task is not None


def _takes_class_weight(head: SingleHead) -> bool:
    return "class_weight" in head.get_params(deep=False)


def _by_output(
    name: str, value: Any, head: Head, takes: Callable[[SingleHead], bool]
) -> dict[Key, Any]:
    """Give an argument to each output that `takes` it. With several, it may be a dict by output."""
    if value is None:
        return {}
    keys = [key for key, output in head.output_heads().items() if takes(output)]
    is_by_output = isinstance(head, Multi) and isinstance(value, dict)
    given = value if is_by_output else dict.fromkeys(keys, value)
    if not given or not given.keys() <= set(keys):
        raise ValueError(
            f"{name} would be ignored: it is for outputs with one class per row or step"
            + (f", which here are {keys}." if is_by_output else ".")
            + (" A head of your own needs an argument of this name." if name != "classes" else "")
        )
    return given


def implied_labels(
    n_rows: int,
    head: Head,
    classes: Any,
    donor: Head | None,
    first_output: Callable[[np.ndarray, Any], np.ndarray],
) -> tuple[np.ndarray, Any]:
    """Return a label for each row, and the classes.

    They are those of the `donor`, if there is one. If not, they suit the module's `first_output`,
    which takes a guess at both.
    """
    if isinstance(head, Multi) or isinstance(donor, Multi):
        raise ValueError(f"With several outputs, initialize needs labels. {_GIVE_LABELS}")
    is_classifier = isinstance(head, Classification)
    if isinstance(donor, SingleHead):
        shape = [size or 1 for size in donor.label_shape_]
        if is_classifier and isinstance(donor, Classification):
            classes = donor.classes_ if classes is None else classes
            return np.full((n_rows, *shape), classes[0]), classes
        return np.ones((n_rows, *shape)), classes
    if classes is None and is_classifier:
        classes = head.classes if head.n_classes is None else np.arange(head.n_classes)
    guess = [0, 1] if is_classifier and classes is None else classes
    output = first_output(np.full(n_rows, guess[0] if is_classifier else 1.0), guess)
    if not is_classifier:
        n_levels = np.size(getattr(head, "quantiles", 1))
        is_single = output[0].size == n_levels
        return np.ones(n_rows if is_single else (n_rows, *output.shape[1:])), classes
    if output.ndim > 2:
        raise ValueError(f"The module has classes for each step, and needs labels. {_GIVE_LABELS}")
    n_classes = max(output[0].size, 2)
    classes = np.arange(n_classes) if classes is None else classes
    if len(classes) != n_classes:
        raise ValueError(f"There are {len(classes)} classes, but the module has {n_classes}.")
    if list(classes) != sorted(classes):
        raise ValueError(
            f"The module's outputs stand for the classes in sorted order, and {list(classes)} is "
            f"not sorted. Leave classes out, and look the predicted numbers up in your list."
        )
    return np.full(n_rows, classes[0]), classes
