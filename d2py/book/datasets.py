"""The book's labelled photos in Ultralytics' form, and Ultralytics' own scores as a reference."""

import shutil
from pathlib import Path
from typing import Any
from unittest import mock

from d2py.book import scratch
from d2py.book.assets import asset
from d2py.book.models import quiet
from d2py.utils.file import atomic_write


def coco_yaml() -> Path:
    """A `data.yaml` for the asset "coco128_yolo", whose labels do not lie beside its photos."""
    source, root = asset("coco128_yolo"), scratch("coco128")
    for photo in source.glob("images/*/*.jpg"):
        split = photo.parent.name
        labels = source / "object_detection" / "labels" / split / f"{photo.stem}.txt"
        for file, kind in ((photo, "images"), (labels, "labels")):
            copy = root / kind / split / file.name
            if file.exists() and not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                with atomic_write(copy) as draft:
                    shutil.copyfile(file, draft)
    with atomic_write(root / "data.yaml") as draft:
        draft.write_text("train: images/train2017\nval: images/val2017\nnc: 80\n")
    return root / "data.yaml"


def ultralytics_val(file: Path, task: str, data: Path) -> Any:
    """What Ultralytics' `val` returns for an ONNX file, on the CPU and without the network."""
    from ultralytics import YOLO

    # Even offline and with no plots to draw, it would download a font for them.
    with quiet(), mock.patch("ultralytics.data.utils.check_font"):
        options = {"plots": False, "project": scratch("val"), "exist_ok": True}
        return YOLO(file, task).val(data=str(data), device="cpu", **options)
