"""How often a registry is asked about a tag, and what its rate limit does to a start."""

import itertools
import json
import os
import select
import socket
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from keelvm.cli import vm
from keelvm.dockerfile.bases import Bases
from keelvm.home import images, prune, subfolder, usage
from keelvm.start.resolve import resolve
from keelvm_build import store
from keelvm_build.architectures import ALL, HOST
from keelvm_build.host.tools import BuildError
from keelvm_build.images import public
from tests import remote
from tests.fakes import steps
from tests.images import FOREIGN, entry, one_file, tool
from tests.registry import Handler, Registry
from tests.support import keelvm, noise


@pytest.fixture
def registry(tmp_path, monkeypatch):
    monkeypatch.setenv("KEELVM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("KEELVM_HOME", str(tmp_path / "home"))
    with Registry(tmp_path) as server:
        server.publish(b"1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def version(registry, **options):
    """Of the image that a start with these options would boot."""
    config = resolve({"image": registry.reference, **options}, None)
    return tool("unsquashfs", "-cat", one_file(config.image), "version")


def let_an_hour_pass():
    for note in subfolder("tags").iterdir():
        os.utime(note, (time.time() - 3601,) * 2)


def test_200_starts_ask_about_the_tag_once_and_download_once(registry):
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: version(registry), range(200))) == {b"1"}
    assert registry.asked == ["latest", "sha256"]


def test_a_moved_tag_is_followed_after_an_hour_or_as_pull_says(registry, tmp_path):
    with pytest.raises(BuildError, match="not in the cache"):
        version(registry, pull="never")
    assert registry.asked == []
    assert version(registry, pull="missing") == b"1"
    registry.publish(b"2")
    assert version(registry) == b"1"
    let_an_hour_pass()
    assert version(registry, pull="missing") == version(registry, pull="never") == b"1"
    assert version(registry) == b"2"
    registry.publish(b"3")
    (tmp_path / "vm.toml").write_text('pull = "always"')
    assert version(registry, **vm.read_config(tmp_path / "vm.toml")) == b"3"


def test_a_pruned_image_is_pulled_again_unless_pull_is_never(registry):
    version(registry)
    assert keelvm("prune").returncode == keelvm("prune").returncode == 0
    registry.publish(b"2")
    with pytest.raises(BuildError, match="not in the cache"):
        version(registry, pull="never")
    assert version(registry) == b"2"


@pytest.mark.parametrize("allowed", [0, 1], ids=["at the tag", "at the download"])
def test_a_rate_limit_is_named_and_the_last_image_is_used(registry, caplog, allowed):
    version(registry)
    registry.publish(b"2")
    let_an_hour_pass()
    registry.asked, registry.limit = [], allowed
    assert [version(registry) for _ in range(3)] == [b"1"] * 3
    assert (len(registry.asked), caplog.text.count("rate limit")) == (allowed + 1, 1)
    with pytest.raises(BuildError, match="rate limit"):
        version(registry, pull="always")


def test_build_image_takes_pull(registry, tmp_path):
    def build(*flags):
        done = keelvm("build", "image", registry.reference, *flags, "-o", tmp_path / "image")
        return (
            done.stderr
            if done.returncode
            else tool("unsquashfs", "-cat", tmp_path / "image", "version")
        )

    assert b"not in the cache" in build("--pull=never")
    assert build() == b"1"
    registry.publish(b"2")
    assert build() == build("--pull=never") == b"1"
    assert build("--pull=never", "-e", "A=1") == b"1"
    assert build("--pull=always") == b"2"
    registry.limit = 0
    assert b"rate limit" in build("--pull=always", "-e", "A=1")


def test_a_layer_is_downloaded_once_for_all_images_and_each_tag_is_listed(registry):
    assert keelvm("images", "pull", registry.reference, "-t", "mine").returncode == 0
    manifest = json.loads(registry.files["latest"])
    del registry.files[manifest["layers"][0]["digest"]]
    registry.files["other"] = json.dumps(manifest | {"annotations": {"a": "b"}}).encode()
    registry.add("manifest.v1+json", registry.files["other"])
    registry.reference = (first := registry.reference).replace("latest", "other")
    assert version(registry) == b"1"
    assert keelvm("images", "rm", first).returncode == 0
    listed = json.loads(keelvm("images", "ls", "--json").stdout)
    assert {image["name"]: image["kind"] for image in listed} == {
        "mine": "named",
        registry.reference: "pulled",
    }


def test_pulls_at_once_download_and_store_their_common_layer_once(registry):
    below = [[entry("base", noise(4 << 20))]]
    digests = [registry.publish(b"%d" % n, below=below)["digest"] for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        references = [f"{registry.reference}@{digest}" for digest in digests]
        pulls = pool.map(partial(keelvm, "images", "pull"), references)
        assert [done.returncode for done in pulls] == [0] * 4
    base = json.loads(registry.files["latest"])["layers"][0]["digest"]
    assert registry.downloads.count(base) == 1
    assert 4 << 20 < sum(row.size for row in usage.by_kind() if row.kind != "parts") < 5 << 20
    assert [version(registry, image=one) for one in references] == [b"0", b"1", b"2", b"3"]


def test_a_layer_whose_digest_is_wrong_is_refused_and_not_kept(registry):
    [layer] = json.loads(registry.files["latest"])["layers"]
    right = registry.files[layer["digest"]]
    registry.files[layer["digest"]] = right.replace(b"1\0\0\0", b"2\0\0\0")
    with pytest.raises(BuildError, match=r"(?i)digest did not match"):
        version(registry)
    assert store.every() == []
    registry.files[layer["digest"]] = right
    assert version(registry) == b"1"


@pytest.mark.slow
def test_a_kill_at_any_step_of_a_pull_or_a_prune_loses_and_leaves_nothing(registry, tmp_path):
    def left():
        prune.remove_unused()
        tops = tmp_path / "home", tmp_path / "cache"
        return {path for top in tops for path in top.rglob("*") if "tags" not in path.parts[-2:]}

    below = [[entry("base", b"shared")]]
    registry.publish(b"kept", below=below)
    images.add("kept", resolve({"image": registry.reference}, None).image)
    registry.publish(b"2", below=below)
    registry.limit = 10_000
    keelvm("images", "pull", registry.reference)
    clean = left()
    for command in (["images", "pull", registry.reference], ["prune"]):
        for step in itertools.count():
            was_killed = steps.killed_at(step, *command)
            assert all(store.has(digest) for digest in store.every())
            assert (version(registry), version(registry, image="kept")) == (b"2", b"kept")
            if not was_killed:
                break
            if command != ["prune"]:
                assert left() == clean
        assert (step > 5, left()) == (True, clean)
        version(registry)


def test_each_architecture_gets_its_own_image_of_a_tag(registry):
    registry.publish_for_each_architecture()
    for arch in (*ALL, *ALL):
        config = resolve({"image": registry.reference, "arch": arch.name}, None)
        assert tool("unsquashfs", "-cat", one_file(config.image), "version") == arch.name.encode()
    listed = json.loads(keelvm("images", "ls", "--json").stdout)
    assert [(row["name"], row["arch"]) for row in listed] == [
        (registry.reference, a.name) for a in ALL
    ]
    keelvm("images", "rm", registry.reference)
    assert json.loads(keelvm("images", "ls", "--json").stdout) == []


def test_a_pull_for_one_architecture_leaves_the_others_image(registry):
    registry.publish_for_each_architecture()
    version(registry)
    registry.publish_for_each_architecture(b" again")
    assert version(registry, arch=FOREIGN.name) == f"{FOREIGN.name} again".encode()
    assert version(registry, pull="never") == HOST.name.encode()


def test_a_tag_without_the_architecture_is_refused(registry):
    with pytest.raises(BuildError, match=f"is for {HOST.name}, and the guest is {FOREIGN.name}"):
        resolve({"image": registry.reference, "arch": FOREIGN.name}, None)


@pytest.fixture
def stranger(tmp_path, monkeypatch):
    """A registry over TLS, whose address 127.0.0.1 counts as public. 127.0.0.2 does not."""
    pem, ca = remote.certificate(tmp_path)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(pem)
    monkeypatch.setenv("SSL_CERT_FILE", str(ca))
    monkeypatch.setenv("NO_PROXY", "*")
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(public, "is_public", "127.0.0.1".__eq__)
    with Registry(tmp_path) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.RequestHandlerClass, server.detour, server.realm = Guarded, None, None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


class Guarded(Handler):
    """It wants a token, which anyone gets, as Docker Hub does."""

    def do_GET(self):
        realm = self.server.realm or f"https://127.0.0.1:{self.server.server_port}/token"
        if self.path.startswith("/token?"):
            self.server.files["token"], self.path = b'{"token": "anyones"}', "/token"
        elif self.headers["authorization"] != "Bearer anyones":
            return self.refer(401, "www-authenticate", f'Bearer realm="{realm}",service="a"')
        elif self.server.detour and "/blobs/" in self.path:
            return self.refer(307, "location", self.server.detour)
        return super().do_GET()

    def refer(self, status, header, value):
        self.send_response(status)
        self.send_header(header, value)
        self.end_headers()


def base(reference, registries=()):
    return one_file(Bases(HOST, None, registries).get(reference))


def test_a_dockerfiles_base_is_pulled_as_anyone_would(stranger):
    stranger.publish_for_each_architecture()
    for reference in (stranger.reference, f"{stranger.reference}@{[*stranger.files][-1]}"):
        assert tool("unsquashfs", "-cat", base(reference), "version") == HOST.name.encode()


def test_a_layer_is_checked_against_its_digest(stranger):
    stranger.publish(b"1")
    stranger.files[next(iter(stranger.files))] = b"other"
    with pytest.raises(BuildError, match="does not fit its digest"):
        base(stranger.reference)


@pytest.mark.parametrize("way", ["detour", "realm"])
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_strangers_registry_leads_to_no_private_address(stranger, way, scheme):
    stranger.publish(b"1")
    with socket.create_server(("127.0.0.2", 0)) as inner:
        setattr(stranger, way, f"{scheme}://127.0.0.2:{inner.getsockname()[1]}/v2/")
        with pytest.raises(BuildError, match=r"private address|not https"):
            base(stranger.reference)
        assert not select.select([inner], [], [], 0)[0]


def test_a_private_base_needs_its_registry_named_even_if_it_is_in_the_cache(registry):
    digest = registry.publish(b"1")["digest"]
    address, _, _ = registry.reference.partition("/")
    for reference in (registry.reference, f"{address}/app@{digest}"):
        assert base(reference, [address]).exists()
        asked = len(registry.asked)
        with pytest.raises(BuildError, match=f"private address.*--registry {address}"):
            base(reference, [f"{address}/ap", address[:-1]])
        assert len(registry.asked) == asked


def test_a_stranger_gets_no_private_layer_by_knowing_its_digest(registry, stranger):
    version(registry)
    stranger.publish(b"1")
    del stranger.files[json.loads(stranger.files["latest"])["layers"][0]["digest"]]
    with pytest.raises(BuildError, match="does not fit its digest"):
        base(stranger.reference)


def test_a_login_in_dockers_credential_store_is_used(registry, tmp_path, monkeypatch, caplog):
    def guarded(handler):
        if handler.headers.get("Authorization") == "Basic bWU6cGFzcw==":
            return answer(handler)
        handler.send_response(401)
        handler.send_header("WWW-Authenticate", 'Basic realm="test"')
        return handler.end_headers()

    answer = Handler.do_GET
    monkeypatch.setattr(Handler, "do_GET", guarded)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    (tmp_path / "config.json").write_text('{"auths": {}, "credsStore": "example"}')
    with pytest.raises(BuildError, match=r"unauthorized|authentication required"):
        version(registry)
    assert "docker-credential-example" in caplog.text

    (helper := tmp_path / "docker-credential-example").write_text(
        f"""#!/bin/sh\n[ "$1 $(cat)" = "get 127.0.0.1:{registry.server_port}" ] &&\n"""
        """echo '{"Username": "me", "Secret": "pass"}'\n"""
    )
    helper.chmod(0o755)
    assert version(registry) == b"1"
