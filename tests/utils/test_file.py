import errno
import os
import stat

import pytest

import d2py
from d2py.utils.file import atomic_write, mkdir


def test_mkdir_makes_parents_and_accepts_an_existing_folder(tmp_path):
    folder = mkdir(str(tmp_path / "a" / "b"))
    assert folder.is_dir()
    assert mkdir(folder) == folder


def test_mkdir_names_a_file_that_is_in_the_way(tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(d2py.Error, match="taken"):
        mkdir(tmp_path / "taken")


def test_the_file_changes_only_when_the_block_ends(tmp_path):
    path = tmp_path / "model.so"
    path.write_text("old")
    with atomic_write(path) as draft:
        draft.write_text("new")
        draft.with_suffix(".o").touch()
        assert (draft.name, path.read_text()) == ("model.so", "old")
    assert path.read_text() == "new"
    assert list(tmp_path.iterdir()) == [path]


def test_an_interrupted_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "model.so"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as draft:
        draft.write_text("ne")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_link_stays_a_link(tmp_path):
    link = tmp_path / "latest"
    link.symlink_to("v1")
    with atomic_write(link) as draft:
        draft.write_text("new")
    assert link.is_symlink()
    assert (tmp_path / "v1").read_text() == "new"


def test_a_folder_is_not_overwritten(tmp_path):
    (mkdir(tmp_path / "photos") / "cat.jpg").touch()
    with pytest.raises(d2py.Error, match="photos"), atomic_write(tmp_path / "photos") as draft:
        draft.touch()
    assert (tmp_path / "photos" / "cat.jpg").exists()


def test_a_tilde_is_the_home_folder_as_it_is_for_reading(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    assert mkdir("~/models") == tmp_path / "home/models"
    with atomic_write("~/model.so") as draft:
        draft.write_text("new")
    assert (tmp_path / "home/model.so").read_text() == "new"


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444, 0o755])
def test_a_replaced_file_keeps_its_permissions(tmp_path, mode):
    (path := tmp_path / "model.so").touch()
    path.chmod(mode)
    os.utime(path, (0, 0))
    with atomic_write(path) as draft:
        draft.write_text("new")
        assert stat.S_IMODE(draft.parent.stat().st_mode) == 0o700
    assert stat.S_IMODE(path.stat().st_mode) == mode
    assert path.read_text() == "new" and path.stat().st_mtime > 0


def test_a_pipe_is_not_replaced_even_through_a_link(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (link := tmp_path / "link").symlink_to(pipe)
    for path in (pipe, link):
        with pytest.raises(d2py.Error, match="is a pipe"), atomic_write(path) as draft:
            draft.touch()
    assert pipe.is_fifo() and link.is_symlink()


def test_a_full_disk_is_an_error_that_names_the_file(tmp_path):
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with pytest.raises(d2py.Error, match=r"a\.onnx: No space"), atomic_write(tmp_path / "a.onnx"):
        raise full
    assert not list(tmp_path.iterdir())
