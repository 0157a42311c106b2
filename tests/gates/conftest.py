import pytest

from projects import create_project


@pytest.fixture
def project(tmp_path):
    with create_project(tmp_path) as directory:
        yield directory
