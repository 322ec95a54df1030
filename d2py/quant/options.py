"""What a caller can ask of the quantizer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

from d2py.errors import InputError
from d2py.graph.policy import PRESETS, Policy, policy_for

CHOICES = {
    "calibrate_mode": ("min_max", "percentile", "kl_divergence", "global_scale"),
    "weight_scale": ("max", "power2"),
    "rounding": ("upward", "nearest"),
}


class QuantizationWarning(UserWarning):
    """The quantized model runs, but is not what its caller is likely to expect.

    Taught in :doc:`/doc/quantization/mobilenet`.
    """


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `quantize`. Taught in :doc:`/doc/quantization/writing-the-pass`.

    Attributes:
        preset: "cpu" stores activations as uint8 with a scale and a zero point for each channel.
            "accelerator" stores them as int8 with one scale and no zero point, and quantizes every
            layer. Another back end passes its own `Policy`.
        calibrate_mode: How a tensor's range is found: "min_max", "percentile", "kl_divergence", or
            "global_scale", which guesses and gives up accuracy.
        percentile: The share of values, in percent, that "percentile" keeps unclipped.
        global_scale: "global_scale" takes every activation to lie between this and its negative.
        per_channel: Whether weights get a scale for each output channel, or one for the tensor.
        weight_scale: "max" maps the largest weight to 127; "power2" rounds that scale up to a
            power of two.
        skip_conv_layers: Layers to leave in float, by source name or by index among the
            convolutions.
        skip_dense_layer: Whether to leave every dense layer in float.
        equalize: Whether each channel of an activation gets a range of its own.
        align: Whether an equalized channel's grid is shifted onto its commonest value, where that
            helps.
        correct_bias: Whether biases cancel the mean error that rounding causes.
        widen: Whether generated images are added to calibration photos that are few or much alike,
            so that the model copes with other scenes and other light.
        protect: Whether box decoding and the most sensitive layers stay in float. On by default,
            except for the "accelerator" preset and for "global_scale".
        seven_bit: Whether a 3x3 convolution may give up one bit of its input, where that adds
            little noise, to run with a third fewer multiplications. Only for the "cpu" preset
            with calibration data.
        integer_only: Whether the "accelerator" preset ends with `to_integer`.
        rounding: Where `to_integer` sends a tie: "upward", or "nearest" for away from zero.
        check: Whether to build the result and measure its noise on some calibration samples.
        progress: Whether to show a progress bar. By default, only a terminal gets one.
    """

    preset: str | Policy = "cpu"
    calibrate_mode: str = "min_max"
    percentile: float = 99.99
    global_scale: float = 8.0
    per_channel: bool = True
    weight_scale: str = "max"
    skip_conv_layers: Sequence[int | str] = ()
    skip_dense_layer: bool = False
    equalize: bool = True
    align: bool = True
    correct_bias: bool = True
    widen: bool = True
    protect: bool | None = None
    seven_bit: bool = True
    integer_only: bool = True
    rounding: str = "upward"
    check: bool = True
    progress: bool | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.preset, Policy) and self.preset not in tuple(PRESETS):
            raise InputError(f"preset is {self.preset!r}, but must be one of {tuple(PRESETS)}.")
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"{name} is {value!r}, but must be one of {choices}.")
        if not (isinstance(self.percentile, Real) and 50 < self.percentile <= 100):
            raise InputError(f"percentile is {self.percentile!r}; give one such as 99.99.")
        if not (isinstance(self.global_scale, Real) and 0 < self.global_scale < math.inf):
            raise InputError(f"global_scale is {self.global_scale!r}, but must be above 0.")
        if isinstance(self.skip_conv_layers, str | int | None):
            raise InputError("skip_conv_layers must be a list of indices and layer names.")

    @classmethod
    def parse(cls, given: dict[str, Any]) -> "Options":
        """The options for these keyword arguments."""
        known = [field.name for field in fields(cls)]
        if unknown := [name for name in given if name not in known]:
            raise InputError(f"There is no option {unknown[0]!r}. The options are {known}.")
        return cls(**given)

    @property
    def policy(self) -> Policy:
        """What the preset's back end fuses and stores."""
        return policy_for(self.preset)

    @property
    def calibrated(self) -> bool:
        """Whether the ranges come from data."""
        return self.calibrate_mode != "global_scale"

    @property
    def protects(self) -> bool:
        """`protect`, with its default filled in."""
        if self.protect is None:
            return self.calibrated and self.policy.has_floats
        return self.protect
