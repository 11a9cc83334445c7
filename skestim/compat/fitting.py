"""One call of `fit` or `partial_fit`: from X and y to a trained core."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from skestim.checks import check_choice, check_count, is_auto, is_same, unless_auto
from skestim.compat.features import Input, prepared
from skestim.compat.labels import (
    classes_to_stratify,
    configured_head,
)
from skestim.compat.settings import FitSettings
from skestim.compat.splitting import split_rows, stops_early
from skestim.compat.tables.encoder import TableEncoder
from skestim.estimator import Estimator
from skestim.inputs.arrays import ArrayInput
from skestim.inputs.examples import Examples
from skestim.inputs.nested import Tree, leaves, map_leaves
from skestim.inputs.parts import Dense
from skestim.inputs.source import Source
from skestim.model.warm_start import unfrozen
from skestim.nn.recipe import count_members, recipe_of
from skestim.runtime.precision import resolve_precision
from skestim.runtime.randomness import Purpose, derive, resolve_seed


@dataclass(frozen=True)
class Fitted:
    """All that a fit leaves behind.

    Attributes
    ----------
    core : Estimator
    inputs : tree of Input
    encode : any
        The argument that `inputs` were fitted with.
    split_seed : int
        It is kept, so that a warm fit validates on the rows that the first one held out.
    batch_size : int
    """

    core: Estimator
    inputs: Tree
    encode: Any
    split_seed: int
    batch_size: int = 1


class Fit:
    """One fit. It works on copies, so that the estimator named `owner` is unchanged on failure."""

    result: Fitted

    def __init__(
        self,
        owner: str,
        settings: FitSettings,
        core_params: dict[str, Any],
        examples: Examples,
        validation: Examples | None,
        previous: Fitted | None,
        partial: bool,
        classes: Any,
    ) -> None:
        self._settings, self._previous, self._partial = settings, previous, partial
        self._examples, self._validation = examples, validation
        self._owner = owner
        self._recipe = recipe_of(core_params["module"])
        self._core = self._make_core(core_params, classes)
        self._first_step = 0 if previous is None else previous.core.global_step_

    @property
    def has_stepped(self) -> bool:
        return getattr(self._core, "global_step_", 0) > self._first_step

    def run(
        self, hooks: list[Any], *, batch_size: int | None, steps: int | None, resume: bool | str
    ) -> None:
        settings, previous = self._settings, self._previous
        split_seed = self._split_seed() if previous is None else previous.split_seed
        training, validation = self._examples, self._validation
        stops = stops_early(
            settings,
            self._recipe,
            len(training),
            has_validation=validation is not None,
            partial=self._partial,
            steps=steps,
        )
        if stops and validation is None:
            training, validation = self._split(split_seed)

        inputs = self._inputs(training)
        training = self._encoded(training, inputs)
        if self._validation is not None:
            validation = self._encoded(self._validation, inputs, "X_val")
        elif validation is not None:
            validation = replace(validation, features=training.features)
        source = self._training_source(training, len(training), batch_size)
        source.encoding = [fitted.encoder._summary() for fitted in leaves(inputs) if fitted.encoder]
        size = source.rows_per_batch(len(training))
        self.result = Fitted(self._core, inputs, settings.encode, split_seed, size)
        held_out = None if validation is None else ArrayInput(validation, size, enlarge=True)
        arguments = self.train_arguments(held_out, len(training), stops=stops, steps=steps)
        self._core.train(source, **arguments, hooks=hooks, resume=resume)

    def prepare_for_blocks(self, n_rows: int) -> tuple[Examples, Callable[[Examples], Examples]]:
        """Treat the examples as a sample of `n_rows` rows. Return it encoded, and an encoder."""
        inputs = self._inputs(self._examples)
        sample = self._encoded(self._examples, inputs)
        size = self._training_source(sample, n_rows, None).rows_per_batch(n_rows)
        self.result = Fitted(self._core, inputs, self._settings.encode, self._split_seed(), size)
        return sample, lambda block: self._encoded(block, inputs)

    def train_arguments(
        self, validation: Source | None, n_rows: int, *, stops: bool, steps: int | None = None
    ) -> dict[str, Any]:
        """Return the arguments of the core's ``train``, with early stopping if it `stops`."""
        settings = self._settings
        # On one member's few rows, a metric such as F1 is too coarse to pick an epoch by.
        by_loss = settings.scoring is None or (validation is not None and validation.by_member)
        return {
            "epochs": self._n_epochs(n_rows, self.result.batch_size) if steps is None else None,
            "steps": steps,
            "eval_input_fn": validation,
            "patience": unless_auto(settings.patience, self._recipe.patience) if stops else None,
            "monitor": unless_auto(settings.monitor, "loss" if by_loss else settings.scoring),
        }

    def _encoded(self, examples: Examples, inputs: Tree, name: str = "X") -> Examples:
        return replace(examples, features=prepared(examples.features, inputs, self._owner, name))

    def _make_core(self, params: dict[str, Any], classes: Any) -> Estimator:
        class_weight, scale_target = self._settings.class_weight, self._settings.scale_target
        if self._partial and isinstance(class_weight, str):
            raise ValueError(
                f"class_weight={class_weight!r} needs all the data, and partial_fit sees a part. "
                f"Give a dict, such as sklearn.utils.class_weight.compute_class_weight finds."
            )
        params["head"] = configured_head(params["head"], class_weight, scale_target, classes)
        if not self._partial and is_auto(params["schedule"]):
            shape = {"warmup": self._recipe.warmup, **(params["schedule_params"] or {})}
            params.update(schedule="cosine", schedule_params=shape)
        if self._previous is None:
            return Estimator(**params)
        core = copy.copy(self._previous.core)
        core.__dict__.update(params)
        if not self._partial:
            progress = replace(core._state.progress, schedule={}, mean_weights={})
            core._state = replace(core._state, progress=progress)
        return core

    def _split_seed(self) -> int:
        random_state = self._core.random_state
        if random_state is None and (self._core.model_dir is not None or self._core.distributed):
            # A resumed fit, or another process, must find the same split before it learns the seed.
            random_state = 0
        return derive(resolve_seed(random_state), Purpose.SPLIT)

    def _split(self, seed: int) -> tuple[Examples, Examples]:
        examples = self._examples
        fraction = unless_auto(self._settings.validation_fraction, self._recipe.validation_fraction)
        classes = classes_to_stratify(self._core.head, examples.labels)
        n_members = count_members(self._core.module, self._core.module_params)
        kept, held = split_rows(examples.row_numbers(), fraction, seed, classes, n_members)
        return examples.subset(kept), examples.subset(held)

    def _inputs(self, training: Examples) -> Tree:
        encode = self._settings.encode
        if self._previous is not None:
            if not is_same(encode, self._previous.encode):
                raise ValueError(
                    "encode has changed, and a trained model cannot follow. Fit afresh."
                )
            return self._previous.inputs

        is_custom = isinstance(encode, TableEncoder)
        if not is_custom:
            check_choice("encode", encode, ["auto", True, False])
        has_table = any(isinstance(part, Dense) for part in leaves(training.features))
        if encode and not is_auto(encode) and not has_table:
            raise ValueError(
                "encode would be ignored: X is sparse or ragged, and not a dense table."
            )
        encoder = copy.copy(encode) if is_custom else TableEncoder(keep_constant=self._partial)
        encoder.dtype = np.float64 if self._is_float64() else np.float32
        always, weights = unless_auto(encode, self._recipe.tabular), training.row_weights()
        inputs = map_leaves(
            lambda part: Input.fit(part, weights, encoder if encode else None, bool(always)),
            training.features,
        )
        return inputs if is_custom else self._inputs_of_warm_start(inputs)

    def _inputs_of_warm_start(self, inputs: Tree) -> Tree:
        """Reuse the encoding that `warm_start_from` was trained with, if the columns match."""
        donor = getattr(unfrozen(self._core.warm_start_from), "_fitted", None)

        if donor is None:
            return inputs

        def outline(fitted: Input) -> Any:
            return [fitted.layout.shape, set(fitted.layout.columns or ()), fitted.encoder is None]

        same_layout = map_leaves(outline, donor.inputs) == map_leaves(outline, inputs)
        return copy.deepcopy(donor.inputs) if same_layout else inputs

    def _is_float64(self) -> bool:
        module, dtype = self._core.module, resolve_precision(self._core.precision).weights
        if dtype is None and isinstance(module, torch.nn.Module):
            dtype = next((weight.dtype for weight in module.parameters()), None)
        return dtype == torch.float64

    def _training_source(
        self, training: Examples, n_rows: int, batch_size: int | None
    ) -> ArrayInput:
        settings = self._settings
        shuffle = check_choice("shuffle", settings.shuffle, [True, False])
        if batch_size is not None:
            return ArrayInput(training, batch_size, shuffle=shuffle)
        steps = settings.steps_per_epoch
        default = self._recipe.batch_size(n_rows) if steps is None else None
        return ArrayInput(training, unless_auto(settings.batch_size, default), steps, shuffle)

    def _n_epochs(self, n_rows: int, batch_size: int) -> int:
        if self._partial:
            return 1
        default = self._recipe.n_epochs(n_rows, math.ceil(n_rows / batch_size))
        return check_count("max_epochs", unless_auto(self._settings.max_epochs, default))
