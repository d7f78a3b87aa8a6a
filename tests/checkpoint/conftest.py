import pytest

from tests.support import s3


@pytest.fixture(scope="module")
def s3_server():
    with s3.server() as store:
        yield store


@pytest.fixture
def store(s3_server):
    return s3_server.new_bucket()
