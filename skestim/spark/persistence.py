"""Save and load the Spark way, on any file system that Spark can write to."""

import pickle
from typing import Any, ClassVar, Self

from pyspark.ml.util import (
    DefaultParamsReader,
    DefaultParamsWriter,
    MLReadable,
    MLReader,
    MLWritable,
    MLWriter,
)

from skestim import storage

_PIECE_BYTES = 1 << 26


class Persistent(MLReadable[Any], MLWritable):
    """Saves the Params and `_stored` in skestim's format, since Spark's writer takes only JSON."""

    _stored: ClassVar[tuple[str, ...]] = ()

    def write(self) -> MLWriter:
        """Return Spark's writer. What it writes runs code when it is loaded, as a pickle does."""
        return _Writer(self)

    @classmethod
    def read(cls) -> MLReader[Self]:
        """Return Spark's reader. Load only what you trust."""
        return _Reader(cls)


class _Writer(MLWriter):
    def __init__(self, instance: Any) -> None:
        super().__init__()
        self._instance = instance

    def saveImpl(self, path: str) -> None:
        stage = self._instance
        params = {p.name: stage.getOrDefault(p) for p in stage.params if stage.isSet(p)}
        attributes = {name: getattr(stage, name) for name in stage._stored}
        payload = pickle.dumps(storage.dump((params, attributes)), protocol=5)
        DefaultParamsWriter.saveMetadata(stage, path, self.sparkSession, paramMap={})
        starts = range(0, len(payload), _PIECE_BYTES)
        pieces = [(start, payload[start : start + _PIECE_BYTES]) for start in starts]
        frame = self.sparkSession.createDataFrame(pieces, "start long, piece binary")
        frame.write.parquet(f"{path}/data")


class _Reader(MLReader[Any]):
    def __init__(self, kind: Any) -> None:
        super().__init__()
        self._kind = kind

    def load(self, path: str) -> Any:
        name = f"{self._kind.__module__}.{self._kind.__name__}"
        metadata = DefaultParamsReader.loadMetadata(path, self.sparkSession, name)
        pieces = sorted(self.sparkSession.read.parquet(f"{path}/data").collect())
        params, attributes = storage.load(pickle.loads(b"".join(row.piece for row in pieces)))
        instance = self._kind()._resetUid(metadata["uid"])
        vars(instance).update(attributes)
        return instance._set(**params)
