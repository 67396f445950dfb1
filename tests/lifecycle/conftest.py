import pytest

from tests.fakes.host import fake_host, forkserver


@pytest.fixture(scope="session")
def spawn_supervisor():
    with forkserver() as spawn:
        yield spawn


@pytest.fixture(autouse=True)
def host(spawn_supervisor):
    with fake_host(spawn_supervisor) as host:
        yield host
