"""One row in the table of options gives all of an option's forms."""

import re
from pathlib import Path

import click
import pytest

from keelvm import SandboxError
from keelvm.cli import vm
from keelvm.config import options
from keelvm.config.options import OPTIONS
from keelvm.home.records import Config

DOCS = Path(__file__).parent.with_name("docs")


def test_the_manual_names_every_option_and_flag():
    page = (DOCS / "sandboxes.md").read_text()
    command = click.command()(vm.options(lambda **arguments: None))
    flags = [param.opts[-1] for param in command.params]
    assert [flag for flag in flags if not re.search(rf"`{flag}\b", page)] == []
    assert [option.name for option in OPTIONS if f"`{option.name}`" not in page] == []


def test_a_config_file_takes_every_remembered_option(tmp_path):
    (tmp_path / "vm.toml").write_text("unknown = 1")
    with pytest.raises(click.ClickException) as raised:
        vm.read_config(tmp_path / "vm.toml")
    keys = set(raised.value.message.partition("one of ")[2].split(", "))
    assert keys == {option.name for option in OPTIONS if option.scope != "start"} | {
        "pull",
        "wait",
        "warm",
    }


def test_only_hardware_options_count_against_saved_memory():
    given = {"cpus": 2, "net": "nat", "vmm": "qemu", "lifetime": "1h", "allow": ["example.com"]}
    changed = Config(image="i", **options.to_stored(given))
    assert changed.lifetime == 3600
    assert options.hardware_changes(Config(image="i"), changed) == ["cpus", "net"]


@pytest.mark.parametrize(
    ("given", "error", "reason"),
    [
        ({"cpu": 1}, TypeError, "unexpected keyword argument 'cpu'"),
        ({"allow": "example.com"}, TypeError, "takes a list"),
        ({"privileged": "false"}, TypeError, "True or False"),
        ({"lifetime": True}, TypeError, "number of seconds"),
        ({"memory": 512}, SandboxError, "write it as 512M"),
        ({"accel": "hvf"}, SandboxError, "auto or kvm or tcg"),
        ({"net": "bridge"}, SandboxError, "net must be"),
        ({"labels": ["a=b"]}, TypeError, "dict of text"),
        ({"labels": {"task": 17}}, TypeError, "dict of text"),
        ({"labels": {"a=b": ""}}, SandboxError, "label's key"),
        ({"labels": {"a": "two\nlines"}}, SandboxError, "one line"),
        ({"ports": "8080:80"}, TypeError, "takes a list"),
        ({"ports": ["53:53/udp"]}, SandboxError, "a TCP port"),
        ({"ports": ["8080:0"]}, SandboxError, "1 to 65535"),
        ({"ports": ["example.com:80:80"]}, SandboxError, "not an IP address"),
        ({"ports": ["80:1", "80:2"]}, SandboxError, "given twice"),
        ({"image": "a", "root_disk": "b"}, SandboxError, "not both"),
    ],
)
def test_a_mistake_is_named(given, error, reason):
    with pytest.raises(error, match=reason):
        options.to_stored(given)


def test_ports_are_read_as_docker_reads_them_but_stay_on_loopback():
    given = [80, " 8080:80/tcp", "0.0.0.0:81:80", "[::1]:82:80", "localhost::80"]
    stored = ["127.0.0.1:0:80", "127.0.0.1:8080:80", "0.0.0.0:81:80", "[::1]:82:80"]
    assert options.to_stored({"ports": given}) == {"ports": stored}
