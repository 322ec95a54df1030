"""What default options must reach on trained models, compiled, on photos that are new to them."""

import pytest

from benchmarks.accuracy import measure

CLASSES, BOXES = "imagenet-sample-images", "coco128_yolo"


@pytest.mark.parametrize(
    ("name", "assets", "loss", "same", "int8_share"),
    [
        ("yolo11n", ["yolo11n.pt", BOXES], 0.5, None, 0.95),
        ("mobilenetv3", ["mobilenetv3_small_100.lamb_in1k.safetensors", CLASSES], 1, 92, 0.8),
        ("resnet18", ["resnet18.a1_in1k.safetensors", CLASSES], 1, 95, 0.95),
    ],
)
def test_defaults_keep_the_accuracy(asset, name, assets, loss, same, int8_share):
    for needed in assets:
        asset(needed)
    fp32, int8 = measure(name, ["d2py"]).values()
    assert fp32["score"] > 40
    assert int8["score"] >= fp32["score"] - loss
    assert same is None or int8["same"] >= same
    assert int8["int8_share"] >= int8_share
    assert not int8["warned"]
