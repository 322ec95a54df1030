"""Which label file belongs to which photo."""

import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from d2py.data.photos import SUFFIXES, FilePath, photo_files
from d2py.errors import InputError

Pairs = dict[Path, Path | None]


def find_labels(photos: Sequence[Path]) -> list[Path | None]:
    """Each photo's label file, if it has one, where the last "images" in its path is "labels"."""
    groups = defaultdict(set)
    for photo in photos:
        groups[photo.parent].add(photo)
    files: Pairs = {}
    unused = []
    for folder, group in groups.items():
        # A list may pick some of a folder's photos. The others' labels are not left over.
        pairs, left = _pair(sorted(group.union(photo_files(folder))), _label_folder(folder))
        files.update(pairs)
        unused += left
    found = [files[photo] for photo in photos]
    if not any(found):
        expected = _label_folder(photos[0].parent) / f"{photos[0].stem}.txt"
        raise InputError(
            f"No labels were found for any of the {len(photos)} photos. Those of {photos[0]} "
            f"belong in {expected}."
        )
    warn_of_unused(unused, found.count(None))
    return found


def _label_folder(folder: Path) -> Path:
    for above in (folder, *folder.parents):
        if above.name == "images":
            return above.with_name("labels") / folder.relative_to(above)
    return folder


def warn_of_unused(unused: Sequence[Path], bare: int) -> None:
    """Warn of label files without a photo. `bare` counts the photos without a label file."""
    if unused:
        warnings.warn(
            f"No photo is named like {unused[0]}. Such label files are left out "
            f"({len(unused)} in all), and photos without a file ({bare}) count as showing no "
            "object. Rename or remove these labels.",
            stacklevel=3,
        )


def match_labels(photos: FilePath, labels: FilePath) -> tuple[Pairs, list[Path]]:
    """The label file of each photo in a folder, if it has one, and the labels left over."""
    files, unused = _pair(photo_files(photos), labels)
    if not any(files.values()):
        raise InputError(f"{labels} holds no .txt file that is named like a photo in {photos}.")
    return files, unused


def _pair(paths: Sequence[Path], labels: FilePath) -> tuple[Pairs, list[Path]]:
    """Pair photos and label files by name. A pair that remains in doubt is an error.

    Windows and macOS ignore the case of a name, and macOS its Unicode form too, so data sets that
    were made there differ in both.
    """
    texts = sorted(
        file
        for file in Path(labels).expanduser().glob("*.[tT][xX][tT]")
        if not file.name.startswith(".") and not file.is_dir()
    )
    texts_named, stems_named = defaultdict(list), defaultdict(set)
    for file in texts:
        texts_named[folded(file.stem)].append(file)
    for path in paths:
        stems_named[folded(path.stem)].add(path.stem)

    files: Pairs = {}
    for path in paths:
        alike, rivals = texts_named[folded(path.stem)], stems_named[folded(path.stem)]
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
    return files, unused


def folded(name: str) -> str:
    """Unicode's canonical caseless form."""
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", name).casefold())


def _loose(name: str) -> tuple[str, ...]:
    """The words and numbers of a name, less accents, leading zeros and file types."""
    plain = "".join(letter for letter in folded(name) if not unicodedata.combining(letter))
    parts = re.findall(r"\d+|[^\W\d_]+", plain)
    return tuple(part.lstrip("0") for part in parts if f".{part}" not in (*SUFFIXES, ".txt"))


def _holds_boxes(file: Path) -> bool:
    """Whether a file begins with numbers, as classes.txt and a list of photos do not."""
    try:
        text = file.read_text("utf-8-sig", errors="ignore").replace("\0", "")
    except OSError:
        return True  # it may
    return re.match(r"\s*[\d.]+\s+[-\d.]+\s", text) is not None
