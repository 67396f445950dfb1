"""Each test file here runs in an environment of its own, by `make test-integrations`."""

import os
import subprocess
import sys
from pathlib import Path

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
def run_in_a_cluster(tmp_path):
    """Run a file's tests in network and PID namespaces of their own, with no route out.

    By default Ray asks cloud metadata addresses, finds its address by a public one, and lists every
    process. In there it can do none of that, and all that it leaves ends with the namespace.
    Nothing can be downloaded either, so fill the cache first.
    """
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    caches = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser()
    env = {"HOME": str(tmp_path), "KEELVM_IMAGE": "minimal", "IS_ISOLATED": "1"}
    env |= {"KEELVM_CACHE": os.environ.get("KEELVM_CACHE") or str(caches / "keelvm")}
    env |= {"RAY_USAGE_STATS_ENABLED": "0", "NO_PROXY": "*", "no_proxy": "*"}
    unshare = ["unshare", "--net", "--pid", "--kill-child", "--mount-proc"]
    unshare += ["--map-root-user"] * bool(os.geteuid())
    set_up = 'ip link set lo up; ip address add 10.99.0.1/32 dev lo; "$@"'
    here = Path(__file__).parent
    tests = [sys.executable, "-m", "pytest", "-c", here / "pytest.ini", "-p", "ray_cluster"]

    def run(file, *flags):
        command = [*unshare, "sh", "-ec", set_up, "sh", *tests, here / file, *flags]
        subprocess.run(command, env=os.environ | env, check=True)

    return run


@pytest.fixture
def snippet(request):
    """The first block of code under a heading of the manual's page."""
    page = (request.config.rootpath.parent.with_name("docs") / "frameworks.md").read_text()
    return lambda title: page.split(f"\n## {title}\n")[1].split("```")[1].partition("\n")[2]
