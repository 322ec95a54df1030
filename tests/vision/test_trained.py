import numpy as np
import onnxruntime

import d2py
from d2py.book import assets, models
from d2py.data import InputSpec
from d2py.vision import Detector


def test_yolo11n_finds_what_ultralytics_finds(asset):
    asset("yolo11n.pt")
    path, bus, spec = models.yolo_file("yolo11n", trained=True), assets.photo("bus"), InputSpec()
    model, x = d2py.build(d2py.load(path)), spec.preprocess(bus)

    (output,), (expected,) = model(x), onnxruntime.InferenceSession(path).run(None, {"images": x})
    np.testing.assert_allclose(output[:, :4], expected[:, :4], rtol=0, atol=1e-2)
    np.testing.assert_allclose(output[:, 4:], expected[:, 4:], rtol=0, atol=1e-4)

    found = Detector(model, spec)(bus)
    theirs = models.yolo("yolo11n", trained=True).predict(bus, rect=False, device="cpu")[0].boxes
    assert found.classes.tolist() == theirs.cls.tolist() == [5, 0, 0, 0, 0]
    np.testing.assert_allclose(found.boxes, theirs.xyxy, atol=0.05)
    np.testing.assert_allclose(found.scores, theirs.conf, atol=1e-4)
