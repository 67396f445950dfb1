"""A sandbox's history and changes, a stopped or paused one's files, and its default user."""

import json
import os
import signal
import subprocess

import pytest

from keelvm import BootError, Sandbox, SandboxError
from qemu_tests.support import describe, make_harness
from tests import remote
from tests.support import KEELVM, eventually, keelvm, sh

TICKING = {"tick": "#!/bin/sh\nid -u > /who\nwhile echo >> /ticks; do sleep 0.05; done\n"}
CHANGES = """
echo a > /home/user/new; mkdir -p /a/b; touch '/a/b/line
break'; rm /usr/bin/less; echo >> /etc/motd; chmod 700 /srv
rm -r /etc/cron.daily; rm -r /etc/skel; mkdir /etc/skel; touch /etc/skel/.profile
rm -r /var/opt; ln -s /etc /var/opt; touch /tmp/gone; rm /tmp/gone; touch /dev/shm/memory"""


def jobs_of(box):
    return [(r.text, r.user, r.outcome, r.code) for r in box.history() if r.kind == "job"]


def test_the_history_and_the_changes_outlast_a_stop(monkeypatch, tools_disk):
    monkeypatch.setenv("KEY", "the-secret")
    options = {"allow": ["a.test"], "secrets": ["KEY@a.test"], "harnesses": [tools_disk]}
    with Sandbox.start("past", **options) as box:
        assert box.changes() == []
        sh(box, CHANGES)
        box.run("TOKEN='a b' true the-secret; exit 3", user="user", env={"A": "a value"})
        with box.shell() as shell:
            shell.run("cd /; curl -s https://b.test")
        box.spawn(["sleep", "999"], detach=True)
        running = box.changes()
        assert jobs_of(box)[-1] == ("sleep 999", "root", None, None)
    monkeypatch.delenv("KEY")
    done = [json.loads(line) for line in keelvm("history", "past", "--json").stdout.splitlines()]
    assert [row["text"] for row in done if row["kind"] == "event"] == ["booted", "stopped"]
    assert [row["text"].split()[1] for row in done if row["kind"] == "request"] == ["b.test/"]
    assert ("TOKEN=*** true ***; exit 3", "user", "exited", 3) in jobs_of(box)
    assert ("cd /; curl -s https://b.test", "root", "exited", 0) in jobs_of(box)
    assert jobs_of(box)[-1][2] in ("interrupted", "signalled")
    assert "a value" not in str(done)
    assert box.changes() == running
    assert keelvm("diff", "past", text=True).stdout.splitlines() == [
        *("A /a", "A /a/b", r"A /a/b/line\nbreak", "C /etc", "D /etc/cron.daily", "C /etc/motd"),
        *("C /etc/skel", "D /etc/skel/.bash_logout", "D /etc/skel/.bashrc", "C /etc/skel/.profile"),
        *("C /home", "C /home/user", "A /home/user/new", "C /srv", "C /usr", "C /usr/bin"),
        *("D /usr/bin/less", "C /var", "C /var/opt"),
    ]
    assert describe("past").state == "stopped"
    box.remove()


@pytest.mark.slow
@pytest.mark.parametrize("state", ["paused", "stopped"])
def test_files_and_snapshots_of_a_sandbox_that_does_not_run(state, tmp_path):
    ticking = make_harness(tmp_path, "tick", "/opt/tick", TICKING, 'command = "/opt/tick/tick"')
    box = Sandbox.start(state, harnesses=[ticking], user="user")
    eventually(lambda: box.files.exists("/ticks"))
    assert (sh(box, "id -un; cat /who"), box.files.stat("~").path) == ("user\n0\n", "/home/user")
    sh(box, "truncate -s 8G ~/large; head -c 500M /dev/zero > ~/long")
    box.pause() if state == "paused" else box.stop()
    (tmp_path / "in/deep").mkdir(parents=True)
    (tmp_path / "in/link").symlink_to("deep")
    keelvm("cp", f"{state}:/ticks", tmp_path / "before", check=True)
    with remote.serving() as server:
        keelvm("-H", server.url, "cp", "--chown=7:8", tmp_path / "in", f"{state}:/srv", check=True)
    with subprocess.Popen([KEELVM, "cp", f"{state}:long", tmp_path]) as copying:
        eventually(
            lambda: os.path.exists(f"{describe(state).folder}/v.sock") and describe(state).vmm
        )
        copying.send_signal(signal.SIGKILL)
    eventually(lambda: describe(state).state == state, 120)
    keelvm("cp", f"{state}:/ticks", tmp_path / "after", check=True)
    assert (tmp_path / "after").read_bytes() == (tmp_path / "before").read_bytes()

    keelvm("snapshot", "create", state, state, "-l", "note=a\u00a0b", check=True)
    assert describe(state).state == state
    saved = json.loads(keelvm("snapshot", "inspect", state).stdout)
    assert (saved["labels"], saved["has_memory"]) == ({"note": "a\u00a0b"}, state == "paused")
    keelvm("snapshot", "export", state, "--without-image", "-o", tmp_path / "saved", check=True)
    keelvm("snapshot", "import", tmp_path / "saved", "--name", f"{state}2", check=True)
    box.close()
    with Sandbox.start(state) as box, Sandbox.start(snapshot=f"{state}2") as copy:
        sh(box, "touch ~/later")
        for one in (box, copy):
            assert sh(one, "stat -c %u:%g /srv/in /srv/in/*; pgrep -c tick") == "7:8\n" * 3 + "1\n"
        assert (copy.files.exists("later"), describe(copy.name).parent) == (False, f"{state}2")
    box.remove()
    keelvm("snapshot", "rm", state, f"{state}2", check=True)


@pytest.mark.slow
def test_update_changes_what_it_can_at_once(tmp_path):
    with pytest.raises(BootError, match="no user 'absent'"):
        Sandbox.start(user="absent")
    with Sandbox.start("changing") as box:
        with pytest.raises(SandboxError, match="no user 'absent'"):
            box.update(user="absent", ports=["0:80"])
        assert describe("changing").ports == []
        flags = ["-u", "user", "--memory=512M", "--allow=a.test", "-v", f"{tmp_path}:/app"]
        said = keelvm("update", "changing", *flags, text=True).stderr
        assert "now: --allow, --user\n" in said
        assert "at its next boot: --memory, --mount (keelvm restart changing)" in said
        assert box.update(secrets={"KEY@a.test": "value"}) == []
        assert sh(box, "id -un; echo ${KEY:+set}; getent hosts a.test | wc -l") == "user\nset\n1\n"
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    keelvm("start", "changing", "--secret", "none", check=True)
    with Sandbox.connect("changing") as box:
        assert box.info().memory.total < 512 << 20
        assert "No commits yet" in sh(box, "git -C /app status")
    box.remove()


def test_a_job_sees_its_limits_and_a_refused_mount_names_the_way_out(guest):
    script = "cd /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup); cat memory.max cpu.max"
    script += "; stat -fc %T /sys/fs/cgroup"
    seen = sh(guest, script, max_memory="200M", max_cpus=0.5, user="user")
    assert seen == f"{200 << 20}\n50000 100000\ncgroup2fs\n"
    eventually(lambda: sh(guest, "ls /sys/fs/cgroup/jobs") == "")
    assert b"--privileged" in keelvm("exec", "shared", "unshare", "-Urm", "true").stderr
