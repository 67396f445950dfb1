"""Fetching Debian's packages, from an archive on loopback that is signed with a key of its own."""

import email.utils
import hashlib
import itertools
import lzma
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pysequoia
import pytest

from keelvm_build import bundles, cache, debian
from keelvm_build.architectures import HOST
from keelvm_build.debian import index, sources, transfer
from keelvm_build.host.tools import BuildError
from tests.support import eventually, noise

LIST = f"main/binary-{HOST.name}/Packages.xz"


class Archive(ThreadingHTTPServer):
    """It is a proxy too. `cut` is how many bytes of a package one answer gets."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.folder = f"http://127.0.0.1:{self.server_port}", folder
        self.key = pysequoia.Tsk.generate("archive@example.test")
        self.files, self.asked, self.cut = {}, [], None

    def deb(self, name, version, fields):
        (top := self.folder / f"{name}_{version}" / "usr/bin").mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(version.encode() + noise(100_000))
        text = f"Package: {name}\nVersion: {version}\nArchitecture: all\n{fields}"
        (top.parent.parent / "DEBIAN").mkdir(exist_ok=True)
        (top.parent.parent / "DEBIAN/control").write_text(text)
        build = ["dpkg-deb", "--nocheck", "--build", top.parent.parent, self.folder / "deb"]
        subprocess.run(build, check=True, capture_output=True)
        return text, (self.folder / "deb").read_bytes()

    def publish(self, packages, suite="trixie", top="/debian", *, key=None, fields=""):
        paragraphs = []
        for pin, more in packages.items():
            text, data = self.deb(*pin.split("="), more)
            self.files[f"{top}/{(path := f'pool/{pin}.deb'.replace('=', '_'))}"] = data
            digest = hashlib.sha256(data).hexdigest()
            paragraphs.append(f"{text}Filename: {path}\nSize: {len(data)}\nSHA256: {digest}\n\n")
        packed = self.files[f"{top}/dists/{suite}/{LIST}"] = lzma.compress(
            "".join(paragraphs).encode()
        )
        release = f"{fields}Codename: {suite}\nSHA256:\n"
        release += f" {hashlib.sha256(packed).hexdigest()} {len(packed)} {LIST}\n"
        signer, mode = (key or self.key).signer(), pysequoia.SignatureMode.CLEAR
        self.files[f"{top}/dists/{suite}/InRelease"] = pysequoia.sign(
            signer, release.encode(), mode=mode
        )


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.path, dict(self.headers)))
        if (data := self.server.files.get(urlsplit(self.path).path)) is None:
            return self.send_error(404)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(data) - start))
        self.end_headers()
        return self.wfile.write(data[start:][: self.server.cut if ".deb" in self.path else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def archive(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with Archive(tmp_path) as server:
        (tmp_path / "keys").write_text(str(server.key.extract_certificate()))
        monkeypatch.setattr(index, "KEYS", tmp_path / "keys")
        monkeypatch.setattr(index, "_FRESH", 0)
        monkeypatch.setattr(transfer, "_PAUSE", 0)
        monkeypatch.setenv("KEELVM_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("KEELVM_DEBIAN_MIRROR", f"{server.url}/debian/")
        server.publish({"tool=1": ""})
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def download(name="tool"):
    return {deb.name: deb.read_bytes() for deb in debian.download(name, [name]).iterdir()}


@pytest.mark.parametrize("top", ["/debian-security", "/debian", None])
def test_a_mirror_keeps_the_suites_that_it_has(archive, caplog, top):
    archive.publish({"tool=1.9": ""}, "trixie-updates")
    if top:
        archive.publish({"tool=1.10": ""}, "trixie-security", top)
    assert list(download()) == ["tool_1.10.deb" if top else "tool_1.9.deb"]
    assert ("no trixie-security" in caplog.text) == (not top)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff# Ours\r\ndeb [arch=amd64 signed-by=/k] URL/ trixie main  # A note\r\ndeb-src a b c",
        "Types: deb deb-src\nURIs: URL\nSuites:\n trixie\nComponents: main\n\n"
        "Enabled: no\nTypes: deb\nURIs: URL/absent\nSuites: trixie\n",
    ],
)
def test_a_list_of_sources_is_read_in_both_of_apts_formats(archive, tmp_path, monkeypatch, text):
    (tmp_path / "list").write_text(text.replace("URL", f"{archive.url}/debian"))
    monkeypatch.setenv("KEELVM_DEBIAN_MIRROR", str(tmp_path / "list"))
    assert sources.chosen() == [((f"{archive.url}/debian",), "trixie", ("main",), False)]


def with_a_strangers_key(archive):
    archive.publish({"tool=1": ""}, key=pysequoia.Tsk.generate("stranger@example.test"))


def changed(ending):
    def spoil(archive):
        [path] = [path for path in archive.files if path.endswith(ending)]
        data = bytearray(archive.files[path])
        data[data.index(b"Codename") if ending == "InRelease" else -20] ^= 1
        archive.files[path] = bytes(data)

    return spoil


def expired(archive):
    archive.publish(
        {"tool=1": ""}, fields=f"Valid-Until: {email.utils.formatdate(1e9, usegmt=True)}\n"
    )


def of_another_release(archive):
    archive.publish({"tool=1": ""}, fields="Codename: buster\n")


def a_login_page(archive):
    archive.files["/debian/dists/trixie/InRelease"] = b"<html>Please log in</html>"


def silent(archive):
    archive.cut = 0


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (with_a_strangers_key, "InRelease is not signed by Debian"),
        (changed("InRelease"), "InRelease is not signed by Debian"),
        (a_login_page, "InRelease is not signed by Debian"),
        (changed(".xz"), "Packages.xz is not the file that Debian has signed"),
        (changed(".deb"), "tool_1.deb is not the file that Debian has signed"),
        (expired, "expired on Sun, 09 Sep 2001"),
        (of_another_release, "is for buster, not trixie"),
        (silent, r"cannot download .*tool_1.deb"),
    ],
)
def test_what_debian_has_not_signed_is_refused_and_the_cache_stays_usable(archive, spoil, problem):
    good = dict(archive.files)
    spoil(archive)
    with pytest.raises(BuildError, match=problem):
        download()
    archive.files, archive.cut = good, None
    assert download() == {"tool_1.deb": good["/debian/pool/tool_1.deb"]}


def test_text_outside_the_signature_is_not_believed(archive):
    path = "/debian/dists/trixie/InRelease"
    signed = archive.files[path]
    archive.publish({"tool=2": ""})
    forged = archive.files[path].partition(b"\n\n")[2].partition(b"-----")[0]
    archive.files[path] = forged + b"\n" + signed + forged
    with pytest.raises(BuildError, match=r"Packages.xz"):
        download()


def test_a_download_resumes_where_it_was_cut_and_mends_what_a_crash_left(archive):
    whole, archive.cut = archive.files["/debian/pool/tool_1.deb"], 30_000
    (transfer.folder() / hashlib.sha256(whole).hexdigest()).write_bytes(bytes(95_000))
    assert download() == {"tool_1.deb": whole}
    ranges = [headers.get("Range") for path, headers in archive.asked if path.endswith(".deb")]
    assert ranges == ["bytes=95000-", None, "bytes=30000-", "bytes=60000-", "bytes=90000-"]


def test_ctrl_c_ends_a_download_that_another_thread_waits_for(tmp_path):
    script = """
import sys, threading
from keelvm_build.debian import transfer
wanted = [transfer.Wanted(sys.argv[1], 9, "0" * 64)]
threading.Thread(target=transfer.fetch, args=(wanted, ""), daemon=True).start()
input()
"""
    env = os.environ | {"KEELVM_CACHE": str(tmp_path), "no_proxy": "*"}
    with socket.create_server(("127.0.0.1", 0)) as mute:
        command = [sys.executable, "-c", script, f"http://127.0.0.1:{mute.getsockname()[1]}/a"]
        with subprocess.Popen(command, env=env, stdin=subprocess.PIPE) as process, mute.accept()[0]:
            process.send_signal(signal.SIGINT)
            assert process.wait(50) == -signal.SIGINT


def test_a_full_disk_is_named(archive, monkeypatch):
    def full(path, *arguments, **options):
        return open("/dev/full", *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(transfer, "open", full, raising=False)
        patch.setattr(transfer, "_restart", lambda *_: None)
        with pytest.raises(BuildError, match=r"cannot write to .*downloads: No space left"):
            download()
    assert list(download()) == ["tool_1.deb"]


@pytest.mark.parametrize("named_by", ["variable", "apt"])
def test_a_proxy_is_used_and_no_password_is_shown(archive, tmp_path, monkeypatch, named_by):
    proxy = archive.url.replace("//", "//me:p%40ss@")
    if named_by == "apt":
        (tmp_path / "apt.conf").write_text(f'Acquire::http::Proxy "{proxy}";')
        monkeypatch.setenv("APT_CONFIG", str(tmp_path / "apt.conf"))
    else:
        monkeypatch.setenv("http_proxy", proxy)
    monkeypatch.setenv("KEELVM_DEBIAN_MIRROR", "http://you:word@127.0.0.1:1/debian")
    assert list(download()) == ["tool_1.deb"]
    path, headers = archive.asked[-1]
    assert path == "http://127.0.0.1:1/debian/pool/tool_1.deb"
    logins = {name.lower(): value for name, value in headers.items() if "Basic" in value}
    assert logins == {
        "proxy-authorization": "Basic bWU6cEBzcw==",
        "authorization": "Basic eW91OndvcmQ=",
    }
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with pytest.raises(
        BuildError, match=r"cannot download http://127.0.0.1:1/debian/dists"
    ) as error:
        download("other")
    assert "word" not in str(error.value)


def test_a_choice_is_settled_by_what_is_needed_anyway(archive):
    app = "Depends: heavy | light (>= 1), mailer, libx:any\nPre-Depends: base\n"
    packages = {"app=1": app, "heavy=1": "", "light=1": "", "libx=1": "Depends: light, app\n"}
    archive.publish(
        packages
        | {
            "base=1": "",
            "odd=1": "Provides: mailer\n",
            "post=1": "Priority: required\nProvides: other, mailer (= 2)\n",
        }
    )
    found = debian.read_index()
    assert sorted(one.name for one in found.closure(["app"])) == [
        "app",
        "base",
        "libx",
        "light",
        "post",
    ]
    for name in ("absent", "app=2"):
        with pytest.raises(BuildError, match=f"Debian 13 has no package {name}"):
            found.closure([name])


def test_versions_are_ordered_as_by_dpkg():
    versions = "1 1.0 1.0-1 1.0-1+b1 1.0-1+deb13u1 1.0-1~bpo 1.0~rc1 1.0a 1.00 1.10 1.9 1:0.1 1-2-3"
    for one, other in itertools.product(versions.split(), repeat=2):
        is_older = not subprocess.run(["dpkg", "--compare-versions", one, "lt", other]).returncode
        assert index.is_older(one, other) == is_older, (one, other)


def test_our_own_copy_is_renewed_in_the_background_or_is_said_to_be_stale(
    archive, monkeypatch, caplog
):
    def made_older(days):
        then = (time.time() - days * 86400,) * 2
        os.utime(cache.folder() / "programs/tool", then, follow_symlinks=False)
        for path in (cache.folder() / "programs").glob("*.messages"):
            os.utime(path, then)

    first = bundles.folder("tool")
    archive.publish({"tool=2": ""})
    bundles.update("tool")
    assert (bundles.folder("tool"), "no security fixes" in caplog.text) == (first, True)
    archive.publish({"tool=3": ""}, "trixie-security")
    bundles.keep_fresh("tool")
    assert not list((cache.folder() / "programs").glob("*.messages"))

    made_older(8)
    bundles.keep_fresh("tool")  # Its process has Debian's real keys, so it fails.
    eventually(lambda: "not signed" in (cache.folder() / "programs/.tool.messages").read_text())
    assert (bundles.folder("tool"), "no update" in caplog.text) == (first, False)

    made_older(31)
    trusting = (
        f"from keelvm_build.debian import index; index.KEYS = type(index.KEYS)('{index.KEYS}')"
    )
    monkeypatch.setenv("PYTHONPATH", str(archive.folder), prepend=os.pathsep)
    (archive.folder / "sitecustomize.py").write_text(f"{trusting}; index._FRESH = 0")
    bundles.keep_fresh("tool")
    assert "has had no update for 31 days" in caplog.text
    assert "The last try said" in caplog.text
    eventually(lambda: bundles.folder("tool") != first)
    assert [(top / "usr/bin/tool").read_bytes()[:1] for top in (first, bundles.folder("tool"))] == [
        b"1",
        b"3",
    ]
