import hashlib
import io
import signal
import subprocess
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from PIL import Image
from timm.data import ImageNetInfo

import d2py
from d2py.book import assets

WEIGHTS = bytes(range(256)) * 1000
SHA256 = hashlib.sha256(WEIGHTS).hexdigest()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty download cache, and no folder of the user's own."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("D2PY_ASSETS", raising=False)
    monkeypatch.delenv("D2PY_OFFLINE", raising=False)
    return assets.pooch.os_cache("d2py")


@pytest.fixture
def server(cache, monkeypatch):
    """Serves `body` on loopback. With `on_half` set, it calls that midway and hangs up."""
    monkeypatch.setattr(assets.pooch.core, "time", SimpleNamespace(sleep=lambda seconds: None))
    state = SimpleNamespace(body=WEIGHTS, status=200, on_half=None, requests=0, refusals=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests += 1
            self.send_response(state.refusals.pop(0) if state.refusals else state.status)
            self.send_header("Content-Length", str(len(state.body)))
            self.end_headers()
            half = len(state.body) // 2
            self.wfile.write(state.body[:half])
            if state.on_half:
                state.on_half()
            else:
                self.wfile.write(state.body[half:])

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        state.url = f"http://127.0.0.1:{httpd.server_port}/file"
        state.asset = assets.Asset("net.pt", state.url, "MIT", SHA256)
        yield state
        httpd.shutdown()


def test_a_file_is_downloaded_once(server, capfd):
    assert server.asset.locate().read_bytes() == WEIGHTS
    assert server.asset.locate().read_bytes() == WEIGHTS
    assert server.requests == 1
    assert capfd.readouterr() == ("", "")


def test_a_busy_server_is_asked_again(server):
    server.refusals = [429, 500, 502, 503]
    assert server.asset.locate().read_bytes() == WEIGHTS
    assert server.requests == 5


def test_the_users_own_file_wins_and_is_taken_as_it_is(server, tmp_path, monkeypatch):
    monkeypatch.setenv("D2PY_ASSETS", str(tmp_path))
    assert server.asset.locate().read_bytes() == WEIGHTS
    (tmp_path / "net.pt").write_bytes(b"mine")
    assert server.asset.locate().read_bytes() == b"mine"


@pytest.mark.parametrize("fault", [{"body": b"other"}, {"status": 404}, {"on_half": lambda: None}])
def test_a_failed_download_says_what_to_do_and_leaves_nothing(server, cache, fault):
    vars(server).update(fault)
    with pytest.raises(assets.MissingAssetError) as raised:
        server.asset.locate()
    assert all(part in str(raised.value) for part in ("net.pt", server.url, "D2PY_ASSETS"))
    assert not list(cache.iterdir())
    vars(server).update(body=WEIGHTS, status=200, on_half=None)
    assert server.asset.locate().read_bytes() == WEIGHTS


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_download_does_not_break_the_next(server, cache, stop):
    program = f"from d2py.book.assets import Asset; {server.asset!r}.locate()"
    server.on_half = lambda: (child.send_signal(stop), child.wait())
    child = subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.DEVNULL)
    assert child.wait(60) != 0
    assert server.requests == 1
    assert not (cache / "net.pt").exists()
    server.on_half = None
    assert server.asset.locate().read_bytes() == WEIGHTS


@pytest.mark.parametrize(
    ("member", "files"),
    [("", ["README", "demo/bag/imgs/1.jpg"]), ("demo/bag/", ["imgs/1.jpg"])],
)
def test_an_archive_loses_its_top_folder(server, cache, member, files):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("repo-abc/README", "about")
        archive.writestr("repo-abc/demo/bag/imgs/1.jpg", "pixels")
    entry = assets.Archive("bag", server.url, "MIT", member=member)
    server.body = packed.getvalue()[:-30]
    with pytest.raises(assets.MissingAssetError, match=f"unpack.*{member}.*renamed bag"):
        entry.locate()
    server.body = packed.getvalue()
    folder = entry.locate()
    assert sorted(str(f.relative_to(folder)) for f in folder.rglob("*") if f.is_file()) == files
    assert list(cache.iterdir()) == [folder]


def test_offline_nothing_is_requested(server, monkeypatch):
    monkeypatch.setenv("D2PY_OFFLINE", "1")
    with pytest.raises(assets.MissingAssetError, match="D2PY_OFFLINE"):
        server.asset.locate()
    assert server.requests == 0


def test_a_missing_program_names_its_package(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(assets.MissingAssetError, match="apt install qemu-user"):
        assets.asset("qemu-aarch64")


def test_a_page_gets_only_what_it_declares(monkeypatch):
    monkeypatch.setenv(assets.DECLARED, "yolo11n.pt")
    with pytest.raises(d2py.Error, match="front matter"):
        assets.asset("g++")


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(d2py.Error, match=r"yolo11n\.pt"):
        assets.asset("yolo")
    with pytest.raises(d2py.Error, match="astronaut"):
        assets.photo("dog")


def test_every_photo_opens():
    for name in assets.PHOTOS:
        with Image.open(assets.photo(name)) as image:
            assert image.mode == "RGB"


@pytest.mark.parametrize("step", [1, 2])
def test_the_whole_imagenet_sample_and_half_of_it_give_the_same_photos(tmp_path, monkeypatch, step):
    monkeypatch.setenv("D2PY_ASSETS", str(tmp_path))
    folder = tmp_path / "imagenet-sample-images"
    folder.mkdir()
    files = [folder / f"{name}_thing.JPEG" for name in ImageNetInfo().label_names()]
    for file in [*files[::step], folder / "README.md"]:
        file.touch()
    assert assets.imagenet_sample() == [(files[index], index) for index in range(0, 1000, 2)]
    files[10].unlink()
    with pytest.raises(d2py.Error, match="has 499 photos"):
        assets.imagenet_sample()
