import re
from unittest.mock import patch

import numpy as np
import tvm
from hypothesis import strategies as st
from tvm import relax

import d2py
from d2py.cpu import INSTRUCTION_SETS, instruction_set
from d2py.cpu.kernels import winograd_choice
from d2py.cpu.kernels.toom_cook import algorithm
from d2py.runtime.host import host_cpu

RUNNABLE = [name for name in INSTRUCTION_SETS if not host_cpu().lacks(instruction_set(name).cpu)]
targets = st.sampled_from(RUNNABLE)
threads = st.integers(1, 3)
small_paddings = st.tuples(*[st.integers(0, 2)] * 4)
generators = st.integers(0, 2**16).map(np.random.default_rng)


def module(body, *arrays) -> tvm.IRModule:
    builder = relax.BlockBuilder()
    params = [
        relax.Var(f"x{i}", relax.TensorType(array.shape, str(array.dtype)))
        for i, array in enumerate(arrays)
    ]
    with builder.function("main", params):
        with builder.dataflow():
            result = builder.emit_output(body(*params))
        builder.emit_func_output(result)
    return builder.get()


def uses_generic(model):
    """Whether `main` calls anything besides the generated kernels and the virtual machine."""
    called = set(re.findall(r"call\s+(\S+)", model.executable.as_text()))
    return any(not name.startswith("vm.") for name in called - {k for _, k in model.kernels})


def run(body, *arrays, target=None, threads=None, generic=False):
    """Builds and runs twice, so that the second run meets an arena that is no longer blank."""
    model = d2py.build(module(body, *arrays), target, threads)
    assert uses_generic(model) == generic
    model(*(np.ones_like(array) for array in arrays))
    results = model(*arrays)
    return results[0] if len(results) == 1 else results


def forced_winograd(outputs, nth=0):
    """Every layer gets patches of this size, and the `nth` tile and share that could be chosen."""

    def choose(layer, isa):
        axes = map(algorithm, outputs, layer.window.size, layer.window.strides)
        methods = sorted(winograd_choice._methods(layer, *axes, isa), key=lambda m: m.cycles)
        return methods[nth % len(methods)]

    return patch.object(winograd_choice, "_best_method", choose)


def normal(rng, *shape):
    return rng.standard_normal(shape).astype("float32")


def assert_close(actual, expected, tolerance=1e-5):
    expected = np.asarray(expected)
    assert actual.shape == expected.shape
    scale = max(np.abs(expected[np.isfinite(expected)]).max(initial=0), 1)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale)


@st.composite
def convolutions(draw):
    """The shapes of the image and the weights, and the attributes, of any convolution."""

    def pair(low, high):
        return draw(st.tuples(st.integers(low, high), st.integers(low, high)))

    size, strides, dilation = pair(1, 5), pair(1, 3), pair(1, 2)
    padding = pair(0, 3) + pair(0, 3)
    kind = draw(st.sampled_from(["dense", "depthwise", "grouped"]))
    groups = {"dense": 1, "depthwise": draw(st.integers(2, 40)), "grouped": 3}[kind]
    depth, width = (
        (1, 1) if kind == "depthwise" else (draw(st.integers(1, 21)), draw(st.integers(1, 90)))
    )
    extent = [
        max((size[i] - 1) * dilation[i] + 1 - padding[i] - padding[i + 2], 1) + extra
        for i, extra in enumerate(pair(0, 24))
    ]
    attrs = {"strides": strides, "padding": padding, "dilation": dilation, "groups": groups}
    image = (draw(st.integers(1, 2)), groups * depth, *extent)
    return image, (groups * width, depth, *size), attrs


def reference_convolution(x, w, strides=1, padding=(0, 0, 0, 0), dilation=1, groups=1):
    """In float64, which holds every sum of these tests' integers exactly."""
    import torch

    top, left, bottom, right = padding
    x = np.pad(x.astype("float64"), [(0, 0), (0, 0), (top, bottom), (left, right)])
    x, w = torch.tensor(x), torch.tensor(w.astype("float64"))
    return torch.conv2d(x, w, None, strides, 0, dilation, groups).numpy()
