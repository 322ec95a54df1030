import subprocess
import tarfile
from pathlib import Path

import pytest

from tools import source


@pytest.mark.parametrize(
    ("remote", "address"),
    [
        ("https://github.com/a/b.git", "https://github.com/a/b"),
        ("https://me:secret@github.com/a/b/", "https://github.com/a/b"),
        ("git@gitlab.com:a/group/b.git", "https://gitlab.com/a/group/b"),
        ("ssh://git@code.example.org:2222/a/b.git", "https://code.example.org/a/b"),
        ("http://code.example.org:3000/a/b", "http://code.example.org:3000/a/b"),
        ("work:a/b.git", ""),
        ("/home/me/book.git", ""),
        ("../book", ""),
        ("file:///home/me/book", ""),
        ("", ""),
    ],
)
def test_a_remote_becomes_a_public_address_or_none(remote, address):
    assert source.web_address(remote) == address


def git(*arguments):
    subprocess.run(["git", *arguments], check=True, capture_output=True)


def test_the_setting_comes_before_the_remote(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("_config.yml").write_text("repository: {url: ''}")
    assert not source.Source.find().repository
    git("init")
    git("remote", "add", "origin", "git@github.com:a/b.git")
    assert source.Source.find().repository == "https://github.com/a/b"
    Path("_config.yml").write_text("repository: {url: 'https://gitlab.com/c/d'}")
    assert source.Source.find().provider == "gitlab"


@pytest.mark.parametrize("in_git", [True, False])
def test_the_archive_holds_the_book_and_no_stray_file(tmp_path, monkeypatch, in_git):
    monkeypatch.chdir(tmp_path)
    Path("doc").mkdir()
    for name in ("Makefile", "doc/index.md", ".env", "doc/private.onnx"):
        Path(name).touch()
    if in_git:
        git("init")
        git("add", "Makefile", "doc/index.md")
    source.write_archive(tmp_path / "site")
    with tarfile.open(tmp_path / "site" / source.ARCHIVE) as archive:
        assert archive.getnames() == ["d2py-tvm/Makefile", "d2py-tvm/doc/index.md"]
        assert not any(member.uname for member in archive)
