import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


def pytest_itemcollected(item):
    if "browser" in item.fixturenames:
        item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def opened(browser):
    """Opens a page, and insists that it draws every chart, asks for nothing and has no error."""
    pages, faults = [], []

    def open_page(path, **device):
        pages.append(browser.new_page(offline=True, **device))
        page, url = pages[-1], Path(path).resolve().as_uri()
        page.on("request", lambda request: request.url == url or faults.append(request.url))
        page.on("console", lambda message: message.type != "error" or faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog.dismiss()))
        page.goto(url)
        page.wait_for_selector("body[data-drawn]", timeout=60_000)
        for holder in page.locator(".chart").all():
            assert holder.locator(".trace path").count()
        return page

    yield open_page
    for page in pages:
        page.close()
    assert faults == []
