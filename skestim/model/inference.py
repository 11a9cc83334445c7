"""Run a trained module over an input: the one loop over rows outside training."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from skestim import integrations
from skestim.heads import SingleHead
from skestim.heads.base import LabelledOutput
from skestim.heads.outputs import tensor_tree, with_row_axis
from skestim.inputs.batch import Batch, Format
from skestim.inputs.nested import Key, Tree, leaves, map_leaves
from skestim.inputs.parts import Dense
from skestim.inputs.source import Feed, Source
from skestim.integrations.protocols import Task
from skestim.model.calling import Call
from skestim.model.ids import with_checked_ids
from skestim.model.model import Model
from skestim.objects.copying import copy_whole
from skestim.objects.references import holds_foreign_code
from skestim.runtime.accelerator import has_float64
from skestim.runtime.devices import device_advice
from skestim.runtime.interrupts import interruptibly
from skestim.runtime.products import fast_products
from skestim.runtime.randomness import fork_rng
from skestim.runtime.transfer import to_device
from skestim.tensors import to_numpy

_Result = TypeVar("_Result")

RESULT_NAMES = {
    "predict": "predictions",
    "predict_proba": "probabilities",
    "decision_function": "scores",
}
INFERENCE_REMEDY = (
    'Pass fewer rows at a time, or run it elsewhere, as with set_params(device="cpu").'
)


class Inference:
    """Calls a module in evaluation mode, unless it `keeps_mode`. The caller turns gradients off."""

    def __init__(self, model: Model, *, keeps_mode: bool = False) -> None:
        self.model = model
        if model.module.training and not keeps_mode:
            model.trainable.eval()

    def __call__(self, batch: Batch, method: str = "forward") -> Any:
        model = self.model
        if method == "forward":
            return self.run(model.call.bind(model.module, batch), batch)
        if method == "embed":
            return self.run(model.embedding(model.module, batch), batch)
        function = getattr(model.module, method)
        call = Call(function, model.schema, computes_loss=model.computes_loss)
        return self.run(call.bind(function, batch), batch)

    def run(self, bound: Callable[[], Any], batch: Batch) -> Any:
        """Call a method of the module's that has been bound to `batch`."""
        with fast_products(batch.size * self.model.work_per_row):
            return self.model.draw_guard(partial(with_checked_ids, self.model, bound))

    def outputs(self, batch: Batch, method: str = "forward") -> dict[Key, Tensor]:
        """Return each head's tensor."""
        outputs = self.model.head.pick_outputs(self(batch, method))
        check_rows(outputs, batch)
        return {key: with_row_axis(output, batch) for key, output in outputs.items()}


def predictions_of(model: Model, batch: Batch) -> list[Tensor]:
    """Return the tensors that a batch's predictions, or else its embeddings, are made from."""
    if model.head.is_supervised:
        return list(Inference(model).outputs(batch).values())
    return [Inference(model)(batch, "embed")] if hasattr(model.module, "embed") else []


def check_rows(outputs: dict[Key, Tensor], batch: Batch) -> None:
    """Raise unless each output has a row for each of the batch's."""
    for output in outputs.values():
        if output.shape[:1] != (batch.size,) and batch.size > 1:
            raise ValueError(
                f"The module returned shape {tuple(output.shape)} for {batch.size} rows."
            )


def check_finite(outputs: dict[Key, Tensor], heads: dict[Key, SingleHead]) -> None:
    """Raise if an output has NaN or infinity, from which no prediction can be made."""
    for key, output in outputs.items():
        # Minus infinity is a valid logit.
        sizes = output.abs() if heads[key].estimator_type == "regressor" else output
        if output.numel() and not sizes.max().item() < math.inf:
            raise ValueError(
                "The module's output has NaN or infinity. Either X has such values, or values "
                "too large for the module's dtype, or training diverged."
            )


def over_feed(feed: Feed, compute: Callable[[Batch], _Result]) -> Generator[_Result, None, None]:
    """Yield what `compute` makes of each batch that has rows, without gradients."""
    with closing(feed.batches(0)) as batches:
        for batch in interruptibly(batches):
            if batch.size:
                with torch.no_grad():
                    result = compute(batch.gathered())
                yield result


def over_source(
    source: Source, format: Format, compute: Callable[[Batch], _Result]
) -> Generator[_Result, None, None]:
    """Open a source, do as `over_feed` does, and close it."""
    with closing(source), device_advice(INFERENCE_REMEDY):
        yield from over_feed(source.open(format, training=False), compute)


def labelled_outputs(
    model: Model, source: Source, key: Key
) -> Generator[LabelledOutput, None, None]:
    """Yield each batch's output of this key, with its labels and weights on the same device."""
    inference = Inference(model)

    def compute(batch: Batch) -> LabelledOutput:
        labels, weights = batch.host_labels
        output = inference.outputs(batch)[key]
        # Labels in float64 stay on the host, if the device has none.
        output = output if has_float64(output.device) else output.cpu()
        weight = weights[key].to(output.device) if key in weights else None
        return output, labels[key].to(output.device), weight

    return over_source(source, model.format(), compute)


class _Piece(NamedTuple):
    """The results of one batch, on the host."""

    values: Tree
    lengths: np.ndarray | None
    positions: np.ndarray | None


def _pieces(
    model: Model, source: Source, compute: Callable[[Batch], Tree]
) -> Generator[_Piece, None, None]:
    def piece(batch: Batch) -> _Piece:
        tag_lengths = map_leaves(
            lambda n, part: n if part.labels_per_step else None, batch.lengths, model.schema
        )
        lengths = next(map(to_numpy, leaves((tag_lengths, batch.lengths))), None)
        return _Piece(map_leaves(to_numpy, compute(batch)), lengths, batch.positions)

    return over_source(source, model.format(labelled=False), piece)


def _joined(pieces: list[_Piece], per_step: Tree) -> Tree:
    """Join batches in the input's order. Sequences become lists, each at its own length."""
    order = None
    if pieces[0].positions is not None:
        order = np.argsort(np.concatenate([piece.positions for piece in pieces]))

    def join(is_per_step: bool, *arrays: np.ndarray) -> Any:
        if is_per_step and pieces[0].lengths is not None:
            rows = [
                row[:length]
                for array, piece in zip(arrays, pieces, strict=True)
                for row, length in zip(array, piece.lengths, strict=True)  # type: ignore[arg-type]
            ]
        elif len({array.shape[1:] for array in arrays}) > 1:
            rows = [row for array in arrays for row in array]
        else:
            values = np.concatenate(arrays)
            return values if order is None else values[order]
        return rows if order is None else [rows[i] for i in order]

    return map_leaves(join, per_step, *(piece.values for piece in pieces))


def _complete_runs(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    """Group bucketed batches into the shortest runs that leave no earlier row out."""
    run, count, last = [], 0, -1
    for piece in pieces:
        run.append(piece)
        if piece.positions is not None:
            count, last = count + len(piece.positions), max(last, piece.positions.max())
        if last < count:
            yield run
            run = []


def responses(
    model: Model, source: Source, methods: list[str], *, lazily: bool, keeps_mode: bool = False
) -> Iterator[dict[str, Tree]]:
    """Yield the heads' responses by method: batch by batch, or else once for all rows."""
    inference, heads = Inference(model, keeps_mode=keeps_mode), model.head.output_heads()
    if model.head.is_raw:
        outputs = _raw_runs(inference, source, "forward", lazily=lazily)
        yield from ({"predict": values} for values in outputs)
        return
    if model.head.language_task is Task.SEQUENCE:
        yield {"predict": generated(model, source)}
        return
    wanted = {m: [k for k, head in heads.items() if m in head.response_methods] for m in methods}
    wanted = {method: keys for method, keys in wanted.items() if keys}

    def compute(batch: Batch) -> Tree:
        outputs = inference.outputs(batch)
        check_finite(outputs, heads)
        return {
            m: {k: heads[k].response(outputs[k], m) for k in keys} for m, keys in wanted.items()
        }

    def decoded(piece: _Piece) -> _Piece:
        for key, values in piece.values.get("predict", {}).items():
            piece.values["predict"][key] = heads[key].decode(values)
        return piece

    per_step = {m: {key: heads[key].is_ragged for key in keys} for m, keys in wanted.items()}
    pieces = map(decoded, _pieces(model, source, compute))
    for run in _complete_runs(pieces) if lazily else [list(pieces)]:
        yield {m: model.head.join_outputs(values) for m, values in _joined(run, per_step).items()}


def quick_response(model: Model, matrix: Dense, method: str) -> Tree:
    """Do as `responses` does, but faster, for a validated float matrix that is a single batch."""
    format, results = model.format(labelled=False), {}
    features = to_device(matrix.take(np.arange(len(matrix))), format.device, format.dtypes)
    with torch.no_grad():
        outputs = Inference(model).outputs(Batch(len(matrix), features, {}, {}))
        check_finite(outputs, heads := model.head.output_heads())
        for key, head in heads.items():
            if method in head.response_methods:
                values = to_numpy(head.response(outputs[key], method))
                results[key] = head.decode(values) if method == "predict" else values.copy()
    return model.head.join_outputs(results)


def first_output(source: Source, model: Model) -> np.ndarray:
    """Return a lone head's tensor for the first batch."""
    inference = Inference(model)
    with closing(_pieces(model, source, inference.outputs)) as pieces:
        return next(pieces).values[None]  # type: ignore[no-any-return]


def raw_outputs(model: Model, source: Source, method: str) -> Tree:
    """Return all that a method of the module returns, for all rows."""
    return next(_raw_runs(Inference(model), source, method, lazily=False))


def generated(model: Model, source: Source) -> list[np.ndarray]:
    """Return the ids that a language model writes for each row."""
    inference, library = Inference(model), integrations.of(model.module)
    if model.traits.task is None:
        raise TypeError(
            f"{type(model.module).__name__} wraps a language model, and only that can write. Call "
            f"its generate, within module_."
        )

    def compute(batch: Batch) -> np.ndarray:
        generate = model.call.bind(partial(library.generate, model.module), batch)
        rows = inference.run(generate, batch)
        return np.fromiter((np.array(row, np.int64) for row in rows), object, batch.size)

    return list(_joined(list(_pieces(model, source, compute)), False))


def _raw_runs(inference: Inference, source: Source, method: str, *, lazily: bool) -> Iterator[Tree]:
    model = inference.model

    def compute(batch: Batch) -> Tree:
        def by_row(output: Tensor) -> Tensor:
            if not output.ndim:  # A scalar, such as a loss, is repeated for each row of its batch.
                return output.repeat(batch.size)
            if model.head.is_raw:
                check_rows({None: output}, batch)
            return with_row_axis(output, batch)

        returned = inference(batch, method)
        if model.head.is_raw and _is_by_row(returned, batch):
            rows = (map_leaves(to_numpy, tensor_tree(row)) for row in returned)
            return np.fromiter(rows, object, batch.size)
        return map_leaves(by_row, tensor_tree(returned))

    pieces = _pieces(model, source, compute)
    for run in _complete_runs(pieces) if lazily else [list(pieces)]:
        yield _joined_outputs(model, run)


def _is_by_row(returned: Any, batch: Batch) -> bool:
    """Tell whether a module has returned a list with a result for each row, as a detector does."""
    if not isinstance(returned, list) or len(returned) != batch.size:
        return False
    return not all(isinstance(x, Tensor) and x.shape[:1] == (batch.size,) for x in returned)


def _joined_outputs(model: Model, pieces: list[_Piece]) -> Tree:
    steps = [-1 if piece.lengths is None else max(piece.lengths.max(), 1) for piece in pieces]
    has_ragged_head = any(head.is_ragged for head in model.head.output_heads().values())

    def runs_along_steps(*arrays: np.ndarray) -> bool:
        sizes = [array.shape[1] if array.ndim > 1 else None for array in arrays]
        return sizes == steps and (has_ragged_head or arrays[0].ndim > 2 or len(set(steps)) > 1)

    return _joined(pieces, map_leaves(runs_along_steps, *(piece.values for piece in pieces)))


def sampled_responses(
    model: Model, source: Source, method: str, n_samples: int, seed: int, *, is_seeded: bool
) -> Tree:
    """Return the responses of several passes, on a new first axis."""
    # A copy, since other threads may be predicting, and training mode may change buffers.
    model = replace(model, module=copy_whole(model.module).train())
    for layer in model.module.modules():
        if getattr(layer, "track_running_stats", False):
            layer.eval()
    with fork_rng(model.device, seed, python=is_seeded and holds_foreign_code(model.module)):
        passes = [
            next(responses(model, source, [method], lazily=False, keeps_mode=True))[method]
            for _ in range(n_samples)
        ]
    samples = map_leaves(_stacked, *passes)
    arrays = [x for part in leaves(samples) for x in (part if isinstance(part, list) else [part])]
    if n_samples > 1 and all((array == array[0]).all() for array in arrays):
        raise ValueError(
            "All samples are the same, since the module has no dropout, nor anything else that is "
            "random in training. The built-in modules take module__dropout."
        )
    return samples


def _stacked(*passes: Any) -> Any:
    if isinstance(passes[0], list):  # Sequences of different lengths.
        return [np.stack(rows) for rows in zip(*passes, strict=True)]
    return np.stack(passes)
