"""Finds the input files of a command that is given a folder."""

import os
from collections.abc import Container, Iterator
from pathlib import Path


def find_files(
    folder: Path, extensions: Container[str], ancestors: tuple[Path, ...] = ()
) -> Iterator[Path | OSError]:
    """The visible files at any depth, in the same order in every process, and an error for an unreadable folder.

    Links are followed, except back into a folder on the way here.
    """
    if (place := folder.resolve()) in ancestors:
        return
    try:
        for path in sorted(folder.iterdir()):
            if path.name.startswith("."):
                continue
            if os.path.isdir(path):
                yield from find_files(path, extensions, (*ancestors, place))
            elif path.suffix.lower() in extensions:
                yield path
    except OSError as error:
        yield error
