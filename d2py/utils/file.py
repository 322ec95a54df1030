"""Making folders, and writing files that are never seen half written."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from d2py.errors import InputError


def mkdir(path: str | os.PathLike[str]) -> Path:
    """Make a folder and its parents, unless it exists, and return it."""
    folder = Path(path).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}.") from error
    return folder


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path of the same name, which replaces `path` if the block succeeds.

    Write a file or make a folder there. Whatever else is put beside it is deleted.
    """
    target = Path(os.path.realpath(os.path.expanduser(path)))  # a link's target is updated
    parent = mkdir(target.parent)
    try:
        staging = TemporaryDirectory(prefix=".partial-", dir=parent)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    with staging as folder:
        draft = Path(folder, target.name)
        yield draft
        try:
            draft.replace(target)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from error
