"""Write a file whole or not at all."""

import os
import secrets
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any


def write_whole(path: Path, write: Callable[[IO[bytes]], Any]) -> None:
    """Write so that `path` is, at every moment, either absent, as it was, or complete.

    A file that is replaced passes its permissions on, and a link to it stays a link.
    """
    path = path.resolve()
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")  # Others may be writing too.
    try:
        with open(partial, "xb") as file:
            with suppress(FileNotFoundError):
                _take_permissions(partial, path.stat())
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except FileNotFoundError as error:
        if error.filename != str(partial):
            raise
        raise FileNotFoundError(f"Cannot write {path}: its folder does not exist.") from None
    finally:
        partial.unlink(missing_ok=True)


def _take_permissions(path: Path, of: os.stat_result) -> None:
    if hasattr(os, "chown"):
        with suppress(OSError):  # Only a member can give a file to a group, and root to a user.
            os.chown(path, -1, of.st_gid)
            os.chown(path, of.st_uid, -1)
    path.chmod(stat.S_IMODE(of.st_mode))
