import numpy as np
import pytest
from PIL import Image

import d2py
from d2py.data import read_imagenet_sample, read_track, read_yolo_labels


@pytest.fixture
def folder(tmp_path):
    for name in ("a.JPG", "b.png"):
        Image.new("RGB", (200, 100)).save(tmp_path / name)
    return tmp_path


@pytest.mark.parametrize(
    "text",
    ["3 0.5 0.5 0.2 0.4\n0 0.5 0.5 1 1\n", "\ufeff3\t.5 .5 .2 4e-1 \r\n\r\n0.0 0.5 0.5 1 1"],
)
def test_yolo_labels(folder, text):
    (folder / "a.txt").write_bytes(text.encode())
    (folder / "classes.txt").write_text("cat\ndog\n")
    labelled, empty = read_yolo_labels(folder, folder)
    np.testing.assert_allclose(labelled.boxes, [[80, 30, 120, 70], [0, 0, 200, 100]], atol=1e-4)
    assert labelled.classes.tolist() == [3, 0]
    assert empty.boxes.shape == (0, 4)


@pytest.mark.parametrize(
    "line", ["cat .5 .5 .2 .4", "1 .5 .5 .2", "1 0,5 0,5 0,2 0,4", "1 80 30 40 40", "1 nan 0 0 0"]
)
def test_bad_labels_are_named(folder, line):
    (folder / "b.txt").write_text(line)
    with pytest.raises(d2py.Error, match=r"b\.txt"):
        read_yolo_labels(folder, folder)


def test_wrong_label_folder(folder):
    with pytest.raises(d2py.Error, match="holds no"):
        read_yolo_labels(folder, folder / "labels")


def test_imagenet_classes(tmp_path):
    for name in ("n15075141_toilet_tissue.JPEG", "n01440764_tench.JPEG"):
        (tmp_path / name).touch()
    assert [index for _, index in read_imagenet_sample(tmp_path)] == [0, 999]
    (tmp_path / "cat.jpg").touch()
    with pytest.raises(d2py.Error, match=r"cat\.jpg"):
        read_imagenet_sample(tmp_path)


def test_track(tmp_path):
    (tmp_path / "imgs").mkdir()
    (tmp_path / "imgs/1.jpg").touch()
    (tmp_path / "groundtruth.txt").write_text("5,1, 9,4, 6,8, 2,5\n")
    assert read_track(tmp_path)[1].tolist() == [[2, 1, 9, 8]]
    (tmp_path / "imgs/2.jpg").touch()
    with pytest.raises(d2py.Error, match="1 lines for 2 frames"):
        read_track(tmp_path)


def classes_by_photo(folder, photos, labels):
    """Each label file holds one box, whose class is its place in `labels`."""
    for name in photos:
        Image.new("RGB", (8, 8)).save(folder / name)
    for index, name in enumerate(labels):
        (folder / name).write_text(f"{index} .5 .5 .2 .2\n")
    if len(list(folder.iterdir())) < len(photos) + len(labels):
        pytest.skip("this file system takes these names for one")
    return [photo.classes.tolist() for photo in read_yolo_labels(folder, folder)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("photos", "labels", "expected"),
    [
        (["IMG_1.JPG", "b.jpg"], ["img_1.TXT", "._b.txt"], [[0], []]),
        (["cafe\u0301.jpg", "\u00c9.jpg"], ["caf\u00e9.txt", "e\u0301.txt"], [[0], [1]]),
        (["A.jpg", "a.jpg"], ["a.txt", "A.txt"], [[1], [0]]),
        (["a.jpg", "a.png"], ["A.txt"], [[0], [0]]),
    ],
)
def test_names_that_differ_in_case_or_form(tmp_path, photos, labels, expected):
    assert classes_by_photo(tmp_path, photos, labels) == expected


@pytest.mark.parametrize(
    ("photos", "labels"),
    [
        (["A.jpg", "a.jpg"], ["a.txt"]),
        (["ab.jpg"], ["Ab.txt", "aB.txt"]),
        (["a.jpg"], ["a.txt", "a.TXT"]),
    ],
)
def test_ambiguous_names(tmp_path, photos, labels):
    with pytest.raises(d2py.Error, match="Cannot tell which labels"):
        classes_by_photo(tmp_path, photos, labels)


@pytest.mark.parametrize(
    "name", ["\u00e9_01.jpg", "\u00e9_01.txt", "\u00e9_01 ", "\u00e9 1", "e_01"]
)
def test_label_that_misses_its_photo(tmp_path, name):
    with pytest.raises(d2py.Error, match="seems meant for"):
        classes_by_photo(tmp_path, ["a.jpg", "\u00e9_01.jpg"], ["a.txt", f"{name}.txt"])


def test_label_without_a_photo(tmp_path):
    (tmp_path / "classes.txt").write_text("cat\n")
    with pytest.warns(UserWarning, match=r"11\.txt.*1 in all"):
        assert classes_by_photo(tmp_path, ["1_1.jpg", "2.jpg"], ["2.txt", "11.txt"]) == [[], [0]]
