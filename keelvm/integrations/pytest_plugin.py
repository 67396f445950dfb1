"""The `sandbox` fixture. pytest loads this in every run, so it imports nothing until it is used."""

import sys
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from keelvm import Sandbox

_CONSOLE_LINES = 200
_CONSOLE_TIMEOUT = 60


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "sandbox(**options): the arguments of Sandbox.start for the sandbox fixture"
    )


@pytest.fixture
def sandbox_options() -> dict[str, Any]:
    """The arguments of `Sandbox.start` for `sandbox`, unless a marker gives others."""
    return {}


@pytest.fixture
def sandbox(request: pytest.FixtureRequest, sandbox_options: dict[str, Any]) -> Iterator["Sandbox"]:
    """A new keelvm sandbox, which is deleted after the test."""
    from keelvm import Sandbox

    options = dict(sandbox_options)
    for marker in reversed(list(request.node.iter_markers("sandbox"))):  # The closest comes last.
        if marker.args:
            pytest.fail("the sandbox marker takes only keyword arguments", pytrace=False)
        options |= marker.kwargs
    if "name" in options:
        pytest.fail("the sandbox fixture takes no name, since each test's is new", pytrace=False)
    with Sandbox.start(**options) as box:
        reporter = _ConsoleReporter(request.node, box.name)
        request.config.pluginmanager.register(reporter)
        try:
            yield box
        finally:
            request.config.pluginmanager.unregister(reporter)


class _ConsoleReporter:
    """Adds a sandbox's console to the report of its test's failure."""

    def __init__(self, item: pytest.Item, name: str) -> None:
        self._item = item
        self._name = name

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if item is self._item and report.failed:
            report.sections.append(("Console of the sandbox", _console(self._name)))


def _console(name: str) -> str:
    """Its last lines, or why there are none. An error here must not hide the test's own."""
    import subprocess

    command = [sys.executable, "-P", "-c", "from keelvm.cli import main; main()", "console", name]
    try:
        done = subprocess.run(command, capture_output=True, timeout=_CONSOLE_TIMEOUT)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"It could not be read: {error}"
    lines = (done.stdout + done.stderr).decode(errors="replace").splitlines()
    return "\n".join(lines[-_CONSOLE_LINES:])
