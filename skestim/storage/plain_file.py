"""Plain data as the bytes of one safetensors file, with the JSON in its metadata."""

import json
import sys
import zlib
from collections.abc import Callable
from functools import cache
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from skestim.checks import first_line
from skestim.runtime.torch_settings import with_torch_defaults
from skestim.storage.decoding import Decoder
from skestim.storage.encoding import Encoder, NotPlainError
from skestim.storage.schema import FORMAT_VERSION, StoredModelError, check_version

_MARK = b'{"__metadata__"'
_MAX_HEADER_BYTES = 100_000_000  # safetensors takes no longer one.
_ENTRY_BYTES = 500  # More than a tensor's name, dtype, shape and place take.


def is_plain_file(start: bytes) -> bool:
    """Tell by its first 32 bytes whether a file is safetensors with metadata."""
    return start[8:].startswith(_MARK)


@cache
def library_versions() -> dict[str, str]:
    """Return the versions that a stored form notes, for the sake of whoever inspects it."""
    names = ("skestim", "torch", "sklearn", "numpy")
    return {name: str(getattr(sys.modules.get(name), "__version__", "")) for name in names}


@with_torch_defaults
def write(value: Any, name_of: Callable[[Any, str], Any]) -> bytes:
    """Return the file's bytes. `name_of` names what is foreign, as `Encoder` describes."""
    names: list[Any] = []

    def foreign(code: Any, path: str) -> int:
        if (name := name_of(code, path)) not in names:
            names.append(name)
        return names.index(name)

    encode = Encoder(foreign)
    try:
        model = encode(value)
    except RecursionError:
        raise NotPlainError("it has a list or a dict that contains itself") from None
    header = {"version": FORMAT_VERSION, "written_by": library_versions(), "foreign": names}
    header |= {"model": model}
    header |= {"checksum": _checksum(header, encode.tensors)}
    text = json.dumps(header, separators=(",", ":"))
    # The header has the text as a JSON string, and an entry for each tensor.
    if len(json.dumps(text)) + _ENTRY_BYTES * (len(encode.tensors) + 1) > _MAX_HEADER_BYTES:
        raise NotPlainError("it has over 100 MB of values that are not tensors")
    return safetensors.torch.save(encode.tensors, {"skestim": text})


@with_torch_defaults
def read(content: bytes, find: Callable[[list[Any]], list[Any]]) -> Any:
    """Undo `write`. `find` takes all the foreign names, before anything is made of them."""
    try:
        tensors = safetensors.torch.load(content)  # It checks every size against the file's.
        metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        header = json.loads(metadata["__metadata__"]["skestim"])
        check_version(header["version"], "This model")
        if header.pop("checksum") != _checksum(header, tensors):
            raise ValueError("its checksum is wrong")
        return Decoder(tensors, find(header["foreign"]).__getitem__)(header["model"])
    except StoredModelError:
        raise
    except Exception as error:
        raise StoredModelError(
            f"This file is cut short or damaged, or is no skestim model ({first_line(error)})."
        ) from error


def _checksum(header: dict[str, Any], tensors: dict[str, Tensor]) -> int:
    layouts = [[name, str(tensors[name].dtype), *tensors[name].shape] for name in sorted(tensors)]
    checksum = zlib.crc32(json.dumps([header, layouts]).encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            content = tensors[name].reshape(-1).view(torch.uint8)
            checksum = zlib.crc32(content.numpy().data, checksum)
    return checksum
