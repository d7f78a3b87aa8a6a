import pytest

from tests.support import ranks


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ranks.ON_GPU:
        pytest.skip("needs a GPU and TEST_DEVICE=cuda")
