"""The saved file: a shared library, then a description and a footer, which loaders of libraries
ignore. Specified in :doc:`/doc/reference/format`."""

import hashlib
import json
import os
import struct
from pathlib import Path
from typing import Any, BinaryIO

from d2py.errors import InputError, UnsupportedError

FORMAT_VERSION = 1
MAGIC = b"d2pymodl"
# The description's size, the format version, the SHA-256 of all before it, and the magic.
FOOTER = struct.Struct("<QI32s8s")
_COVERED = struct.Struct("<QI")


def seal(library: Path, description: dict[str, Any]) -> None:
    """Appends the description and the footer to a shared library."""
    text = json.dumps(description).encode()
    with library.open("r+b") as file:
        digest = hashlib.file_digest(file, "sha256")
        digest.update(text + _COVERED.pack(len(text), FORMAT_VERSION))
        file.write(text + FOOTER.pack(len(text), FORMAT_VERSION, digest.digest(), MAGIC))
        file.flush()
        os.fsync(file.fileno())  # boards lose power


def unseal(path: str | os.PathLike[str], library: Path) -> tuple[dict[str, Any], bytes]:
    """Copies a saved model's code to `library`, and returns its description and checksum.

    A file that does not match its checksum is refused. Nothing in the file is executed.
    """
    try:
        with open(path, "rb") as file, library.open("wb") as copy:
            return _unseal(file, copy)
    except OSError as error:
        raise InputError(f"Cannot read the saved model {path}: {error.strerror}.") from error


def _unseal(file: BinaryIO, copy: BinaryIO) -> tuple[dict[str, Any], bytes]:
    end = file.seek(max(file.seek(0, os.SEEK_END) - FOOTER.size, 0))
    text_size, version, checksum, magic = FOOTER.unpack(file.read(FOOTER.size).rjust(FOOTER.size))
    if magic != MAGIC:
        raise InputError(
            f"{file.name} is not a saved d2py model, or it has lost its end (a copy that was cut "
            "short, or `strip`). Copy it again, or make one with Model.save or `d2py compile`."
        )
    if version > FORMAT_VERSION:
        raise UnsupportedError(
            f"{file.name} has format version {version}, and this d2py reads up to version "
            f"{FORMAT_VERSION}. Upgrade d2py."
        )
    damaged = InputError(f"{file.name} is damaged: its checksum is wrong. Copy or save it again.")
    if text_size > end:
        raise damaged
    file.seek(0)
    digest = hashlib.sha256()
    while chunk := file.read(min(end - text_size - file.tell(), 2**20)):
        digest.update(chunk)
        copy.write(chunk)
    text = file.read(text_size)
    digest.update(text + _COVERED.pack(text_size, version))
    if digest.digest() != checksum:
        raise damaged
    return json.loads(text), checksum
