import numpy as np
import onnxruntime
import pytest
import torch
from tvm.relax import op

import d2py
from d2py import accel, quant
from d2py.cpu import plan
from d2py.quant import sensitivity
from tests.quant.nets import calls, module, outputs, samples, snr, stock


def deep(net, x):
    """The first 3x3 layer reads all there is to know. The second adds only a little to it."""
    x = net(op.nn.silu(net.conv(x, 32)))
    x = net(op.nn.silu(net.conv(x, 8, 3)))
    halves = net(op.split(op.nn.silu(net.conv(x, 64, 3)), 2, axis=1))
    branch = net.conv(op.nn.relu(net.conv(halves[1], 32)), 16, 3, gains=0.02)
    return net.conv(op.concat([halves[0], halves[1], op.nn.relu(branch)], axis=1), 8)


FLOAT = module(deep)


def on_winograd(mod):
    return [step.layer for step in plan(mod, "avx512-vnni") if step.kernel == "winograd_int8"]


@pytest.fixture(scope="module")
def quantized():
    return d2py.quantize(FLOAT, samples(40))


def test_only_the_layer_that_can_spare_a_bit_gives_it_up(quantized):
    report = quant.report(quantized)
    assert report.seven_bit == ["conv4"] and repr(report).count("from 7 bits") == 1
    assert on_winograd(quantized) == ["conv4"]
    whole = d2py.quantize(FLOAT, samples(40), seven_bit=False)
    assert not calls(whole, "clip")
    expected = outputs(stock(FLOAT))
    ours, theirs = (snr(outputs(d2py.build(mod)), expected) for mod in (quantized, whole))
    assert 22 < theirs - 1 < ours


def test_the_kernel_changes_no_bit_of_the_result(quantized):
    x = 3 * next(samples(1, seed=5))["x"]  # beyond the calibrated range, so that the clip matters
    plain = d2py.build(quantized, without=["winograd"])
    np.testing.assert_array_equal(d2py.build(quantized)(x), plain(x))


def test_other_steps_take_the_module(quantized, tmp_path):
    expected = outputs(stock(quantized))
    d2py.to_onnx(quantized, path := tmp_path / "model.onnx")
    session, net = onnxruntime.InferenceSession(path), d2py.to_torch(quantized)
    for model in (
        d2py.build(quantized),
        d2py.build(d2py.partition(quantized, compiler="vta_special")),
        lambda x: session.run(None, {"x": x}),
        lambda x: (net(torch.tensor(x)).detach().numpy(),),
    ):
        assert snr(outputs(model), expected) > 35
    assert len(on_winograd(d2py.load(path))) == 1
    assert "conv4" in repr(d2py.compare(quantized, FLOAT, next(samples(1))))


def test_a_seventh_bit_moves_no_cut_of_a_partition(quantized):
    table = [row for row in accel.PATTERNS if row.name != "activation"]
    whole = d2py.quantize(FLOAT, samples(40), seven_bit=False, check=False)
    for merge in (False, True):
        ours, theirs = (
            accel.report(d2py.partition(mod, patterns=table, merge=merge))
            for mod in (quantized, whole)
        )
        assert (len(ours.regions), len(ours.stayed)) == (len(theirs.regions), len(theirs.stayed))


@pytest.mark.parametrize(
    "options",
    [{"equalize": False}, {"per_channel": False}, {"weight_scale": "power2"}, {"align": False}],
)
def test_every_suited_layer_can_run_on_seven_bits(options):
    first = quant.annotate(FLOAT, **options)
    calibration = quant.calibrate(first, samples())
    suited = [layer for layer in first.layers if first.name(layer) in ("conv1", "conv4")]
    narrowed = quant.Plan(first.mod, first.options, seven_bit=suited)
    qmod = quant.realize(narrowed, quant.choose_scales(narrowed, calibration), calibration)
    assert on_winograd(qmod) == ["conv1", "conv4"]
    assert snr(outputs(d2py.build(qmod)), outputs(stock(FLOAT))) > 20


def test_what_seven_bits_cost_the_weights_counts_too(monkeypatch):
    """Three equal weights in a column must share a byte, so a bar loses more than a spot does."""

    def forward(net, x):
        weights = net.random.normal(0, 0.01, (16, 32, 3, 3))
        weights[:, 0, :, 1] = 1
        return net.conv(x, 16, 3, weights=weights)

    mod, data = module(forward, (1, 32, 12, 12)), list(samples(16, shape=(1, 32, 12, 12)))
    first = quant.annotate(mod)
    calibration, reference = quant.calibrate(first, data), stock(mod)
    expected, figures = np.array([reference(sample["x"]) for sample in data]), []
    for tried in (first, quant.Plan(first.mod, first.options, seven_bit=first.int8_layers)):
        grids = quant.choose_scales(tried, calibration)
        model = d2py.build(quant.realize(tried, grids, calibration))
        figures.append(snr(np.array([model(sample["x"]) for sample in data]), expected))
    loss = figures[0] - figures[1]
    assert loss > 7.5  # the input's bit alone would cost 6 dB
    for limit, taken in [(loss - 1, False), (loss + 1, True)]:
        monkeypatch.setattr(sensitivity, "PRICE_OF_A_BIT", limit)
        assert bool(quant.narrow(first, calibration).seven_bit) == taken
