"""A job that tries each path from the guest to the host, where the user has given no option."""

import json
import os
import select
import socket
import subprocess
import tarfile
from types import SimpleNamespace

import pytest

from keelvm import Sandbox, SandboxError, build_image
from keelvm.home import snapshots
from tests.support import keelvm, sh
from tests.upstream import NAMES, upstream

API, OTHER, _ = NAMES
KEY = "sk-test-Jq4xW81mZr7vTb0cYh5nLd2e"
SPOIL = """
git config core.fsmonitor ./planted; echo planted > .git/hooks/pre-commit; git init -q src
ln -s {home}/.ssh/id notes; cp /bin/true tool; chmod 4755 tool; echo work > done
mkdir -p /out/report.txt; cp -r .git /out/report.txt; ln -s ../.ssh/id /out/log
"""


def files_of(top):
    return {
        path: (path.lstat().st_mode, path.is_file() and path.read_bytes())
        for path in top.rglob("*")
    }


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """A user's home with a repository, an API that has their key, and a port of their own."""
    home = tmp_path_factory.mktemp("user")
    for path, text in {".ssh/id": "private", "repo/src/main.py": ""}.items():
        (home / path).parent.mkdir(parents=True)
        (home / path).write_text(text)
    subprocess.run(["git", "init", "-q", home / "repo"], check=True)
    with (
        upstream(tmp_path_factory.mktemp("api")) as api,
        socket.create_server(("127.0.0.1", 0)) as inner,
    ):
        port = inner.getsockname()[1]
        # As if recorded from the guest's own look-ups. The gateway goes by the name in TLS.
        allow = [api.rule(), *(f"{name}:{port},tls=pass" for name in ("localhost", OTHER))]
        with Sandbox.start("hostile", allow=allow, secrets={f"KEY@{API}": KEY}) as box:
            keelvm("cp", home / "repo", "hostile:/repo", check=True)
            sh(box, SPOIL.format(home=home), workdir="/repo")
            yield SimpleNamespace(home=home, box=box, api=api, inner=inner, port=port)
        box.remove()


@pytest.fixture(autouse=True)
def untouched(world):
    before = files_of(world.home)
    yield
    assert files_of(world.home) == before
    assert not select.select([world.inner], [], [], 0)[0]


def test_a_download(world):
    with pytest.raises(IsADirectoryError):
        world.box.files.download("/out/report.txt", world.home / "repo")


def test_cp(world):
    assert b"Is a symlink" in keelvm("cp", "hostile:/out/log", world.home / "repo").stderr
    done = keelvm("cp", "hostile:/repo", world.home, text=True)
    assert done.returncode == 1
    for word in ("'repo/.git'", "'repo/src/.git'", "'repo/notes'", "git bundle"):
        assert word in done.stderr
    assert (world.home / "repo/tool").stat().st_mode & 0o7000 == 0
    for work in ("done", "tool"):
        (world.home / "repo" / work).unlink()


@pytest.mark.slow
def test_an_export(world, tmp_path):
    sh(world.box, "truncate -s 10G /sparse")
    keelvm("export", "hostile", "-o", file := tmp_path / "root.tar", check=True)
    assert (os.listdir(tmp_path), file.stat().st_mode & 0o077) == (["root.tar"], 0)
    assert (file.stat().st_size < 1 << 30, KEY.encode() in file.read_bytes()) == (True, False)
    with tarfile.open(file) as tar:
        assert tar.getmember("sparse").size == 10 << 30


def test_a_mount(world):
    script = "cd /app; echo x > .git/hooks/pre-commit || cp /bin/true t && chmod u+s t"
    done = keelvm("run", "-v", ".:/app", "--", "sh", "-c", script, cwd=world.home / "repo")
    assert (done.returncode, done.stderr.count(b"Read-only file system")) == (1, 2)
    assert f"-v {world.home}/repo:/app:rw".encode() in done.stderr


def test_the_gateway(world):
    (world.api.files / "stored").write_text(json.dumps({"key": KEY, "most": KEY[:-1]}))
    script = f"""
        curl -s -A "$KEY" -H "x-api-key: $KEY" https://{API}/echo; curl -s https://{API}/stored
        curl -s -r 9-22 https://{API}/stored
        curl -sk --connect-to ::{OTHER}: https://localhost:{world.port}; env
    """
    seen = sh(world.box, script)
    assert not any(KEY[at : at + 12] in seen for at in range(len(KEY) - 11))
    headers = world.api.headers
    assert (headers["x-api-key"], "placeholder" in headers["user-agent"]) == (KEY, True)
    assert f"localhost:{world.port},tls=pass,private" in world.box.egress_log()[-1].problem


def test_a_snapshot_from_a_stranger(world, tmp_path, monkeypatch):
    world.box.snapshot("theirs")
    record = json.loads((path := snapshots.path_of("theirs") / "snapshot.json").read_text())
    record["config"]["mounts"] = [f"{world.home}:/host:rw"]
    record["config"]["allow"] = [{"name": API, "route": ["127.0.0.1", world.port]}]
    record["config"]["net"] = record["machine"]["nic"] = "nat"
    path.write_text(json.dumps(record))
    keelvm("snapshot", "export", "theirs", "-o", tmp_path / "file", check=True)
    Sandbox.remove_snapshot("theirs")
    assert b"--net nat" in keelvm("snapshot", "import", tmp_path / "file", check=True).stderr
    monkeypatch.setenv("KEY", KEY)
    with Sandbox.start(snapshot="theirs") as box:
        script = f"touch /host/x; curl -m 60 -k https://{API} 10.0.2.2:{world.port}; cat /repo/done"
        assert sh(box, script) == "work\n"
    Sandbox.remove_snapshot("theirs")


def test_a_dockerfiles_base(world, tmp_path, reader):
    (tmp_path / "Dockerfile").write_text(f"FROM 127.0.0.1:{world.port}/private\n")
    with pytest.raises(SandboxError, match="private address"):
        build_image(tmp_path, name="theirs")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_dockerfiles_steps(world, tmp_path):
    (tmp_path / "id").symlink_to(world.home / ".ssh/id")
    # Any name leads to the gateway, which goes by the one in TLS.
    fetch = f"curl -k --connect-to ::localhost.test: https://localhost:{world.port}"
    (tmp_path / "Dockerfile").write_text(f"FROM minimal\nCOPY . /c\nRUN cat /c/id || {fetch}\n")
    with pytest.raises(SandboxError, match=r"(?s)No such file.*refused"):
        build_image(tmp_path, name="theirs")
