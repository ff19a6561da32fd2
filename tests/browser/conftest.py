import pytest

from tests.support.browser import open_page, serving


@pytest.fixture(scope="module", params=["chromium", pytest.param("firefox", marks=pytest.mark.slow)])
def tab(request):
    """Tests share it, since a new one costs more than most of them.

    Playwright runs an event loop in this thread while it is open, so it must not outlast the module.
    """
    with open_page(request.param) as opened:
        yield opened


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("site")) as served:
        yield served


@pytest.fixture
def page(tab, site):
    """A blank page of the site, with nothing cached. An uncaught exception in it fails the test."""
    tab.goto(f"{site.url}/blank.html")
    tab.evaluate("async () => { for (const name of await caches.keys()) await caches.delete(name) }")
    uncaught = []

    def note(error):
        uncaught.append(error)

    tab.on("pageerror", note)
    yield tab
    tab.remove_listener("pageerror", note)
    assert not uncaught
