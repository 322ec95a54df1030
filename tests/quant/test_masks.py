import warnings

import numpy as np
import pytest
import torch

import d2py
from d2py import quant
from tests.quant.nets import snr

LOWEST = float(np.finfo("float32").min)
FUTURE = torch.ones(8, 8).triu(1).bool()


class Attention(torch.nn.Module):
    def __init__(self, hide):
        super().__init__()
        self.hide, self.query, self.out = hide, torch.nn.Linear(16, 16), torch.nn.Linear(16, 4)

    def forward(self, x, mask):
        scores = self.query(x) @ x.transpose(1, 2) / 4
        return self.out(self.hide(scores, mask).softmax(-1) @ x)


class Pooling(torch.nn.Module):
    """The mask reaches a tensor that a convolution would read in 8 bits, and an output too."""

    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Conv2d(1, 8, 1), torch.nn.Conv2d(8, 4, 1)

    def forward(self, x, mask):
        masked = self.first(x[:, None]) + mask[..., None]
        return self.last(torch.nn.functional.max_pool2d(masked, (8, 1))), masked


def samples(count, kept, hidden):
    random = np.random.default_rng(count)
    for _ in range(count):
        length = random.integers(2, 9)
        mask = np.where(np.arange(8) < length, kept, hidden).reshape(1, 1, 8)
        yield {"x": random.normal(size=(1, 8, 16)).astype("f4"), "mask": mask.astype("f4")}


def check(net, values, preset):
    mod = d2py.load(net.eval(), {"x": (1, 8, 16), "mask": (1, 1, 8)})
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", "These layers stay in float")
        qmod = d2py.quantize(mod, samples(24, *values), preset=preset)
    model, got, wanted = d2py.build(qmod), [], []
    for sample in samples(8, *values):
        got.append(model(**sample)[0])
        result = net(*map(torch.from_numpy, sample.values()))
        wanted.append((result[0] if isinstance(result, tuple) else result).detach().numpy())
    measured = snr(np.array(got), np.array(wanted))
    assert measured > 24
    assert quant.report(qmod).output_snr == pytest.approx(measured, abs=10)
    return quant.report(qmod)


@pytest.mark.parametrize(
    ("hide", "values", "preset"),
    [
        (lambda s, _: s + torch.where(FUTURE, -np.inf, 0.0), (1, 0), "cpu"),
        (lambda s, _: s + FUTURE * -1e9, (1, 0), "accelerator"),
        (lambda s, m: s.masked_fill(m == 0, LOWEST), (1, 0), "accelerator"),
        (lambda s, m: s + m, (0, -np.inf), "cpu"),
        (lambda s, m: s + m, (0, LOWEST), "accelerator"),
    ],
)
def test_masked_attention_stays_close_to_pytorch(hide, values, preset):
    torch.manual_seed(0)
    assert check(Attention(hide), values, preset).int8_share > 0.5


def test_a_constant_shows_a_mask_before_any_sample_has_padding():
    shapes = {"x": (1, 8, 16), "mask": (1, 1, 8)}
    for size, rounded in [(-1e4, False), (-2.0, True)]:
        net = Attention(lambda s, m, size=size: s + (1 - m) * size).eval()
        plan = quant.annotate(d2py.load(net, shapes), preset="accelerator")
        (softmax,) = (var for var in plan.order if plan.op(var) == "nn.softmax")
        assert (plan.data(softmax)[0] in plan.rounded) == rounded


def test_a_layer_that_reads_a_mask_stays_in_float():
    torch.manual_seed(0)
    report = check(Pooling(), (0, -np.inf), "cpu")
    assert [layer.why_float for layer in report.layers] == ["", "its input holds a mask"]
