"""Which label file belongs to which photo."""

import re
import unicodedata
from collections import defaultdict
from pathlib import Path

from d2py.data.photos import SUFFIXES, FilePath, photo_files
from d2py.errors import InputError


def match_labels(photos: FilePath, labels: FilePath) -> tuple[dict[Path, Path | None], list[Path]]:
    """The label file of each photo in a folder, if it has one, and the labels that are left over.

    Windows and macOS ignore the case of a name, and macOS its Unicode form too, so data sets that
    were made there differ in both. A pair that remains in doubt is an error.
    """
    paths = photo_files(photos)
    texts = sorted(
        file
        for file in Path(labels).expanduser().glob("*.[tT][xX][tT]")
        if not file.name.startswith(".") and not file.is_dir()
    )
    texts_named, stems_named = defaultdict(list), defaultdict(set)
    for file in texts:
        texts_named[_folded(file.stem)].append(file)
    for path in paths:
        stems_named[_folded(path.stem)].add(path.stem)

    files: dict[Path, Path | None] = {}
    for path in paths:
        alike, rivals = texts_named[_folded(path.stem)], stems_named[_folded(path.stem)]
        exact = [file for file in alike if file.stem == path.stem]
        if len(exact or alike) > 1 or (alike and not exact and len(rivals) > 1):
            raise InputError(
                f"Cannot tell which labels belong to {path}: the names of the photos "
                f"{sorted(rivals)} and of the labels {[file.name for file in alike]} differ only "
                "in case or Unicode form. Give each photo one file of exactly its name, empty if "
                "it shows no object."
            )
        files[path] = next(iter(exact or alike), None)

    used = set(files.values())
    unused = [file for file in texts if file not in used and _holds_boxes(file)]
    bare = {_loose(path.stem): path for path, file in files.items() if file is None}
    for file in unused:
        if meant := bare.get(_loose(file.stem)):
            raise InputError(
                f"{file} is named like no photo, but seems meant for {meant.name}, which has no "
                f"labels. Rename it to {meant.stem}.txt, or remove it."
            )
    if used == {None}:
        raise InputError(f"{labels} holds no .txt file that is named like a photo in {photos}.")
    return files, unused


def _folded(name: str) -> str:
    """Unicode's canonical caseless form."""
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", name).casefold())


def _loose(name: str) -> tuple[str, ...]:
    """The words and numbers of a name, less accents, leading zeros and file types."""
    plain = "".join(letter for letter in _folded(name) if not unicodedata.combining(letter))
    parts = re.findall(r"\d+|[^\W\d_]+", plain)
    return tuple(part.lstrip("0") for part in parts if f".{part}" not in (*SUFFIXES, ".txt"))


def _holds_boxes(file: Path) -> bool:
    """Whether a file begins with numbers, as classes.txt and a list of photos do not."""
    try:
        text = file.read_text("utf-8-sig", errors="ignore").replace("\0", "")
    except OSError:
        return True  # it may
    return re.match(r"\s*[\d.]+\s+[-\d.]+\s", text) is not None
