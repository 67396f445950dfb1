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
    flags = [param.opts[0] for param in command.params]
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
        ({"image": "a", "root_disk": "b"}, SandboxError, "not both"),
    ],
)
def test_a_mistake_is_named(given, error, reason):
    with pytest.raises(error, match=reason):
        options.check(given)
