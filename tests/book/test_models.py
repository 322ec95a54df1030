import set_env

import numpy as np
import onnx
import onnxruntime
import torch

from d2py.book import models


def test_a_seeded_yolo_responds_to_its_input_and_is_exported_once(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(set_env, "SCRATCH", tmp_path)
    path = models.yolo_file("yolov5n-relu", size=(64, 96))
    assert capfd.readouterr() == ("", "")
    assert list(path.parent.iterdir()) == [path]
    assert sum(node.op_type == "Sigmoid" for node in onnx.load(path).graph.node) == 1

    torch.rand(5)  # the weights do not depend on what was drawn before
    photos = models.photo_batch(64, 96)[:2]
    with torch.no_grad():
        expected = models.yolo("yolov5n-relu").model(torch.from_numpy(photos))[0].numpy()
    (output,) = onnxruntime.InferenceSession(path).run(None, {"images": photos[:1]})
    np.testing.assert_allclose(output, expected[:1], atol=1e-2)
    assert np.abs(expected[0, 4:] - expected[1, 4:]).mean() > 5e-3

    monkeypatch.delattr(models, "yolo")
    assert models.yolo_file("yolov5n-relu", size=(64, 96)) == path


def test_a_trained_classifier_knows_a_cup_of_coffee(asset):
    asset("mobilenetv3_small_100.lamb_in1k.safetensors")
    net = models.classifier("mobilenetv3_small_100.lamb_in1k")
    coffee = (models.photo_batch(224, 224)[2:3] - 0.45) / 0.225
    espresso, cup = 967, 968
    assert net(torch.from_numpy(coffee)).argmax().item() in (espresso, cup)
