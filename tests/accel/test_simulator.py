import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from tvm import relax

import d2py
from d2py import accel
from d2py.accel.simulator import Program
from d2py.book import models
from d2py.graph.ir import const
from tests.export.toys import SAMPLES, SHAPE, Blocks, module_of

INTEGER = {"preset": "accelerator", "check": False, "progress": False}


def assert_same_bits(model, reference, x):
    for found, expected in zip(model(x), reference(x), strict=True):
        assert np.unique(expected).size > 1
        np.testing.assert_array_equal(found, expected, strict=True)


@given(st.data())
def test_any_convolution_and_pool_equal_pytorchs(data):
    pair = st.tuples(st.integers(1, 3), st.integers(1, 3))
    size, stride, padding, dilation = (data.draw(pair) for _ in range(4))
    groups, rng = data.draw(st.sampled_from([1, 2, 4])), np.random.default_rng(0)
    x, w = (rng.choice([-128, 127, 3], s) for s in [(2, 4, 14, 15), (8, 4 // groups, *size)])

    def layers(x):
        x, weights = relax.op.astype(x, "int8"), const(w, "int8")
        y = relax.op.nn.conv2d(x, weights, stride, padding, dilation, groups, out_dtype="int32")
        return relax.op.nn.max_pool2d(y, 3, 2, 1, ceil_mode=True)

    parts = d2py.partition(module_of(layers, x.shape), merge=True)
    program = Program.loads(accel.compile_region(parts["vta_special_region_0"]).dumps())
    y = F.conv2d(
        *(torch.tensor(a).double() for a in (x, w)), None, stride, padding, dilation, groups
    )
    np.testing.assert_array_equal(program(x.astype("int8"))[0], F.max_pool2d(y, 3, 2, 1, 1, True))


def test_models_whose_regions_share_names_do_not_mix():
    mod = d2py.load(Blocks(), {"x": SHAPE})
    integers = [
        d2py.quantize(mod, SAMPLES, rounding=r, weight_scale=s, **INTEGER)
        for r, s in [("upward", "max"), ("nearest", "power2")]
    ]
    simulated = [d2py.build(accel.to_simulator(d2py.partition(q))) for q in integers]
    for model, integer in zip(simulated, integers):
        assert_same_bits(model, d2py.build(integer), SAMPLES[0]["x"])


def test_mobilenet_runs_bit_for_bit_in_three_regions():
    """doc/accelerators/backend checks it at full size, and YOLOv5n too."""
    photos = models.photo_batch(64, 96)[:, None]
    net = models.classifier("mobilenetv3_small_100.lamb_in1k", trained=False)
    mod = d2py.load(net, {"images": photos[0].shape})
    integer = d2py.quantize(mod, calibrate_mode="global_scale", **INTEGER)
    parts = d2py.partition(integer, merge=True)
    report = accel.report(parts)
    assert report.share >= 0.95
    assert len(report.regions) <= 3
    assert_same_bits(d2py.build(accel.to_simulator(parts)), d2py.build(integer), photos[0])


def test_what_it_cannot_run_is_refused():
    mod = d2py.load(Blocks(), {"x": SHAPE})
    with pytest.raises(d2py.Error, match=r"d2py.partition"):
        accel.to_simulator(mod)
    with pytest.raises(d2py.Error, match=r"cannot run nn.conv2d .*/stem/Conv.*accelerator"):
        accel.to_simulator(d2py.partition(mod, merge=True))
