"""--guest-init systemd."""

import pytest

from keelvm import BootError, Sandbox
from qemu_tests.support import describe, is_clean, systemd_image_file
from tests.support import eventually, sh

UNIT = """
[Service]
Type=oneshot
RemainAfterExit=yes
PrivateTmp=yes
ExecStart=sh -c 'echo started >> /root/story'
ExecStop=sh -c 'echo stopped >> /root/story'
[Install]
WantedBy=multi-user.target
"""
ECHO = """
import socket
server = socket.create_server("/tmp/s", family=socket.AF_UNIX)
print(flush=True)
(peer := server.accept()[0]).send(peer.recv(9))
"""


@pytest.mark.slow
def test_systemd_runs_and_jobs_files_and_tunnels_work_as_before(tools_disk):
    options = {"image": systemd_image_file(), "harnesses": [tools_disk]}
    with Sandbox.start("system", guest_init="systemd", **options) as box:
        box.files.write("/tmp/early", "still here\n")
        box.files.write("/etc/systemd/system/story.service", UNIT)
        said = sh(
            box, "systemctl is-system-running --wait; cat /proc/1/comm /tmp/early /etc/hostname"
        )
        assert said.split("\n") == ["running", "systemd", "still here", "system", ""]
        sh(box, "systemctl enable --now story; /opt/tools/hello")

        job = box.spawn("setsid sleep 300 & echo $$; wait", user="user", tty=True)
        assert int(next(job.lines())) == job.pid
        assert len(job.info().pids) == 2
        job.kill()
        assert box.run(["pgrep", "-x", "sleep"]).stdout == b""
        assert box.run(["tail", "/dev/zero"], max_memory="16M").outcome == "out_of_memory"
        next(box.spawn(["python3", "-c", ECHO]).lines())
        with box.open_tunnel("/tmp/s") as tunnel:
            tunnel.send(b"through")
            assert tunnel.receive() == b"through"
        box.allow("a.test")
        assert "x-keelvm-gateway" in sh(box, "curl -sSi https://b.test")
        assert box.files.exists("/sys/class/net/keelvm0")
        box.spawn(["sleep", "999"], detach=True)
    assert is_clean("system")

    with Sandbox.start("system") as box:
        sh(box, "systemctl start story")
        assert box.files.read("/root/story") == b"started\nstopped\nstarted\n"
        box.spawn(["systemctl", "poweroff"], detach=True)
        eventually(lambda: describe("system").state == "stopped", 120)
        box.remove()


@pytest.mark.slow
def test_an_image_without_systemd_is_told_so(busybox_image):
    with pytest.raises(BootError, match="with the package systemd-sysv"):
        Sandbox.start(guest_init="systemd", image=busybox_image)
