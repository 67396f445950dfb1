"""Each test file here runs in an environment of its own, by `make test-integrations`."""

import os

import pytest

from keelvm import Sandbox

os.environ.update(OTEL_SDK_DISABLED="true", LANGSMITH_TRACING="false", PYDANTIC_AI_NO_BANNER="1")


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KEELVM_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))  # For Inspect's traces.
        yield
        for info in Sandbox.list():
            Sandbox.connect(info.name, stopped_ok=True).remove()


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture
def snippet(request):
    """The first block of code under a heading of the manual's page."""
    page = (request.config.rootpath.parent.with_name("docs") / "frameworks.md").read_text()
    return lambda title: page.split(f"\n## {title}\n")[1].split("```")[1].partition("\n")[2]
