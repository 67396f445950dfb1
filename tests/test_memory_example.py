"""examples/desktop_box/memory.py, with a plain service as the guest and S3 on loopback."""

import os
from types import SimpleNamespace

import boto3
import pytest
from botocore.config import Config
from moto.server import ThreadedMotoServer

from examples.desktop_box.memory import Memory, MemoryProblem
from tests.support import sh


@pytest.fixture(scope="module")
def s3():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
        client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url="http://{}:{}".format(*server.get_host_and_port()),
            aws_access_key_id="a",
            aws_secret_access_key="b",
            aws_session_token="temporary",
            config=Config(proxies={}),
        )
        client.create_bucket(Bucket="bucket")
        yield client
        client.close()
        server.stop()
        server._server.server_close()


@pytest.fixture(params=["path", "s3"])
def store(request, guest, tmp_path, work):
    client = request.getfixturevalue("s3") if request.param == "s3" else None
    place = f"s3://bucket/{os.urandom(4).hex()}" if client else f"{tmp_path}/not yet/memory"

    def machine(name, place=place):
        (memory := Memory(place, f"{work}/{name}", s3=client)).load(guest)
        return SimpleNamespace(
            run=lambda script: sh(guest, ["sh", "-ec", script], workdir=f"{work}/{name}"),
            save=lambda: memory.save(guest),
        )

    return SimpleNamespace(machine=machine, place=place, raw=Memory(place, "", s3=client)._store)


def test_the_next_machine_has_all_branches_and_what_was_not_committed(store):
    store.machine("empty").save()
    first = store.machine("first")
    first.run("echo '[[b]]' > a.md; git add .; git commit -qm mine; git branch side; git tag v1")
    first.run("echo more >> a.md; echo new > b.md")
    first.save()
    first.save()
    second = store.machine("second")
    assert second.run("cat a.md b.md; git status --short") == "[[b]]\nmore\nnew\n"
    assert second.run("git log -1 --format=%s side; git tag") == "mine\nv1\n"


@pytest.mark.parametrize("saved_before", [False, True])
def test_of_two_machines_the_later_overwrites_nothing_and_loses_nothing(store, saved_before):
    if saved_before:
        store.machine("earlier").save()
    one, two = store.machine("one"), store.machine("two")
    one.run("touch one")
    two.run("touch two")
    one.save()
    with pytest.raises(MemoryProblem, match="another sandbox has saved") as conflict:
        two.save()
    assert store.machine("three").run("ls") == "one\n"
    assert store.machine("four", str(conflict.value).partition(" is in ")[2]).run("ls") == "two\n"


def test_a_corrupt_bundle_changes_nothing(store, guest, work, monkeypatch):
    machine = store.machine("first")
    machine.run("seq 9999 > notes.md")
    machine.save()
    good, version = store.raw.read()
    bad = good[:-999] + bytes(9) + good[-990:]
    with monkeypatch.context() as patch, pytest.raises(MemoryProblem, match="guest's bundle"):  # noqa: PT012
        patch.setattr(guest.files, "read", lambda *args, **options: bad)
        machine.save()
    assert store.raw.read()[0] == good

    store.raw.write(bad, version)
    with pytest.raises(MemoryProblem, match="is corrupt"):
        store.machine("second")
    assert (store.raw.read()[0], os.path.exists(f"{work}/second")) == (bad, False)


def test_nothing_is_dropped_in_silence(store, work):
    first = store.machine("first")
    first.run("echo a > a; git add a; git commit -qm a; echo kept > .gitignore; echo x > kept")
    first.run("for n in 1 2; do echo $n > a; git stash -q; done; touch .git/index.lock")
    first.save()
    second = store.machine("second")
    assert second.run("cat kept; git for-each-ref refs/stashes | wc -l") == "x\n2\n"

    before = second.run("git rev-parse --short=12 HEAD").strip()
    identity = "git config user.name a; git config user.email a@localhost"
    second.run(f"rm -rf .git; git init -q; {identity}; git clone -q ../first inner")
    with pytest.raises(MemoryProblem, match="inner"):
        second.save()
    assert store.machine("third", f"{store.place}.before-{before}").run("cat a") == "a\n"
