import numpy as np
import pytest

from d2py.agreement import difference
from d2py.frontend import run_onnx
from tests.frontend.models import node_model

FP32, INT8 = 60, 10  # the command line's limits


def detections(top=0.9, transposed=False):
    """Boxes of hundreds of pixels, and 80 scores, of which nearly all are faint."""
    rng = np.random.default_rng(0)
    scores = 1 / (1 + np.exp(rng.normal(12, 2, (80, 500))))
    scores[0, :5] = top
    output = np.concatenate([rng.uniform(0, 640, (4, 500)), scores])[None].astype("float32")
    return output.transpose(0, 2, 1) if transposed else output


def changed(output, rows, change, transposed):
    output = output.copy()
    part = output.transpose(0, 2, 1) if transposed else output
    part[:, rows] = change(part[:, rows])
    return output


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("top", [0.9, 1e-3])
@pytest.mark.parametrize(
    ("rows", "change", "shows_in_8_bits"),
    [
        (slice(4, None), np.zeros_like, True),
        (slice(4, None), lambda scores: 1 - scores, True),
        (slice(4, None), lambda scores: scores[:, ::-1], False),
        (slice(4, None), lambda scores: scores * 1.01, False),
        (slice(0, 4), np.zeros_like, True),
        (slice(0, 1), lambda x: x + 1, False),
        (slice(9, 10), lambda scores: scores + 0.001, False),
        (slice(9, 10), lambda scores: scores * np.nan, True),
    ],
)
def test_each_planted_fault_fails(rows, change, shows_in_8_bits, top, transposed):
    right = detections(top, transposed)
    wrong = changed(right, rows, change, transposed)
    assert difference("y", wrong, right).snr < FP32
    if shows_in_8_bits:
        assert difference("y", wrong, right, coarse=True).snr < INT8


@pytest.mark.parametrize("top", [0.9, 1e-3])
def test_rounding_passes(top):
    right = detections(top)
    noise = np.random.default_rng(1).standard_normal(right.shape)
    assert difference("y", right * (1 + 1e-5 * noise), right).snr > FP32 + 20
    assert difference("y", right * (1 + 0.05 * noise), right, coarse=True).snr > INT8 + 10


def test_logits_that_happen_to_be_small_are_not_taken_for_faint_scores():
    rng = np.random.default_rng(0)
    right = rng.standard_normal((40, 10))
    right[:, 3] = rng.uniform(0, 0.004, 40)
    assert difference("y", right + rng.normal(0, 0.005, right.shape), right, coarse=True).snr > 40


def test_the_figure_is_signal_to_noise_in_decibels():
    right = np.random.default_rng(0).standard_normal((8, 100))
    found = difference("y", right * 1.001, right)
    assert found.snr == pytest.approx(60) and found.max_error == pytest.approx(
        abs(right).max() / 1e3
    )


def test_labels_count_by_the_share_that_is_wrong():
    right = np.arange(1000)
    assert difference("y", np.where(right == 0, 999, right), right).snr == pytest.approx(30)


def test_infinities_and_shapes_must_be_equal():
    right = np.float32([1, np.inf, np.nan])
    assert difference("y", right, right).snr == np.inf
    for wrong in (np.float32([1, -np.inf, np.nan]), np.float32([1, np.inf, 0]), right[None]):
        assert difference("y", wrong, right).snr == -np.inf


def test_the_references_sigmoid_is_exact_for_faint_scores():
    x = np.linspace(-60, 60, 500, dtype="float32")
    (y,) = run_onnx(node_model("Sigmoid", x), {"x": x})
    np.testing.assert_allclose(y, 1 / (1 + np.exp(-x.astype("float64"))), rtol=1e-5)
