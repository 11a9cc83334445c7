"""Choose the module for a flat estimator that was given none."""

from functools import partial
from os import PathLike

from skestim.core.estimator import Estimator, trained_state
from skestim.inputs.nested import Tree, leaves
from skestim.inputs.parts import Sparse
from skestim.nn import MLP, SparseNet, TabularNet
from skestim.recipe import ModuleArgument
from skestim.storage.checkpoint_files import stored_modules
from skestim.tables.texts import holds_texts

# A matrix with more of its entries filled is a table in sparse form, and gains from a deeper model.
_MAX_DENSITY = 0.1
_MAX_TABLE_COLUMNS = 10_000
# With this many rows, two members already validate on enough of them, and train on nearly all.
_MANY_ROWS = 20_000


def default_module(
    features: Tree,
    trained: Estimator | None,
    *,
    reads_text: bool,
    resumed_dir: str | PathLike[str] | None,
) -> ModuleArgument:
    """Return the module that suits X, or else that of the fit which is being continued."""
    if trained is not None:
        state = trained_state(trained)
        if not any(part.sparse for part in leaves(state.model.schema)):
            return TabularNet
        return state.built_from["module"] if isinstance(state.model.module, SparseNet) else MLP
    if not (reads_text and holds_texts(features)):
        matrices = [part for part in leaves(features) if isinstance(part, Sparse)]
        if not matrices:
            return TabularNet
        resumes_mlp = resumed_dir is not None and stored_modules(resumed_dir) == {"nn.MLP"}
        if resumes_mlp or all(map(_is_table, matrices)):
            return MLP
    return SparseNet if len(leaves(features)[0]) < _MANY_ROWS else partial(SparseNet, n_members=2)


def _is_table(part: Sparse) -> bool:
    is_filled = len(part.values) > _MAX_DENSITY * len(part) * part.row_size
    return is_filled and part.row_size <= _MAX_TABLE_COLUMNS
