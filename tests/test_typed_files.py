"""The files that users type: harness.toml, --config and --env-file."""

import click
import pytest

from harness_loader import disks, manifest
from keelvm.cli import vm
from keelvm.cli.envfile import read_env_file
from tests.support import keelvm

BASE = b'name = "t"\nmount = "/opt/t"\n'
SERVICE = BASE + b'command = "x"\n'


def test_a_manifest_saved_on_windows_reads_the_same():
    text = BASE + b'command = """\none\ntwo"""\nready.port = 80\npath = ["bin", "/x"]'
    saved = manifest.parse(b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"), "f")
    assert saved == manifest.parse(text, "f")
    assert (saved.command, saved.search_path) == ("one\ntwo", ["/opt/t/bin", "/x"])


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (b'name = "t"', "missing key `mount`"),
        (BASE + b"monut = 1", "unknown key `monut`: expected one of name, mount"),
        (b'name = 1\nmount = "/opt/t"', "`name`: expected a string, got a whole number"),
        (b'name = "a,b"\nmount = "/opt/t"', "`name` must be"),
        (b'name = "t"\nmount = "opt"', "absolute"),
        (b'name = "t"\nmount = "/opt/../proc"', "absolute"),
        (b'name = "t"\nmount = "//"', "would hide /"),
        (b'name = "t"\nmount = "/proc/x"', "would hide /proc/x"),
        (BASE + b"command = []", "`command` must be"),
        (BASE + b"command = 5", "`command`: expected a string or a list"),
        (BASE + b'path = "a:b"', "`path` must be"),
        (BASE + b'restart = "always"', "`restart` is about a service"),
        (SERVICE + b'restart = "yes"', "`restart` must be on-failure or always or never"),
        (SERVICE + b"env.ON = true", "`env.ON`: expected a string"),
        (SERVICE + b"ready.port = 0", "`ready.port`: expected a whole number >= 1"),
        (SERVICE + b'ready = { port = 1, file = "/f" }', "`ready`: expected exactly one of"),
        (SERVICE + b"ready.prot = 1", "unknown key `ready.prot`: expected one of port"),
        (b"name = t", "line 1"),
        ('name = "t"'.encode("utf-16"), "UTF-8"),
        (b" " * 70_000, "larger"),
        (b"a = " + b"[" * 9999, "nested too deeply"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_mistake_in_a_manifest_is_named(text, reason):
    with pytest.raises(manifest.HarnessError, match=f"^the/file: .*{reason}"):
        manifest.parse(text, "the/file")


def test_a_mount_point_that_a_link_leads_into_proc_is_refused_at_boot(tmp_path):
    (tmp_path / "link").symlink_to("/proc")
    harness = disks.Harness("/dev/vdc", manifest.Manifest("t", f"{tmp_path}/link/sys"))
    with pytest.raises(manifest.HarnessError, match=r"'t' on /dev/vdc: .* would hide /proc/sys"):
        disks.mount_all([harness], lambda *args: pytest.fail("it was mounted"))


def test_a_config_files_paths_start_at_its_folder_and_flags_win(tmp_path):
    (tmp_path / "a.sqfs").touch()
    text = '\ufeffimage = "a.sqfs"\r\nharnesses = ["a.sqfs"]\r\nkernel = "tuned"\r\ncpus = 2\r\n'
    (tmp_path / "vm.toml").write_text(text + "privileged = true\r\n", newline="")

    def parse(*args):
        command = click.command()(vm.options(lambda **arguments: vm.take(arguments)))
        return command.main(["--config", str(tmp_path / "vm.toml"), *args], standalone_mode=False)

    found = parse("--no-privileged", "--memory", "2g")
    assert (found["image"], found["harnesses"]) == (tmp_path / "a.sqfs", [tmp_path / "a.sqfs"])
    assert (found["kernel"], found["cpus"], found["memory"]) == ("tuned", 2, 2 << 30)
    assert (parse()["privileged"], found["privileged"]) == (True, False)
    assert "image" not in parse("--root-disk", "x")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("cpu = 2", "unknown key `cpu`: expected one of image, "),
        ('cpus = "two"', "`cpus`: expected a whole number, got a string"),
        ("cpus = 0", "`cpus`: cpus must be a whole number from 1"),
        ("memory = 512", "`memory`: .* write it as 512M"),
        ('memory = "lots"', "`memory`: 'lots' is not a size"),
        ('vmm = "xen"', "`vmm`: vmm must be auto or qemu or firecracker"),
        ('privileged = "no"', "`privileged`: expected true or false"),
        ('harnesses = ["a.sqfs"]', "`harnesses`: there is no file .*a.sqfs"),
        pytest.param("memory = 1" + "0" * 400, "`memory`: .*too large", id="overflow"),
        ('allow = ["example.com,ca=."]', "`allow`: .*Is a directory"),
        ("memory = 2G", "line 1"),
    ],
)
def test_a_mistake_in_a_config_file_is_named(tmp_path, text, reason):
    (tmp_path / "vm.toml").write_text(text + "\n")
    with pytest.raises(click.ClickException, match=f"vm.toml: .*{reason}"):
        vm.read_config(tmp_path / "vm.toml")


def test_a_mistake_in_harness_env_does_not_show_the_secret():
    done = keelvm("run", "--harness-env", "TOKEN=se:cret", "true")
    assert done.returncode == 125
    assert b"HARNESS:NAME" in done.stderr
    assert b"cret" not in done.stderr


def test_an_env_file_reads_as_people_write_it(tmp_path):
    text = '\ufeff# note\r\nexport A=1\r\n\r\nB = "x $A"  \r\nC=\r\nD\r\nE=a=b#c'
    (tmp_path / "env").write_text(text, newline="")
    expected = {"A": "1", "B": "x $A", "C": "", "D": None, "E": "a=b#c"}
    assert dict(read_env_file(tmp_path / "env")) == expected


@pytest.mark.parametrize("line", ["B: secret", 'B="secret', "=secret"])
def test_a_mistake_in_an_env_file_names_its_line_and_not_its_value(tmp_path, line):
    (tmp_path / "env").write_text(f"A=1\n\n{line}\n")
    with pytest.raises(click.ClickException, match=r"env, line 3: expected NAME=value$"):
        list(read_env_file(tmp_path / "env"))
