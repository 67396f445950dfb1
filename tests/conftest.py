import tempfile

import pytest
from hypothesis import HealthCheck, settings

from tests.fixtures import compiled_buildkit, cutter, guest, reader, shaky, sockets  # noqa: F401
from tests.support import plain_service

# The same examples in each run, however busy the machine is.
settings.register_profile(
    "steady",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("steady")


@pytest.fixture(scope="session")
def address():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, plain_service(f"{folder}/s"):
        yield f"unix:{folder}/s"


@pytest.fixture
def work(tmp_path):
    """An empty folder on the guest's side."""
    (tmp_path / "guest").mkdir()
    return str(tmp_path / "guest")
