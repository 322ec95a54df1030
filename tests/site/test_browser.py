"""The built site in Chromium, served from a subfolder as GitHub Pages serves it."""

import functools
import re
import tarfile
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urldefrag, urlencode, urlsplit

import nbformat
import pytest
from playwright.sync_api import expect

import d2py
from d2py.data import read_photo
from tools.execution import ABSOLUTE_PATH

pytestmark = pytest.mark.site
ROOT = Path(__file__).parents[2]
PAGES = re.findall(r"(?:file|root): (\S+)", (ROOT / "_toc.yml").read_text())
PHONE = {"width": 375, "height": 700}
IMAGES = "all => all.map(i => ({alt: i.alt, src: i.src, scale: i.width / i.naturalWidth}))"
EVERY_CUT_HAS_A_CUE = """[...document.querySelectorAll('article :is(table, math, img)')]
    .filter(item => item.getBoundingClientRect().right > innerWidth)
    .every(item => item.closest('.more-right')?.previousElementSibling.offsetHeight)"""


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
def phone(browser, address):
    with browser.new_context(base_url=address, viewport=PHONE) as context:
        yield context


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

    for image in tab.locator("article img").evaluate_all(IMAGES):
        assert " " in image["alt"] and not re.search("[0-9a-f]{20}", image["alt"]), image
        assert not image["src"].endswith(".svg") or image["scale"] >= 0.7, image
    tab.wait_for_function(EVERY_CUT_HAS_A_CUE, timeout=5000)
    assert "?" not in tab.locator("span.value").all_inner_texts() or lacks_an_asset(tab)


def lacks_an_asset(tab):
    return tab.get_by_text("Some cells of this page were not executed").count()


def test_a_figure_enlarges_on_a_tap(tab):
    tab.goto("doc/ops/resize-padding.html")
    figure = tab.locator("article img").first
    figure.click()
    enlarged = tab.locator("dialog.enlarged img")
    assert enlarged.bounding_box()["width"] > 2 * figure.bounding_box()["width"]
    tab.get_by_role("button", name="Close").click()
    expect(enlarged).to_have_count(0)


def test_a_dark_page_prints_dark_on_white(tab):
    tab.emulate_media(color_scheme="dark")
    tab.goto("doc/start/install.html")
    is_dark = """() => ['article p', 'article pre .n'].map(
        name => getComputedStyle(document.querySelector(name)).color.match(/\\d+/)[0] < 100)"""
    assert tab.evaluate(is_dark) == [False, False]
    tab.emulate_media(media="print")
    tab.wait_for_function(f"({is_dark})().every(Boolean)", timeout=5000)
    tab.emulate_media(media="screen")
    tab.wait_for_function(f"!({is_dark})().some(Boolean)", timeout=5000)


@pytest.mark.parametrize(
    ("query", "page"),
    [
        ("HardSwish", "ops/hardswish"),
        ("hard_swish", "ops/hardswish"),
        ("relay.transform.FuseOps", "reference/from-relay"),
        ("graph_executor", "reference/from-relay"),
        ("tvm.contrib.graph_executor.create mymodel", "reference/from-relay"),
    ],
)
def test_search_finds_a_word(tab, query, page):
    tab.goto(f"search.html?{urlencode({'q': query})}")
    expect(tab.locator(f"#search-results a[href*='{page}']").first).to_be_visible()


def test_search_leads_from_a_real_error_to_its_remedy(tab, tmp_path):
    photo = tmp_path / "IMG_0042 <b>.jpg"
    photo.write_text("not a photo")
    with pytest.raises(d2py.Error) as raised:
        read_photo(photo)
    tab.goto(f"search.html?{urlencode({'q': f'd2py.errors.InputError: {raised.value}'})}")
    tab.locator("#search-results a").first.click()
    row = tab.locator("tr:target")
    expect(row).to_contain_text("as a photo")
    expect(row).to_be_in_viewport()


def test_an_api_entry_links_to_its_options_and_to_the_section_that_teaches_it(tab):
    tab.goto("doc/reference/api.html")
    expect(tab.locator("[id='d2py.quantize'] + dd a[href='#d2py.quant.Options']")).to_be_visible()
    tab.locator("[id='d2py.extract'] + dd a[href*='looking-inside']").click()
    expect(tab.locator("section:target")).to_contain_text("d2py.extract")


def test_installing_says_where_to_get_the_book(tab):
    tab.goto("doc/start/install.html")
    if tab.locator("article").get_by_text("git clone").count():
        assert tab.locator(".article-header-buttons a[href^='http']").count()
        return
    with tab.expect_download() as download:
        tab.locator("article").get_by_role("link", name="d2py-tvm.tar.gz").click()
    with tarfile.open(download.value.path()) as archive:
        assert {"d2py-tvm/Makefile", "d2py-tvm/doc/index.md"} <= set(archive.getnames())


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
