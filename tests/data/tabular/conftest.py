import pytest


@pytest.fixture(autouse=True)
def empty_cache(isolated_cache):
    """Give each test its own cache, because building an entry scans all existing entries for stale ones."""
