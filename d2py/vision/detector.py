"""The whole way from a photo to what is in it."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, overload

import numpy as np

from d2py.data import Card, InputSpec, Photo, Placement, read_photo
from d2py.data.frames import Source, list_sources
from d2py.data.photos import FilePath
from d2py.errors import InputError
from d2py.runtime import Model
from d2py.vision.boxes import Detections
from d2py.vision.streaming import Result, stream
from d2py.vision.yolo import Selection, decode_outputs

Network = Callable[..., Sequence[np.ndarray]]
_AT_ONCE = nullcontext()
_NEARLY = 1.01  # a larger input is not worth its work for a photo that is 1% larger on it


@dataclass(frozen=True)
class Detector:
    """A model with its pre- and post-processing: call it with a photo, get what is on that photo.

    `model` is a `d2py.Model`, which may take float input or pixels, or any function from a float
    input to a sequence of outputs. It is read as its `card` says. `spec` replaces the input spec
    on that card or, if it is a `Card`, all of it. The other fields are `decode`'s options.

    Taught in :doc:`/doc/yolo/detection`.
    """

    model: Network
    spec: InputSpec | Card | None = None
    confidence: float = 0.25
    iou: float = 0.7
    limit: int = 300
    layout: str | None = None
    class_count: int | None = None
    multi_label: bool = False

    def __post_init__(self) -> None:
        if not callable(self.model):
            raise InputError(
                f"Detector takes a built model, not a {type(self.model).__name__}. Pass what "
                "d2py.build returns, or open a saved model with Detector.load(path)."
            )
        self.selection.check()
        _ = self._batch_sizes  # refuses a model that cannot be fed now, not at the first photo

    @classmethod
    def load(cls, path: FilePath, threads: int | None = None, **options: Any) -> Self:
        """The detector in a saved model, which is native code: load only files that you trust."""
        model = Model.load(path, threads)
        try:
            return cls(model, **options)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    @cached_property
    def card(self) -> Card:
        """The card in effect: the model's own, with what was passed in its place."""
        if isinstance(self.spec, Card):
            card = self.spec
        else:
            card = Card.from_dict(getattr(self.model, "metadata", {}))
            card = replace(card, spec=self.spec or card.spec)
        return replace(card, layout=self.layout or card.layout)

    @property
    def names(self) -> Sequence[str]:
        """Each class's name, by its number. Empty if the card has none."""
        return self.card.names

    @property
    def selection(self) -> Selection:
        """The options that say which proposals are kept."""
        return Selection(self.confidence, self.iou, self.limit, self.multi_label)

    @overload
    def __call__(self, photo: Photo) -> Detections: ...
    @overload
    def __call__(self, photo: list[Photo] | tuple[Photo, ...]) -> list[Detections]: ...
    def __call__(self, photo: Any) -> Detections | list[Detections]:
        """What is in a photo, or in each of a list of them.

        A photo is a path, a file's bytes, an open file, a Pillow image or an array. An array must
        be RGB: for a frame from OpenCV, which is BGR, pass `frame[..., ::-1]`.
        """
        if not isinstance(photo, list | tuple):
            return self._detect([read_photo(photo)])[0]
        count = self._largest_batch
        groups = (photo[start : start + count] for start in range(0, len(photo), count))
        return [found for group in groups for found in self._detect(list(map(read_photo, group)))]

    def stream(
        self, sources: Source | Iterable[Source], progress: bool = False
    ) -> Generator[Result, None, None]:
        """`(frame, found)` for each photo and each frame of video, in order, in constant memory.

        A source is a photo, a video file, a folder of either, or an open `cv2.VideoCapture`, such
        as a camera's. Several frames are worked on at once, on the model's threads; a plain
        function gets one call at a time. Taught in :doc:`/doc/yolo/video`.
        """
        threads = getattr(self.model, "threads", 1)
        return stream(self._detect, list_sources(sources), threads, self._largest_batch, progress)

    def spec_for(self, shape: Sequence[int]) -> InputSpec:
        """The input for a photo of this shape: the smallest of those that show it largest."""
        shrinks = {spec: max(spec.place(shape).shrink) for spec in self._batch_sizes}
        least = min(shrinks.values()) * _NEARLY
        best = (spec for spec, shrink in shrinks.items() if shrink <= least)
        return min(best, key=lambda spec: spec.height * spec.width)

    def _detect(
        self, images: list[np.ndarray], turn: AbstractContextManager = _AT_ONCE
    ) -> list[Detections]:
        by_spec = defaultdict(list)
        for index, image in enumerate(images):
            by_spec[self.spec_for(image.shape)].append(index)
        found = {}
        for spec, indices in by_spec.items():
            each = self._outputs(spec, [images[index] for index in indices], turn)
            for index, outputs in zip(indices, each, strict=True):
                found[index] = self._decode(outputs, spec.place(images[index].shape))
        return [found[index] for index in range(len(images))]

    def _decode(self, outputs: Sequence[np.ndarray], placement: Placement) -> Detections:
        return decode_outputs(outputs, self.card, placement, self.selection, self.class_count)

    def _outputs(
        self, spec: InputSpec, images: list[np.ndarray], turn: AbstractContextManager
    ) -> Iterator[Sequence[np.ndarray]]:
        """The model's outputs for each image, from as few calls as its batch sizes allow."""
        dtype = self.model.inputs[0].dtype if hasattr(self.model, "inputs") else "float32"
        prepare = spec.pixels if dtype == "uint8" else spec.preprocess
        inputs = [prepare(image).astype(dtype, copy=False) for image in images]
        sizes = self._batch_sizes[spec]
        while inputs:
            size = max((size for size in sizes if size <= len(inputs)), default=min(sizes))
            batch, inputs = inputs[:size], inputs[size:]
            x = batch[0] if size == 1 else np.concatenate(batch + batch[-1:] * (size - len(batch)))
            with turn:
                outputs = self.model(x)
            if size == 1:
                yield outputs
            else:
                yield from ([out[row : row + 1] for out in outputs] for row in range(len(batch)))

    @property
    def _largest_batch(self) -> int:
        return max(map(max, self._batch_sizes.values()))

    @cached_property
    def _batch_sizes(self) -> dict[InputSpec, list[int]]:
        """The card's spec at each size that the model takes, and the batch sizes for it."""
        if (spec := self.card.spec) is None:
            raise InputError(
                "The model does not say how a photo becomes its input. Pass spec=InputSpec(...), "
                "or build it again: from an Ultralytics export, or after d2py.graph.describe(mod, "
                "task=..., names=..., spec=...)."
            )
        sizes = defaultdict(list)
        for signature in getattr(self.model, "signatures", ()):
            image, *others = signature.inputs
            if others:
                names = [tensor.name for tensor in signature.inputs]
                raise InputError(
                    f"Detector feeds one image, but the model takes {names}. Give it a function "
                    "that adds the other inputs."
                )
            sizes[spec.sized_for(*image)].append(image.shape[0])
        taken = [(each.height, each.width) for each in sizes]
        if sizes and isinstance(self.spec, InputSpec) and (spec.height, spec.width) not in taken:
            raise InputError(
                f"The spec's height and width are {spec.height, spec.width}, but the model was "
                f"built for {taken}. Give the spec the model's size."
            )
        return dict(sizes) or {spec: [1]}
