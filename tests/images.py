"""Making the inputs of `keelvm build image`, with the tools that users have."""

import io
import socket
import subprocess
import tarfile
from contextlib import ExitStack, contextmanager, suppress

from keelvm_build import cache, debian, store
from keelvm_build.architectures import ALL, HOST
from keelvm_build.images import archives, layers, stacking
from keelvm_build.images.settings import Settings
from tests.support import eventually

[FOREIGN] = [arch for arch in ALL if arch.is_foreign]


def program_for(arch):
    """The header of one."""
    return b"\x7fELF\x02\x01\x01".ljust(18, b"\0") + arch.elf_machines[0].to_bytes(46, "little")


def entry(name, content=None, **fields):
    """A file if it has content, and otherwise a folder, unless `type` says more."""
    info = tarfile.TarInfo(name)
    info.type, info.mode = (tarfile.DIRTYPE, 0o755) if content is None else (tarfile.REGTYPE, 0o644)
    info.size = len(content or b"")
    for field, value in fields.items():
        setattr(info, field, value)
    return info, content or b""


def symlink(name, target):
    return entry(name, type=tarfile.SYMTYPE, linkname=target)


def hardlink(name, target):
    return entry(name, type=tarfile.LNKTYPE, linkname=target)


def write_tar(path, entries, mode="w"):
    with tarfile.open(path, mode) as tar:
        for info, content in entries:
            tar.addfile(info, io.BytesIO(content))
    return path


def tool(*command):
    return subprocess.run(command, check=True, capture_output=True).stdout


def oci_layout(folder, layers, *settings):
    """Returns its name as skopeo takes it."""
    image = f"{folder}/layout:tag"
    tool("umoci", "init", "--layout", folder / "layout")
    tool("umoci", "new", "--image", image)
    for entries in layers:
        tool("umoci", "raw", "add-layer", "--image", image, write_tar(folder / "layer", entries))
    tool("umoci", "config", "--image", image, *settings)
    return f"oci:{image}"


def unpack_packages(into, *names, arch=HOST):
    debian.unpack(list(debian.download(f"{names[0]}_package", names, arch).iterdir()), into)
    return into


def one_file(digest):
    """A layered image of the store, as its guest sees it."""
    return store.path(stacking.joined(digest))


def make_layers(folder, stack):
    """Into the store. Returns their digests."""
    digests = []
    for entries in stack:
        with ExitStack() as resources:
            tar = archives.open_tar(write_tar(folder / "layer", entries), "layer", resources)
            digests.append(layers.add(archives.Archive(tar), "layer"))
    return digests


def make_layered(folder, stack, **settings):
    return stacking.make_image(make_layers(folder, stack), Settings(**settings), HOST, "image")


def registry_program():
    """Unpacked and not installed, since the package would start a service."""
    folder = cache.entry("registry", [], lambda into: unpack_packages(into, "docker-registry"))
    return folder / "usr/bin/docker-registry"


@contextmanager
def registry(program, folder, pem=None):
    """`pem` is a file with a key and its certificate, for TLS."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    storage = f"storage: {{filesystem: {{rootdirectory: '{folder}/registry'}}}}"
    tls = f", tls: {{key: '{pem}', certificate: '{pem}'}}" if pem else ""
    (folder / "registry.yml").write_text(
        f"version: 0.1\n{storage}\nhttp: {{addr: '127.0.0.1:{port}'{tls}}}\n"
    )

    def is_up():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    env = {"OTEL_TRACES_EXPORTER": "none"}
    with subprocess.Popen([program, "serve", folder / "registry.yml"], env=env, **quiet) as server:
        try:
            eventually(is_up)
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()


def push(source, reference):
    tool("skopeo", "copy", "--dest-tls-verify=false", source, f"docker://{reference}")
