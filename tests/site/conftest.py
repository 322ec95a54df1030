from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="session")
def site():
    folder = Path(__file__).parents[2] / "_build/html"
    assert (folder / "index.html").exists(), "Build the site first: make book"
    return folder


@pytest.fixture(scope="session")
def browser(asset):
    """Chromium, which can reach no host but this one."""
    loopback_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as p:
        yield p.chromium.launch(executable_path=asset("chromium"), args=[loopback_only])
