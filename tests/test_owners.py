"""What happens to a client's jobs once it has gone."""

import socket

import pytest
import trio

from initd.boot import settings
from initd.machine import Machine
from initd.rpc.connection import Connection
from initd.rpc.owners import Owners
from initd.tasks import Tasks
from tests.support import check_owner_grace, plain_service


@pytest.fixture
async def owners(nursery):
    return Owners(Tasks(nursery), Machine().owner_grace)


@pytest.fixture
def cleaned(owners):
    """The owners that have been cleaned up after."""
    names = []

    async def clean_up(name):
        names.append(name)

    owners.cleanups.append(clean_up)
    return names


def connect(owners, name):
    connection = Connection(socket.socket(socket.AF_UNIX))
    owners.add_connection(name, connection)
    return connection


def test_pid_1_and_the_plain_service_have_the_same_default_grace():
    assert settings.parse({}).owner_grace == Machine().owner_grace == 60


async def test_an_owner_is_cleaned_up_a_minute_after_its_last_connection(
    owners, cleaned, autojump_clock
):
    first, last = connect(owners, "a"), connect(owners, "a")
    first.close()
    await trio.sleep(3600)
    last.close()
    await trio.sleep(59)
    assert cleaned == []
    await trio.sleep(2)
    assert cleaned == ["a"]


async def test_an_owner_that_returns_gets_a_whole_grace_again(owners, cleaned, autojump_clock):
    for _ in range(3):
        connect(owners, "a").close()
        await trio.sleep(59)
    assert cleaned == []
    await trio.sleep(2)
    assert cleaned == ["a"]


def test_the_grace_ends_an_absent_owners_job_and_not_a_detached_one(sockets):
    with plain_service(sockets / "s", "--owner-grace", "0.5"):
        check_owner_grace(f"unix:{sockets}/s")
