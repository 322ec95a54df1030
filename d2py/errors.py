"""The root of every error that a user can cause."""


class Error(Exception):
    """Something the caller can mend. The message names the culprit, the cause and the remedy."""


class InputError(Error, ValueError):
    """An argument, array or file is not what the step needs."""


class StorageError(Error):
    """A file cannot be written: the disk is full, for one."""


class UnsupportedError(Error):
    """The model is valid, but uses something that this step cannot do."""
