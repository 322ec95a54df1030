"""The contract by which a back end tells the quantizer what it fuses and what it can store."""

from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name

import numpy as np
import tvm
from tvm import relax

from d2py.runtime import Model

# Where each preset's policy lives. The quantizer knows a back end by nothing else.
PRESETS = {"cpu": "d2py.cpu:POLICY", "accelerator": "d2py.accel:POLICY"}


@dataclass(frozen=True)
class Narrowing:
    """A kernel that is faster if a layer's input gives up some of its 8 bits.

    Attributes:
        bits: How many bits of the input it reads.
        suits: Whether it can compute this layer, and is faster at it.
        weight_sizes: For each of these weights, the magnitude that has to fit a signed byte.
    """

    bits: int
    suits: Callable[[relax.Call], bool]
    weight_sizes: Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Policy:
    """What a back end does with a quantized module. `quantize` takes one as its `preset`.

    Taught in :doc:`/doc/quantization/writing-the-pass`.

    Attributes:
        build: Makes an optimized module run, so that the quantizer can calibrate and check.
        fuses: Whether a call runs inside the kernel before it, and so needs no 8-bit operand.
        zero_points: Whether tensors are uint8 with a zero point, or else int8 around 0.
        channel_scales: Whether a stored tensor can have a scale for each channel.
        has_floats: Whether layers and the tensors between them may stay in float.
        narrowing: Its kernel for fewer bits, if it has one.
        attention: Whether it computes attention from 8-bit queries, keys and values.
    """

    build: Callable[[tvm.IRModule], Model]
    fuses: Callable[[relax.Expr], bool]
    zero_points: bool
    channel_scales: bool
    has_floats: bool
    narrowing: Narrowing | None = None
    attention: bool = False


def policy_for(preset: str | Policy) -> Policy:
    """The policy that a preset's name stands for."""
    return preset if isinstance(preset, Policy) else resolve_name(PRESETS[preset])
