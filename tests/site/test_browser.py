"""The built site in Chromium, served from a subfolder as GitHub Pages serves it."""

import functools
import re
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urldefrag, urlsplit

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

from tools.execution import ABSOLUTE_PATH

pytestmark = pytest.mark.site
ROOT = Path(__file__).parents[2]
PAGES = re.findall(r"(?:file|root): (\S+)", (ROOT / "_toc.yml").read_text())
PHONE = {"width": 375, "height": 700}


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def address(site):
    handler = functools.partial(QuietHandler, directory=site.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/{site.name}/"
        server.shutdown()


@pytest.fixture(scope="module")
def phone(asset, address):
    """A browser with a phone's screen, which can reach no host but the site's."""
    loopback_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as p:
        browser = p.chromium.launch(executable_path=asset("chromium"), args=[loopback_only])
        yield browser.new_context(base_url=address, viewport=PHONE)


@pytest.fixture
def tab(phone, address):
    """The test fails if a script or a request fails, or a request leaves the site."""
    faults = []
    with phone.new_page() as tab:
        tab.on("pageerror", lambda error: faults.append(str(error)))
        tab.on("request", lambda sent: sent.url.startswith(address) or faults.append(sent.url))
        tab.on("response", lambda reply: reply.status < 400 or faults.append(reply.url))
        yield tab
    assert not faults


@functools.cache
def anchors(file):
    return {"", *re.findall(r'\bid="([^"]+)"', file.read_text("utf-8"))}


@pytest.mark.parametrize("name", PAGES)
def test_a_page_is_whole(tab, site, address, name):
    tab.goto(f"{name}.html")
    tab.evaluate("document.querySelectorAll('article details').forEach(fold => fold.open = true)")

    for link in set(tab.evaluate("[...document.links].map(link => link.href)")):
        if link.startswith(f"http://{urlsplit(address).netloc}"):
            url, anchor = urldefrag(link)
            file = site / unquote(url.removeprefix(address))
            assert file.is_file(), link
            assert not anchor or unquote(anchor) in anchors(file), link
    assert not tab.evaluate("[...document.images].filter(i => !i.naturalWidth).map(i => i.src)")

    assert not tab.locator(".cell_output :is(.stderr, .traceback)").count()
    for output in tab.locator(".cell_output").all_inner_texts():
        assert not re.search(r"Traceback \(most|Warning:|WARNING", output)
        assert not ABSOLUTE_PATH.search(output)
    assert tab.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_search_finds_hardswish(tab):
    tab.goto("search.html?q=HardSwish")
    expect(tab.locator("#search-results a[href*='ops/hardswish']").first).to_be_visible()


def test_the_front_door_leads_to_a_menu_that_opens_on_a_phone(tab):
    tab.goto("index.html")
    tab.wait_for_url("**/doc/index.html")
    chapter = tab.locator(".bd-docs-nav a[href='ops/index.html']")
    expect(chapter).not_to_be_in_viewport()
    tab.locator("button.primary-toggle:visible").click()
    expect(chapter).to_be_in_viewport()


def test_the_download_button_gives_a_notebook(tab):
    tab.goto("doc/start/install.html")
    tab.get_by_label("Download this page").click()
    with tab.expect_download() as download:
        tab.get_by_role("link", name=".ipynb").click()
    assert download.value.suggested_filename == "install.ipynb"
    notebook = nbformat.read(download.value.path(), as_version=4)
    assert any(cell.source.startswith("import set_env") for cell in notebook.cells)
