"""The stored forms of models and checkpoints, and their migrations.

Pickled models name `load` by this module's path, so it must stay here.
"""

from skestim.storage.records import Stored, dump, load
from skestim.storage.schema import FORMAT_VERSION, StoredModelError

__all__ = ["FORMAT_VERSION", "Stored", "StoredModelError", "dump", "load"]
