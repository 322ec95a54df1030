"""The root of every error that a user can cause."""

from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """Something the caller can mend. The message names the culprit, the cause and the remedy."""


class InputError(Error, ValueError):
    """An argument, array or file is not what the step needs."""


class StorageError(Error):
    """A file cannot be written: the disk is full, for one."""


class UnsupportedError(Error):
    """The model is valid, but uses something that this step cannot do."""


@contextmanager
def needs_full_install(step: str) -> Iterator[None]:
    """Explains an import that fails in the run-only install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            f"{step} needs the package {error.name}, and this install can only run saved models. "
            "Use an environment with the whole of d2py."
        ) from error
