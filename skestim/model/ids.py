"""Find an id that is outside its embedding, before the lookup is made.

On a GPU that lookup would be a failed assertion, after which the process cannot use the device.
Only the module knows which input goes to which table, and how. So it is run, with checked lookups.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from skestim.inputs.batch import Batch
from skestim.inputs.collated import Collated
from skestim.inputs.nested import Tree, leaves, map_leaves
from skestim.inputs.parts import Dense, Part, Ragged
from skestim.inputs.schema import Schema
from skestim.model.model import Model
from skestim.objects.copying import deep_copy
from skestim.runtime.accelerator import is_accelerator
from skestim.runtime.modes import all_keywords
from skestim.runtime.randomness import fork_rng
from skestim.tensors import to_numpy

_Result = TypeVar("_Result")
# Columns may each have a table of their own. A wider row is taken for one sequence of ids.
_MAX_COLUMNS = 256
_CHUNK_VALUES = 1 << 22
_ROWS_AT_A_TIME = 8


class UnknownIdError(ValueError):
    """An embedding has no row for an id."""


class CheckedLookups(TorchFunctionMode):
    """Reads the ids of each lookup back from the device, and raises if the table lacks any."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._module = module

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.embedding, F.embedding_bag) and args[0].numel():
            ids, table = args[:2]
            lowest, highest = torch.stack(torch.aminmax(ids)).tolist()
            if lowest < 0 or highest >= len(table):
                names = (name for name, p in self._module.named_parameters() if p is table)
                name = next(names, "").removesuffix("weight").rstrip(".") or "of the module"
                raise UnknownIdError(
                    f"The embedding {name} has rows for the ids 0 to {len(table) - 1}, and is "
                    f"asked for {lowest if lowest < 0 else highest}. Make it larger, or give the "
                    f"ids that it lacks a number of their own. If it is one of positions, cut the "
                    f"sequences."
                )
        return func(*args, **all_keywords(func, kwargs))


def with_checked_ids(model: Model, call: Callable[[], _Result]) -> _Result:
    """Make a call of the module outside a step, where reading from the device costs little."""
    if not model.has_embeddings or model.device.type == "meta":
        return call()
    if not is_accelerator(model.device):
        try:
            return call()
        except (IndexError, RuntimeError):
            pass  # torch's error names neither the id nor the table.
    with CheckedLookups(model.module):
        return call()


class IdCheck:
    """Tries a twin of the module on each row that has the least or greatest value so far.

    Steps then need no check. That holds for ids that rise with a column or with a length.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._records: dict[Any, np.ndarray] = {}

    def of_rows(
        self, features: Tree, rows: np.ndarray, gather: Callable[[np.ndarray], Batch]
    ) -> None:
        """Check some rows of a tree of parts, of which `gather` makes a batch."""
        pairs = zip(leaves(self._model.schema), leaves(features), strict=False)
        found = [self._new_records(i, *pair, np.unique(rows)) for i, pair in enumerate(pairs)]
        chosen = np.unique(np.concatenate(found))
        if isinstance(leaves(features)[0], Collated):  # It can only be taken whole.
            chosen = chosen[:1]
        for start in range(0, len(chosen), _ROWS_AT_A_TIME):
            self._try(gather(chosen[start : start + _ROWS_AT_A_TIME]))

    def of_batch(self, features: Tree, batch: Batch) -> None:
        """Check a batch that is made already. Its `features` are best given on the host."""
        parts = map_leaves(lambda values: Collated("X", values, batch.size), features)
        self.of_rows(parts, np.zeros(1, np.int64), lambda _: batch.copy())

    def _new_records(self, number: int, schema: Schema, part: Part, rows: np.ndarray) -> np.ndarray:
        """Return the rows that set a record in one input."""
        by_column = part.shape == schema.shape and part.row_size <= _MAX_COLUMNS
        if not (part.is_integer or (by_column and len(part.shape) <= 1)):
            return rows[:0]
        n_columns, found = part.row_size if by_column else 1, [rows[:0]]
        for values, owners in _values_and_rows(part, rows):
            table = values.reshape(-1, max(n_columns, 1))
            if len(table):
                places = np.concatenate([table.argmax(axis=0), table.argmin(axis=0)])
                extremes = np.concatenate([table.max(axis=0), -table.min(axis=0).astype(float)])
                is_new = self._exceeds_record((number, n_columns), extremes)
                found.append(owners[places[is_new] * len(owners) // len(table)])
        lengths = part.lengths(rows) if isinstance(part, Ragged) else np.array([part.row_size])
        if self._exceeds_record((number, "length"), lengths.max(keepdims=True)).any():
            found.append(rows[[lengths.argmax()]])
        return np.concatenate(found)

    def _exceeds_record(self, key: Any, values: np.ndarray) -> np.ndarray:
        before = self._records.get(key, -np.inf)
        self._records[key] = np.fmax(before, values)
        return np.asarray(values > before)

    @cached_property
    def _twin(self) -> nn.Module:
        """A copy that shares the weights, so that trying it leaves no trace and takes no room."""
        module = self._model.module
        twin: nn.Module = deep_copy(module, {id(weight): weight for weight in module.parameters()})
        for layer in twin.eval().modules():
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                layer.max_norm = None  # It would rescale the weights.
        return twin

    def _try(self, batch: Batch) -> None:
        model = self._model
        try:
            with (
                fork_rng(model.device, 0, python=False),
                torch.no_grad(),
                CheckedLookups(self._twin),
            ):
                model.call.bind(self._twin, batch)()
        except UnknownIdError:
            raise
        except Exception:  # It is the first step's to report, if that has it too.
            return


def _values_and_rows(part: Part, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield values, with the row of each entry along their first axis."""
    if isinstance(part, Ragged):
        owners = np.repeat(np.arange(len(part)), part.lengths())
        is_used = np.isin(owners, rows)
        yield part.values[is_used], owners[is_used]
    elif isinstance(part, Dense):
        size = max(_CHUNK_VALUES // max(part.row_size, 1), 1)
        for start in range(0, len(rows), size):
            yield to_numpy(part.take(rows[start : start + size])), rows[start : start + size]
    elif isinstance(part.values, Tensor) and not part.values.is_sparse:
        yield to_numpy(part.values), rows[:1]
