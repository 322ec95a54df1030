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
_COVERED = struct.Struct("<QI")  # the fields of the footer that the checksum covers
_CHUNK = 2**20


def seal(library: Path, description: dict[str, Any]) -> None:
    """Appends the description and the footer to a shared library."""
    text = json.dumps(description).encode()
    with library.open("r+b") as file:
        digest = hashlib.file_digest(file, "sha256")
        digest.update(text + _COVERED.pack(len(text), FORMAT_VERSION))
        file.write(text + FOOTER.pack(len(text), FORMAT_VERSION, digest.digest(), MAGIC))
        file.flush()
        os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file


def unseal(file: BinaryIO, library: Path) -> tuple[dict[str, Any], bytes]:
    """Copies a saved model's code to `library`, and returns its description and checksum.

    A file that does not match its checksum is refused. Nothing in the file is executed.
    """
    end = max(os.fstat(file.fileno()).st_size - FOOTER.size, 0)
    footer = _read(file, end, FOOTER.size).rjust(FOOTER.size)
    text_size, version, checksum, magic = FOOTER.unpack(footer)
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
    digest, code_size = hashlib.sha256(), end - text_size
    with library.open("wb") as copy:
        for start in range(0, code_size, _CHUNK):
            chunk = _read(file, start, min(code_size - start, _CHUNK))
            digest.update(chunk)
            copy.write(chunk)
    text = _read(file, code_size, text_size)
    digest.update(text + _COVERED.pack(text_size, version))
    if digest.digest() != checksum:
        raise damaged
    return json.loads(text), checksum


def checksum_of(saved: bytes) -> bytes:
    """The checksum in the footer of a saved model."""
    _, _, checksum, _ = FOOTER.unpack(saved[-FOOTER.size :])
    return checksum


def _read(file: BinaryIO, start: int, size: int) -> bytes:
    """It leaves the file's position alone, which other threads and forked processes share."""
    try:
        return os.pread(file.fileno(), size, start)
    except OSError as error:
        raise InputError(f"Cannot read the saved model {file.name}: {error.strerror}.") from error
