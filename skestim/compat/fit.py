"""One call of `fit` or `partial_fit`: from X and y to a trained core."""

import copy
import math
import warnings
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from skestim.analysis.background import Summary, summarise
from skestim.analysis.calibration import Calibration
from skestim.arguments import unwrapped
from skestim.checks import check_choice, check_count, is_auto, is_same, unless_auto
from skestim.compat import leaks
from skestim.compat.copies import copies_of
from skestim.compat.features import fit_inputs, takes_ids
from skestim.compat.known import Known, may_turn_raw
from skestim.compat.reader import encoded
from skestim.compat.rehearsal import with_rehearsed_rows
from skestim.compat.retraining import learn_new_features, unwatched
from skestim.compat.splitting import (
    FitSettings,
    Groups,
    count_rows,
    is_splitter,
    split_groups,
    split_rows,
    split_with,
    stops_early,
)
from skestim.core.estimator import (
    Estimator,
    continued,
    forked_rng,
    initialize,
    placed_model,
    reviewed,
    trained_state,
)
from skestim.core.replicas import Replicas
from skestim.heads.base import LabelledOutput
from skestim.heads.choosing import configured_head
from skestim.hooks.protocol import Validate, as_list
from skestim.inputs.arrays import evaluation_source, is_stream, training_source
from skestim.inputs.examples import Examples
from skestim.inputs.nested import Key, Tree, leaves, map_leaves
from skestim.inputs.parts import Part
from skestim.inputs.source import RowSource, Source
from skestim.integrations.protocols import Task
from skestim.model.inference import labelled_outputs
from skestim.model.modules import declared_members, members_of
from skestim.objects.user_code import is_ours
from skestim.optim.options import needs_no_schedule
from skestim.recipe import recipe_of
from skestim.runtime.randomness import Purpose, derive, resolve_seed
from skestim.storage.checkpoint_files import class_to_continue, is_from_earlier_format
from skestim.storage.first_network import SECOND_RECIPE
from skestim.tabular.network import TabularNet
from skestim.tabular.recipe import TabularRecipe

SuitModule = Callable[[Estimator, Tree, Tree, bool], None]
"""Changes a core's module, given X, how X is encoded, and whether it is trained already."""

_SHARE_FOR_NEWEST = 0.5  # Of the epochs of a fit that was validated on its newest rows.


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
    calibration : Calibration or None
        The model's errors on rows that it has not trained on.
    summary : Summary or None
        Of the encoded table, if X was one, for `explain` to compare rows with.
    """

    core: Estimator
    inputs: Tree
    encode: Any
    split_seed: int
    batch_size: int = 1
    calibration: Calibration | None = None
    summary: Summary | None = None

    @property
    def layouts(self) -> Tree:
        """The `Layout` of each input."""
        return map_leaves(lambda fitted: fitted.layout, self.inputs)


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
        resume: bool | str,
        suit_module: SuitModule,
        known: Known,
    ) -> None:
        trained = None if previous is None else previous.core
        resumed_dir = core_params["model_dir"] if resume is True else None
        self._builds = class_to_continue(
            core_params["module"], trained and trained.module_, resumed_dir
        )
        self._suit_module, self._resume = suit_module, resume
        self._is_earlier = is_from_earlier_format(resumed_dir, core_params["warm_start_from"])
        self._settings, self._previous, self._partial = settings, previous, partial
        self._examples, self._validation = examples, validation
        self._owner, self._known = owner, known
        self._recipe = recipe_of(self._builds, known.traits)
        if self._is_earlier and self._recipe is TabularNet.recipe:
            self._recipe = SECOND_RECIPE
        self._core = self._make_core(core_params, classes)
        self._first_step = 0 if previous is None else previous.core.global_step_
        self.goes_on = previous is not None
        if previous is not None:
            self.result = previous

    @property
    def has_stepped(self) -> bool:
        return getattr(self._core, "global_step_", 0) > self._first_step

    def run(
        self,
        hooks: list[Any],
        *,
        batch_size: int | None,
        steps: int | None = None,
        given: tuple[Any, Any, Any] = (None, None, None),
    ) -> None:
        """Train. `given` has X, y and the groups as the user gave them, to split by."""
        if self._has_nothing_to_learn():
            if self._previous is None:
                self.initialize()
            return
        if self._builds_elsewhere():
            self._trial(device="cpu", distributed=False)
        split_seed = self._split_seed() if self._previous is None else self._previous.split_seed
        stops = self._stops_early(steps)
        training, validation = self._split(split_seed, *given, stops=stops)

        inputs, is_by_time = self._inputs(training), False
        training = self._encoded(training, inputs)
        if self._validation is not None:
            validation = self._encoded(self._validation, inputs, "X_val")
            leaks.warn_of_other_scale(self._examples.features, self._validation.features)
        elif validation is not None:
            validation = training.subset(validation.row_numbers())
            splitter, features = self._settings.validation_fraction, self._examples.features
            if is_splitter(splitter):
                is_by_time = leaks.is_by_time(splitter, features, training, validation, inputs)
            elif training.groups is None and self._previous is None:
                leaks.warn_of_repeated_ids(features, inputs)

        taught = self._with_rehearsal(training, inputs)
        source = self._training_source(taught, len(taught), batch_size)
        source.encoding = [part.encoding.summary() for part in leaves(inputs) if part.encoding]
        size = source.rows_per_batch(len(taught))
        self.result = self._result(inputs, taught, split_seed, size)
        held_out = None if validation is None else evaluation_source(validation, size)
        arguments = self.train_arguments(held_out, len(taught), stops=stops, steps=steps)
        if not len(training) and steps is None and self._has_auto_schedule:
            self._core.schedule, self._core.schedule_params = "constant", None  # No end is known.
        if arguments["epochs"] != 1:
            source.rewind()  # Each epoch is to start from its own seed.
        with reviewed(self._core, self._known):
            self._core.train(source, **arguments, hooks=hooks, resume=self._resume)

        if is_by_time and isinstance(self._recipe, TabularRecipe):
            assert validation is not None
            self._calibrate(training, validation)
            training, validation = self._learn_from_newest(arguments["epochs"], batch_size), None
        if not self._partial and len(training):  # A dataset with no length may have no end.
            every_row = replace(training, rows=self._examples.rows)
            self.finish(lambda: [evaluation_source(every_row, size)], Replicas())
        if validation is not None and not is_stream(validation):  # A stream may be used up.
            self._calibrate(training, validation)

    def _with_rehearsal(self, training: Examples, inputs: Tree) -> Examples:
        """Return the rows to train on. For the default network, a warm fit adds earlier ones."""
        summary = None if self._previous is None or self._partial else self._previous.summary
        if summary is None or not takes_ids(self._core, self._recipe):
            return training
        return with_rehearsed_rows(training, placed_model(self._core), inputs, summary)

    def _learn_from_newest(self, n_epochs: int | None, batch_size: int | None) -> Examples:
        """Train on with the validation rows too. Return all the rows, encoded."""
        examples, n_epochs = self._examples, n_epochs or len(self._core.history_)
        with unwatched(self._core) as twin:
            result = self._grown(self.result, twin, examples)
            self._suit_module(twin, examples.features, result.inputs, True)
            examples = self._encoded(examples, result.inputs)
            source = self._training_source(examples, len(examples), batch_size)
            twin.train(source, epochs=math.ceil(n_epochs * _SHARE_FOR_NEWEST))
        # The scores still hold, but no later fit can hold the same rows out.
        calibration = result.calibration and replace(result.calibration, digest="")
        summary = summarise(examples, result.inputs, result.summary if self._previous else None)
        self.result = replace(result, calibration=calibration, summary=summary)
        return examples

    def _grown(self, fitted: Fitted, core: Estimator, examples: Examples) -> Fitted:
        """Extend a fit by what is new in more rows, and with it the module of `core`."""
        can_grow = takes_ids(core, self._recipe)
        growth = learn_new_features(core, fitted.inputs, examples, self._owner, takes_ids=can_grow)
        if growth is None:
            return fitted
        places, summary = growth.places(), fitted.summary
        return replace(
            fitted,
            inputs=growth.inputs,
            calibration=fitted.calibration and fitted.calibration.moved(places),
            summary=summary
            and summary.moved(places, growth.earlier_row(), fitted.inputs, growth.inputs),
        )

    def _has_nothing_to_learn(self) -> bool:
        """Tell whether this is a pretrained encoder with no loss, which is used as it is."""
        core = self._core
        if self._known.traits.task is not Task.EMBED or core.head.is_supervised:
            return False
        is_fixed = getattr(core.head, "loss", None) is None and core.train_step is None
        if is_fixed and not is_auto(core.lr):
            raise ValueError("lr would be ignored: an encoder is trained only if you give a loss.")
        return is_fixed

    def _builds_elsewhere(self) -> bool:
        """Tell whether other processes are to build a module that this one has yet to review."""
        core = self._core
        is_shared = core.distributed or isinstance(core.device, list | tuple)
        is_unseen = not self._known.is_seen and not is_ours(unwrapped(core.module))
        return is_shared and self._previous is None and (is_unseen or may_turn_raw(core.head))

    def _trial(self, **arguments: Any) -> Estimator:
        """Return a core that has been built as this one would be."""
        trial = copy.copy(self)
        trial._core = copy.copy(self._core)
        trial._core.set_params(**arguments)
        with warnings.catch_warnings(action="ignore"):  # The real fit gives them.
            trial.initialize()
        return trial._core

    def _stops_early(self, steps: int | None) -> bool:
        may_split = self._may_hold_out() and self._has_rows_to_spare()
        return stops_early(
            self._settings,
            self._recipe,
            count_rows(self._examples, self._recipe) if may_split else 0,
            has_validation=self._validation is not None,
            partial=self._partial,
            steps=steps,
            is_asked_for=any(isinstance(hook, Validate) for hook in as_list(self._core.hooks)),
        )

    def finish(self, sources: Callable[[], Iterable[Source]], replicas: Replicas) -> None:
        """Let the head see the trained module's outputs for all rows, if it asks for them."""
        core, model = self._core, placed_model(self._core)

        def rows_of(key: Key) -> Generator[LabelledOutput, None, None]:
            with forked_rng(core, derive(trained_state(core).progress.seed, Purpose.VALIDATION)):
                for source in sources():
                    yield from replicas.pooled(labelled_outputs(model, source, key))

        model.head.finish_fit(rows_of)

    def _calibrate(self, training: Examples, validation: Examples) -> None:
        is_split = self._validation is None
        model, size = placed_model(self._core), self.result.batch_size
        with forked_rng(self._core, 0):  # A module may draw numbers.
            calibration = Calibration.measure(model, validation, self.result.inputs, size, training)
        if calibration is not None and is_split and self._previous is not None:
            # An earlier fit may have trained on these rows, unless it held out the very same. So
            # their errors can show that the model has got worse, and not that it has got better.
            before = self._previous.calibration
            if before is None or (
                before.digest != calibration.digest and not calibration.is_as_wide_as(before)
            ):
                calibration = before
        self.result = replace(self.result, calibration=calibration)

    def initialize(self) -> Source:
        """Build the model, with no training. Return the examples as a source."""
        inputs = self._inputs(self._examples)
        examples = self._encoded(self._examples, inputs)
        source = self._training_source(examples, len(examples), None)
        size = source.rows_per_batch(len(examples))
        self.result = self._result(inputs, examples, self._split_seed(), size)
        with reviewed(self._core, self._known):
            initialize(self._core, source)
        return source

    def prepare_for_blocks(self, n_rows: int) -> tuple[Examples, Callable[[Examples], Examples]]:
        """Treat the examples as a sample of `n_rows` rows. Return it encoded, and an encoder."""
        inputs = self._inputs(self._examples)
        sample = self._encoded(self._examples, inputs)
        size = self._training_source(sample, n_rows, None).rows_per_batch(n_rows)
        self.result = self._result(inputs, sample, self._split_seed(), size)
        return sample, lambda block: self._encoded(block, inputs)

    def train_arguments(
        self, validation: Source | None, n_rows: int, *, stops: bool, steps: int | None = None
    ) -> dict[str, Any]:
        """Return the arguments of the core's ``train``, with early stopping if it `stops`."""
        settings = self._settings
        # On one member's few rows, a metric such as F1 is too coarse to pick an epoch by.
        by_loss = settings.scoring is None or (validation is not None and validation.by_member)
        patience = settings.patience
        if not is_auto(settings.max_epochs) or steps is not None:
            # The recipe's `late_patience` is not to shorten a fit whose length the user has set.
            patience = unless_auto(patience, self._recipe.patience)
        return {
            "epochs": self._n_epochs(n_rows, self.result.batch_size) if steps is None else None,
            "steps": steps,
            "eval_input_fn": validation,
            "patience": patience if stops else None,
            "monitor": unless_auto(settings.monitor, "loss" if by_loss else settings.scoring),
        }

    def _result(self, inputs: Tree, examples: Examples, split_seed: int, size: int) -> Fitted:
        summary = self._previous.summary if self._previous and self._partial else None
        if self._core.head.is_supervised:  # All rows count, also those held out.
            rows = self._examples.rows
            if rows is not None:  # Any rehearsed rows come after those that were given.
                n_given, n_rows = (len(leaves(x.features)[0]) for x in (self._examples, examples))
                rows = np.append(rows, np.arange(n_given, n_rows))
            summary = summarise(replace(examples, rows=rows), inputs, summary)
        # A warm fit keeps the earlier scores, unless it measures some of its own.
        scores = self._previous.calibration if self._previous and not self._partial else None
        return Fitted(self._core, inputs, self._settings.encode, split_seed, size, scores, summary)

    def _encoded(self, examples: Examples, inputs: Tree, name: str = "X") -> Examples:
        return encoded(examples, inputs, self._owner, name, self._core.head.language_task)

    def _may_hold_out(self) -> bool:
        """Tell whether early stopping is to take validation rows of its own accord."""
        core = self._core
        traits = self._known.traits
        if is_stream(self._examples) or (traits.has_own_step and not traits.has_own_validation):
            return False
        # With no labels, the loss may mean nothing without the user's own step or views.
        needs_training = core.batch_transform or (
            core.train_step and not getattr(core.head, "loss", None)
        )
        return bool(core.head.is_supervised or not needs_training)

    def _make_core(self, params: dict[str, Any], classes: Any) -> Estimator:
        class_weight, scale_target = self._settings.class_weight, self._settings.scale_target
        if self._partial and isinstance(class_weight, str):
            raise ValueError(
                f"class_weight={class_weight!r} needs all the data, and partial_fit sees a part. "
                f"Give a dict, such as sklearn.utils.class_weight.compute_class_weight finds."
            )
        params["head"] = configured_head(params["head"], class_weight, scale_target, classes)
        self._has_auto_schedule = is_auto(params["schedule"]) and not params["schedule_params"]
        is_planned = not self._partial and not needs_no_schedule(params["optimizer"])
        is_planned &= not self._known.traits.has_own_optimizer
        if is_planned and is_auto(params["schedule"]):
            shape = {"warmup": self._recipe.warmup, **(params["schedule_params"] or {})}
            params.update(schedule="cosine", schedule_params=shape)
        if self._previous is None:
            return Estimator(**params)
        return continued(self._previous.core, params, restarts=not self._partial)

    def _split_seed(self) -> int:
        random_state = self._core.random_state
        if random_state is None and (self._core.model_dir is not None or self._core.distributed):
            # A resumed fit, or another process, must find the same split before it learns the seed.
            random_state = 0
        return derive(resolve_seed(random_state), Purpose.SPLIT)

    def _has_rows_to_spare(self) -> bool:
        """Tell whether the classes are large enough to hold rows out of."""
        classes = self._core.head.strata_of(self._examples.labels)
        if classes is None:
            return True
        rows = self._examples.row_numbers()
        return len(rows) > len(np.unique(classes[rows])) * self._recipe.class_rows_to_validate

    def _split(
        self, seed: int, X: Any, y: Any, given_groups: Any, *, stops: bool
    ) -> tuple[Examples, Examples | None]:
        """Return the rows to train on, and those to validate on."""
        examples, n_rows = self._examples, len(leaves(self._examples.features)[0])
        groups = None if given_groups is None else Groups.read(given_groups, n_rows)
        if not stops or self._validation is not None:
            return examples, self._validation
        if is_stream(examples):
            raise ValueError(
                "X is an IterableDataset, which has no length or index to hold rows out by. Give "
                "another dataset as X_val, or leave early stopping and its settings unset."
            )
        fraction = unless_auto(self._settings.validation_fraction, self._recipe.validation_fraction)
        classes = self._core.head.strata_of(examples.labels)
        n_members = self._count_members()
        rows = examples.row_numbers()
        if is_splitter(fraction):
            # A splitter may read a column of dates, but cannot count the rows of nested data.
            X = X if isinstance(examples.features, Part) else np.arange(n_rows)
            y = classes if classes is not None else y if isinstance(examples.labels, Part) else None
            in_use = np.isin(np.arange(n_rows), rows)
            split = split_with(fraction, X, y, groups, in_use, seed, n_members)
        elif (groups := groups or self._copies()) is None:
            split = split_rows(rows, fraction, seed, classes, n_members)
        else:
            split = split_groups(rows, fraction, seed, classes, n_members, groups)
        examples = replace(examples, groups=None if groups is None else groups.codes)
        return examples.subset(split.training), examples.subset(split.validation)

    def _copies(self) -> Groups | None:
        codes = None if self._is_earlier else copies_of(self._examples)
        return None if codes is None else Groups(codes, codes)

    def _count_members(self) -> int:
        """Return the size of the ensemble. A module whose arguments do not tell is built once."""
        if self._previous is not None:
            return members_of(self._previous.core.module_)
        if (declared := declared_members(self._builds, self._core.module_params)) is not None:
            return declared
        return members_of(self._trial().module_)

    def _inputs(self, training: Examples) -> Tree:
        """Settle how X is encoded, and with that what depends on the encoding in the module."""
        core, previous, encode = self._core, self._previous, self._settings.encode
        if previous is None:
            recipe, traits = self._recipe, self._known.traits
            design = {"partial": self._partial, "is_earlier": self._is_earlier}
            inputs = fit_inputs(training, encode, core, recipe, traits, **design)
        elif is_same(encode, previous.encode):
            self._previous = self._grown(previous, core, training)
            inputs = self._previous.inputs
        else:
            raise ValueError("encode has changed, and a trained model cannot follow. Fit afresh.")
        self._suit_module(core, training.features, inputs, previous is not None)
        return inputs

    def _training_source(
        self, training: Examples, n_rows: int, batch_size: int | None
    ) -> RowSource:
        """Return the batches. `n_rows` is zero for a dataset that does not tell its length."""
        settings = self._settings
        shuffle = check_choice("shuffle", settings.shuffle, [True, False])
        if batch_size is not None:
            return training_source(training, batch_size, None, shuffle=shuffle)
        steps = settings.steps_per_epoch
        default = self._recipe.batch_size(n_rows) if steps is None and n_rows else None
        size = unless_auto(settings.batch_size, default)
        balanced = self._recipe.balances_batches and is_auto(settings.batch_size)
        return training_source(training, size, steps, shuffle=shuffle, balanced=balanced)

    def _n_epochs(self, n_rows: int, batch_size: int) -> int:
        if self._partial:
            return 1
        recipe = self._recipe
        default = (
            recipe.n_epochs(n_rows, math.ceil(n_rows / batch_size)) if n_rows else recipe.epochs
        )
        return check_count("max_epochs", unless_auto(self._settings.max_epochs, default))
