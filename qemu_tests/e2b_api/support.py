"""A `keelvm serve` of a test's own, and the environment that leads E2B's SDKs to it."""

import shlex
import subprocess
from contextlib import contextmanager

import httpx
import pytest

from tests.support import KEELVM

WAIT = {"request_timeout": 240}
SDK_WARNINGS = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Server:
    def __init__(self, patch, *options):
        self.patch, self.options, self.port = patch, options, "0"

    def start(self):
        words = [KEELVM, "serve", "--port", self.port, "--memory=512M"]
        self.process = subprocess.Popen([*words, *self.options], stdout=subprocess.PIPE, text=True)
        self.env = {}
        while "E2B_MAX_CONNECTIONS" not in self.env:  # The last that it prints.
            _, setting = shlex.split(self.process.stdout.readline())
            self.env.update([setting.split("=", 1)])
        domain = self.env["E2B_DOMAIN"]
        assert domain.partition(":")[0].endswith(("localhost", ".test"))
        self.url, self.key = self.env.get("E2B_API_URL"), self.env["E2B_API_KEY"]
        assert self.env.get("E2B_SANDBOX_URL") == self.url
        self.port = (self.url or domain).rpartition(":")[2]
        for pair in {**self.env, "NO_PROXY": "*", "no_proxy": "*"}.items():
            self.patch.setenv(*pair)

    def stop(self, how="terminate"):
        getattr(self.process, how)()
        assert self.process.communicate(timeout=60)[0] == ""

    def call(self, method, path, **options):
        options.setdefault("headers", {"x-api-key": self.key})
        return httpx.request(method, self.url + path, timeout=240, **options)


@contextmanager
def serving(*options):
    with pytest.MonkeyPatch.context() as patch:
        (server := Server(patch, *options)).start()
        try:
            yield server
        finally:
            server.stop()


def say(box, command, **options):
    return box.commands.run(command, **options).stdout
