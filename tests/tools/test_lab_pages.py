"""Opening and saving through the contents manager of `make lab`, on a copy of the pages."""

import asyncio
import json
import shutil

import pytest

from tools import pages
from tools.lab import Pages


@pytest.fixture
def manager(tmp_path, monkeypatch):
    for folder in ("doc", "benchmarks/results"):
        shutil.copytree(pages.ROOT / folder, tmp_path / folder)
    shutil.copy(pages.ROOT / "pyproject.toml", tmp_path)
    monkeypatch.setattr(pages, "ROOT", tmp_path)
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "jupyter"))
    return Pages(root_dir=str(tmp_path))


def open_and_save(manager, name, edit=lambda cells: None):
    notebook = json.loads(json.dumps(asyncio.run(manager.get(name, type="notebook"))["content"]))
    edit(notebook["cells"])
    asyncio.run(manager.save({"type": "notebook", "content": notebook}, name))


def test_no_page_changes_by_a_byte(manager, tmp_path):
    template = (tmp_path / "doc/_template.md").read_text()
    (tmp_path / "doc/spaced.md").write_text(f"{template}## Tight\n\n\n\n## Loose\n")
    for path in sorted(tmp_path.glob("doc/**/*.md")):
        before = path.read_bytes()
        open_and_save(manager, path.relative_to(tmp_path).as_posix())
        assert path.read_bytes() == before, path


def test_an_edit_is_all_that_changes(manager, tmp_path):
    def edit(cells):
        (section,) = [cell for cell in cells if cell["id"] == "where-we-lose"]
        assert "{include}" not in section["source"]
        section["source"] = section["source"].replace("Where we lose", "Losses")

    path = tmp_path / "doc/reference/speed.md"
    before = path.read_text()
    open_and_save(manager, "doc/reference/speed.md", edit)
    assert path.read_text() == before.replace("## Where we lose", "## Losses")
