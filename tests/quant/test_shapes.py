import numpy as np
import pytest
from tvm.relax import op

import d2py
from d2py import quant
from d2py.graph.ir import array_of, is_constant, operands, shape_of
from tests.quant import nets
from tests.quant.nets import calls, module, samples, snr, stock

SHAPES = [nets.SHAPE, (3, 4, 8, 18)]


def tokens(net, x):
    """A shortcut whose axis 1 counts pixels, so that its length depends on the shape."""
    x = net.conv(x, 8, 3)
    x = net.dense(op.permute_dims(op.reshape(x, (shape_of(x)[0], 8, -1)), [0, 2, 1]), 8)
    x = net(op.nn.relu(x))
    return net.dense(x + net.dense(op.nn.softmax(x) * x, 8), 4)


def squeezing(net, x):
    """A reshape that only a batch needs."""
    x = net(op.sigmoid(net.conv(x, 8, 3)))
    return net.conv(op.reshape(x, (1, 8, -1, shape_of(x)[3])), 4)


def stored(mod):
    """The weights, scales and biases."""
    lines = calls(mod, "quantize", "dequantize", "add")
    return [array_of(x).tobytes() for line in lines for x in operands(line) if is_constant(x)]


@pytest.mark.parametrize(
    ("forward", "preset"), [(nets.mobile, "cpu"), (tokens, "cpu"), (nets.plain, "accelerator")]
)
def test_all_shapes_get_the_same_numbers_and_stay_close_to_float(forward, preset):
    mods = [module(forward, shape) for shape in SHAPES]
    mods[1]["main"] = mods[1]["main"].with_attr("note", "kept")
    first, second = d2py.quantize(mods, samples(40), preset=preset)
    assert stored(first) == stored(second)
    assert second["main"].attrs["note"] == "kept"
    reports = quant.report(first), quant.report(second)
    assert reports[1].int8_share == 1
    assert reports[1].layers[0].multiply_adds == 3 * reports[0].layers[0].multiply_adds
    inputs = [sample["x"] for sample in samples(4, 99, SHAPES[1])]
    got, wanted = (np.array(list(map(m, inputs))) for m in (d2py.build(second), stock(mods[1])))
    assert snr(got, wanted) > 22


def test_a_line_that_only_one_shape_has_does_not_matter():
    mods = [module(squeezing, shape) for shape in SHAPES]
    first, second = d2py.quantize(mods, calibrate_mode="global_scale")
    assert stored(first) == stored(second)


def two_layers(activation=op.nn.relu, **options):
    return lambda net, x: net.conv(activation(net.conv(x, 8, 3, **options)), 4)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (module(two_layers(), seed=1), "'conv0' differ in their weights"),
        (module(two_layers(stride=2)), "'conv0' differ in their weights or settings"),
        (module(two_layers(op.nn.silu)), "'conv1' are computed differently"),
        (module(lambda net, x: net.conv(two_layers()(net, x), 4)), "2 and 3 layers"),
    ],
)
def test_another_network_is_refused(other, cause):
    with pytest.raises(d2py.Error, match=f"Modules 0 and 1 are not one network.*{cause}"):
        d2py.quantize([module(two_layers()), other], samples())


def test_an_empty_list_is_refused():
    with pytest.raises(d2py.Error, match="empty"):
        d2py.quantize([], samples())
