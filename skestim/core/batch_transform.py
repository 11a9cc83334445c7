"""Apply the user's `batch_transform` to the batches of a step."""

import torch
from torch import Tensor

from skestim.core.config import TrainConfig
from skestim.core.plan import Plan
from skestim.core.progress import Progress
from skestim.inputs.batch import AnyBatch, Batch
from skestim.inputs.nested import leaves, map_leaves
from skestim.model.model import Model
from skestim.runtime.randomness import Purpose, derive, fork_rng, seed_python_rngs
from skestim.tensors import cloned


class BatchTransform:
    """Calls the function once for each batch, before the step, which can then still be replayed."""

    def __init__(self, model: Model, config: TrainConfig, plan: Plan) -> None:
        assert config.batch_transform is not None
        self._model, self._function, self._replicas = model, config.batch_transform, plan.replicas
        self._check_ids = None if config.train_step else plan.check_ids
        self._device, self._dtype = model.device, model.dtype
        self._seeds_python = config.seeds_python
        self._first_seed: int | None = None

    def __call__(self, batches: list[AnyBatch], progress: Progress) -> list[AnyBatch]:
        if self._first_seed is None:
            self._first_seed = derive(progress.seed, Purpose.BATCH_TRANSFORM, self._replicas.rank)
        seed = self._first_seed + progress.step
        if self._replicas.size == 1:
            if self._seeds_python:
                seed_python_rngs(seed)
            return [self._transformed(batch.gathered()) for batch in batches]
        # Shares differ in size, and a stream needs the same generator states in each process.
        with fork_rng(self._device, seed, python=self._seeds_python):
            return [self._transformed(b.gathered()) if b.size else b for b in batches]

    def _transformed(self, batch: Batch) -> Batch:
        head, model = self._model.head, self._model
        # Copies, since the function may work in place, and the features may be the target too.
        features, labels = map_leaves(cloned, (batch.features, head.targets_of(batch, self._dtype)))
        result = self._function(features, labels)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"batch_transform must return (features, labels), and it has returned "
                f"{type(result).__name__}."
            )
        features, labels = map_leaves(self._detached, tuple(result))
        if labels is None:
            raise ValueError("batch_transform has returned None for the labels. Pass them on.")
        size = batch.size
        if any(output.response_methods for output in head.output_heads().values()):
            size = next((len(x) for x in leaves(labels) if isinstance(x, Tensor) and x.ndim), size)
        has_fixed_rows = batch.weights or batch.lengths is not None or batch.whole is not None
        if size != batch.size and (has_fixed_rows or model.n_members > 1):
            raise ValueError(
                f"batch_transform has made {size} rows of {batch.size}. It must keep the rows if "
                f"there are weights, ragged inputs, several processes or an ensemble's members."
            )
        batch = batch._replace(size=size, features=features)
        if self._check_ids is not None:
            self._check_ids.of_batch(features, batch)
        return head.with_targets(batch, labels)

    def _detached(self, value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        is_wide = value.dtype == torch.float64  # As what it has mixed in from numpy would be.
        return value.detach().to(self._device, self._dtype if is_wide else value.dtype)
