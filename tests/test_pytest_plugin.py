"""What the plugin does with no VM. qemu_tests/test_interactive.py has its fixture."""

import subprocess
import sys
import tomllib
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
[PLUGIN] = PROJECT["entry-points"]["pytest11"].values()


def run_pytest(folder, source, **options):
    (folder / "test_it.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-p", PLUGIN, "--strict-markers"]
    command += ["--disable-plugin-autoload", "-p", "no:cacheprovider"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, **options)


def test_a_run_that_does_not_use_it_loads_nothing_else():
    program = f"""
import sys, pytest
before = set(sys.modules)
import {PLUGIN}
print(*sorted(set(sys.modules) - before))
"""
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert loaded == ["keelvm", "keelvm.integrations", PLUGIN]


def test_the_closest_options_win_and_bad_ones_are_refused(tmp_path):
    source = """
import contextlib, types, keelvm, pytest

pytestmark = pytest.mark.sandbox(cpus=2, memory="2G")

@pytest.fixture
def sandbox_options(monkeypatch):
    start = lambda **options: contextlib.nullcontext(types.SimpleNamespace(name="", given=options))
    monkeypatch.setattr(keelvm.Sandbox, "start", start)
    return {"cpus": 1, "snapshot": "ready"}

@pytest.mark.sandbox(memory="3G")
def test_options(sandbox):
    assert sandbox.given == {"cpus": 2, "memory": "3G", "snapshot": "ready"}

@pytest.mark.sandbox("debian")
def test_positional(sandbox): ...

@pytest.mark.sandbox(name="kept")
def test_named(sandbox): ...
"""
    said = run_pytest(tmp_path, source).stdout
    assert "1 passed, 2 errors" in said
    assert "takes only keyword arguments" in said
    assert "takes no name" in said
