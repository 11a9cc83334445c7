"""A fitted model as a function of one matrix, with a name for each number that it predicts."""

import math
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skestim.analysis.shapley import Function
from skestim.checks import listing
from skestim.heads import SingleHead
from skestim.inputs.batch import Batch
from skestim.inputs.nested import leaves, map_leaves
from skestim.model.inference import Inference, check_finite
from skestim.model.model import Model
from skestim.runtime.accelerator import has_float64
from skestim.runtime.modes import differentiable_rnns
from skestim.tensors import to_numpy

# A batch on a CPU should stay in the cache. Its rows are bounded, times the weights or the columns.
_BATCH_WEIGHTS, _BATCH_VALUES, _BATCH_IDS = 1 << 26, 1 << 19, 1 << 15
_MIN_BATCH, _MAX_BATCH, _DEVICE_FACTOR = 512, 8192, 16


class Predictions:
    """What `predict_proba` returns, or else `predict`, with all outputs side by side.

    Attributes
    ----------
    function : Function
    is_whole : ndarray of bool
        The columns of the matrix that the module gets as integers.
    n_weights : int
    """

    def __init__(self, model: Model) -> None:
        self._model, self._heads = model, model.head.output_heads()
        self._inference, self._dtypes = Inference(model), model.format(labelled=False).dtypes
        self._widths = [math.prod(part.shape) for part in leaves(model.schema)]
        dtypes, device = leaves(self._dtypes), model.device
        self.is_whole = np.repeat([not dtype.is_floating_point for dtype in dtypes], self._widths)
        self.n_weights = sum(weight.numel() for weight in model.module.parameters())
        size = min(_BATCH_WEIGHTS // (self.n_weights + 1), _MAX_BATCH)
        size = min(max(size, _MIN_BATCH), _BATCH_VALUES // len(self.is_whole))
        size = min(size, _BATCH_IDS // max(self.is_whole.sum(), 1))
        size = int(max(size, 1) * (1 if device.type == "cpu" else _DEVICE_FACTOR))
        # float32 does not hold all integers.
        dtype = torch.float64 if self.is_whole.any() or torch.float64 in dtypes else torch.float32
        if dtype == torch.float64 and not has_float64(device):
            device = torch.device("cpu")
        self._device = model.device
        self.function = Function(self._call, device, dtype, size)

    def _call(self, matrix: Tensor) -> Tensor:
        responses = [x.reshape(len(matrix), -1) for x in self._responses(matrix).values()]
        return (
            torch.cat([x.cpu().double() for x in responses], 1) if responses[1:] else responses[0]
        )

    def _responses(self, matrix: Tensor) -> dict[Any, Tensor]:
        columns = iter(matrix.split(self._widths, dim=1) if self._widths[1:] else [matrix])

        def as_input(schema: Any, dtype: torch.dtype) -> Tensor:
            values = next(columns).reshape(-1, *schema.shape).to(dtype).to(self._device)
            # A module may change its input in place, which autograd allows only in a copy.
            return values.clone() if values.requires_grad else values.contiguous()

        features = map_leaves(as_input, self._model.schema, self._dtypes)
        with differentiable_rnns(self._device):
            outputs = self._inference.outputs(Batch(len(matrix), features, {}, {}))
        check_finite(outputs, self._heads)
        return {key: _response(head, outputs[key]) for key, head in self._heads.items()}

    def choose(self, output: Any, rows: np.ndarray) -> np.ndarray:
        """Return, for each row, the column of the function's result that `output` asks for."""
        with torch.no_grad():
            responses = self._responses(self.function.tensor(rows[:1]))
        names, heads = list[tuple[Any, ...]](), list[SingleHead]()
        for key, response in responses.items():
            added = list(product(*_axes(self._heads[key], key, tuple(response.shape[1:]))))
            names, heads = names + added, heads + [self._heads[key]] * len(added)
        asked = () if output is None else output if isinstance(output, tuple) else (output,)
        places = [i for i, name in enumerate(names) if name[: len(asked)] == asked]
        if len(places) == 1:
            return np.full(len(rows), places[0])
        # Among the classes or the quantiles of one target, there is one that goes without saying.
        if len({names[place][:-1] for place in places}) == 1 == len({id(heads[i]) for i in places}):
            head = heads[places[0]]
            if head.picks_one_class and len(places) == 2:
                return np.full(len(rows), places[1])
            if head.picks_one_class:
                return np.asarray(places[0] + self.function(rows)[:, places].argmax(axis=1))
            if 0.5 in (levels := head.response_names or []):
                return np.full(len(rows), places[levels.index(0.5)])
        if names == [()]:
            raise ValueError(f"output={output!r} would be ignored: the model predicts one number.")
        choices = listing(name if name[1:] else name[0] for name in names)
        raise ValueError(
            f"The model predicts several numbers for each row. Say which to explain: output must "
            f"be one of {choices}, got {output!r}."
        )


def _response(head: SingleHead, output: Tensor) -> Tensor:
    values = head.expectation(output)
    if "predict_proba" in head.response_methods or not head.decodes:
        return values
    return torch.tensor(np.asarray(head.decode(to_numpy(values)), np.float64))


def _axes(head: SingleHead, key: Any, shape: tuple[int, ...]) -> list[list[Any]]:
    """Name the entries along each axis of a head's response, after the head's own `key`."""
    axes: list[list[Any]] = [list(range(size)) for size in shape]
    if shape and len(head.label_columns_ or ()) == shape[0]:
        axes[0] = list(head.label_columns_ or ())
    if head.response_names is not None and shape[-1:] == (len(head.response_names),):
        axes[-1] = head.response_names
    return axes if key is None else [[key], *axes]
