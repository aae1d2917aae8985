import pytest

from tests.support.service.harness import Server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """An API with no worker, on SQLite."""
    with Server(tmp_path_factory.mktemp("service") / "records.db") as running:
        yield running


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, tmp_path):
    if request.param == "sqlite":
        return tmp_path / "records.db"
    return request.getfixturevalue("postgres_url")


@pytest.fixture(scope="module")
def browser():
    from tests.support.service.browser import chromium

    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    from tests.support.service.browser import strict_page

    with strict_page(browser) as opened:
        yield opened
