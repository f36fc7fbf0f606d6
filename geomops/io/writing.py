"""Writes a file whole or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def write_whole(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete, and keeps its permissions."""
    target = Path(path).resolve()
    if not target.parent.is_dir() or target.is_dir():
        raise FileNotFoundError(f"cannot write {path}: it must name a file in a folder that exists")
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        # A private file's replacement must not be open to others even for a moment.
        mode = 0o600 if target.exists() else 0o666
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
