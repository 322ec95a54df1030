import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm.relax import op

import d2py
from d2py import quant
from d2py.graph.ir import Dataflow, array_of, const, dtype_of, is_constant, op_name
from tests.quant import nets
from tests.quant.nets import calls, module, outputs, samples, snr, stock

INT8_ZERO = const(0, "int8")


@pytest.mark.parametrize(
    "forward", [nets.branching, nets.mobile, nets.attention, nets.grouped, nets.decoding]
)
def test_the_accelerator_preset(forward):
    mod = module(forward)
    pairs = d2py.quantize(mod, samples(40), preset="accelerator", integer_only=False, check=False)
    for call in calls(pairs, "quantize", "dequantize"):
        assert not array_of(call.args[2]).any()
        assert is_constant(call.args[0]) or array_of(call.args[1]).size == 1

    lowered = quant.to_integer(pairs)
    lines = [call for call in Dataflow(lowered["main"]).values.values() if op_name(call)]
    last = max(i for i, call in enumerate(lines) if op_name(call) in ("nn.conv2d", "matmul"))
    assert all("int" in dtype_of(call) for call in lines[: last + 1] if op_name(call) != "split")
    assert len(calls(lowered, "quantize")) == 1

    result = outputs(d2py.build(lowered))
    assert snr(result, outputs(stock(mod))) > 20
    assert snr(result, outputs(stock(pairs))) > 30
    np.testing.assert_allclose(result, outputs(stock(lowered)), rtol=1e-5, atol=1e-6)


def requantized(before, after, rounding):
    """Every int8 value, moved from one scale to another by the integer-only form."""

    def forward(_, x):
        for scale in (const(before, "float32"), const(after, "float32")):
            x = op.dequantize(op.quantize(x, scale, INT8_ZERO), scale, INT8_ZERO)
        return x

    model = stock(quant.to_integer(module(forward, (256,)), rounding))
    return np.rint(model(np.arange(-128, 128, dtype="float32") * np.float32(before))[0] / after)


def test_ties():
    halves = np.arange(-128, 128) / 2
    np.testing.assert_array_equal(requantized(1, 2, "upward"), np.floor(halves + 0.5))
    away = np.sign(halves) * np.floor(np.abs(halves) + 0.5)
    np.testing.assert_array_equal(requantized(1, 2, "nearest"), away)


@settings(max_examples=10)
@given(st.floats(-20, 20), st.floats(-12, 12), st.sampled_from(["upward", "nearest"]))
def test_multiplier_and_shift_round_correctly(exponent, change, rounding):
    before, after = 2.0**exponent, 2.0 ** (exponent + change)
    exact = (np.arange(-128, 128) * before / after).clip(-128, 127)
    assert np.abs(requantized(before, after, rounding) - exact).max() <= 0.5001


def test_a_skipped_first_layer_needs_no_warning(recwarn):
    mod = module(nets.plain)
    qmod = d2py.quantize(mod, samples(), preset="accelerator", skip_conv_layers=[0], check=False)
    assert [dtype_of(call) for call in calls(qmod, "nn.conv2d")] == ["float32", "int32"]
    assert snr(outputs(d2py.build(qmod)), outputs(stock(mod))) > 20
    assert not recwarn


def test_an_operator_without_integer_form_is_named():
    mod = module(lambda net, x: net.conv(op.sin(net.conv(x, 8)), 4))
    with pytest.warns(quant.QuantizationWarning, match="stay in float.*sin"):
        qmod = d2py.quantize(mod, samples(), preset="accelerator", check=False)
    assert snr(outputs(d2py.build(qmod)), outputs(stock(mod))) > 20


def test_zero_points_are_refused():
    with pytest.raises(d2py.Error, match="accelerator"):
        quant.to_integer(d2py.quantize(module(nets.plain), calibrate_mode="global_scale"))
