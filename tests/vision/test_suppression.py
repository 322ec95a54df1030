import cv2
import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from d2py.vision import Detections, suppress, suppression


def scattered(count, span, sides, classes=1, seed=0):
    rng = np.random.default_rng(seed)
    starts, sizes = rng.uniform(0, span, (count, 2)), rng.uniform(*sides, (count, 2))
    boxes = np.hstack([starts, starts + sizes]).astype(np.float32)
    return Detections(boxes, rng.random(count, np.float32), rng.integers(classes, size=count))


@given(
    st.integers(0, 1000),
    st.sampled_from([(5, (50, 60)), (300, (5, 200)), (900, (10, 40))]),
    st.sampled_from([1, 80]),
    st.sampled_from([0, 0.3, 0.7, 0.95, 1]),
    st.sampled_from([1, 300, None]),
)
def test_equals_torchvision(seed, scene, classes, iou, limit):
    found = scattered(2000, *scene, classes, seed)
    apart = found.boxes.astype(np.float64) + 2000 * found.classes[:, None]
    kept = torchvision.ops.nms(torch.tensor(apart), torch.tensor(found.scores).double(), iou)
    expected = found[kept.numpy()[:limit]]
    np.testing.assert_array_equal(suppress(found, iou, limit).boxes, expected.boxes)


@pytest.mark.parametrize("iou", [0, 0.2, 0.5, 0.6, 0.7])
def test_ties_and_flat_boxes_fall_as_in_one_call_of_opencv(iou):
    found = scattered(3000, 60, (0, 12))
    found = Detections(found.boxes.round(), found.scores.round(1), found.classes)
    rectangles = np.hstack([found.boxes[:, :2], found.boxes[:, 2:] - found.boxes[:, :2]])
    kept = cv2.dnn.NMSBoxes(rectangles.tolist(), found.scores.tolist(), 0, iou)
    np.testing.assert_array_equal(suppress(found, iou).boxes, found.boxes[kept])


@pytest.mark.parametrize(
    ("scene", "limit", "most"),
    [((2048, (10, 60)), 300, 10), ((5, (100, 105)), 300, 10), ((2048, (10, 60)), None, 600)],
)
def test_pairs_compared_for_each_box(monkeypatch, scene, limit, most):
    """Comparing each box with all that were kept would make it 15,000 in the spread scene."""
    pairs, overlap, opencv = [], suppression._overlap, cv2.dnn.NMSBoxes

    def counted_overlap(*arguments):
        pairs.append((result := overlap(*arguments)).size)
        return result

    def counted_opencv(boxes, *arguments):
        kept = opencv(boxes, *arguments)
        pairs.append(len(boxes) * len(kept) / 2)
        return kept

    monkeypatch.setattr(suppression, "_overlap", counted_overlap)
    monkeypatch.setattr(cv2.dnn, "NMSBoxes", counted_opencv)
    suppress(scattered(30_000, *scene), 0.7, limit)
    assert 0 < sum(pairs) / 30_000 < most
