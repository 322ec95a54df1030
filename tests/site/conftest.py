from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def site():
    folder = Path(__file__).parents[2] / "_build/html"
    assert (folder / "index.html").exists(), "Build the site first: make book"
    return folder
