"""Export a model, and check the result against the model before it is written."""

import copy
import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from skestim.checks import import_extra
from skestim.compat.features import read_features
from skestim.compat.predictor import core_settings, fit_result, responses
from skestim.compat.skcompat import SKCompat
from skestim.core.estimator import placed_model
from skestim.core.params import EXPORTERS
from skestim.export.graph import exported, output_names, plain_labels
from skestim.export.ports import Arrays, ports_of
from skestim.inputs.arrays import array_input_fn
from skestim.inputs.nested import Tree, children, leaves, map_leaves, matched
from skestim.layers import SparseLinear
from skestim.model import inference
from skestim.model.model import Model
from skestim.runtime.torch_settings import with_torch_defaults
from skestim.storage.files import write_whole

_EXAMPLE_ROWS = 3
_CHECKED_ROWS = (1, 37)
_TOLERANCE = 1e-3


@with_torch_defaults
def to_onnx(estimator: Any, path: Any, X: Any) -> None:
    """Do the work of `Exportable.to_onnx`."""
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx")
    is_compat = isinstance(estimator, SKCompat)
    estimator, core = _copy_on_cpu(estimator)
    model = _copy_for_export(placed_model(core))
    ports = ports_of(model, fit_result(estimator).inputs if is_compat else None)
    rng = np.random.default_rng(0)

    def random_rows(n_rows: int) -> Tree:
        return map_leaves(lambda port: port.random_rows(n_rows, rng), ports)

    def expected(rows: Any) -> dict[str, Tree]:
        methods = ["predict", "predict_proba"]
        if is_compat:
            return responses(estimator, rows, methods)
        source: Any = array_input_fn(rows)
        return next(inference.responses(placed_model(core), source, methods, lazily=False))

    trials = list(map(random_rows, _CHECKED_ROWS)) if X is None else [X]
    try:
        with _reading_quietly(X is None):
            results = list(map(expected, trials))
    except Exception as error:
        if X is None:
            error.add_note("These rows were made up to check the export. Pass real ones as X.")
        raise
    with _reading_quietly(True):  # What there is to say of X has been said.
        example = _arrays(ports, random_rows(_EXAMPLE_ROWS))
        feeds = [_arrays(ports, rows) for rows in trials]
    content, served = _export_and_run(model, ports, example, feeds)
    for result, outputs in zip(results, served, strict=True):
        _compare(model, result, dict(zip(output_names(model), outputs, strict=True)))
    write_whole(Path(path), lambda file: file.write(content))


EXPORTERS["onnx"] = to_onnx


def _copy_on_cpu(estimator: Any) -> tuple[Any, Any]:
    """Return a copy and its core. The file is checked against it, since a GPU may round to TF32."""
    core = estimator = copy.deepcopy(estimator)
    if isinstance(estimator, SKCompat):
        core = estimator.estimator_
        core_settings(estimator).device = "cpu"
    core.device = "cpu"
    return estimator, core


def _export_and_run(
    model: Model, ports: Tree, example: Arrays, feeds: list[Arrays]
) -> tuple[bytes, list[Any]]:
    """Return the content of the file, and onnxruntime's outputs for each of the `feeds`."""
    runtime = import_extra("onnxruntime", "onnx")
    try:
        proto = exported(model, ports, example)
        _add_classes(proto, model)
        content = proto.SerializeToString()
        options = runtime.SessionOptions()
        options.log_severity_level = 4
        session = runtime.InferenceSession(content, options, ["CPUExecutionProvider"])
        return content, [session.run(None, feed) for feed in feeds]
    except Exception as error:
        raise ValueError(
            f"This model cannot be exported to ONNX: {_root_cause(error)}\nThe module must take "
            f"any number of rows (write x.shape[0] for len(x)), must not branch on the values of "
            f"tensors, and must use operators that onnxruntime has in its dtype."
        ) from error


@contextmanager
def _reading_quietly(quietly: bool) -> Iterator[None]:
    """Hide the encoder's warnings: made-up rows have unknown and missing values on purpose."""
    with warnings.catch_warnings():
        if quietly:
            warnings.filterwarnings("ignore", module=r"skestim\.tables")
        yield


def _copy_for_export(model: Model) -> Model:
    copied = copy.deepcopy(model)
    for layer in copied.module.eval().modules():
        if isinstance(layer, SparseLinear):
            layer.sparse = False
    return copied


def _arrays(ports: Tree, X: Any) -> Arrays:
    parts = matched(read_features(X), ports, "X")
    by_port = [port.arrays(part) for port, part in zip(leaves(ports), leaves(parts), strict=True)]
    arrays = {name: values for port_arrays in by_port for name, values in port_arrays.items()}
    if len(arrays) < sum(map(len, by_port)):
        raise ValueError(f"Two inputs would have the same name, among {list(arrays)}. Rename one.")
    return arrays


def _add_classes(proto: Any, model: Model) -> None:
    """Record in the metadata which class each column of probabilities stands for."""
    for name, (key, method) in output_names(model).items():
        if method == "predict_proba":
            classes = plain_labels(model.head.output_heads()[key].classes_).tolist()
            proto.metadata_props.add(key=f"{name}_classes", value=json.dumps(classes))


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).strip().partition("\n")[0][:300]


def _compare(model: Model, expected: dict[str, Tree], served: Arrays) -> None:
    heads = model.head.output_heads()
    for name, (key, method) in output_names(model).items():
        wanted, actual = children(expected[method])[key], served[name]
        if isinstance(wanted, list):  # Sequences, which come back padded.
            actual = np.concatenate(
                [row[: len(real)] for row, real in zip(actual, wanted, strict=True)]
            )
            wanted = np.concatenate(wanted)
        if wanted.shape != actual.shape:
            problem = f"have the shape {actual.shape}, and not {wanted.shape}"
        elif method == "predict" and heads[key].estimator_type == "classifier":
            continue  # Rounding may tip a tie. The probabilities are compared.
        else:
            scale = getattr(heads[key], "scale_", None)
            unit = max(np.max(1 if scale is None else scale), wanted.std())
            if (difference := np.abs(wanted - actual).max()) <= _TOLERANCE * unit:
                continue
            problem = f"differ from the model's by up to {difference:.3g}"
        raise ValueError(
            f"The export was not written: its {name} {problem}. Does the module draw random "
            f"numbers, or keep state, in evaluation mode?"
        )
