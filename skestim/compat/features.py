"""Read X, and settle how a new fit encodes it."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from skestim.arguments import signature_of, unwrapped
from skestim.checks import is_auto, unless_auto
from skestim.core.estimator import Estimator
from skestim.inputs.datasets import DatasetRows
from skestim.inputs.examples import Examples
from skestim.inputs.nested import Tree, describe, leaves, map_leaves, matched
from skestim.inputs.parts import Dense, Part
from skestim.inputs.reading import read_table, read_tree
from skestim.inputs.schema import without_keyword
from skestim.integrations.protocols import Traits
from skestim.model.warm_start import unfrozen
from skestim.recipe import Recipe
from skestim.runtime.devices import resolve_precision
from skestim.tables.encoder import TableEncoder
from skestim.tables.inputs import Input, TextInput, has_text
from skestim.tables.layout import Layout
from skestim.tables.pretrained import Unencoded, fit_pretrained
from skestim.tables.table import Table
from skestim.tables.texts import holds_texts, read_texts


def read_features(X: Any, name: str = "X") -> Tree:
    """Read X into parts, with frames still as they are."""
    if X is None:
        raise ValueError(f"{name} is None.")
    if (texts := read_texts(X, name)) is not None:
        return texts
    features = read_tree(X, name, read_input)
    if isinstance(features, Part):
        Layout.check_matrix(features)
    return features


def read_input(data: Any, name: str) -> Part:
    """Read one input of X."""
    part = read_table(data, name)
    # The same `Table` goes to `Input.fit` and to `prepare`, so that its text is parsed once.
    if (
        isinstance(part, Dense)
        and len(part.shape) == 1
        and (part.frame is not None or not part.is_numeric)
    ):
        return Table.of(part)
    return part


def prepared(features: Tree, inputs: Tree, owner: str, name: str = "X") -> Tree:
    """Check and encode each input."""
    if isinstance(inputs, Input):
        features = without_keyword(features, inputs.layout.keyword)
    features = matched(features, inputs, name)
    return map_leaves(lambda part, fitted: fitted.prepare(part, owner), features, inputs)


def fit_inputs(
    training: Examples,
    encode: Any,
    core: Estimator,
    recipe: Recipe,
    traits: Traits,
    *,
    partial: bool,
    is_earlier: bool,
) -> Tree:
    """Return an `Input` for each part of X. `is_earlier` is as for `KindInference`."""
    features, design = training.features, {"partial": partial, "is_earlier": is_earlier}
    if isinstance(features, Unencoded):
        return fit_pretrained(encode, features, training.labels, traits)
    if traits.task is not None and not isinstance(training, DatasetRows):
        _check_encoded(features)
    if not isinstance(encode, dict):
        inputs = _fit_tables(training, encode, core, recipe, **design)
        return inputs if isinstance(encode, TableEncoder) else _as_in_warm_start(inputs, core)
    if not isinstance(features, dict) or not encode.keys() <= features.keys():
        raise ValueError(f"encode has entries for {list(encode)}, but X is {describe(features)}.")
    inputs = {}
    for key, part in features.items():
        own = encode.get(key, "auto")
        if isinstance(part, Unencoded):
            inputs[key] = fit_pretrained(own, part, None, replace(traits, labels_tokens=False))
        else:
            inputs[key] = _fit_tables(replace(training, features=part), own, core, recipe, **design)
    has_encoder = any(isinstance(own, TableEncoder) for own in encode.values())
    return inputs if has_encoder else _as_in_warm_start(inputs, core)


def _check_encoded(features: Tree) -> None:
    """Refuse texts and other objects, for a model that takes the numbers of its own encoder."""
    for part in leaves(features):
        if not isinstance(part, Unencoded) and has_text(part):
            raise ValueError(
                f"{part.name} holds raw texts or images, and the module takes numbers. Give the "
                f"estimator the model's tokenizer or image processor, as in encode=tokenizer."
            )


def _fit_tables(
    training: Examples,
    encode: Any,
    core: Estimator,
    recipe: Recipe,
    *,
    partial: bool,
    is_earlier: bool,
) -> Tree:
    is_custom = isinstance(encode, TableEncoder)
    if not is_custom and encode not in ("auto", True, False):
        raise ValueError(
            f'encode must be one of "auto", True, False, a TableEncoder, a tokenizer or an image '
            f"processor, or a dict of these by input, got {encode!r:.80}."
        )
    features = training.features
    takes_texts = recipe.takes_texts or getattr(unwrapped(core.module), "accepts_sparse", False)
    if takes_texts and encode in ("auto", True) and holds_texts(features):
        weights = training.row_weights()
        return TextInput.of(features, weights, expects_more=partial, keeps_marks=not is_earlier)
    has_table = any(isinstance(part, Dense) for part in leaves(features))
    if encode and not is_auto(encode) and not has_table:
        raise ValueError("encode would be ignored: X is sparse or ragged, and not a dense table.")
    encoder = copy.copy(encode) if is_custom else TableEncoder(keep_constant=partial)
    encoder.dtype = np.float64 if _is_float64(core) else np.float32
    always, weights = bool(unless_auto(encode, recipe.encode)), training.row_weights()
    design = {"with_ids": takes_ids(core, recipe), "is_earlier": is_earlier}
    inputs = map_leaves(
        lambda part: Input.fit(part, weights, encoder if encode else None, always, **design),
        features,
    )
    return _with_free_lengths(inputs)


def takes_ids(core: Estimator, recipe: Recipe) -> bool:
    """Tell whether the module gets the features that the default network does."""
    # A transform might mix ids, or add noise to them.
    return recipe.takes_ids and _gets_schema(core) and core.batch_transform is None


def _gets_schema(core: Estimator) -> bool:
    """Tell whether the module is yet to be built, and will be told what its columns are."""
    if isinstance(core.module, torch.nn.Module):
        return False
    given = {**getattr(core.module, "keywords", {}), **(core.module_params or {})}
    takes_schema = "schema" in signature_of(core.module).parameters
    if not (takes_schema or isinstance(unwrapped(core.module), type)):
        raise TypeError(
            "The factory's recipe has takes_ids=True, so the module needs to know what its columns "
            "are. Give the factory an argument named schema, and pass that on."
        )
    return takes_schema and "schema" not in given


def _as_in_warm_start(inputs: Tree, core: Estimator) -> Tree:
    """Reuse the encoding that `warm_start_from` was trained with, if the columns match."""
    donor = getattr(unfrozen(core.warm_start_from), "_fitted", None)
    if donor is None:
        return inputs

    def outline(fitted: Input) -> Any:
        if isinstance(fitted, TextInput):
            return "texts"
        if type(fitted) is not Input:
            return [type(fitted), getattr(fitted, "form", None)]
        return [fitted.layout.shape, set(fitted.layout.columns or ()), fitted.encoder is None]

    same_layout = map_leaves(outline, donor.inputs) == map_leaves(outline, inputs)
    if not same_layout:
        return inputs

    def chosen(theirs: Input, own: Input) -> Input:
        return own if hasattr(own, "pretrained") else copy.deepcopy(theirs)

    return map_leaves(chosen, donor.inputs, inputs)


def _is_float64(core: Estimator) -> bool:
    dtype = resolve_precision(core.precision).weights
    if dtype is None and isinstance(core.module, torch.nn.Module):
        dtype = next((weight.dtype for weight in core.module.parameters()), None)
    return dtype == torch.float64


def _with_free_lengths(inputs: Tree) -> Tree:
    """Let token ids that come with a mask have any length, as a tokenizer pads them anew."""
    if not isinstance(inputs, dict) or not isinstance(inputs.get("attention_mask"), Input):
        return inputs
    shape = inputs["attention_mask"].layout.shape

    def freed(fitted: Tree) -> Tree:
        is_tokens = isinstance(fitted, Input) and fitted.layout == Layout(shape, None)
        return Input(Layout((None,), None), None) if is_tokens and not fitted.encoder else fitted

    return {name: freed(fitted) for name, fitted in inputs.items()} if len(shape) == 1 else inputs
