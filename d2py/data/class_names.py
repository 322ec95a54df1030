"""Whether a data set's classes are a model's classes."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

import yaml

from d2py.data.label_files import folded
from d2py.errors import InputError


def check_names(file: Path, listed: Sequence[str], names: Sequence[str]) -> None:
    """Refuse a YAML that calls a class otherwise than the model does: its labels mean another."""
    if (are_unnamed(listed) or are_unnamed(names)) and set(listed).isdisjoint(names):
        return
    for index, (ours, theirs) in enumerate(zip(listed, names)):
        if _plain(theirs) not in (_plain(ours), _plain(_as_yaml_reads(ours))):
            raise InputError(
                f"Class {index} is {ours!r} in {file}, but {theirs!r} in the model. Use the data "
                "set that the model was trained for. If both mean the same, rename it in the YAML."
            )


def folder_classes(
    root: Path, folders: Sequence[str], used: Collection[str], names: Sequence[str]
) -> dict[str, int]:
    """The model's class for each `used` folder: by name, or else by its place among `folders`."""
    wordnet = all(re.fullmatch(r"n\d{8}", folder) for folder in folders)
    if are_unnamed(names) and all(folder.isdecimal() for folder in folders):
        by_number = {folder: int(folder) for folder in used}
        if max(by_number.values()) < len(names):
            return by_number
    if are_unnamed(names) or (wordnet and set(folders).isdisjoint(names)):
        if len(folders) != len(names):
            raise InputError(
                f"The model has {len(names)} classes, but {root} has {len(folders)} folders, whose "
                "names the model does not know. Give each class a folder, even an empty one."
            )
        return {folder: index for index, folder in enumerate(folders)}
    alike = defaultdict(list)
    for index, name in enumerate(names):
        alike[_plain(name)].append(index)
    classes = {}
    for folder in sorted(used):
        matches = alike[_plain(folder)]
        matches = [index for index in matches if names[index] == folder] or matches
        if len(matches) != 1:
            raise InputError(
                f"{root / folder} is named like {len(matches)} of the model's classes, which begin "
                f"with {list(names[:5])}. Name each folder after one class."
            )
        classes[folder] = matches[0]
    return classes


def are_unnamed(names: Sequence[str]) -> bool:
    """Whether these only stand in for names. "item" is Ultralytics' name for a single class."""
    numbered = (re.fullmatch(f"(class)?{index}", _plain(name)) for index, name in enumerate(names))
    return all(numbered) or list(names) == ["item"]


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", folded(name))


def _as_yaml_reads(name: str) -> str:
    """A model that was trained on the name `no` calls that class "False", and `01` "1"."""
    try:
        return str(yaml.safe_load(name))
    except (yaml.YAMLError, ValueError):
        return name
