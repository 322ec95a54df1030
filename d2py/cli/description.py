"""What the options say of a model, on top of what it says itself."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

import numpy as np

from d2py.data import InputSpec
from d2py.data.dataset import read_names
from d2py.errors import InputError
from d2py.runtime import TensorSpec

UNKNOWN_INPUT = (
    "The model does not say how a photo becomes its input. Pass --mean and --std in pixel units: "
    "for a YOLO, --mean 0 --std 255."
)


def stated_entries(options: Namespace) -> dict[str, Any]:
    """The entries of a `Card` that the options give, but for its spec."""
    names = read_names(options.names) if options.names else None
    entries = {"task": options.task, "names": names, "layout": options.layout}
    entries["keypoint_shape"] = options.keypoints
    return {key: value for key, value in entries.items() if value is not None}


def stated_spec(
    options: Namespace, known: InputSpec | None, inputs: tuple[TensorSpec, ...]
) -> InputSpec | None:
    """The model's own spec with the options' changes, or one from the options alone."""
    changes: dict[str, Any] = {}
    for key, values in (("mean", options.mean), ("std", options.std)):
        if values:
            changes[key] = np.concatenate(values).tolist()
    if options.crop is not None or options.stretch:
        changes |= {"crop": options.crop, "stretch": options.stretch}
    if not (changes or options.bgr):
        return known
    if known is None and not (options.mean and options.std):
        raise InputError(UNKNOWN_INPUT)
    spec = known or _blank_spec(inputs)
    if options.bgr and spec.channels == 3:
        changes["mode"] = "BGR"
    return replace(spec, **changes)


def is_channels_last(image: TensorSpec) -> bool:
    return image.shape[1] not in (1, 3)


def _blank_spec(inputs: tuple[TensorSpec, ...]) -> InputSpec:
    name, shape, _ = inputs[0]
    if len(inputs) > 1 or len(shape) != 4 or not {shape[1], shape[3]} & {1, 3}:
        shapes = {tensor.name: tensor.shape for tensor in inputs}
        raise InputError(
            f"The command feeds one image, but the model takes {shapes}. "
            "Call d2py.quantize from Python, with your own arrays."
        )
    channels, height, width = (shape[3], *shape[1:3]) if is_channels_last(inputs[0]) else shape[1:]
    return InputSpec(name, height, width, "L" if channels == 1 else "RGB")
