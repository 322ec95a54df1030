import itertools
import json
import os
import struct
import threading

import cv2
import numpy as np
import pytest
from PIL import Image

import d2py
from d2py.data import Card, Frame, InputSpec, read_photo
from d2py.vision import Detections, Detector, save_drawings, to_record


def redness(x):
    """One box, whose score is how red the input is."""
    return [np.float32([[[4, 4, 28, 28, x[0, 0].mean(), 0]]])]


class Threaded:
    threads = 2

    def __call__(self, x):
        threading.Event().wait(float(x[0, 0].mean()) % 0.005)  # so that calls end out of order
        return redness(x)


CARD = Card("detect", ["red"], InputSpec(height=32, width=32, stretch=True), "nms-free")
detector = Detector(Threaded(), CARD, confidence=0)


def red(level):
    return np.full((48, 64, 3), (level, 0, 0), np.uint8)


def write_video(path, images, codec="mp4v"):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), 12, (64, 48))
    for image in images:
        writer.write(image[..., ::-1].copy())
    writer.release()
    return path


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "in").mkdir()
    Image.fromarray(red(50)).save(folder / "a.JPG")
    write_video(folder / "b.mp4", map(red, range(100, 250, 15)))
    Image.fromarray(red(70)).save(folder / "c.png")
    (folder / "notes.txt").touch()
    (folder / "._b.mp4").touch()
    return folder


def workers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("d2py-stream")]


def test_any_mix_comes_in_order_and_in_rgb(folder, capsys):
    capture = cv2.VideoCapture(str(folder / "b.mp4"))
    results = list(detector.stream([folder, red(30), capture], progress=True))
    frames, video = [frame for frame, _ in results], list(range(100, 250, 15))
    assert [frame.number for frame in frames] == [None, *range(10), None, None, *range(10)]
    names = [frame.source and frame.source.name for frame in frames]
    assert names == ["a.JPG", *["b.mp4"] * 10, "c.png", *[None] * 11]
    levels = [255 * found.scores[0] for _, found in results]
    np.testing.assert_allclose(levels, [50, *video, 70, 30, *video], atol=6)
    np.testing.assert_allclose([frame.image[..., 0].mean() for frame in frames], levels, atol=0.5)
    assert (frames[0].fps, frames[1].fps) == (None, 12)
    assert "frames" in capsys.readouterr().err and not workers()


def test_an_endless_source_is_read_only_a_little_ahead_and_may_reuse_its_array():
    taken, image = itertools.count(1), red(0)

    def camera():
        for level in taken:
            image[..., 0] = level
            yield image

    results = detector.stream(camera())
    levels = [round(255 * found.scores[0]) for _, found in itertools.islice(results, 20)]
    assert levels == list(range(1, 21)) and next(taken) < 28
    results.close()
    assert not workers()


def test_a_function_gets_one_call_at_a_time():
    busy = threading.Lock()

    def exclusive(x):
        assert busy.acquire(blocking=False)
        threading.Event().wait(0.002)
        busy.release()
        return redness(x)

    assert len(list(Detector(exclusive, CARD).stream([red(99)] * 10))) == 10


@pytest.mark.parametrize("name", ["broken.jpg", "broken.mp4"])
def test_an_error_comes_in_its_turn_and_costs_no_finished_file(name, folder, tmp_path):
    (tmp_path / name).write_bytes(b"no picture")
    results = detector.stream([folder / "a.JPG", folder / "b.mp4", tmp_path / name, folder])
    with pytest.raises(d2py.Error, match=name):
        save_drawings(results, tmp_path / "out")
    assert sorted(os.listdir(tmp_path / "out")) == ["a.jpg", "b.mp4"] and not workers()


def test_mistakes_are_refused_before_any_work(folder, tmp_path):
    with pytest.raises(d2py.Error, match=r"no file or folder .*typo"):
        detector.stream([folder, tmp_path / "typo.jpg"])
    with pytest.raises(d2py.Error, match="no photo or video"):
        detector.stream(tmp_path)
    with pytest.raises(d2py.Error, match=r"Detector\.stream"):
        detector(folder / "b.mp4")


def test_a_video_that_is_cut_short_is_reported(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(36, 48, 64, 3), dtype=np.uint8)
    path = write_video(tmp_path / "cut.avi", noise, "MJPG")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.warns(UserWarning, match="cut short"):
        assert 0 < len(list(detector.stream(path))) < 36


def test_a_phone_video_is_turned_upright(tmp_path):
    image = red(20)
    image[:16, :16] = 255
    path = write_video(tmp_path / "12:30 é.MOV", [image] * 2)
    data = bytearray(path.read_bytes())
    matrix = data.index(b"tkhd") + 44
    data[matrix : matrix + 20] = struct.pack(">5i", 0, 1 << 16, 0, -1 << 16, 0)  # 90° clockwise
    path.write_bytes(data)
    (frame, _), _ = detector.stream(path)
    assert np.abs(frame.image - np.rot90(image, -1).astype(int)).mean() < 5


def test_drawings_replace_no_file(folder):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    results = detector.stream([folder, folder / "b.mp4", red(9), red(9)])
    written = save_drawings(results, folder, detector.names)
    names = ["b-2.mp4", "c-2.png", "b-3.mp4", "frame.jpg", "frame-2.jpg"]
    assert [path.name for path in written[1:]] == names
    assert {path: path.read_bytes() for path in before} == before
    assert set(folder.iterdir()) == {*before, *written}
    assert (read_photo(written[2]) != red(70)).any()
    frames = [frame for frame, _ in detector.stream(written[1])]
    assert len(frames) == 10 and frames[0].fps == 12
    np.testing.assert_allclose(frames[-1].image[34, 32], (235, 0, 0), atol=25)


def test_an_interrupted_video_leaves_nothing(folder, tmp_path):
    def interrupted():
        yield from itertools.islice(detector.stream(folder / "b.mp4"), 3)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        save_drawings(interrupted(), tmp_path / "out")
    assert not os.listdir(tmp_path / "out")


def test_a_record_is_json_and_holds_the_whole_mask():
    mask = np.zeros((48, 64), bool)
    mask[5:30, 10:40], mask[12:20, 18:30], mask[40:44, 50:60] = True, False, True
    found = Detections(np.float32([[10, 5, 60, 44]]), np.float32([0.7]), np.array([0]), mask[None])
    record = json.loads(json.dumps(to_record(Frame(None, 3, red(0)), found, ['a "ring"'])))
    polygons = [np.array(polygon) for polygon in record["detections"][0].pop("mask")]
    np.testing.assert_array_equal(cv2.fillPoly(np.zeros((48, 64), np.uint8), polygons, 1), mask)
    detections = [{"class": 0, "name": 'a "ring"', "score": 0.7, "box": [10, 5, 60, 44]}]
    assert record == {
        "source": None,
        "frame": 3,
        "height": 48,
        "width": 64,
        "detections": detections,
    }
