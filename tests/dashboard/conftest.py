import pytest
from playwright.sync_api import expect

from tests.support.dashboard import Site
from tests.support.messages import Timeline

expect.set_options(timeout=60_000)


@pytest.fixture
def site(tmp_path):
    with Site(Timeline(), tmp_path) as started:
        yield started
