"""Making folders, and writing files that are never seen half written."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from d2py.errors import InputError, StorageError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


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

    Write a file or make a folder there. Whatever else is put beside it is deleted. A file that is
    replaced keeps its permissions and its owner. A pipe or a device is refused.
    """
    given = Path(path).expanduser()
    if given.exists() and not (given.is_file() or given.is_dir()):
        raise InputError(f"Cannot write {path}: it is a pipe, socket or device. Name a file.")
    target = Path(os.path.realpath(given))  # a link's target is updated
    parent = mkdir(target.parent)
    try:
        staging = TemporaryDirectory(prefix=".partial-", dir=parent)  # only its owner can enter
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    with staging as folder:
        draft = Path(folder, target.name)
        try:
            yield draft
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            raise StorageError(
                f"Cannot write {path}: {error.strerror}. Free some space, or name another disk."
            ) from error
        try:
            if target.is_file():
                _copy_access(target, draft)
            draft.replace(target)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from error


def _copy_access(old: Path, new: Path) -> None:
    """Lets the same users read `new` as could read `old`, or fewer."""
    status = old.stat()
    with suppress(PermissionError):  # only root can give a file away
        os.chown(new, -1, status.st_gid)
        os.chown(new, status.st_uid, -1)
    with suppress(PermissionError):  # some file systems, such as FAT, have no permissions
        shutil.copystat(old, new)  # with its access control list
        os.utime(new)
        if new.stat().st_gid != status.st_gid:
            new.chmod(status.st_mode & 0o707)


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """A folder in TMPDIR. An error from the system within the block is put down to that folder."""
    try:
        with TemporaryDirectory(prefix="d2py-", ignore_cleanup_errors=True) as folder:
            yield Path(folder)
    except OSError as error:
        raise StorageError(
            f"Cannot write to the temporary folder: {error.strerror}. Free some space there, or "
            "name another folder in the environment variable TMPDIR."
        ) from error


@contextmanager
def scratch_file() -> Iterator[Path]:
    """A path for native code to write to. On Linux the file is in memory, and needs no disk."""
    if hasattr(os, "memfd_create") and Path("/proc/self/fd").is_dir():
        with open(os.memfd_create("d2py"), "rb") as file:
            yield Path(f"/proc/self/fd/{file.fileno()}")
    else:
        with temporary_folder() as folder:
            yield folder / "scratch"
