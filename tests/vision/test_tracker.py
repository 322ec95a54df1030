import numpy as np
import pytest

import d2py
from d2py.vision import NanoTracker, box_iou


def frame_with(box):
    frame = np.zeros((300, 400, 3), np.uint8)
    frame[box[1] : box[3], box[0] : box[2], 0] = 255
    return frame


def backbone(crop):
    return (crop,)


def head(template, search):
    """A perfect head for a red rectangle, in the output format of NanoTrack's."""
    rows, columns = np.nonzero(search[0, 2] > 127)
    x, y = np.meshgrid(*[np.arange(15) * 16 + 15.5] * 2)
    reach = np.stack([x - columns.min(), y - rows.min(), columns.max() + 1 - x, rows.max() + 1 - y])
    inside = reach.min(axis=0) > 0
    return np.stack([~inside, inside])[None] * 10.0, np.maximum(reach, 1)[None]


def test_follows_a_rectangle():
    boxes = np.array([10, 200, 70, 240]) + np.arange(12)[:, None] * [21, -13, 21, -13]
    tracker = NanoTracker(backbone, backbone, head, frame_with(boxes[0]), boxes[0])
    for box in boxes[1:]:
        found, score = tracker.update(frame_with(box))
        assert box_iou(found, box) > 0.93 and score > 0.99


@pytest.mark.parametrize("box", [[50, 50, 20, 20], [500, 0, 600, 9], [1, 2, 3], [np.nan] * 4])
def test_bad_first_box(box):
    with pytest.raises(d2py.Error, match="not a box"):
        NanoTracker(backbone, backbone, head, frame_with([0, 0, 9, 9]), box)
