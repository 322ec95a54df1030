import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from ultralytics.data.augment import LetterBox as Reference
from ultralytics.utils.ops import scale_boxes

import d2py
from d2py.data import LetterBox

sides = st.integers(1, 300)
sizes = st.tuples(*[st.integers(1, 6).map(lambda n: 32 * n)] * 2)


@settings(max_examples=100)
@given(sides, sides, st.sampled_from([1, 3]), sizes, st.booleans(), st.booleans())
@example(1, 300, 3, (32, 32), False, True)
@example(300, 1, 1, (32, 32), False, True)
@example(300, 1, 3, (32, 32), False, True)
def test_equals_ultralytics(height, width, channels, size, auto, scaleup):
    image = np.random.default_rng(0).integers(0, 256, (height, width, channels), np.uint8)[
        ..., ::-1
    ]
    ours = LetterBox(size, auto=auto, scaleup=scaleup)(image=image)
    expected = Reference(size, auto=auto, scaleup=scaleup)(image=image)
    np.testing.assert_array_equal(ours, expected, strict=True)
    assert ours.flags.c_contiguous


@given(sides, sides, sizes)
def test_boxes_go_back_as_in_ultralytics(height, width, size):
    boxes = np.random.default_rng(0).uniform(-10, 200, (20, 4)).astype(np.float32)
    ours = LetterBox(size).place((height, width)).to_photo(boxes)
    np.testing.assert_allclose(ours, scale_boxes(size, boxes, (height, width)), atol=1e-3)


def test_minimal_padding_suits_every_stride():
    assert LetterBox(100, (8, 12), auto=True)(np.zeros((30, 100), np.uint8)).shape == (48, 120)


@pytest.mark.parametrize(
    "options", [{"size": 0}, {"size": (1, 2, 3)}, {"size": 6.5}, {"strides": ()}, {"fill": 256}]
)
def test_bad_options(options):
    with pytest.raises(d2py.Error):
        LetterBox(**options)
