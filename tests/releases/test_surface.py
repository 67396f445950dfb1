"""All that was public in a release is still there, and can be called in the same ways."""

from pathlib import Path

import pytest

from tests.releases.versions import TODAY

pytestmark = pytest.mark.xdist_group("surface")

# What each part must find in any version, so that one that finds nothing cannot pass.
SAMPLES = {
    "python": [
        "keelvm.Sandbox.name is an attribute",
        "keelvm.Sandbox.start(memory) can be given by keyword",
        "keelvm.NoSuchSandbox is a kind of LookupError",
        "vsock_rpc.connect(patience) defaults to 20.0",
        "vsock_rpc.Guest.run(workdir) can be given by keyword",
        "vsock_rpc.Files.watch().poll is a method",
        "vsock_rpc.AsyncGuest.forward().port is an attribute",
    ],
    "commands": ["keelvm run --accel can be tcg", "keelvm snapshot rm is a command"],
    "config": ["disk_size is a key"],
    "harness": ["mount is a key", "ready.port is a key"],
    "routes": ["POST /v2/sandboxes/{}/pause is a route", "POST /process.Process/Start is a route"],
}


@pytest.fixture(scope="module")
def surface_of(address, tmp_path_factory):
    script = Path(__file__).with_name("surface.py")
    return lambda version: version.ask(script, address, tmp_path_factory.mktemp("surface"))


@pytest.fixture(scope="module")
def released(surface_of, release):
    return surface_of(release)


@pytest.fixture(scope="module")
def today(surface_of):
    return surface_of(TODAY)


@pytest.mark.parametrize("part", SAMPLES)
def test_nothing_public_is_gone_or_changed(released, today, part):
    assert set(SAMPLES[part]) <= set(released[part]["facts"])
    lost = sorted(set(released[part]["facts"]) - set(today[part]["facts"]))
    assert not lost, "true of the release, and not of today's code:\n" + "\n".join(lost)


@pytest.mark.parametrize("part", ["python", "commands"])
def test_nothing_requires_more_arguments(released, today, part):
    added = [
        f"{path} requires {name}"
        for path, before in released[part]["required"].items()
        for name in today[part]["required"].get(path, ())
        if name not in before
    ]
    assert not added, "\n".join(added)
