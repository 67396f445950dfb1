"""Real packages, laid out as each installer expects to find them on a server.

The host's own apt, pip and npm fetch them, once, from wherever they are set up to.
"""

import base64
import email.utils
import hashlib
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections import defaultdict
from pathlib import Path

from packaging.utils import parse_sdist_filename, parse_wheel_filename

from keelvm_build import cache, debian
from keelvm_build.architectures import HOST

# An index sends its clients to another host for the files, which a list of rules has to cover.
DOWNLOADS = "downloads.example.test"

DEBS = ["tree", "python3-yaml", "libyaml-0-2", "ssl-cert"]
WHEELS = ["requests==2.32.3", "packaging==24.2", "pyyaml==6.0.3", "setuptools==80.9.0"]
SDISTS = ["markupsafe==3.0.2"]
NODE_PACKAGES = ["cowsay@1.6.0", "semver@7.6.3"]


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def apt_repository():
    """It has Debian's paths and suites, and is signed with the key in its `key.gpg`."""

    def build(into):
        shutil.copytree(
            debian.download("packages_for_a_mirror", DEBS), pool := into / "debian/pool"
        )
        index = "".join(map(_describe_deb, sorted(pool.iterdir())))
        suites = {
            into / f"debian/dists/{debian.SUITE}": index,
            into / f"debian/dists/{debian.SUITE}-updates": "",
            into / f"debian-security/dists/{debian.SUITE}-security": "",
        }
        with tempfile.TemporaryDirectory(dir="/tmp") as home:  # Short, for its agent's socket.
            gpg = ["gpg", "--homedir", home, "--batch", "--quiet", "--passphrase="]
            try:
                run(*gpg, "--quick-generate-key", "mirror@example.test", "ed25519", "sign", "never")
                write(into / "key.gpg", run(*gpg, "--export"))
                for folder, text in suites.items():
                    write(folder / f"main/binary-{HOST.name}/Packages", text)
                    release = _describe_suite(folder.name, text.encode())
                    write(folder / "InRelease", run(*gpg, "--clearsign", input=release))
            finally:
                run("gpgconf", "--homedir", home, "--kill", "gpg-agent")

    return cache.entry("apt_mirror", [Path(__file__)], build)


def _describe_deb(deb):
    data, control = deb.read_bytes(), run("dpkg-deb", "--field", deb, text=True)
    return f"{control}Filename: pool/{deb.name}\nSize: {len(data)}\nSHA256: {sha256(data)}\n\n"


def _describe_suite(suite, index):
    return (
        f"Codename: {suite}\nDate: {email.utils.formatdate(usegmt=True)}\n"
        f"Architectures: {HOST.name}\nComponents: main\n"
        f"SHA256:\n {sha256(index)} {len(index)} main/binary-{HOST.name}/Packages\n"
    ).encode()


def python_index(wheels=WHEELS, sdists=SDISTS):
    def build(into):
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", into / "files"]
        guest = ["--python-version=3.13", *(f"--platform={tag}" for tag in HOST.wheel_tags)]
        run(*pip, *guest, "--only-binary=:all:", *wheels)
        for pin in sdists:
            run(*pip, "--no-deps", f"--no-binary={pin.partition('==')[0]}", pin)
        for file in (into / "files").iterdir():
            parse = parse_wheel_filename if file.suffix == ".whl" else parse_sdist_filename
            url = f"https://{DOWNLOADS}/files/{file.name}#sha256={sha256(file.read_bytes())}"
            page = f'<!DOCTYPE html><a href="{url}">{file.name}</a>'
            write(into / "simple" / parse(file.name)[0] / "index.html", page)

    return cache.entry("pip_mirror", [Path(__file__), *wheels, *sdists], build)


def npm_registry(wanted=NODE_PACKAGES):
    def build(into):
        npm = ["npm", "--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
        (tarballs := into / "tarballs").mkdir()
        with cache.scratch() as project:
            write(project / "package.json", "{}")
            run(*npm, "install", "--package-lock-only", *wanted, cwd=project)
            locked = json.loads((project / "package-lock.json").read_text())["packages"]
        del locked[""]  # The project itself.
        pins = {
            f"{it.get('name', path.split('node_modules/')[-1])}@{it['version']}"
            for path, it in locked.items()
            if _is_for_our_guests(path, it)
        }
        run(*npm, "pack", "--loglevel=error", *pins, cwd=tarballs)
        packages = defaultdict(dict)
        for version in map(_describe_tarball, tarballs.iterdir()):
            packages[version["name"]][version["version"]] = version
        for name, versions in packages.items():
            latest = max(versions, key=lambda text: ("-" not in text, *_numbers(text)))
            document = {"name": name, "versions": versions, "dist-tags": {"latest": latest}}
            write(into / name, json.dumps(document))

    return cache.entry("npm_mirror", [Path(__file__), *wanted], build)


def _is_for_our_guests(path, package):
    cpu = {"amd64": "x64"}.get(HOST.name, HOST.name)
    suits = "linux" in package.get("os", ["linux"]) and cpu in package.get("cpu", [cpu])
    return suits and "musl" not in path


def _numbers(version):
    return map(int, version.partition("-")[0].split("."))


def _describe_tarball(path):
    with tarfile.open(path) as tar:
        manifest = json.load(tar.extractfile("package/package.json"))
    digest = base64.b64encode(hashlib.sha512(path.read_bytes()).digest()).decode()
    url = f"https://{DOWNLOADS}/tarballs/{path.name}"
    return manifest | {"dist": {"tarball": url, "integrity": f"sha512-{digest}"}}


def git_repository(folder):
    """It has one file, `greeting`."""
    write(folder / "greeting", "hello from git\n")
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.test"]
    for words in (["init", "-b", "main"], ["add", "."], ["commit", "-m", "Greet"]):
        run(*git, *words)
    return folder
