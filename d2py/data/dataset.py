"""Finding the photos of a data set: a `data.yaml`, or a folder for each class."""

import glob
import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from d2py.data.class_names import check_names, folder_classes
from d2py.data.label_files import find_labels
from d2py.data.labelled import Labels, read_labels, read_lines
from d2py.data.photos import FilePath, is_photo
from d2py.errors import InputError

_SPLITS = {"train": ("train",), "val": ("val", "valid", "validation"), "test": ("test",)}
_YAML = (".yaml", ".yml")
_NOTHING = ("", "~", "null", "Null", "NULL")  # YAML's spellings of an absent value


@dataclass(frozen=True, repr=False)
class Dataset:
    """One split of a data set. `photos` is all that calibration needs; `labels` reads the rest.

    `source` is the YAML file, or the split's folder. `names` are the YAML's class names, or the
    class folders'. What the data set does not state is empty or `None`.

    Taught in :doc:`/doc/yolo/scoring`.
    """

    source: Path
    photos: list[Path]
    names: tuple[str, ...] = ()
    class_count: int | None = None
    keypoint_shape: tuple[int, ...] | None = None
    keypoint_sigmas: tuple[float, ...] | None = None

    def __repr__(self) -> str:
        return f"<Dataset of {len(self.photos)} photos from {self.source.name}>"

    def labels(self, task: str = "detect", names: Sequence[str] = ()) -> list[Labels]:
        """Each photo's labels for a task: "detect", "segment", "pose", "obb" or "classify".

        With a model's class `names`, the labels are checked against them, and class folders get
        the model's numbers.
        """
        if task == "classify":
            return self._folder_labels(names or self.names)
        if task == "pose" and not self.keypoint_shape:
            raise InputError(f"Keypoint labels need a kpt_shape, such as [17, 3]: {self.source}.")
        if self.source.is_file():
            check_names(self.source, self.names, names)
        labels = []
        for file in find_labels(self.photos):
            labels.append(read_labels(file, task, self.keypoint_shape))
            highest = labels[-1].classes.max(initial=0)
            for owner, count in (("the model", len(names)), (self.source, self.class_count)):
                if count and highest >= count:
                    raise InputError(
                        f"{file} has class {highest}, but {owner} has only the classes 0 to "
                        f"{count - 1}. Use the data set that the model was trained for."
                    )
        if not any(len(label.classes) for label in labels):
            raise InputError(f"The label files of {self.source} are empty: nothing can be scored.")
        return labels

    def _folder_labels(self, names: Sequence[str]) -> list[Labels]:
        if self.source.is_file() or any(photo.parent == self.source for photo in self.photos):
            raise InputError(
                f"A classifier is scored on a folder with a subfolder for each class, and no photo "
                f"beside these. {self.source} is not one."
            )
        folders = [photo.relative_to(self.source).parts[0] for photo in self.photos]
        classes = folder_classes(self.source, self.names, set(folders), names)
        return [Labels(np.array([classes[folder]])) for folder in folders]


def read_dataset(path: FilePath, split: str = "val") -> Dataset:
    """One split of a data set in Ultralytics' form. Nothing is downloaded, and no script is run.

    `path` is a `data.yaml` or its folder, or a folder with a subfolder for each class. A folder
    with no "train", "val" or "test" in it serves as every split.

    Taught in :doc:`/doc/yolo/scoring`.
    """
    path = Path(path).expanduser().absolute()
    if path.is_file():
        return _from_yaml(path, split)
    if not path.is_dir():
        raise InputError(f"{path} does not exist. Pass a data.yaml, or a folder of photos.")
    files = [file for file in _entries(path, "*") if file.suffix.lower() in _YAML]
    if len(files) > 1:
        raise InputError(f"{path} holds {[file.name for file in files]}. Pass the one to use.")
    return _from_yaml(files[0], split) if files else _from_folder(path, split)


def read_names(file: Path) -> tuple[str, ...]:
    """The class names in a `data.yaml`, or in a text file with one on each line."""
    if file.suffix.lower() in _YAML:
        names = _names(file, _fields(file).get("names", []))
    else:
        names = tuple(line for _, line in read_lines(file))
    if not names:
        raise InputError(f"{file} holds no class names.")
    return names


def _from_folder(root: Path, split: str) -> Dataset:
    if (root / "images").is_dir() and (root / "labels").is_dir():
        root = root / "images"
    inside = {folder.name.lower(): folder for folder in _entries(root, "*/")}
    splits = {name: inside[name] for names in _SPLITS.values() for name in names if name in inside}
    # One such folder of photos among others is a class, as in "bus, train" or "invalid, valid".
    files = (file for folder in splits.values() for file in folder.iterdir())
    if not splits or (len(inside) > len(splits) == 1 and any(map(is_photo, files))):
        splits = {split: root}
    folder = _choose_split(root, splits, split)
    # A small split may lack some classes, which still count in the numbering.
    names = {entry.name for parent in splits.values() for entry in _entries(parent, "*/")}
    return Dataset(folder, _photos_under(folder), tuple(sorted(names)))


def _from_yaml(file: Path, split: str) -> Dataset:
    fields = _fields(file)
    entries = _choose_split(file, fields, split)
    entries = entries if isinstance(entries, list) else [entries]
    root = _root(file, fields.get("path"), entries[0])
    photos = [photo for entry in entries for photo in _photos_of(file, root, entry)]

    names = _names(file, fields.get("names", []))
    count = _numbers(file, fields, "nc", 1)
    if names and count and count[0] != len(names):
        raise InputError(f"{file} has {len(names)} names, but nc: {count[0]:g}. Make them agree.")
    shape = tuple(map(int, _numbers(file, fields, "kpt_shape", 2)))
    if shape and shape[1] not in (2, 3):
        raise InputError(f"{file}: kpt_shape is [keypoints, 2 or 3], not {list(shape)}.")
    sigmas = _numbers(file, fields, "kpt_oks_sigmas", shape[0]) if shape else ()
    class_count = int(count[0]) if count else len(names) or None
    return Dataset(file, sorted(photos), names, class_count, shape or None, sigmas or None)


def _fields(file: Path) -> dict[str, Any]:
    try:
        # This loader builds only text, lists and maps, so a class named `no` or `01` stays so.
        fields = yaml.load(file.read_bytes(), yaml.BaseLoader)
    except (OSError, yaml.YAMLError) as error:
        raise InputError(
            f"Cannot read {file} as YAML in UTF-8. Indent with spaces, and put no double quotes "
            f"around a path with backslashes. {error}"
        ) from error
    if not isinstance(fields, dict):
        raise InputError(f"{file} is not a data.yaml, with lines such as 'val: images/val'.")
    return {key: value for key, value in fields.items() if value and value not in _NOTHING}


def _choose_split(source: Path, splits: dict[str, Any], split: str) -> Any:
    for name in _SPLITS.get(split, (split,)):
        if name in splits:
            return splits[name]
    others = [name for name, spellings in _SPLITS.items() if splits.keys() & spellings]
    raise InputError(
        f"{source} has no split {split!r}. Add it, or choose one that it has: {others}."
    )


def _names(file: Path, names: Any) -> tuple[str, ...]:
    if isinstance(names, dict):
        numbered = {int(key): name for key, name in names.items() if key.isdecimal()}
        names = [numbered.get(index) for index in range(len(names))]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{file}: names is a list, or a map from 0, 1, 2... with no gap.")
    return tuple(names)


def _numbers(file: Path, fields: dict[str, Any], key: str, count: int) -> tuple[float, ...]:
    """A field that holds `count` positive numbers, if it is there."""
    if key not in fields:
        return ()
    try:
        numbers = np.asarray_chkfinite(fields[key], float).reshape(count)
    except (TypeError, ValueError):
        numbers = np.zeros(1)
    if numbers.min() <= 0:
        raise InputError(f"{file}: {key} needs {count} number(s) above 0, not {fields[key]}.")
    return tuple(numbers.tolist())


def _root(file: Path, path: Any, entry: Any) -> Path:
    """The folder that the YAML's `path` means, which is the one that holds a split's `entry`."""
    if path is None:
        return file.parent
    bases = [file.parent, Path.cwd(), Path.cwd() / "datasets"]
    roots = [base / _path(path) for base in bases]
    for root in roots:
        if _existing(_places(root, entry)):
            return root
    if any(root.exists() for root in roots) or not _existing(_places(file.parent, entry)):
        return _existing(roots) or roots[0]
    if _path(path).name != file.parent.name:  # a data set that was moved keeps its old path
        warnings.warn(f"{file}: path {path} does not exist. Using {file.parent}.", stacklevel=4)
    return file.parent


def _places(root: Path, entry: Any) -> list[Path]:
    """Roboflow writes "../train/images" for a folder that lies beside the YAML."""
    path = _path(entry)
    if path.parts[:1] == ("..",):
        return [root / path, root.joinpath(*path.parts[1:])]
    return [root / path]


def _photos_of(file: Path, root: Path, entry: Any) -> list[Path]:
    """The photos of one entry of a split: a folder, or a text file that lists them."""
    places = _places(root, entry)
    if not (place := _existing(places)):
        raise InputError(
            f"{file} names {entry!r}, but {places[-1]} does not exist. Set its 'path' to the data "
            "set's folder. Nothing is downloaded."
        )
    if place.is_dir():
        return _photos_under(place)
    photos = []
    for number, line in read_lines(place):
        photo = _path(line)
        if is_photo(photo):
            bases = [place.parent, root, Path.cwd()]
            found = (base / photo for base in bases if os.path.isfile(base / photo))
            if not (first := next(found, None)):
                raise InputError(f"{place}, line {number}: there is no photo {line!r}.")
            photos.append(Path(os.path.abspath(first)))
    if not photos:
        raise InputError(f"{place} lists no photo. Write one photo's path on each line.")
    return photos


def _photos_under(folder: Path) -> list[Path]:
    if photos := [path for path in _entries(folder, "**") if is_photo(path)]:
        return photos
    raise InputError(f"{folder} and its subfolders hold no photo.")


def _entries(folder: Path, pattern: str) -> list[Path]:
    """Unlike `Path.glob`, this follows links to folders and passes over hidden names."""
    names = glob.glob(pattern, root_dir=folder, recursive=True)
    return [folder / name for name in sorted(names) if "__MACOSX" not in name]


def _path(text: Any) -> Path:
    return Path(os.path.expanduser(str(text).replace("\\", "/")))


def _existing(paths: Iterable[Path]) -> Path | None:
    return next((path.resolve() for path in paths if os.path.exists(path)), None)
