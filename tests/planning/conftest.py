import pytest

from tests.support import plans


@pytest.fixture(scope="module", autouse=True)
def fixed_host():
    with plans.fixed_host():
        yield
