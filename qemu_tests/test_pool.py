"""Pools of real VMs. test_e2b.py has `keelvm serve --pool`."""

import subprocess
import sys

import pytest

from keelvm import Pool, Sandbox
from qemu_tests.support import alive, processes_of, sandbox_folders
from tests.support import eventually, sh
from tests.upstream import NAMES, upstream

API = NAMES[0]
OWNER = """
import keelvm, sys
with keelvm.Pool(1, image=sys.argv[1], labels={"owner": "killed"}) as pool, pool.take():
    input("taken\\n")
"""


@pytest.mark.slow
def test_each_member_has_its_own_name_random_bytes_and_secret(busybox_image, tmp_path):
    with (
        upstream(tmp_path) as server,
        Pool(2, image=busybox_image, allow=[server.rule()]) as pool,
    ):
        waiting = sandbox_folders()
        with (
            pool.take(secrets={f"KEY@{API}": "the-first-key"}) as one,
            pool.take(secrets={f"KEY@{API}": "the-second-key"}) as two,
        ):
            assert {one.name, two.name} <= waiting
            assert sh(one, "hostname") != sh(two, "hostname")
            assert len({box.files.read("/dev/urandom", length=16) for box in (one, two)}) == 2
            for box, key in ((one, "the-first-key"), (two, "the-second-key")):
                script = f'wget -qO- --header "x-api-key: $KEY" https://{API}/echo; env'
                assert key not in sh(box, script)
                assert server.headers["x-api-key"] == key


@pytest.mark.slow
def test_members_that_wait_and_that_were_taken_die_with_their_owner(busybox_image):
    def running():
        found = Sandbox.list(labels={"owner": "killed"})
        return [info.name for info in found if info.state == "running"]

    command = [sys.executable, "-c", OWNER, busybox_image]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        try:
            assert owner.stdout.readline() == b"taken\n"
            eventually(lambda: len(running()) == 2, 120)
            pids = [pid for name in running() for pid in processes_of(name)]
        finally:
            owner.kill()
    eventually(lambda: not any(map(alive, pids)))
    assert Sandbox.list(labels={"owner": "killed"}) == []
