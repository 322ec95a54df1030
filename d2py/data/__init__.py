"""From photos to tensors: reading, letterboxing, normalizing, and labelled samples."""

from d2py.data.card import Card
from d2py.data.dataset import Dataset, read_dataset
from d2py.data.frames import Frame
from d2py.data.labelled import (
    BoxedPhoto,
    Labels,
    read_coco_sample,
    read_imagenet_sample,
    read_track,
    read_yolo_labels,
)
from d2py.data.letterbox import LetterBox, Placement
from d2py.data.photos import Photo, photo_files, read_photo
from d2py.data.spec import InputSpec, spread

__all__ = [
    "BoxedPhoto",
    "Card",
    "Dataset",
    "Frame",
    "InputSpec",
    "Labels",
    "LetterBox",
    "Photo",
    "Placement",
    "photo_files",
    "read_coco_sample",
    "read_dataset",
    "read_imagenet_sample",
    "read_photo",
    "read_track",
    "read_yolo_labels",
    "spread",
]
