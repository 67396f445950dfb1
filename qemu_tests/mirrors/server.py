"""A mirror on loopback for apt, pip, npm and git, which answers to any host name."""

import socketserver
import ssl
import subprocess
import threading
from contextlib import contextmanager
from functools import cache
from http.server import SimpleHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import trustme

from qemu_tests.mirrors import packages
from qemu_tests.support import ARCH, make_busybox_root, make_harness
from tests import images

REPOSITORY = "/project.git"
SERVICES = ("upload-pack", "receive-pack")


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128


class Https(SimpleHTTPRequestHandler):
    """The installers' paths do not overlap, so the host name plays no part."""

    protocol_version = "HTTP/1.1"

    def setup(self):
        self.request = self.server.mirror.tls.wrap_socket(self.request, server_side=True)
        super().setup()

    def finish(self):
        super().finish()
        self.request.close()

    def translate_path(self, path):
        for folder in self.server.mirror.folders:
            self.directory = str(folder)
            if Path(found := super().translate_path(path)).exists():
                break
        return found

    def do_GET(self):
        start, _, service = self.path.partition("?service=git-")
        if start == f"{REPOSITORY}/info/refs" and service in SERVICES:
            line = f"# service=git-{service}\n".encode()
            refs = self.git(service, "--advertise-refs")
            self.answer(f"{service}-advertisement", b"%04x%s0000%s" % (len(line) + 4, line, refs))
        else:
            super().do_GET()

    def do_POST(self):
        if (service := self.path.removeprefix(f"{REPOSITORY}/git-")) in SERVICES:
            request = self.rfile.read(int(self.headers["Content-Length"]))
            self.answer(f"{service}-result", self.git(service, input=request))
        else:
            self.send_error(404)  # npm's audit.

    def git(self, service, *flags, **options):
        command = ["git", service, "--stateless-rpc", *flags, self.server.mirror.repository]
        return packages.run(*command, **options)

    def answer(self, kind, body):
        self.send_response(200)
        self.send_header("Content-Type", f"application/x-git-{kind}")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class GitDaemon(socketserver.BaseRequestHandler):
    """git's own protocol, which is neither HTTP nor TLS."""

    def handle(self):
        base = self.server.mirror.repository.parent
        command = ["git", "daemon", "--inetd", "--export-all", "--log-destination=stderr"]
        subprocess.run([*command, f"--base-path={base}"], stdin=self.request, stdout=self.request)


def busybox_layout(folder, *settings):
    """A small container image, by its name as skopeo takes it."""
    root = make_busybox_root(folder / "root")
    entries = [images.entry("bin/busybox", (root / "bin/busybox").read_bytes(), mode=0o755)]
    entries += [images.symlink(f"bin/{name}", "busybox") for name in ("sh", "cat", "sleep")]
    return images.oci_layout(folder, [entries], f"--architecture={ARCH.name}", *settings)


def any_name_context(authority):
    @cache
    def context_for(name):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert(name).configure_cert(context)
        return context

    def choose(connection, name, _):
        connection.context = context_for(name)

    first = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    first.sni_callback = choose
    return first


@contextmanager
def listening(handler, mirror):
    with Server(("127.0.0.1", 0), handler) as server:
        server.mirror = mirror
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


@contextmanager
def registry(folder, packages):
    """Serves just that folder of packages, and yields the rule that leads every name to it."""
    (authority := trustme.CA()).cert_pem.write_to_path(folder / "registry.pem")
    mirror = SimpleNamespace(tls=any_name_context(authority), folders=[packages])
    with listening(Https, mirror) as port:
        yield f"*=127.0.0.1:{port},ca={folder}/registry.pem"


@contextmanager
def serve(folder):
    """Yields the mirror, with these fields among others.

    `route`: what follows a name in a rule, to lead that name here. `git_route`: the same for git://.
    `keyring`: a harness that has apt trust this mirror's key in place of Debian's.
    """
    authority, apt = trustme.CA(), packages.apt_repository()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    keys = {"debian-archive-keyring.gpg": (apt / "key.gpg").read_bytes()}
    mirror = SimpleNamespace(
        tls=any_name_context(authority),
        folders=[apt, packages.python_index(), packages.npm_registry()],
        repository=packages.git_repository(folder / f"git{REPOSITORY}"),
        keyring=make_harness(folder, "keyring", "/usr/share/keyrings", keys),
    )
    with listening(Https, mirror) as port, listening(GitDaemon, mirror) as git_port:
        mirror.route = f"=127.0.0.1:{port},ca={folder}/ca.pem"
        mirror.git_route = f"=127.0.0.1:{git_port}"
        yield mirror
