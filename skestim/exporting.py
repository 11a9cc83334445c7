"""`to_onnx` as a method. The work is done in `export`, which lies above the estimators."""

import os
from collections.abc import Callable
from typing import Any

EXPORTERS: dict[str, Callable[[Any, Any, Any], None]] = {}


class Exportable:
    """Mixin for the estimators that can be exported."""

    def to_onnx(self, path: str | os.PathLike[str], X: Any = None) -> None:
        """Write the fitted model as one ONNX file, to be served without torch or skestim.

        It holds the encoding of X, the module, the softmax, the labels and the scaling of y. It
        is written only if onnxruntime gives this estimator's results with it. This needs the
        extra ``onnx``.

        Parameters
        ----------
        path : path
        X : data as for ``predict``, optional
            The rows to check it on. By default they are made up.
        """
        EXPORTERS["onnx"](self, path, X)
