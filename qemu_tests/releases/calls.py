"""A script that makes each kind of call on a busybox guest, with whichever client it imports.

It must run on every release, so it uses only what the first one made public.

Usage: calls.py ADDRESS FOLDER, with an empty folder of the host's.
"""

import random
import socket
import sys
from pathlib import Path

import pytest

import vsock_rpc

DATA = random.Random(0).randbytes(3 << 20)


def jobs(guest):
    result = guest.run("cat; echo $A $PWD >&2; exit 3", input=DATA, env={"A": "b"}, workdir="/bin")
    assert (result.stdout == DATA, result.stderr, result.exit_code) == (True, b"b /bin\n", 3)
    assert guest.run("id -u", user=1234, text=True).stdout == "1234\n"
    assert guest.run("busybox sleep 600", timeout=0.2).outcome == "timed_out"
    assert b"fork" in guest.run("true & wait", max_pids=1).stderr

    terminal = guest.spawn("read line; stty size", tty=(24, 80), text=True)
    terminal.resize(30, 100)
    terminal.stdin.write("\n")
    assert terminal.wait().stdout.split() == ["30", "100"]

    guest.spawn(["cat"], stdin=True, detach=True, id="cat").stdin.write("early\n")
    attached = guest.attach("cat")
    assert next(attached.lines()) == "early"
    assert "cat" in [job.id for job in guest.jobs()]
    attached.kill()
    assert attached.wait().outcome == "signalled"
    assert b"".join(chunk.data for chunk in guest.logs("cat")) == b"early\n"


def files(guest, folder):
    (folder / "in/deep").mkdir(parents=True)
    (folder / "in/deep/data").write_bytes(DATA)
    (folder / "in/link").symlink_to("deep/data")
    guest.files.upload(folder / "in", "/tree")
    with guest.files.watch("/tree") as watch:
        guest.files.mkdir("/tree/made")
        event = next(watch)
        assert (event.kind, event.path, event.is_dir) == ("created", "/tree/made", True)
    guest.files.write("/tree/note", "text", mode=0o600)
    guest.files.rename("/tree/note", "/tree/made/note")
    assert guest.files.stat("/tree/made/note").mode == 0o600
    assert sorted(entry.name for entry in guest.files.list("/tree")) == ["deep", "link", "made"]
    assert guest.files.read("/tree/link", offset=5, length=9) == DATA[5:14]
    guest.files.download("/tree", folder / "out")
    assert (folder / "out/link").read_bytes() == DATA
    assert (folder / "out/made/note").read_text() == "text"
    guest.files.remove("/tree", recursive=True)
    assert not guest.files.exists("/tree")


def tunnels(guest):
    """Both ways in lead to a port of the guest's that leads out again."""
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        guest.reverse(server.getsockname()) as way_out,
        guest.forward(way_out.port) as way_in,
    ):
        with guest.open_tunnel(way_out.port) as tunnel, server.accept()[0] as peer:
            tunnel.send(b"?")
            tunnel.send_eof()
            assert (peer.recv(9), peer.recv(9)) == (b"?", b"")
            peer.sendall(b"!")
            assert tunnel.receive() == b"!"
        with socket.create_connection(("127.0.0.1", way_in.port)) as near:
            near.sendall(b"?")
            with server.accept()[0] as peer:
                assert peer.recv(9) == b"?"


def errors(guest):
    for kind, call in [
        (FileNotFoundError, lambda: guest.run(["missing"])),
        (PermissionError, lambda: guest.files.write("/bin/new", "", user=1234)),
        (ConnectionRefusedError, lambda: guest.open_tunnel(9)),
        (vsock_rpc.CommandFailed, lambda: guest.run("exit 1", check=True)),
        (vsock_rpc.UnknownUser, lambda: guest.run("true", user="no-one")),
        (vsock_rpc.NoSuchJob, lambda: guest.attach("missing")),
        (vsock_rpc.Conflict, lambda: [guest.spawn(word, id="one") for word in ("true", "echo")]),
    ]:
        with pytest.raises(kind):
            call()


def system(guest):
    guest.configure(hostname="renamed", env={"SET": "for all"})
    assert guest.info().hostname == "renamed"
    assert guest.run("echo $SET").stdout == b"for all\n"
    assert [(each.name, each.state) for each in guest.wait_for_services()] == [("agent", "ready")]


def main(address, folder):
    socket.setdefaulttimeout(120)
    with vsock_rpc.connect(address) as guest:
        jobs(guest)
        files(guest, Path(folder))
        tunnels(guest)
        errors(guest)
        system(guest)


if __name__ == "__main__":
    main(*sys.argv[1:])
