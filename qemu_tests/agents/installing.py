"""The real agents, installed by keelvm from a registry on loopback."""

from keelvm.agents import install, spec
from qemu_tests.mirrors import packages, server
from qemu_tests.support import ARCH

VERSIONS = {
    "claude": "2.1.358",
    "codex": "0.177.4",
    "gemini": "0.72.0",
    "mini-swe-agent": "2.4.6",
    "opencode": "1.19.5",
}


def installed(name, folder):
    """Returns NAME@VERSION, which is in the cache by then."""
    agent = spec.load(pinned := f"{name}@{VERSIONS[name]}")
    if agent.spec.npm:
        files = packages.npm_registry([f"{agent.spec.npm}@{agent.version}"])
    else:
        files = packages.python_index([f"{agent.spec.pip}=={agent.version}"], [])
    with server.registry(folder, files) as rule:
        install.harness(agent, ARCH, host="", allow=[rule])
    return pinned
