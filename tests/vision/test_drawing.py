from unittest.mock import patch

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ImageDraw

from d2py.vision import Detections, draw

corner = st.tuples(st.integers(-20, 420), st.integers(-20, 320))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(corner, min_size=1, max_size=3), st.integers(1, 3))
def test_no_label_covers_another_or_leaves_the_photo(corners, copies):
    boxes = np.float32([[x, y, x + 80, y + 120] for x, y in corners] * copies)
    found = Detections(boxes, np.linspace(0.9, 0.5, len(boxes)), np.zeros(len(boxes), int))
    cover, texts = np.zeros((300, 400), int), []

    def record(pen, place, text, font, **_):
        left, top, right, bottom = map(int, pen.textbbox(place, text, font))
        assert left >= 0 and top >= 0 and right <= 400 and bottom <= 300
        cover[top:bottom, left:right] += 1
        texts.append(text)

    with patch.object(ImageDraw.ImageDraw, "text", record):
        draw(np.zeros((300, 400, 3), np.uint8), found, ["person"])
    assert cover.max() == 1
    assert texts[0] == "person 0.90"
    if all(0 <= x <= 320 and 0 <= y <= 180 for x, y in corners) and len(boxes) <= 4:
        assert len(texts) == len(boxes)
