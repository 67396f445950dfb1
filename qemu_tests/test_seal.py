"""Each claim of docs/security.md, as root in a guest."""

import errno
import re

import pytest

import vsock_rpc
from keelvm import Sandbox
from qemu_tests.manual import DOCS
from qemu_tests.support import ARCH, debian_image_file, describe, kernel_modules, make_harness
from tests.support import eventually, keelvm, sh

REFUSALS = ("Permission denied", "not permitted", "Read-only", "busy", "No space")
# These are refused by not being there.
ABSENT = ("open a disk",)

# A line of shell for each, whose failure is the claim.
FORBIDDEN = {
    "trace PID 1": "strace -p 1",
    "read its memory": "cat /proc/1/mem",
    "read a thread's": "cat /proc/$(ls /proc/1/task | tail -1)/environ",
    "reach its root": "ls /proc/1/root/",
    "reach its descriptors": "for n in $(seq 3 11); do ls /proc/1/fd/$n/ && break; done",
    "open its program": "cat /proc/1/exe",
    "starve it": "prlimit --pid 1 --as=1",
    "raise a hard limit": "ulimit -Hn 1000000",
    "renice it": "renice 19 -p 1",
    "join another cgroup": "echo $$ > /sys/fs/cgroup/cgroup.procs",
    "mount": "python3 /opt/kit/call mount cgroup2 /mnt cgroup2 0 0",
    "make a mount namespace": "unshare -Urm true",
    "write a harness": "touch /opt/kit/new",
    "unmount a harness": "python3 /opt/kit/call umount2 /opt/kit 2",
    "move a harness": "mv /opt/kit /opt/other",
    "move its parent": "python3 /opt/kit/call rename /opt /other",
    "open a disk": "head -c1 /dev/vda",
    "make a disk's node": "mknod /tmp/disk b 254 0",
    "open a disk's node in the image": "head -c1 /disk",
    "replace a device": "ln -sf /proc/1/mem /dev/null",
    "unbind a driver": "echo virtio1 > /sys/bus/virtio/drivers/virtio_blk/unbind",
    "load a module": "python3 /opt/kit/call init_module x 1 x",
    "set a core handler": "echo '|/tmp/x' > /proc/sys/kernel/core_pattern",
    "reboot": "python3 /opt/kit/call reboot 19088743",
    "press SysRq": "echo b > /proc/sysrq-trigger",
    "write the console": "echo 'keelvm: fatal: x' > /dev/console",
    "set the clock": "date -s 2001-01-01",
}
CLONE_INTO = """
import ctypes, errno, os, struct, sys
for folder in sys.argv[1:]:
    arguments = struct.pack("Q24xQ40xQ", 1 << 33, 17, os.open(folder, os.O_RDONLY))
    ctypes.CDLL(None, use_errno=True).syscall(435, arguments, len(arguments)) or os._exit(0)
    print(errno.errorcode.get(ctypes.get_errno()), flush=True)
"""
CALL = """
import ctypes, os, sys
arguments = [int(word) if word.isdigit() else word.encode() for word in sys.argv[2:]]
if getattr(ctypes.CDLL(None, use_errno=True), sys.argv[1])(*arguments):
    sys.exit(os.strerror(ctypes.get_errno()))
"""
# Prints what the RPC says to a process in the guest that dials each CID.
DIAL = """
import socket
for cid in (1, 2, 3):
    with socket.socket(socket.AF_VSOCK) as sock:
        try:
            sock.connect((cid, 2024))
            print(sock.recv(1))
        except OSError:
            print("refused")
"""


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    kit = make_harness(tmp_path_factory.mktemp("kit"), "kit", "/opt/kit", {"call": CALL})
    setup = "mknod /disk b 254 0 || true  # Only root can.\necho set up > /set-up\n"
    image = debian_image_file("gdb-minimal", "strace", setup=setup)
    with Sandbox.start("sealed", image=image, harnesses=[kit]) as box:
        yield box


@pytest.mark.parametrize("claim", FORBIDDEN)
def test_root_cannot(box, claim):
    if "in the image" in claim and not box.files.exists("/disk"):
        pytest.skip("only root can build an image with a device in it from Debian's packages")
    result = box.run(FORBIDDEN[claim], text=True, timeout=60)
    assert result.exit_code not in (0, 124, 127)
    refusals = ["No such file"] if claim in ABSENT else REFUSALS
    assert any(refusal in result.stderr for refusal in refusals), result.stderr


def test_root_can_install_sudo_trace_and_debug(box):
    script = """
        mkdir -p p/DEBIAN p/usr/bin; echo 'echo installed' > p/usr/bin/new
        chmod 4755 p/usr/bin/new
        printf '%s: %s\\n' Package new Version 1 Architecture all Description d > p/DEBIAN/control
        dpkg-deb -Znone -b p new.deb >&2; dpkg -i new.deb >&2; new
        sudo -u user sudo id -u
        strace -e trace=exit_group true 2>&1 | head -1 | cut -c-13
        gdb -q -batch -ex 'catch syscall exit_group' -ex run /bin/true | grep -c 'call to syscall'
        unshare -Urnpf id -u
    """
    assert sh(box, ["sh", "-ec", script]).split() == ["installed", "0", "exit_group(0)", "1", "0"]
    assert box.files.read("/set-up") == b"set up\n"


def test_jobs_have_just_the_capabilities_that_the_manual_lists(box):
    listed = re.findall("`([A-Z_]+)`", (DOCS / "security.md").read_text().split("Jobs keep")[1])
    status = sh(box, "setpriv --dump").split("Capability bounding set: ")[1].split()[0]
    assert sorted(status.upper().split(",")) == sorted(listed)


def test_no_signal_stops_pid_1(box):
    sh(box, "cd /proc/1/task; for n in {1..64}; do kill -$n *; done; true")
    assert sh(box, "sleep 1; grep -c 'State:.[RS]' /proc/1/status") == "1\n"


def test_no_cgroup_can_be_opened_to_start_a_child_in(box):
    limited = box.spawn(["sleep", "99"], max_pids=9)
    assert "cgroup" not in sh(box, "ls -l /proc/$$/fd")
    said = sh(box, ["sh", "-c", 'python3 -c "$0" $(find /sys/fs/cgroup -type d)', CLONE_INTO])
    assert said.split() == ["EBUSY", "EBADF", "EBADF"]
    limited.kill(grace=0)


def test_a_job_that_stops_every_process_cannot_stop_new_jobs_from_being_started(box):
    stopper = box.spawn(["sh", "-c", "echo up; while :; do kill -STOP -1; done"])
    next(stopper.lines())
    for _ in range(10):
        box.spawn(["sleep", "99"]).kill(grace=0)
    stopper.kill(grace=0)
    assert sh(box, ["echo", "fine"]) == "fine\n"


def test_the_kernel_runs_no_helper_of_roots(box):
    request_key = {"amd64": 249, "arm64": 218}[ARCH.name]
    script = f"""
        for name in modprobe request-key; do
            printf '#!/bin/sh\\ntouch /helped\\n' > /sbin/$name; chmod +x /sbin/$name
        done
        python3 -c 'import socket; socket.socket(socket.AF_TIPC, socket.SOCK_RDM)'
        python3 /opt/kit/call syscall {request_key} user debug:x callout 0
    """
    assert "not supported" in box.run(script, text=True).stderr
    assert not box.files.exists("/helped")


def test_a_file_call_cannot_be_turned_against_pid_1(box):
    sh(box, "mkdir /t; cd /t; for n in mem exe fd/3 root/tmp; do ln -s /proc/1/$n; done")
    sh(box, "ln -s /proc/$(ls /proc/1/task | tail -1)/mem /t/thread; ln -s /proc/self /t/self")
    start = int(box.files.read_text("/proc/1/maps").partition("-")[0], 16)
    for path in ("/t/mem", "/t/thread", "/t/exe", "/t/self/mem", "/t/3/cgroup/cgroup.procs"):
        with pytest.raises(OSError, match=r"denied|symbolic links|No such"):
            box.files.read(path, offset=start if path[-3:] == "mem" else 0, length=1)
        with pytest.raises(OSError, match=r"Read-only|symbolic links|No such|denied|exists"):
            box.files.write(path, "0", append=True)
    with pytest.raises(OSError, match="symbolic links"):
        list(box.files.list("/t/3/"))
    with pytest.raises(OSError, match="Read-only"):
        box.files.write("/proc/sys/kernel/core_pattern", "|/tmp/x")
    assert b"MemTotal" in box.files.read("/proc/meminfo")


def test_a_command_cannot_be_started_in_a_folder_of_pid_1s(box):
    descriptors = [f"/proc/{who}/fd/{fd}" for who in ("self", 1) for fd in range(3, 12)]
    for workdir in (*descriptors, "/proc/1/root"):
        with pytest.raises(OSError, match=r"denied|No such|Not a directory"):
            box.run(["true"], workdir=workdir)


def test_the_guest_cannot_dial_the_rpc(box):
    assert sh(box, ["python3", "-c", DIAL]).split() == ["refused"] * 3


def test_the_rpc_hangs_up_where_the_kernel_lets_the_guest_dial_itself(privileged):
    with vsock_rpc.connect(privileged) as guest:
        [module] = [
            code for name, code in kernel_modules("vsock_loopback").items() if "loop" in name
        ]
        load = "import ctypes, sys; m = sys.stdin.buffer.read()"
        load += "; sys.exit(ctypes.CDLL(None).init_module(m, len(m), b''))"
        guest.run(["python3", "-c", load], input=module, check=True)
        assert sh(guest, ["python3", "-c", DIAL]).split() == ["b''", "refused", "b''"]


def test_privileged_lifts_the_limits(privileged):
    with vsock_rpc.connect(privileged) as guest:
        assert "sealed" not in guest.info().capabilities
        sh(guest, "head -c1 /dev/vda && ls /proc/1/root/ && unshare -m true")


def test_after_rm_rf_pings_file_calls_and_the_shutdown_work(box):
    job = box.spawn("rm -rf /* 2> /dev/null; test -e /dev/null")
    assert job.wait().exit_code == 0
    box.ping()
    assert {entry.name for entry in box.files.list("/")} >= {"dev", "proc"}
    assert not box.files.exists("/usr")
    box.files.write("/note", "written")
    assert box.files.read("/note") == b"written"
    with pytest.raises(FileNotFoundError) as error:
        box.run(["true"])
    assert error.value.errno == errno.ENOENT
    box.shutdown()
    eventually(lambda: describe("sealed").state == "stopped")
    console = keelvm("console", "sealed").stdout
    assert b"keelvm: stopped" in console
    assert b"internal error" not in console
