"""Files that would hang or crash a careless reader get an error that names them."""

import json
import os
import tarfile
from pathlib import Path

import click
import pytest

from harness_loader.manifest import HarnessError
from keelvm import SandboxError
from keelvm.cli import vm
from keelvm.cli.envfile import read_env_file
from keelvm.config import rules
from keelvm.home import records
from keelvm_build import disks
from keelvm_build.host.tools import BuildError
from keelvm_build.images import archives, making
from tests.images import entry, write_tar
from tests.support import keelvm

NESTED = '{"x":' + "[" * 200_000 + "]" * 200_000 + "}"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("KEELVM_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def piped():
    """Gives the path of a pipe that holds some text, as the shell's <(...) does."""
    reading, writing = os.pipe()

    def fill(text):
        with open(writing, "w") as file:
            file.write(text)
        return Path(f"/dev/fd/{reading}")

    yield fill
    os.close(reading)


@pytest.mark.parametrize("blank", [" ", "\t\xa0"])
def test_an_env_file_with_a_long_run_of_blanks_is_refused(tmp_path, blank):
    (tmp_path / "env").write_text(f"A=a{' ' * 256}b" + "\n" * 999)
    assert dict(read_env_file(tmp_path / "env")) == {"A": f"a{' ' * 256}b"}
    (tmp_path / "env").write_text(f"B=1\nA=a{blank * 257}b")
    with pytest.raises(click.ClickException, match="env, line 2: more than 256 blanks"):
        list(read_env_file(tmp_path / "env"))


@pytest.mark.parametrize("part", ["a.", "a\t. ", '"\\".".', "'a b'.1."])
@pytest.mark.parametrize("form", ["{}a = 1", "[{}a]", "x = {{ {}a = 1 }}"])
def test_a_toml_key_of_very_many_parts_is_refused(tmp_path, part, form):
    (tmp_path / "vm.toml").write_text("cpus = 1\n" + form.format(part * 100))
    with pytest.raises(click.ClickException, match=r"vm\.toml: line 2 .* more than 64 parts"):
        vm.read_config(tmp_path / "vm.toml")


def test_many_dotted_names_on_one_line_are_no_such_key(tmp_path):
    names = [f"a{number}.example.com" for number in range(1000)]
    (tmp_path / "vm.toml").write_text(f"allow = {json.dumps(names)}")
    assert vm.read_config(tmp_path / "vm.toml") == {"allow": names}


def test_an_env_file_may_be_a_pipe(piped):
    assert dict(read_env_file(piped("A=1"))) == {"A": "1"}


def test_a_config_file_may_be_a_pipe(piped):
    assert vm.read_config(piped("cpus = 2")) == {"cpus": 2}


def test_a_ca_file_is_not_searched_to_its_end_for_each_unfinished_certificate(
    tmp_path, monkeypatch
):
    class Pattern:
        def findall(self, text):
            searched.append(len(text))
            return []

    searched = []
    monkeypatch.setattr(rules, "_CERTIFICATE", Pattern())
    (tmp_path / "ca").write_text("-----BEGIN CERTIFICATE-----\n" * 30_000)
    with pytest.raises(SandboxError, match="ca holds no certificate"):
        rules.parse(f"example.com,ca={tmp_path}/ca")
    assert searched == [0]


@pytest.mark.parametrize("flag", ["--image", "--harness", "--root-disk", "--kernel"])
def test_a_fifo_is_no_disk_or_kernel(tmp_path, flag):
    os.mkfifo(tmp_path / "fifo")
    root = ["--root-disk", tmp_path / "fifo"] if flag in ("--harness", "--kernel") else []
    done = keelvm("run", *root, flag, tmp_path / "fifo", "true", timeout=20)
    assert done.returncode == 125
    assert f"{tmp_path}/fifo".encode() in done.stderr


def test_a_fifo_is_no_manifest(tmp_path):
    (tmp_path / "harness").mkdir()
    os.mkfifo(tmp_path / "harness/harness.toml")
    with pytest.raises(HarnessError, match=r"harness\.toml: not a regular file"):
        disks.harness(tmp_path / "harness", tmp_path / "out")


def test_a_character_device_is_no_archive(tmp_path):
    with pytest.raises(BuildError, match="/dev/null is a character device"):
        making.build(making.Recipe("/dev/null"), tmp_path / "out")


def test_a_tar_of_endless_extended_headers(tmp_path):
    header = tarfile.TarInfo.create_pax_global_header({"comment": "x"})
    (tmp_path / "a.tar").write_bytes(header * 2000 + bytes(1024))
    with pytest.raises(BuildError, match=r"a\.tar is damaged"):
        making.build(making.Recipe(f"{tmp_path}/a.tar"), tmp_path / "out")


def test_a_whiteout_with_an_endless_path(tmp_path):
    write_tar(tmp_path / "a.tar", [entry("a/" * 5000 + ".wh.x", b"")])
    with tarfile.open(tmp_path / "a.tar") as tar, pytest.raises(BuildError, match="no file can"):
        archives.Archive(tar)


def test_a_root_whose_defaults_are_deeply_nested(tmp_path):
    write_tar(tmp_path / "a.tar", [entry(".keelvm/image.json", NESTED.encode())])
    with pytest.raises(BuildError, match=r"image\.json is damaged"):
        making.build(making.Recipe(f"{tmp_path}/a.tar"), tmp_path / "out")


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_text(NESTED),
        lambda path: path.write_bytes(b'{"image": "\xff"}'),
        os.mkfifo,
        os.mkdir,
    ],
    ids=["nested", "not UTF-8", "FIFO", "folder"],
)
def test_a_damaged_record_is_named_and_hides_no_other(home, damage):
    for name in ("bad", "good"):
        (home / "sandboxes" / name).mkdir(parents=True)
    damage(home / "sandboxes/bad/sandbox.json")
    records.save(home / "sandboxes/good/sandbox.json", records.Config(image=None))
    done = keelvm("ls", "--json", timeout=20)
    assert b"bad/sandbox.json is damaged" in done.stderr
    assert [box["name"] for box in json.loads(done.stdout)] == ["good"]
    assert keelvm("rm", "bad", timeout=20).returncode == 0
