"""Pages and their downloads in a real JupyterLab, started by `make lab` in a copy of the book."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.site
ROOT = Path(__file__).parents[2]
RAW_MARKUP = re.compile(r"\{(eval|doc|term|glue|include|csv-table|eval-rst)|:::|\.\. auto|\.md[#)]")
expect.set_options(timeout=30_000)


class Lab:
    def __init__(self, root, server, context):
        self.root, self.server, self.context = root, server, context

    @contextlib.contextmanager
    def open(self, path):
        """The notebook's panel, in a tab of its own."""
        with self.context.new_page() as tab:
            tab.set_default_timeout(60_000)
            tab.goto(f"{self.server['url']}lab/tree/{path}?token={self.server['token']}&reset")
            panel = tab.locator(".jp-NotebookPanel:visible")
            panel.locator("h1").wait_for()
            panel.locator(".jp-Notebook-ExecutionIndicator[data-status=idle]").wait_for()
            expect(tab.locator(".jp-Dialog")).to_have_count(0)
            yield panel

    def run_all(self, panel):
        self.run(panel, "run-all-cells")

    def run_again(self, panel, code):
        prompt = panel.locator(".jp-CodeCell", has_text=code).locator(".jp-InputPrompt")
        before = prompt.inner_text()
        prompt.click()
        self.run(panel, "run-cell")
        expect(prompt).not_to_have_text(before)

    def run(self, panel, command):
        panel.page.evaluate(f"jupyterapp.commands.execute('notebook:{command}').then(() => 0)")
        assert not panel.locator("[data-mime-type$='stderr']").all_inner_texts()

    def save(self, panel):
        with panel.page.expect_response(
            lambda reply: reply.request.method == "PUT" and "/api/contents/" in reply.url
        ) as saved:
            panel.page.keyboard.press("Control+s")
        assert saved.value.ok

    def prose(self, panel):
        text = "\n".join(panel.locator(".myst").all_inner_texts())
        assert len(text) > 1000
        return text


@pytest.fixture(scope="module")
def lab(browser, tmp_path_factory):
    root, home = tmp_path_factory.mktemp("book"), tmp_path_factory.mktemp("jupyter")
    for folder in ("doc", "tools", "benchmarks/results"):
        shutil.copytree(ROOT / folder, root / folder)
    for file in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / file, root)
    private = {f"JUPYTER_{kind}_DIR": str(home) for kind in ("CONFIG", "DATA", "RUNTIME")}
    options = "--no-browser --allow-root --ip=127.0.0.1 --expose-app-in-browser"
    make = ["make", "lab", f"VENV={sys.prefix}", f"--old-file={sys.prefix}/.installed"]
    with (home / "log").open("w") as log:
        process = subprocess.Popen(
            [*make, f"ARGS={options}"],
            cwd=root,
            env=os.environ | private,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + 120
        while "is running at" not in (text := (home / "log").read_text()):
            assert process.poll() is None and time.monotonic() < deadline, text
            time.sleep(0.2)
        server = json.loads(next(home.glob("jpserver-*.json")).read_text())
        with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
            yield Lab(root, server, context)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        process.wait()


def test_a_page_runs_shows_its_numbers_and_saves_unchanged(lab):
    path = "doc/kernels/convolution.md"
    with lab.open(path) as panel:
        expect(panel.page.locator(".lm-TabBar-tab.jp-mod-dirty")).to_have_count(0)
        solution = panel.get_by_text("channels_outside(tile(vectorized")
        expect(solution).to_be_hidden()
        lab.run_all(panel)
        expect(panel).to_contain_text(re.compile(r"The kernel is [\d,.]+ times as fast"))
        expect(solution).to_be_hidden()
        assert not RAW_MARKUP.search(lab.prose(panel))

        for step in ("schedule.reorder(k, y, x)", "laid_out = plain.copy()", "vectorized.split("):
            lab.run_again(panel, step)
        lab.save(panel)
    assert (lab.root / path).read_bytes() == (ROOT / path).read_bytes()


def test_a_link_opens_its_page_at_its_section(lab):
    with lab.open("doc/frontends/onnx.md") as panel:
        panel.get_by_role("link", name="seeded weights").click()
        expect(panel.get_by_role("heading", name="seeded weights")).to_be_in_viewport()
        expect(panel.page.locator(".jp-Dialog")).to_have_count(0)
        panel.get_by_role("link", name="The arithmetic of one layer").first.click()
        expect(panel.get_by_role("heading", name="In NumPy")).to_be_in_viewport()


@pytest.mark.parametrize(
    ("page", "selector", "text"),
    [
        ("reference/speed", "td", "yolo11n-1280"),
        ("reference/api", "strong", "d2py.quantize("),
        ("deploy/rpc", "aside", "RPC has no authentication"),
    ],
)
def test_tables_entries_and_warnings_read_as_on_the_site(lab, page, selector, text):
    path = f"doc/{page}.md"
    with lab.open(path) as panel:
        expect(panel.locator(selector, has_text=text).first).to_be_visible()
        assert not RAW_MARKUP.search(lab.prose(panel))
        lab.save(panel)
    assert (lab.root / path).read_bytes() == (ROOT / path).read_bytes()


def download(browser, site, page, kind, folder):
    """Press the download button on the page's file:// address."""
    with browser.new_page() as tab:
        tab.goto((site / f"{page}.html").as_uri())
        tab.get_by_label("Download this page").click()
        with tab.expect_download() as started:
            tab.get_by_role("link", name=kind).click()
        started.value.save_as(folder / started.value.suggested_filename)


def test_a_download_from_a_file_address_shows_its_pictures(lab, browser, site):
    for kind in (".ipynb", ".md"):
        download(browser, site, "doc/index", kind, lab.root / "downloads")
    assert (lab.root / "downloads/index.md").read_text() == (ROOT / "doc/index.md").read_text()
    with lab.open("downloads/index.ipynb") as panel:
        expect(panel.locator(".jp-Cell").first).to_contain_text("pip install")
        for picture in ("Two photos", "load → optimize"):
            image = panel.get_by_alt_text(picture)
            image.scroll_into_view_if_needed()
            expect(image).not_to_have_js_property("naturalWidth", 0)
        assert not RAW_MARKUP.search(lab.prose(panel))
        links = panel.locator(".myst a:not([href^='#'])")
        assert all(link.get_attribute("href").startswith("http") for link in links.all())


def test_a_download_shows_the_readers_own_numbers_after_a_run(lab, browser, site):
    download(browser, site, "doc/start/how-tvm-works", ".ipynb", lab.root / "downloads")
    file = lab.root / "downloads/how-tvm-works.ipynb"
    builders = re.subn(r"(by a factor of )\d+", r"\g<1>9999", file.read_text())
    assert builders[1] == 1
    file.write_text(builders[0])
    with lab.open("downloads/how-tvm-works.ipynb") as panel:
        expect(panel).to_contain_text("by a factor of 9999")
        lab.run_all(panel)
        expect(panel).to_contain_text(re.compile(r"by a factor of (?!9999)\d+"))
