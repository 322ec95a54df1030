import warnings

import numpy as np
import pytest
from tvm.relax import op

import d2py
from d2py import quant
from d2py.graph.ir import const
from tests.quant.nets import module, samples


def decoder(net, x):
    """As in RT-DETR: the best of many near ties are picked, and more layers follow."""
    tokens = net(op.permute_dims(op.reshape(net.conv(x, 16, 3), (1, 16, 144)), [0, 2, 1]))
    best = net(op.topk(net(op.max(net.dense(tokens, 4), -1)), 100, ret_type="indices"))
    queries = net(op.take(tokens, op.reshape(best, [100]), 1, "clip"))
    return net.dense(op.nn.relu(net.dense(queries, 16)), 4)


def test_reordered_rows_are_no_noise():
    with warnings.catch_warnings(action="error", category=quant.QuantizationWarning):
        report = quant.report(d2py.quantize(module(decoder), samples()))
    assert report.int8_share == 1
    assert min(report.output_snr, *(layer.snr for layer in report.layers)) > 25


def test_noise_after_a_ranking_still_shows():
    mod = module(lambda net, x: net.dense(op.sin(decoder(net, x) * const(np.float32(500))), 4))
    with pytest.warns(quant.QuantizationWarning, match="far from the float"):
        d2py.quantize(mod, samples(), protect=False)
