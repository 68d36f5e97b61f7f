import pytest


@pytest.fixture(scope="module")
def site(sites):
    with sites() as site:
        yield site


@pytest.fixture(params=["router", "view"], scope="module")
def entry(request):
    return request.param
