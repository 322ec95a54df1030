import tracemalloc

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm.relax import op

import d2py
from d2py import quant
from d2py.graph import layers
from d2py.graph.ir import Dataflow, dtype_of, op_name
from tests.quant import nets
from tests.quant.nets import calls, module, outputs, samples, snr, stock

PLAIN = module(nets.plain)


@pytest.fixture(scope="module")
def calibrated():
    """A plan for the plain network, and its calibration."""
    plan = quant.annotate(PLAIN)
    return plan, quant.calibrate(plan, samples())


def guessed(mod=PLAIN, **options):
    return d2py.quantize(mod, calibrate_mode="global_scale", **options)


def in_float(mod):
    return {layer.name: layer.why_float for layer in quant.report(mod).layers if layer.why_float}


@pytest.mark.parametrize("forward", [nets.branching, nets.mobile, nets.attention, nets.grouped])
def test_stays_close_to_the_float_model_and_says_how_close(forward):
    mod = module(forward)
    qmod = d2py.quantize(mod, samples(40))
    measured = snr(outputs(d2py.build(qmod)), outputs(stock(mod)))
    assert 22 < measured < 50
    assert quant.report(qmod).output_snr == pytest.approx(measured, abs=6)
    assert set(in_float(qmod).values()) <= {"multiplies two activations"}


def test_copies_keep_their_integers():
    """The input, the first activation and the residual sum are all that is ever rounded."""
    plan = quant.annotate(module(nets.branching))
    assert [plan.op(var) for var in plan.rounded] == ["", "nn.silu", "add"]
    calibration = quant.calibrate(plan, samples())
    grids = quant.choose_scales(plan, calibration)
    first, total, joined = (grids[v] for v in (*plan.rounded[1:], list(plan.moved)[-1]))
    for field in ("scale", "zero_point"):
        parts = [getattr(first, field)[:6], getattr(total, field), getattr(total, field)]
        np.testing.assert_array_equal(getattr(joined, field), np.concatenate(parts))
    qmod = quant.realize(plan, grids, calibration)
    # The two compute SiLU differently, so a value next to a tie may round either way.
    assert snr(outputs(d2py.build(qmod)), outputs(stock(qmod))) > 42


def test_a_shortcut_is_stored_in_8_bits_too():
    plan = quant.annotate(module(nets.grouped))
    assert "conv2" in [plan.name(var) for var in plan.rounded]


@pytest.mark.parametrize("mode", ["min_max", "percentile", "kl_divergence"])
@pytest.mark.parametrize("equalize", [True, False])
def test_each_calibration_method_works(calibrated, mode, equalize):
    first, calibration = calibrated
    plan = quant.Plan(first.mod, quant.Options(calibrate_mode=mode, equalize=equalize))
    qmod = quant.realize(plan, quant.choose_scales(plan, calibration), calibration)
    assert snr(outputs(d2py.build(qmod)), outputs(stock(PLAIN))) > 22


def unequal(net, x):
    """Channels that differ 200-fold in range, and all matter equally."""
    gains = np.geomspace(1, 200, 8)
    x = op.nn.relu(net.conv(x, 8, 3, gains=gains))
    return net.conv(x, 8, weights=net.random.normal(size=(8, 8, 1, 1)) / gains[:, None, None])


def test_equalization_rescues_narrow_channels():
    mod = module(unequal)
    expected = outputs(stock(mod))
    with pytest.warns(quant.QuantizationWarning, match="far from the float one"):
        naive = d2py.quantize(mod, samples(), equalize=False, protect=False)
    assert snr(outputs(d2py.build(naive)), expected) < 15
    equalized = d2py.quantize(mod, samples(), protect=False, check=False)
    assert snr(outputs(d2py.build(equalized)), expected) > 28


def test_bias_correction_cancels_the_mean_error():
    mod = module(lambda net, x: net.conv(op.sigmoid(net.conv(x, 64, gains=0.1)), 8, 3, stride=2))
    expected, errors = outputs(stock(mod)), []
    for correct_bias in (False, True):
        qmod = d2py.quantize(mod, samples(), correct_bias=correct_bias, check=False)
        errors.append(np.abs((outputs(d2py.build(qmod)) - expected).mean((0, 1, 3, 4))).mean())
    assert errors[1] < errors[0] / 4


def test_a_sensitive_tensor_stays_in_float():
    def forward(net, x):
        x = op.nn.relu(net.conv(x, 32, 3))
        faint = net.conv(x, 2, bias=[400, -400])  # a faint signal on a large offset
        x = net.conv(faint, 2, weights=np.eye(2).reshape(2, 2, 1, 1), bias=[-400, 400])
        return net.conv(op.nn.relu(x), 32, 3)

    mod = module(forward)
    qmod = d2py.quantize(mod, samples())
    assert list(in_float(qmod)) == ["conv2"]
    assert "rounding conv1 alone" in in_float(qmod)["conv2"]
    assert snr(outputs(d2py.build(qmod)), outputs(stock(mod))) > 25


@pytest.mark.parametrize("level", [-1, 3])
def test_dead_and_constant_channels_are_harmless(level):
    def forward(net, x):
        weights = net.random.normal(0, 0.2, (8, 4, 3, 3)) * (np.arange(8) > 1).reshape(8, 1, 1, 1)
        x = net(op.nn.relu(net.conv(x, 8, 3, weights=weights, bias=[level, 0] + [0.1] * 6)))
        dead = op.nn.relu(net.conv(x, 4, gains=0))
        return net.conv(op.concat([x, dead], axis=1), 8, 3)

    mod = module(forward)
    expected = outputs(stock(mod))
    for preset in ("cpu", "accelerator"):
        qmod = d2py.quantize(mod, samples(), preset=preset, check=False)
        assert snr(outputs(d2py.build(qmod)), expected) > 28


def test_box_decoding_stays_in_float_unless_asked():
    mod = module(nets.decoding)
    assert list(in_float(guessed(mod, protect=True))) == ["conv2"]
    assert not in_float(guessed(mod))
    assert list(quant.annotate(mod).layers.values()) == ["", "", "decodes boxes from a softmax"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"skip_conv_layers": [0]}, ["conv0"]),
        ({"skip_conv_layers": [-1, "dense"]}, ["conv1", "dense"]),
        ({"skip_conv_layers": ["conv1"]}, ["conv1"]),
        ({"skip_dense_layer": True}, ["dense"]),
        ({"skip_conv_layers": [0, 1], "skip_dense_layer": True}, ["conv0", "conv1", "dense"]),
    ],
)
def test_skipped_layers_keep_float_weights_and_inputs(options, expected):
    qmod = guessed(**options)
    flow = Dataflow(qmod["main"])
    assert list(in_float(qmod)) == expected
    for layer, call in zip(quant.report(qmod).layers, calls(qmod, "nn.conv2d", "matmul")):
        quantized = [op_name(flow.value(arg)) == "dequantize" for arg in call.args]
        assert quantized == [layer.name not in expected] * 2


def test_weight_options():
    assert [scale.size for scale in nets.weight_scales(guessed())] == [8, 16, 10]
    assert [scale.size for scale in nets.weight_scales(guessed(per_channel=False))] == [1, 1, 1]
    rounded_up = np.concatenate(nets.weight_scales(guessed(weight_scale="power2")))
    ratios = rounded_up / np.concatenate(nets.weight_scales(guessed()))
    assert not np.any(np.log2(rounded_up) % 1) and np.all((ratios >= 1) & (ratios < 2))


def test_same_inputs_give_the_same_model_and_change_nothing():
    def one_buffer():
        buffer = np.empty(nets.SHAPE, "float32")
        for sample in samples(20):
            buffer[:] = sample["x"]
            yield {"x": buffer}

    before = tvm.ir.save_json(PLAIN)
    qmod = d2py.quantize(PLAIN, list(samples(20)))
    assert tvm_ffi.structural_equal(qmod, d2py.quantize(PLAIN, one_buffer()))
    assert tvm.ir.save_json(PLAIN) == before
    assert {dtype_of(layers(qmod)[name]) for name in layers(PLAIN)} == {"float32"}


def test_memory_does_not_grow_with_the_data():
    plan, peaks = quant.annotate(PLAIN), []
    for count in (20, 920):
        tracemalloc.start()
        quant.calibrate(plan, samples(count))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 500_000  # the 900 further inputs alone take 2,000,000 bytes


def test_progress_bar(capsys):
    d2py.quantize(PLAIN, list(samples(1)), progress=True, check=False)
    assert "Calibrating" in capsys.readouterr().err


def test_partitioning_first_or_last_gives_the_same():
    first, last = guessed(d2py.partition(PLAIN)), d2py.partition(guessed())
    assert len(first.functions) == len(last.functions) > 1
    np.testing.assert_array_equal(outputs(d2py.build(first)), outputs(d2py.build(last)))


def test_report():
    qmod = d2py.quantize(PLAIN, samples(), skip_conv_layers=[0])
    report = quant.report(tvm.ir.load_json(tvm.ir.save_json(qmod)))
    work = [12 * 12 * 8 * 36, 6 * 6 * 16 * 72, 160]
    assert [layer.multiply_adds for layer in report.layers] == work
    assert report.int8_share == sum(work[1:]) / sum(work)
    assert "conv0" in str(report) and "float: listed in skip_conv_layers" in str(report)
    np.testing.assert_allclose(report.plot().lines[0].get_ydata(), [x.snr for x in report.layers])


GOOD = next(samples())


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (None, "needs calibration data"),
        ([], "no samples"),
        ("photos", "batches"),
        (GOOD, "iterable of"),
        ([GOOD["x"]], "sample 0 is no dict"),
        ([GOOD, {"y": GOOD["x"]}], r"sample 1 has \['y'\]"),
        ([{"x": GOOD["x"][0]}], r"sample 0 is float32 of shape \(4, 12, 12\)"),
        ([{"x": GOOD["x"].astype("uint8")}], "sample 0 is uint8"),
        ([GOOD, GOOD, {"x": GOOD["x"] * np.nan}], "sample 2 holds NaN"),
        ([GOOD, {"x": np.sign(GOOD["x"]) * 3e38}], "sample 1, .* overflows"),
    ],
)
def test_bad_data_is_named(dataset, message):
    with pytest.raises(d2py.Error, match=message):
        d2py.quantize(PLAIN, dataset)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_scale": "pow2"}, "must be one of"),
        ({"nbit": 4}, "no option 'nbit'"),
        ({"global_scale": 0}, "above 0"),
        ({"percentile": 0.9999}, "such as 99.99"),
        ({"skip_conv_layers": [2]}, "one of the 2 convolutions"),
        ({"skip_conv_layers": ["cnov1"]}, "nearest names are .'conv1'"),
        ({"skip_conv_layers": "conv1"}, "must be a list"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(d2py.Error, match=message):
        guessed(**options)


def test_quantizing_twice_is_refused():
    for preset in ("cpu", "accelerator"):
        with pytest.raises(d2py.Error, match="quantized already"):
            guessed(guessed(preset=preset))


def test_fusion_does_not_change_what_is_computed():
    """A fused SiLU is approximate. Against an exact one, some values in 1,000 move by a step."""
    mod = module(lambda net, x: net.conv(op.nn.silu(net.conv(x, 64, 3)), 8))
    qmod = guessed(mod, global_scale=2.0)
    fused, plain = (outputs(d2py.build(qmod, without=w)) for w in ([], ["fusion"]))
    assert np.mean(np.abs(fused - plain) > 1e-5) < 0.005
