"""Build the ONNX graph: torch exports the arithmetic, and strings are added around it."""

import contextlib
import io
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skestim.checks import import_extra
from skestim.export.ports import Arrays, Port
from skestim.inputs.batch import Batch
from skestim.inputs.nested import Key, Tree, leaves, map_leaves
from skestim.model.inference import RESULT_NAMES
from skestim.model.model import Model

OPSET = 20  # The first with regular expressions.
_RESULTS = {method: RESULT_NAMES[method] for method in ("predict", "predict_proba")}


def output_names(model: Model) -> dict[str, tuple[Key, str]]:
    """Return the graph's outputs, each with its head's key and the method that it stands for."""
    return {
        result if key is None else f"{key}_{result}": (key, method)
        for key, head in model.head.output_heads().items()
        for method, result in _RESULTS.items()
        if method in head.response_methods
    }


class _Served(nn.Module):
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
        outputs = model.head.pick_outputs(model.call.bind(self.module, batch)())
        heads = model.head.output_heads()
        return tuple(
            heads[key].response(outputs[key], method)
            for key, method in output_names(model).values()
        )


def exported(model: Model, ports: Tree, example: Arrays) -> Any:
    """Return the ONNX model. `model` is a copy on the CPU, which may be changed."""
    all_ports: list[Port] = leaves(ports)
    patterns = {name: regexes for port in all_ports for name, regexes in port.patterns.items()}
    ragged = {port.name for port in all_ports if port.is_ragged}
    tensors = [
        torch.zeros(len(x), len(patterns[name]), dtype=torch.bool)
        if name in patterns
        else torch.tensor(x)
        for name, x in example.items()
    ]
    axes = [{0: "rows"} | ({1: f"{name}_steps"} if name in ragged else {}) for name in example]
    # Placeholder names: the real ones could clash with those that torch gives to other values.
    inputs = {f"skestim.input.{index}": name for index, name in enumerate(example)}
    outputs = {f"skestim.output.{index}": name for index, name in enumerate(output_names(model))}
    served = _Served(model, ports, list(example)).eval()
    proto = _traced(served, tensors, list(inputs), list(outputs), axes)
    editor = _Editor(proto.graph, {*inputs.values(), *outputs.values()})
    for value in proto.graph.input:
        name = inputs[value.name]
        editor.add_input(value, name, patterns.get(name))
    heads = model.head.output_heads()
    for value, (key, method) in zip(proto.graph.output, output_names(model).values(), strict=True):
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
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
        program = torch.onnx.export(
            served,
            tuple(tensors),
            input_names=inputs,
            output_names=outputs,
            dynamic_shapes=(tuple(axes),),
            opset_version=OPSET,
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


class _Editor:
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

    def add_input(self, value: Any, name: str, patterns: list[str] | None) -> None:
        node, inner = self._onnx.helper.make_node, value.name
        nodes = [node("Identity", [name], [inner])]
        if patterns is not None:
            matches = [f"{inner}.{index}" for index in range(len(patterns))]
            axis = self.constant(f"{inner}.axis", np.array([1]))
            nodes = [node("Unsqueeze", [name, axis], [f"{inner}.column"])]
            for match, pattern in zip(matches, patterns, strict=True):
                nodes.append(node("RegexFullMatch", [f"{inner}.column"], [match], pattern=pattern))
            nodes.append(node("Concat", matches, [inner], axis=1))
            value.type.tensor_type.elem_type = self._onnx.TensorProto.STRING
            del value.type.tensor_type.shape.dim[1]
        for added in reversed(nodes):
            self._graph.node.insert(0, added)
        value.name = name

    def add_output(self, value: Any, name: str, classifier: Any) -> None:
        node, inner = self._onnx.helper.make_node, value.name
        if classifier is None:
            self._graph.node.append(node("Identity", [inner], [name]))
        else:
            is_flag = value.type.tensor_type.elem_type == self._onnx.TensorProto.BOOL
            labels = plain_labels(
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


def plain_labels(labels: np.ndarray) -> np.ndarray:
    """Return labels as ONNX can hold them: numbers and booleans as they are, the rest as text."""
    return labels if labels.dtype.kind in "biuf" else labels.astype(str).astype(object)
