from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import d2py
from d2py.data import read_dataset

BOX = "1 0.5 0.5 0.2 0.4"
POLYGON = "1 0.4 0.3 0.6 0.3 0.6 0.7 0.4 0.7"
POSE = f"{BOX} 0.5 0.25 2 0 0 0"
YAML = "val: images/val\nnames: [cat, dog]\n"


def write(root, files):
    """Text files from their content, and a photo for each `None`."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", (8, 4)).save(root / name, "JPEG")
        else:
            (root / name).write_bytes(content.encode())
    return root


@pytest.fixture
def root(tmp_path):
    files = {"images/val/a.JPG": None, "images/val/night/a.jpg": None, "data.yaml": YAML}
    clutter = {"images/val/.cache/b.jpg": None, "images/val/Thumbs.db": ""}
    return write(tmp_path / "pets", {**files, **clutter, "labels/val/night/a.txt": BOX})


def classes(dataset, *options):
    return [labels.classes.tolist() for labels in dataset.labels(*options)]


@pytest.mark.parametrize(
    "text",
    [
        YAML,
        "\ufeffval: images\\val\\\r\n\r\nnames:\r\n  1: dog\r\n  0: cat\r\n",
        "path: .\nval: ./images/val # photos\ntest:\nnc: 2.0",
        "path: null\nvalidation: images/val\nnames: ~",
        "path: images\nval: [val]",
        "path: {root}\nval: images/val",
        "val: {root}/images/val",
        "path: ../datasets/pets\nval: images/val",
        "path: C:\\Users\\me\\pets\nval: images/val",
        "val: ../images/val",
        "val: lists/val.txt",
        "val: [one.txt, images/val/night]",
    ],
)
def test_ways_to_write_one_data_set(root, text):
    lists = {
        "lists/val.txt": f"\ufeffimages\\val\\night\\a.jpg \r\n\r\n{root}/images/val/a.JPG\r\n",
        "one.txt": "./images/val/a.JPG",
    }
    write(root, {"data.yaml": text.format(root=root), **lists})
    for path in (root, root / "data.yaml"):
        dataset = read_dataset(path)
        assert dataset.photos == [root / "images/val/a.JPG", root / "images/val/night/a.jpg"]
        assert classes(dataset, "detect", ["Cat", "dog"]) == [[], [1]]


def test_a_path_is_also_sought_from_the_working_folder(root, monkeypatch):
    write(root.parent, {"configs/pets.yaml": "path: pets\n" + YAML})
    monkeypatch.chdir(root.parent)
    assert len(read_dataset("configs/pets.yaml").photos) == 2


def test_a_path_from_another_machine_draws_a_warning(root):
    write(root, {"data.yaml": "path: /content/version2\n" + YAML})
    with pytest.warns(UserWarning, match="version2 does not exist"):
        assert len(read_dataset(root).photos) == 2


@pytest.mark.filterwarnings("error")
def test_a_list_may_pick_some_photos_but_a_stray_label_is_reported(root):
    write(root, {"data.yaml": "val: a.txt", "a.txt": "images/val/a.JPG", "labels/val/a.txt": BOX})
    write(root, {"images/val/b.jpg": None, "labels/val/b.txt": BOX})
    assert classes(read_dataset(root)) == [[1]]
    write(root, {"labels/val/c.txt": BOX})
    with pytest.warns(UserWarning, match=r"c\.txt"):
        read_dataset(root).labels()


def test_images_and_labels_need_no_yaml(root):
    (root / "data.yaml").unlink()
    assert classes(read_dataset(root)) == [[], [1]]


def test_names_stay_text_and_match_a_model_that_was_trained_on_them(root):
    write(root, {"data.yaml": "val: images/val\nnames: [no, 01, 1.10, null]"})
    dataset = read_dataset(root)
    assert dataset.names == ("no", "01", "1.10", "null")
    for names in (["False", "1", "1.1", "None"], dataset.names, ["class0", "class1"]):
        assert classes(dataset, "detect", names) == [[], [1]]


def test_no_script_runs(root):
    script = f"open('{root}/ran', 'w')"
    tagged = f"x: !!python/object/apply:builtins.open ['{root}/ran', w]"
    write(root, {"data.yaml": f"val: absent\ndownload: {script}\n{tagged}"})
    with pytest.raises(d2py.Error, match="Nothing is downloaded"):
        read_dataset(root)
    assert not (root / "ran").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: images/val\nval:\n", r"no split 'val'.*\['train'\]"),
        ("val: images/other", "other does not exist"),
        ("path: labels\nval: images/val", "labels/images/val does not exist"),
        ("val: labels", "hold no photo"),
        ("val: list.txt", "line 2: there is no photo 'gone.jpg'"),
        ("val: labels/val/night/a.txt", "lists no photo"),
        ('val: "images\\data"', "double quotes"),
        ("just text", "not a data.yaml"),
        (YAML + "nc: 3", "2 names, but nc: 3"),
        (YAML + "nc: two", "nc needs 1 number"),
        (YAML + "kpt_shape: [17]", "kpt_shape needs 2"),
        (YAML + "kpt_shape: [3, 17]", "2 or 3"),
        (YAML + "kpt_shape: [2, 3]\nkpt_oks_sigmas: [0.1]", "kpt_oks_sigmas needs 2"),
        ("val: images/val\nnames: {1: cat, 2: dog}", "no gap"),
        ("val: images/val\nnames: cat dog", "names is a list"),
    ],
)
def test_a_bad_yaml(root, text, message):
    write(root, {"data.yaml": text, "list.txt": "images/val/a.JPG\ngone.jpg"})
    with pytest.raises(d2py.Error, match=message):
        read_dataset(root)


def labelled(root, line):
    write(root, {"data.yaml": YAML + "kpt_shape: [2, 3]", "labels/val/night/a.txt": line})
    return read_dataset(root)


@pytest.mark.parametrize(
    ("line", "task"),
    [
        *((line, "detect") for line in (BOX, POLYGON, POSE)),
        (POLYGON, "segment"),
        (POLYGON, "obb"),
        (POSE, "pose"),
    ],
)
def test_each_form_of_label(root, line, task):
    bare, labels = labelled(root, f"\ufeff{line}\r\n\r\n {line}\t\r\n").labels(task)
    assert bare.boxes.shape == (0, 4)
    np.testing.assert_allclose(labels.boxes, [[0.4, 0.3, 0.6, 0.7]], atol=1e-6)
    if task == "pose":
        assert labels.keypoints.tolist() == [[[0.5, 0.25, 1], [0, 0, 0]]]
    elif task != "detect":
        np.testing.assert_allclose(labels.polygons[0][1], [0.6, 0.3])


@pytest.mark.parametrize(
    ("line", "task", "names", "message"),
    [
        (BOX, "segment", (), "line 1.*polygon"),
        (POSE, "segment", (), "polygon"),
        (BOX, "obb", (), "four corners"),
        (POLYGON, "pose", (), "2 keypoints of 3"),
        (BOX + " 0.9", "detect", (), "class x y width height"),
        (BOX, "classify", (), "subfolder for each class"),
        ("0 10 10 50 10 50 50", "segment", (), "Divide pixels"),
        (f"{BOX} 50 25 2 0 0 0", "pose", (), "Divide pixels"),
        ("2" + BOX[1:], "detect", (), r"class 2, but .*data\.yaml has only"),
        (BOX, "detect", ["cat"], "class 1, but the model has only"),
        (BOX, "detect", ["dog", "cat"], "Class 0 is 'cat' in .* but 'dog' in the model"),
        ("\n", "detect", (), "are empty"),
    ],
)
def test_bad_labels(root, line, task, names, message):
    with pytest.raises(d2py.Error, match=message):
        labelled(root, line).labels(task, names)


def test_photos_need_no_labels(root):
    (root / "labels/val/night/a.txt").unlink()
    dataset = read_dataset(root)
    assert len(dataset.photos) == 2
    with pytest.raises(d2py.Error, match=r"No labels.*labels/val/a\.txt"):
        dataset.labels()


@pytest.mark.parametrize("above", ["", "val", "Valid"])
def test_a_folder_for_each_class(tmp_path, above):
    photos = ["sea_lion/x/a.jpg", "train/a.JPG", "__MACOSX/train/a.jpg"]
    dataset = read_dataset(write(tmp_path, {Path(above, name): None for name in photos}))
    assert classes(dataset, "classify") == [[0], [1]]
    assert classes(dataset, "classify", ["train", "cat", "Sea lion"]) == [[2], [0]]
    with pytest.raises(d2py.Error, match="sea_lion is named like 0 of the model's classes"):
        dataset.labels("classify", ["cat", "train"])


def test_a_model_without_names_counts_the_folders_of_every_split(tmp_path):
    write(tmp_path, {"train/a/1.jpg": None, "train/b/1.jpg": None, "val/b/1.jpg": None})
    assert classes(read_dataset(tmp_path), "classify", ["0", "1"]) == [[1]]
    with pytest.raises(d2py.Error, match=r"3 classes, but .* has 2 folders"):
        read_dataset(tmp_path).labels("classify", ["0", "1", "2"])
    with pytest.raises(d2py.Error, match="no split 'test'"):
        read_dataset(tmp_path, "test")


def test_a_class_is_told_from_a_split_of_the_same_name(tmp_path):
    write(tmp_path, {"a/invalid/1.jpg": None, "a/valid/1.jpg": None})
    assert classes(read_dataset(tmp_path / "a"), "classify") == [[0], [1]]
    write(tmp_path, {"b/train/images/1.jpg": None, "b/notes/readme.txt": ""})
    with pytest.raises(d2py.Error, match="no split 'val'"):
        read_dataset(tmp_path / "b")


def test_folders_that_are_numbered_or_named_by_wordnet(tmp_path):
    write(tmp_path, {"a/10/1.jpg": None, "a/2/1.jpg": None})
    numbers = [str(index) for index in range(11)]
    assert classes(read_dataset(tmp_path / "a"), "classify", numbers) == [[10], [2]]
    assert classes(read_dataset(tmp_path / "a"), "classify", sorted(numbers)) == [[2], [3]]
    write(tmp_path, {"b/n01440764/1.jpg": None, "b/n01443537/1.jpg": None})
    assert classes(read_dataset(tmp_path / "b"), "classify", ["tench", "goldfish"]) == [[0], [1]]
