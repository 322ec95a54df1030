import numpy as np
import pytest

import d2py
from d2py.data import BoxedPhoto
from d2py.vision import Detections, mean_average_precision

BOX, ELSEWHERE = [0, 0, 100, 100], [200, 200, 300, 300]


@pytest.mark.parametrize(
    ("boxes", "classes", "expected"),
    [
        ([BOX], [0], 100),
        ([BOX], [1], 0),
        ([], [], 0),
        ([[0, 0, 100, 72]], [0], 50),  # right at five of the ten thresholds, 0.5 to 0.7
        ([ELSEWHERE, BOX], [0, 0], 50),  # a surer, wrong box halves the precision
        ([BOX, ELSEWHERE], [0, 0], 100),
    ],
)
def test_known_scores(boxes, classes, expected, capsys):
    found = Detections(np.reshape(boxes, (-1, 4)), 0.9 ** np.arange(len(boxes)), np.array(classes))
    photos = [BoxedPhoto("a.jpg", np.array([BOX]), np.array([0]))]
    assert mean_average_precision(lambda _: found, photos) == pytest.approx(expected)
    assert capsys.readouterr() == ("", "")


def test_no_labels():
    with pytest.raises(d2py.Error, match="no labelled box"):
        mean_average_precision(print, [])
