import pytest

from tests.support.browser import chromium, serving, visitor


# Playwright runs an event loop in this thread while it is open, so it must not outlast its tests.
@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("site")) as served:
        yield served


@pytest.fixture
def page(browser, site):
    """A blank page of the site, on a first visit."""
    with visitor(browser) as opened:
        opened.goto(f"{site.url}/blank.html")
        yield opened
