import pytest

from tests.history.helpers import Server


@pytest.fixture
async def server(tmp_path):
    async with Server(tmp_path) as started:
        yield started
