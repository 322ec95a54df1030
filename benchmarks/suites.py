"""Which models are raced, and under which conditions. Each suite has a result file."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.workloads import ChangingShapes, FileToResults, Network, OnnxAsset, Workload, Yolo
from d2py.utils.cores import usable_cores

CORES = len(usable_cores())


@dataclass(frozen=True)
class Suite:
    """Races that share their conditions."""

    works: list[Workload]
    threads: tuple[int, ...] = (CORES,)
    rounds: int = 9
    avx2: bool = False
    busy: bool = False
    """Another process keeps one core busy."""
    from_onnx: bool = False
    """Each engine's file is made anew, alone on the machine, and that is timed too."""


YOLO11N = Yolo("yolo11n", "yolo11n", (640, 640), trained=True)
_MASKS = Yolo("yolo11n-seg", "yolo11n-seg", (640, 640), trained="detector")
_MOBILENET = Network("mobilenetv3", "mobilenetv3_small_100.lamb_in1k", trained=True)
_RESNET = Network("resnet18", "resnet18.a1_in1k", trained=True)
_BOOK = [
    YOLO11N,
    Yolo("yolov5n", "yolov5n-relu", (384, 640)),
    _MOBILENET,
    _RESNET,
    OnnxAsset("nanotrack-head", Path("nanotrack_head.onnx")),
]
_OTHERS: list[Workload] = [
    Yolo("yolov8s-416", "yolov8s", (416, 416)),
    Yolo("yolo11n-seg-352x480", "yolo11n-seg", (352, 480)),
    Yolo("yolo11n-1280", "yolo11n", (1280, 1280)),
    Network("efficientnet-b0", "efficientnet_b0.ra_in1k", trained=True),
    Network("regnety-800mf", "regnety_008"),
    Network("resnext26-256", "resnext26ts", (256, 256)),
    Network("unet-256", "unet", (256, 256)),
    Network("mobilenetv2-199x257", "mobilenetv2_100", (199, 257)),
    Network("resnet18-batch8", "resnet18", batch=8),
]
_TRANSFORMERS: list[Workload] = [
    Network(
        "vit-tiny",
        "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
        trained=True,
        scaling={"mean": 127.5, "std": 127.5},
        transformer=True,
    ),
    Network(
        "dinov2-small",
        "vit_small_patch14_dinov2",
        # Untrained, each block is scaled by 1e-5, and a wrong block would not show in the output.
        options={"init_values": 0.3, "pretrained_cfg_overlay": {"input_size": (3, 224, 224)}},
        transformer=True,
    ),
]
_FILES: list[Workload] = [
    FileToResults("photo-to-boxes", YOLO11N, "photo.jpg", 1),
    FileToResults("folder-to-boxes", YOLO11N, "folder", 48),
    FileToResults("video-to-boxes", YOLO11N, "video.mp4", 48),
    FileToResults("folder-to-masks", _MASKS, "folder", 48),
    FileToResults("video-to-masks", _MASKS, "video.mp4", 48),
]
_SHAPES = ChangingShapes("yolo11n-shapes", "yolo11n", (384, 640), True, others=((640, 384),))

# The first makes files that later ones use.
SUITES = {
    "first-result": Suite([YOLO11N], rounds=1, from_onnx=True),
    "book": Suite(_BOOK, threads=(1, CORES)),
    "files": Suite(_FILES, rounds=5),
    "transformers": Suite(_TRANSFORMERS),
    "others": Suite(_OTHERS),
    "busy": Suite([YOLO11N, _MOBILENET, _RESNET], busy=True),
    "avx2": Suite([YOLO11N], avx2=True),
    "shapes": Suite([_SHAPES]),
}
WORKLOADS = {work.name: work for suite in SUITES.values() for work in suite.works}
