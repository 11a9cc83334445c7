"""`load`."""

import os
from typing import Any

import joblib

from skestim.storage import StoredModelError, storable


@storable
def load(path: str | os.PathLike[str]) -> Any:
    """Read a file that ``joblib.dump`` or ``pickle.dump`` wrote, and say so if it is damaged.

    ``joblib.load`` reads the same files, but gives obscure errors for those that are cut short.
    Loading runs code that is in the file: load only what you trust.

    Parameters
    ----------
    path : path

    Returns
    -------
    estimator
        Or whatever was stored, such as a ``Pipeline``.
    """
    with open(path, "rb") as file:
        try:
            return joblib.load(file)
        except StoredModelError:
            raise
        except Exception as error:
            raise ValueError(
                f"{path} is cut short or damaged, is not a stored model, or needs a package that "
                f"is not installed ({type(error).__name__}: {error})."
            ) from error
