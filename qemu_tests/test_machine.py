"""What PID 1 has made of the machine."""

import errno
import json
import time

import pytest

import vsock_rpc
from keelvm import Sandbox
from keelvm.vmm import choice
from keelvm_build.architectures import AMD64
from keelvm_build.qemu import series
from qemu_tests.support import ARCH
from tests.support import keelvm, sh


def test_we_are_pid_1_and_the_clock_is_right_for_the_first_command(guest, shared):
    assert guest.info().pid == 1
    assert guest.files.read("/proc/1/comm") == b"keelvm-init\n"
    before, seen, after = shared.clock
    assert int(before) - 1 <= seen <= after + 1


def test_the_root_is_an_overlay_on_a_256_gb_disk(guest, work):
    info = guest.info()
    assert [mount.type for mount in info.mounts if mount.path == b"/"] == ["overlay"]
    assert info.disk.total > 250 << 30
    # Without the right mount options, the first fails with EXDEV and the second splits.
    script = """
        python3 -c 'import os; os.rename("/usr/share/doc", "/usr/share/moved")'
        set -- $(find /usr/bin -type f -links +1 -name 'perl*')
        chmod 750 $1; stat -c %a $2; chmod 755 $1
    """
    assert sh(guest, ["sh", "-ec", script]) == "750\n"


def test_a_harness_is_mounted_read_only_where_it_says(guest):
    assert sh(guest, ["/opt/tools/hello"]) == "hello from /opt/tools/hello\n"
    assert guest.info().harnesses == {"tools": "/opt/tools"}
    for path in ("/opt/tools/hello", "/opt/tools/new"):
        with pytest.raises(OSError, match="Read-only") as error:
            guest.files.write(path, "x")
        assert (error.value.errno, error.value.filename) == (errno.EROFS, path)


def test_names_are_set_and_a_users_own_hosts_lines_stay(guest):
    assert sh(guest, "hostname; getent hosts shared").split() == ["shared", "127.0.1.1", "shared"]
    guest.files.write("/etc/hosts", "127.0.0.9 mine\n", append=True)
    guest.configure(hosts={"one.test": "127.0.0.7"})
    guest.configure(hosts={"two.test": "127.0.0.8"})
    found = guest.run("getent hosts mine one.test two.test", text=True).stdout.split()
    assert found == ["127.0.0.9", "mine", "127.0.0.8", "two.test"]
    for bad in ({"hostname": "a b"}, {"hosts": {"x\ny": "::1"}}, {"hosts": {"x": "nowhere"}}):
        with pytest.raises(vsock_rpc.InvalidArgument):
            guest.configure(**bad)


def test_configure_sets_the_clock_again(privileged):
    with vsock_rpc.connect(privileged) as guest:
        sh(guest, ["date", "-s", "2001-01-01"])
        before = time.time()
        guest.configure()
        assert int(before) - 1 <= int(sh(guest, ["date", "+%s"])) <= time.time() + 1


def test_a_user_gets_a_login(guest):
    script = "id; echo $HOME $PWD $SHELL; ulimit -n; echo out > /dev/stdout; sudo id -u"
    assert sh(guest, script, user="user").splitlines() == [
        "uid=1000(user) gid=1000(user) groups=1000(user),27(sudo)",
        "/home/user /home/user /bin/bash",
        "16384",
        "out",
        "0",
    ]
    status = sh(guest, ["grep", "-E", "^(Uid|Cap(Prm|Eff))", "/proc/self/status"], user=1000)
    assert status.split() == ["Uid:", *["1000"] * 4, "CapPrm:", "0" * 16, "CapEff:", "0" * 16]
    assert sh(guest, "id -u; id -g; pwd", user="4321:sudo") == "4321\n27\n/\n"
    assert sh(guest, "stat -c %U $(tty)", user="user", tty=True) == "user\r\n"
    assert sh(guest, "id -G") == "0\n"
    with pytest.raises(PermissionError) as error:
        guest.run(["true"], user="user", workdir="/root")
    assert error.value.operation == "chdir"


def test_a_new_user_is_seen_at_once(guest):
    sh(guest, "useradd -m -G sudo,user fresh")
    assert sh(guest, "id -Gn; pwd", user="fresh").split() == [
        "fresh",
        "sudo",
        "user",
        "/home/fresh",
    ]


def test_the_image_has_its_programs(guest):
    assert (
        guest.run("git --version && curl --version && ps && ls /etc/ssl/certs/*.crt").exit_code == 0
    )


def test_inspect_shows_the_guest(shared):
    info = json.loads(keelvm("inspect", "shared").stdout)
    assert (info["state"], info["address"], info["harnesses"]) == (
        "running",
        shared.address,
        ["tools"],
    )
    guest = info["guest"]
    assert 0 < guest["memory"]["available"] < guest["memory"]["total"] < info["memory"] == 1 << 30
    assert {
        "path": "/opt/tools",
        "source": "/dev/vdc",
        "type": "squashfs",
        "read_only": True,
    } in guest["mounts"]
    steps = [
        guest["timeline"][step] for step in ("init", "imports", "modules", "mounts", "listening")
    ]
    assert steps == sorted(steps)
    assert guest["cpus"] == 1


@pytest.mark.skipif(ARCH is not AMD64, reason="it is an instruction of x86")
def test_the_kernel_avoids_cmpxchg16b_only_where_qemu_7_emulates_it(guest):
    chosen = choice.choose("auto", "auto", ARCH)
    is_faulty = chosen.accel == "tcg" and series(chosen.version) < (8, 0)
    assert ("cx16" in sh(guest, "cat /proc/cpuinfo").split()) != is_faulty


def test_a_kernel_that_patches_itself_on_two_cpus_lives(busybox_image):
    """Each change of this setting rewrites the scheduler's code, while the other CPU runs it."""
    script = """(while :; do /bin/true; done) & (while :; do /bin/true; done) &
        for i in $(seq 100); do echo $((i % 2)) > /proc/sys/kernel/sched_schedstats; done"""
    with Sandbox.start(image=busybox_image, cpus=2, privileged=True) as box:
        box.spawn(f"{script}; touch /done").wait()
        assert box.files.exists("/done")
