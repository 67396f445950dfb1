"""The parts of `keelvm serve` that need no VM."""

import shutil
from types import SimpleNamespace
from unittest import mock

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keelvm import SandboxError
from keelvm.config import rules, rulesets
from keelvm.home.images import find as find_image
from keelvm.hosts.local import LocalHost
from keelvm.server import admission, listening
from keelvm.server.e2b.network import Network, narrowed
from keelvm.server.e2b.stored import Defaults
from keelvm.server.e2b.templates import catalog, uploads
from keelvm.server.e2b.templates.builds import INTERPRETER, Builds
from keelvm.server.e2b.templates.recipe import Dockerfile, Recipe, Step
from keelvm.server.errors import ApiError
from keelvm.server.ports import headers
from keelvm_build import interpreter, store
from keelvm_build.host.tools import BuildError
from tests import images
from vsock_rpc.internal import matches

NAMES = ["a.test", "b.a.test", "c.b.a.test", "other.test"]
PATTERNS = st.sampled_from([*NAMES, "*", "*.test", "*.a.test"])
FORMS = st.sampled_from(["{}", "http://{}", "{}:22", "{},tls=pass", "{}=127.0.0.1:1"])
OWN, OTHER = (f"https://80-{letter * 20}.example.com" for letter in "ab")


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("KEELVM_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@given(st.lists(st.builds(str.format, FORMS, PATTERNS), max_size=5), st.lists(PATTERNS, max_size=3))
def test_narrowed_rules_do_as_the_operators_for_the_names_asked_for_and_nothing_else(texts, asked):
    def effect(some, name, port):
        rule = rulesets.find(some, name, port)
        return rule and (rule.port, rule.transport, rule.route, rule.is_public_only)

    widest = rulesets.merge(map(rules.parse, texts))
    kept = narrowed(widest, Network(asked, ["0.0.0.0/0"]), offline=False)
    for name in NAMES:
        is_asked = any(matches(pattern, name) for pattern in asked)
        for port in (22, 80, 443):
            assert effect(kept, name, port) == (effect(widest, name, port) if is_asked else None)


async def test_the_interpreter_is_built_once_for_each_architecture(home, tmp_path, monkeypatch):
    built = []

    def image(arch):
        built.append(arch.name)
        (tmp_path / arch.name).write_text(arch.name)
        return tmp_path / arch.name

    monkeypatch.setattr(interpreter, "image", image)
    monkeypatch.setattr(Builds, "_finalize", mock.AsyncMock(return_value=None))  # It boots a VM.
    for arch in ("amd64", "arm64", "amd64"):
        starter = SimpleNamespace(options={"arch": arch}, sizes={}, host=LocalHost())
        async with anyio.create_task_group() as group:
            build = await Builds(catalog.Catalog(), starter, group).ready(INTERPRETER)
        assert store.path(find_image(build.image)).read_text() == arch
    assert built == ["amd64", "arm64"]


def test_addresses_that_the_gateway_cannot_keep_out_are_refused():
    everything, inward = [rules.parse("*")], Network(deny_out=["10.0.0.0/8"])
    assert narrowed(everything, inward, offline=False) == everything
    for widest, network in (
        ([rules.parse("intranet.test,private")], inward),
        (everything, Network(deny_out=["8.8.8.8"])),
        (everything, Network(deny_out=["a.test"])),
    ):
        with pytest.raises(ApiError, match="addresses"):
            narrowed(widest, network, offline=False)


@pytest.mark.parametrize(
    ("sent", "keeps_cookie"),
    [
        ({}, True),
        ({"origin": OWN.replace("80-", "81-"), "sec-fetch-site": "same-site"}, True),
        ({"referer": "https://app.example.com/", "sec-fetch-site": "same-site"}, True),
        ({"referer": f"{OTHER}/page", "sec-fetch-site": "same-site"}, False),
        ({"origin": "null", "sec-fetch-site": "same-site"}, False),
        ({"sec-fetch-site": "same-site"}, False),
    ],
)
def test_a_visitors_cookie_does_not_follow_a_request_from_another_sandbox(sent, keeps_cookie):
    pairs = [(name.encode(), value.encode()) for name, value in {**sent, "cookie": "a=b"}.items()]
    passed = headers.for_guest(
        {"headers": pairs, "scheme": "https"}, "a" * 20, lambda _: False, None
    )
    assert (b"cookie" in dict(passed)) == keeps_cookie


async def test_admission_goes_by_memory_and_disk(home, monkeypatch):
    async def refused(reason):
        with pytest.raises(ApiError, match=reason):
            async with door.room_for("new"):
                pass

    door = admission.Admission(LocalHost(), 3)
    home.mkdir()
    monkeypatch.setattr(admission, "free_memory", lambda: 600 << 20)
    async with door.room_for("first"):
        await refused(r"maximum number of concurrent sandboxes \(1\).* 600 MiB of memory")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5 << 20))
    await refused("No sandbox can start: .* 5 MiB of disk")


def test_listening_beyond_loopback_takes_a_usable_certificate(tmp_path):
    with pytest.raises(SandboxError, match="needs --tls-cert"):
        listening.listen(listening.Place("192.0.2.1", 0))
    (tmp_path / "empty.pem").touch()
    with pytest.raises(SandboxError, match="no certificate"):
        listening.listen(listening.Place("127.0.0.1", 0, tmp_path / "empty.pem"))


@pytest.mark.parametrize(
    "step",
    [
        Step("USER", ["a\nRUN x"]),
        Step("RUN", ["true", "a\nRUN x"]),
        Step("WORKDIR", ["a\nRUN x"]),
        Step("ENV", ["a=b\nRUN x", "c"]),
        Step("ENV", ["a", "b", "c"]),
        Step("COPY", ["a", "b", "", "7 --from=x"], "hash"),
        Step("COPY", ["a", "b"]),
    ],
)
def test_a_step_cannot_add_a_line_to_the_dockerfile(step):
    with pytest.raises(ApiError, match="Step 1"):
        Dockerfile(Recipe(steps=[step]), "default", Defaults(), "id")


async def test_a_clients_archive_stays_in_its_folder(home, tmp_path):
    template, _ = await catalog.Catalog().add_build("a", [], {})
    (context := tmp_path / "context").mkdir()
    entries = [images.symlink("link", str(tmp_path)), images.entry("link/escaped", b"")]
    images.write_tar(uploads.path_of(template, "hash"), entries)
    with pytest.raises(BuildError, match="symlink"):
        uploads.unpack(template, ["hash"], context)
    assert not (tmp_path / "escaped").exists()


async def test_old_builds_go_unless_a_tag_leads_to_them(home):
    templates = catalog.Catalog()
    for tag in ["kept", *["default"] * 9]:
        template, build = await templates.add_build("a", [tag], {})
        build.end(None)
        await templates.trim(template)
    again = catalog.Catalog().get("A")
    assert len(again.builds) == 2 + catalog.KEPT_BUILDS
    assert (again.tagged("kept"), again.tagged("default")) == (template.builds[0], build)
