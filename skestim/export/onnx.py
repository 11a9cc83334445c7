"""Export a model as ONNX, and check the result against the model before it is written.

torch exports the arithmetic, and nodes for strings are added around it.
"""

import copy
import io
import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skestim.checks import import_extra
from skestim.compat.features import read_features
from skestim.compat.predictor import as_features, core_settings, fit_result, responses
from skestim.compat.skcompat import SKCompat
from skestim.compat.unencoded import is_pretrained, read_unencoded
from skestim.core.estimator import placed_model
from skestim.core.params import EXPORTERS
from skestim.export import strings, tables
from skestim.export.ports import Arrays, Port, ports_of
from skestim.inputs.arrays import array_input_fn
from skestim.inputs.batch import Batch
from skestim.inputs.nested import Key, Tree, children, leaves, map_leaves, matched
from skestim.inputs.parts import Part
from skestim.inputs.schema import without_keyword
from skestim.layers import SparseLinear
from skestim.model import inference
from skestim.model.inference import RESULT_NAMES
from skestim.model.model import Model
from skestim.runtime.torch_settings import with_torch_defaults
from skestim.storage.files import write_whole
from skestim.tables.columns import Column

_EXAMPLE_ROWS = 3
_CHECKED_ROWS = (1, 37)
_TOLERANCE = 1e-3


@with_torch_defaults
def to_onnx(estimator: Any, path: Any, X: Any) -> None:
    """Do the work of `Parametrised.to_onnx`."""
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx")
    is_compat = isinstance(estimator, SKCompat)
    estimator, core = _copy_on_cpu(estimator)
    model = _copy_for_export(placed_model(core))
    _check_heads(model)
    ports = ports_of(model, fit_result(estimator).inputs if is_compat else None)
    encode = fit_result(estimator).encode if is_compat else False
    if is_compat and X is not None:
        X = as_features(estimator, X)
    rng = np.random.default_rng(0)
    if X is not None:
        with _reading_quietly():
            for port, part in _parts(ports, X, encode):
                port.follow(part)

    def random_rows(n_rows: int) -> Tree:
        return map_leaves(lambda port: port.random_rows(n_rows, rng), ports)

    def expected(rows: Any) -> dict[str, Tree]:
        methods = ["predict", "predict_proba"]
        if _embeds(model):
            return {"transform": estimator.transform(rows)}
        if is_compat:
            return responses(estimator, rows, methods)
        source: Any = array_input_fn(rows)
        return next(inference.responses(placed_model(core), source, methods, lazily=False))

    given, sizes = ([], [*_CHECKED_ROWS]) if X is None else ([X], [])
    if columns := [column for port in leaves(ports) for column in port.categories.values()]:
        sizes.append(max(len(tables.spellings(column, rng)) for column in columns))
    made_up, results = list(map(random_rows, sizes)), list(map(expected, given))
    try:
        with _reading_quietly():
            results += map(expected, made_up)
    except Exception as error:
        error.add_note("These rows were made up to check the export. Pass real ones as X.")
        raise
    with _reading_quietly():  # What there is to say of X has been said.
        example = _arrays(ports, random_rows(_EXAMPLE_ROWS), encode)
        feeds = [_arrays(ports, rows, encode) for rows in given + made_up]
    content, served = _export_and_run(model, ports, example, feeds)
    for result, outputs in zip(results, served, strict=True):
        _compare(model, result, dict(zip(_output_names(model), outputs, strict=True)))
    write_whole(Path(path), lambda file: file.write(content))


EXPORTERS["onnx"] = to_onnx


def _embeds(model: Model) -> bool:
    return any(head.embeds for head in model.head.output_heads().values())


def _check_heads(model: Model) -> None:
    if model.head.language_task is not None and not _embeds(model):
        raise ValueError(
            "A language model cannot be exported to ONNX, since it writes in a loop. Ship it with "
            "module_.save_pretrained."
        )
    for head in model.head.output_heads().values():
        if head.decodes and head.estimator_type != "classifier":
            raise ValueError(
                f"{type(head).__name__}.decode works on arrays, and cannot be exported to ONNX. To "
                f"export this model, transform the labels in row_losses and back in response."
            )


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
        proto = _onnx_model(model, ports, example)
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
def _reading_quietly() -> Iterator[None]:
    """Hide the encoder's warnings: made-up rows have unknown and missing values on purpose."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"skestim\.tables")
        yield


def _copy_for_export(model: Model) -> Model:
    copied = copy.deepcopy(model)
    for layer in copied.module.eval().modules():
        if isinstance(layer, SparseLinear):
            layer.sparse = False
    return copied


def _parts(ports: Tree, X: Any, encode: Any) -> list[tuple[Port, Part]]:
    features = read_unencoded(X, encode, "X") if is_pretrained(encode) else read_features(X)
    if isinstance(ports, Port):
        features = without_keyword(features, ports.keyword)
    return list(zip(leaves(ports), leaves(matched(features, ports, "X")), strict=True))


def _arrays(ports: Tree, X: Any, encode: Any) -> Arrays:
    by_port = [port.arrays(part) for port, part in _parts(ports, X, encode)]
    arrays = {name: values for port_arrays in by_port for name, values in port_arrays.items()}
    if len(arrays) < sum(map(len, by_port)):
        raise ValueError(f"Two inputs would have the same name, among {list(arrays)}. Rename one.")
    return arrays


def _add_classes(proto: Any, model: Model) -> None:
    """Record in the metadata which class each column of probabilities stands for."""
    for name, (key, method) in _output_names(model).items():
        if method == "predict_proba":
            classes = _plain_labels(model.head.output_heads()[key].classes_).tolist()
            proto.metadata_props.add(key=f"{name}_classes", value=json.dumps(classes))


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).strip().partition("\n")[0][:300]


def _compare(model: Model, expected: dict[str, Tree], served: Arrays) -> None:
    heads = model.head.output_heads()
    for name, (key, method) in _output_names(model).items():
        if model.head.is_raw and len(leaves(expected[method])) > 1:
            raise ValueError("With heads.Raw, only a module that returns one tensor is exported.")
        wanted = leaves(children(expected[method])[key] if key is not None else expected[method])[0]
        actual = served[name]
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


_OPSET = 20  # The first with regular expressions.
_RESULTS = {method: RESULT_NAMES[method] for method in ("predict", "predict_proba")}


def _output_names(model: Model) -> dict[str, tuple[Key, str]]:
    """Return the graph's outputs, each with its head's key and the method that it stands for."""
    if _embeds(model):
        return {"embeddings": (None, "transform")}
    return {
        result if key is None else f"{key}_{result}": (key, method)
        for key, head in model.head.output_heads().items()
        for method, result in _RESULTS.items()
        if method in head.response_methods
    }


class _ExportedModule(nn.Module):
    """The numeric part of the exported model. Classes come out as indices, not as labels."""

    def __init__(self, model: Model, ports: Tree, names: list[str]) -> None:
        super().__init__()
        self.module, self._model, self._ports, self._names = model.module, model, [ports], names

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        model, inputs = self._model, dict(zip(self._names, tensors, strict=True))
        ports = self._ports[0]
        results = {port: port.features(inputs) for port in leaves(ports)}
        features = map_leaves(lambda port: results[port][0], ports)
        lengths = map_leaves(lambda port: results[port][1], ports)
        batch = Batch(tensors[0].shape[0], features, {}, {}, lengths)
        if _embeds(model):
            return (model.embedding(self.module, batch)().reshape(batch.size, -1),)
        outputs = model.head.pick_outputs(model.call.bind(self.module, batch)())
        heads = model.head.output_heads()
        return tuple(
            heads[key].response(outputs[key], method)
            for key, method in _output_names(model).values()
        )


def _onnx_model(model: Model, ports: Tree, example: Arrays) -> Any:
    """Return the ONNX model. `model` is a copy on the CPU, which may be changed."""
    all_ports: list[Port] = leaves(ports)
    categories = {name: column for port in all_ports for name, column in port.categories.items()}
    integers = {name: dtype for port in all_ports for name, dtype in port.integers.items()}
    steps = {name: axis for port in all_ports for name, axis in port.ragged_axes.items()}
    tensors = [
        torch.zeros(len(x), strings.width_of(categories[name]))
        if name in categories
        else torch.tensor(x.astype(np.float64) if name in integers else x)
        for name, x in example.items()
    ]
    axes = [{0: "rows"} | ({1: steps[name]} if name in steps else {}) for name in example]
    # Placeholder names: the real ones could clash with those that torch gives to other values.
    inputs = {f"skestim.input.{index}": name for index, name in enumerate(example)}
    outputs = {f"skestim.output.{index}": name for index, name in enumerate(_output_names(model))}
    served = _ExportedModule(model, ports, list(example)).eval()
    proto = _traced(served, tensors, list(inputs), list(outputs), axes)
    editor = _GraphEditor(proto.graph, {*inputs.values(), *outputs.values()})
    editor.add_inputs(inputs, categories, integers)
    imported = {opset.domain for opset in proto.opset_import}
    for domain in sorted(strings.OPSETS.keys() - imported) if categories else ():
        proto.opset_import.add(domain=domain, version=strings.OPSETS[domain])
    heads = model.head.output_heads()
    for value, (key, method) in zip(proto.graph.output, _output_names(model).values(), strict=True):
        has_labels = method == "predict" and heads[key].estimator_type == "classifier"
        editor.add_output(value, outputs[value.name], heads[key] if has_labels else None)
    return proto


def _traced(
    served: nn.Module,
    tensors: list[Tensor],
    inputs: list[str],
    outputs: list[str],
    axes: list[dict[int, str]],
) -> Any:
    """Run torch's exporter quietly, and return the ONNX model."""
    with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
        program = torch.onnx.export(
            served,
            tuple(tensors),
            input_names=inputs,
            output_names=outputs,
            dynamic_shapes=(tuple(axes),),
            opset_version=_OPSET,
            optimize=False,
            verbose=False,
        )
        assert program is not None
        # Constants are folded, and no more. The exporter's other rewrites break a graph that
        # clamps one value twice, since they give both pairs of bounds the same names.
        optimizer = import_extra("onnxscript.optimizer", "onnx")
        optimizer.inline(program.model)
        optimizer.fold_constants(program.model, onnx_shape_inference=True)
        optimizer.remove_unused_nodes(program.model)
    return program.model_proto


class _GraphEditor:
    """Edits a graph so that its inputs and outputs have their public names and types."""

    def __init__(self, graph: Any, public_names: set[str]) -> None:
        self._onnx, self._graph = import_extra("onnx", "onnx"), graph
        del graph.value_info[:]
        for node in graph.node:
            del node.metadata_props[:]  # Stack traces, with the paths of this machine.
            for names in (node.input, node.output):
                names[:] = [f"skestim.{name}" if name in public_names else name for name in names]
        for constant in graph.initializer:
            if constant.name in public_names:
                constant.name = f"skestim.{constant.name}"

    def add_inputs(
        self, names: dict[str, str], categories: dict[str, Column], integers: dict[str, str]
    ) -> None:
        """Give the inputs their `names`, and put before them what turns them into floats."""
        op, sources, columns = strings.Nodes("skestim.read"), {}, {}
        for value in self._graph.input:
            inner, tensor = value.name, value.type.tensor_type
            sources[inner] = value.name = name = names[inner]
            if name in categories:
                tensor.elem_type = self._onnx.TensorProto.STRING
                del tensor.shape.dim[1]
            if name in integers:
                dtype = np.dtype(integers[name])
                tensor.elem_type = self._onnx.helper.np_dtype_to_tensor_dtype(dtype)
                sources[inner] = op.cast(name, object if name in categories else np.float64)
            if name in categories:
                columns[sources[inner]] = categories[name]
        read = strings.read(op, columns)
        for inner, source in sources.items():
            op.nodes.append(
                self._onnx.helper.make_node("Identity", [read.get(source, source)], [inner])
            )
        for node in reversed(op.nodes):
            self._graph.node.insert(0, node)

    def add_output(self, value: Any, name: str, classifier: Any) -> None:
        node, inner = self._onnx.helper.make_node, value.name
        if classifier is None:
            self._graph.node.append(node("Identity", [inner], [name]))
        else:
            is_flag = value.type.tensor_type.elem_type == self._onnx.TensorProto.BOOL
            labels = _plain_labels(
                classifier.decode(np.arange(2 if is_flag else len(classifier.classes_)))
            )
            table = self.constant(f"{inner}.labels", labels)
            self._graph.node.append(
                node("Cast", [inner], [f"{inner}.number"], to=self._onnx.TensorProto.INT64)
            )
            self._graph.node.append(node("Gather", [table, f"{inner}.number"], [name]))
            value.type.tensor_type.elem_type = self._graph.initializer[-1].data_type
        value.name = name

    def constant(self, name: str, values: np.ndarray) -> str:
        self._graph.initializer.append(self._onnx.numpy_helper.from_array(values, name))
        return name


def _plain_labels(labels: np.ndarray) -> np.ndarray:
    """Return labels as ONNX can hold them: numbers and booleans as they are, the rest as text."""
    return labels if labels.dtype.kind in "biuf" else labels.astype(str).astype(object)
