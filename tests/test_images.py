"""Images and baked roots, read back with the filesystems' own tools."""

import json
import os
import subprocess
import sys
import tarfile

import pytest

from keelvm_build import ext4, programs, rootfs
from keelvm_build.architectures import HOST
from keelvm_build.host import tools
from keelvm_build.host.tools import BuildError
from keelvm_build.images import making, pulling, references
from keelvm_build.images.making import Recipe
from keelvm_build.kernels import kernel
from tests import images
from tests.images import FOREIGN, entry, hardlink, oci_layout, program_for, symlink, tool, write_tar
from tests.support import KEELVM, keelvm, noise

LAYERS = [
    [
        entry("usr/bin/tool", b"one", mode=0o4755, uid=7, gid=8),
        hardlink("usr/bin/twin", "usr/bin/tool"),
        hardlink("usr/bin/third", "usr/bin/tool"),
        symlink("bin", "usr/bin"),
        entry("gone/deep/file", b"x"),
        entry("opaque/old", b"x"),
        entry("was-folder/file", b"x"),
        entry("was-file", b"x"),
        symlink("was-link", "/usr"),
        entry("usr/bin/secret", b"x"),
    ],
    [
        entry("usr/bin/.wh.tool", b""),
        entry(".wh.gone", b""),
        entry("opaque/-new", b"new"),
        entry("opaque/.wh..wh..opq", b""),
        entry("was-folder", b"file now"),
        entry("was-file"),
        entry("was-link"),
        entry("was-link/.wh..wh..opq", b""),
        entry("bin/through-link", b"y"),
        entry("bin/.wh.secret", b""),
    ],
]
SETTINGS = ["--config.env=A=b=c", "--config.user=7:8", "--config.workingdir=/app"]


def listing(image):
    """Each path, with its mode and owner."""
    rows = [row.split(None, 5) for row in tool("unsquashfs", "-lln", image).splitlines()]
    return {os.fsdecode(row[5][14:]): b" ".join(row[:2]).decode() for row in rows[1:]}


def read(image, path):
    return tool("unsquashfs", "-cat", image, path)


def build(source, tmp_path, **recipe):
    making.build(Recipe(str(source), **recipe), tmp_path / "image")
    return tmp_path / "image"


@pytest.mark.parametrize(
    "form",
    ["docker-archive", "oci-archive", "layout", "gzip", "zstd-layers", "pulled", "from-layers"],
)
def test_a_container_images_layers_are_applied(tmp_path, monkeypatch, form):
    monkeypatch.setenv("KEELVM_HOME", str(tmp_path / "home"))
    source, saved = oci_layout(tmp_path, LAYERS, *SETTINGS), tmp_path / "saved"
    if form == "layout":
        saved = tmp_path / "layout"
    elif form == "zstd-layers":
        tool("skopeo", "copy", source, f"dir:{tmp_path}/plain", "--dest-decompress")
        options = ["--dest-compress-format=zstd", f"dir:{tmp_path}/plain"]
        tool("skopeo", "copy", *options, f"oci-archive:{saved}")
    elif form not in ("pulled", "from-layers"):
        tool("skopeo", "copy", source, f"{form.replace('gzip', 'docker-archive')}:{saved}")
    if form == "gzip":
        tool("gzip", saved)
        saved = saved.with_suffix(".gz")
    if form in ("pulled", "from-layers"):
        with images.registry(images.registry_program(), tmp_path) as host:
            images.push(source, reference := f"{host}/app")
            image = images.one_file(pulling.image(reference, None, HOST))
        image = image if form == "pulled" else build(reference, tmp_path, pull="never")
    else:
        image = build(saved.rename(tmp_path / "an image: saved"), tmp_path)
    found = listing(image)
    assert sorted(found) == [
        ".keelvm",
        ".keelvm/image.json",
        "app",
        "bin -> usr/bin",
        "opaque",
        "opaque/-new",
        "usr",
        "usr/bin",
        "usr/bin/third",
        "usr/bin/through-link",
        "usr/bin/twin",
        "was-file",
        "was-folder",
        "was-link",
    ]
    assert found["usr/bin/twin"] == found["usr/bin/third"] == "-rwsr-xr-x 7/8"
    assert (read(image, "usr/bin/twin"), read(image, "was-folder")) == (b"one", b"file now")
    defaults = json.loads(read(image, ".keelvm/image.json"))
    assert defaults == {"env": {"A": "b=c"}, "user": "7:8", "workdir": "/app"}
    tool("unsquashfs", "-d", tmp_path / "out", image, "usr")
    assert (tmp_path / "out/usr/bin/twin").stat().st_nlink == 2


def test_a_reference_is_cached_by_digest_and_follows_its_tag(tmp_path, monkeypatch):
    program = images.registry_program()
    monkeypatch.setenv("KEELVM_HOME", str(tmp_path / "home"))
    versions = []
    with images.registry(program, tmp_path) as host:
        for version in (b"1", b"2"):
            (folder := tmp_path / version.decode()).mkdir()
            source = oci_layout(folder, [[entry("version", version)]])
            for tag in ("latest", version.decode()):
                images.push(source, f"{host}/app:{tag}")
            versions.append(pulling.image(f"{host}/app", "always", HOST))
        assert [read(images.one_file(image), "version") for image in versions] == [b"1", b"2"]
        assert pulling.image(f"docker://{host}/app:1", None, HOST) == versions[0]
        [digest] = [tag.digest for tag, image in pulling.every(HOST) if image == versions[0]]
        with pytest.raises(BuildError, match=r"(?s)cannot be pulled.*manifest unknown"):
            pulling.image(f"{host}/app:3", None, HOST)
    assert pulling.image(f"{host}/app", None, HOST) == versions[1]
    assert pulling.image(f"{host}/app@{digest}", None, HOST) == versions[0]


@pytest.mark.parametrize("name", ["imag.sqfs", "./img", "/no/img", "~/img", "a b", "--x", "Root"])
def test_a_mistyped_file_is_not_sent_to_a_registry(name):
    assert not references.is_reference(name)


def test_a_folder_keeps_its_odd_entries_and_the_callers_files_become_roots(tmp_path):
    (root := tmp_path / "root").mkdir()
    (root / "program").write_text("x")
    (root / "program").chmod(0o2750)
    os.link(root / "program", root / os.fsdecode(b"\xff" * 200))
    (root / "dangling").symlink_to("/nowhere")
    os.mkfifo(root / "fifo", 0o600)
    done = keelvm("build", "image", root, "-e", "A=1", "-w", "/w", "-o", tmp_path / "image")
    assert (done.returncode, done.stdout) == (0, b"")
    found = listing(tmp_path / "image")
    assert found["program"] == found[os.fsdecode(b"\xff" * 200)] == "-rwxr-s--- 0/0"
    assert (found["fifo"], found["w"]) == ("prw------- 0/0", "drwxr-xr-x 0/0")
    assert "dangling -> /nowhere" in found
    with pytest.raises(BuildError, match="inside it"):
        making.build(Recipe(str(root)), root / "image")


@pytest.mark.parametrize("builder", [making.build, rootfs.build])
def test_an_archive_cannot_write_outside_the_tree(tmp_path, builder):
    (outside := tmp_path / "outside").mkdir()
    (outside / "secret").write_text("secret")
    entries = [
        symlink("absolute", str(outside)),
        entry("absolute/a", b"x"),
        symlink("relative", "../" * 20 + str(outside)),
        entry("relative/b", b"x"),
        entry(f"{outside}/c", b"x"),
    ]
    builder(Recipe(str(write_tar(tmp_path / "tar", entries))), tmp_path / "built")
    for bad, reason in [
        (entry("../" * 20 + f"{outside}/d", b"x"), "leads out of the tree"),
        (hardlink("stolen", f"{outside}/secret"), "which is no file"),
        (entry("absolute/a/below", b"x"), "is not a folder"),
    ]:
        with pytest.raises(BuildError, match=reason):
            builder(Recipe(str(write_tar(tmp_path / "tar", [*entries, bad]))), tmp_path / "built")
    assert os.listdir(outside) == ["secret"]


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:xz"])
@pytest.mark.parametrize("length", [700, 4608, 4700, 9216])
def test_a_truncated_archive_is_named_and_the_old_output_stays(tmp_path, mode, length):
    entries = [entry(name, noise(4096, name)) for name in "abc"]
    os.truncate(write_tar(tmp_path / "root.tar", entries, mode), length)
    (tmp_path / "image").write_text("old")
    with pytest.raises(BuildError, match=r"root\.tar is .*truncated"):
        build(tmp_path / "root.tar", tmp_path)
    assert (tmp_path / "image").read_text() == "old"


def test_another_architecture_is_named(tmp_path):
    oci_layout(tmp_path, [[entry("f", b"")]], f"--architecture={FOREIGN.name}")
    with pytest.raises(BuildError, match=f"the image is for {FOREIGN.name}"):
        build(tmp_path / "layout", tmp_path)
    entries = [entry("usr/bin/mksh", program_for(FOREIGN)), symlink("usr/bin/sh", "mksh")]
    entries.append(symlink("bin", "usr/bin"))
    with pytest.raises(BuildError, match=f"/bin/sh in the root is for {FOREIGN.name}"):
        build(write_tar(tmp_path / "tar", entries), tmp_path)


def test_a_wrong_source_or_output_is_named(tmp_path):
    (tmp_path / "unpacked").mkdir()
    (tmp_path / "unpacked/manifest.json").touch()
    ext4.create(tmp_path / "disk", 1 << 30)
    os.mkfifo(tmp_path / "fifo")
    root = write_tar(tmp_path / "root.tar", [entry("etc/passwd", b"app:x:7:7::/:/bin/sh")])
    for args, reason in [
        (["", "-o", "../out"], b"name is empty"),
        (["unpacked", "-o", "out"], b"unpacked container image"),
        (["disk", "-o", "out"], b"is an ext4"),
        ([root, "-o", "fifo"], b"not a regular file"),
        ([root, "-u", "ap", "-o", "out"], b"/etc/passwd has no 'ap'"),
    ]:
        done = keelvm("build", "image", *args, cwd=tmp_path)
        assert (done.returncode, reason in done.stderr) == (1, True), done.stderr
    (tmp_path / "link").symlink_to("target")
    making.build(Recipe(str(root)), tmp_path / "link")
    assert (tmp_path / "target").read_bytes().startswith(b"hsqs")


def test_a_package_name_cannot_be_an_option_or_a_command(tmp_path):
    for name in ("--help", "a;b", "$(id)", "/tmp/x.deb"):
        with pytest.raises(BuildError, match="not the name of a Debian package"):
            making.build(Recipe(packages=[name]), tmp_path / "image")


@pytest.mark.huge
def test_a_1_gb_image_shows_progress_and_keeps_memory_flat(tmp_path):
    piece = noise(64 << 20)
    pieces = (entry(f"f{number}", b"%d" % number + piece) for number in range(16))
    write_tar(tmp_path / "tar", pieces)
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    quick = "import keelvm_build.host.progress as p, keelvm.cli as c; p._INTERVAL = 0.1; c.main()"
    command = [sys.executable, "-c", quick, "build", "image", "tar", "-o", "image"]
    done = subprocess.run(
        [sys.executable, "-c", script, *command], cwd=tmp_path, capture_output=True
    )
    assert b"packing: 1024 of 1024 MiB" in done.stderr
    assert int(done.stdout) << 10 < 256 << 20
    assert (tmp_path / "image").stat().st_size > 1 << 30
    for name in ("tar", "image"):
        (tmp_path / name).unlink()


def test_a_baked_root_keeps_owners_devices_and_capabilities(tmp_path):
    capability = {"SCHILY.xattr.security.capability": "\x01\0\0\x02\0\x20" + "\0" * 14}
    entries = [
        entry("usr/sbin/ping", b"x", mode=0o4711, uid=7, gid=8, pax_headers=capability),
        symlink("sbin", "/usr/sbin"),
        entry("locked", mode=0),
        entry("c:drive", b"kept"),
        entry("locked/null", type=tarfile.CHRTYPE, devmajor=1, devminor=3),
    ]
    disk = tmp_path / "root.ext4"
    done = keelvm("build", "rootfs", "--from", write_tar(tmp_path / "tar", entries), "-o", disk)
    assert b"init=/sbin/keelvm-init" in done.stdout.split()
    status = b" ".join(ext4.query(disk, "stat /usr/sbin/ping").split())
    assert b"Mode: 04711" in status
    assert b"User: 7 Group: 8" in status
    assert b"security.capability" in status
    assert ext4.query(disk, "cat /c:drive") == b"kept"
    assert b"01:03" in ext4.query(disk, "stat /locked/null")
    assert ext4.query(disk, "cat /usr/sbin/keelvm-init").startswith(b"#!/keelvm/")


def test_an_ext4_is_grown_for_the_runtime_and_can_be_baked_again(tmp_path):
    (tmp_path / "root/usr/sbin").mkdir(parents=True)
    (tmp_path / "root/sbin").symlink_to("usr/sbin")
    (tmp_path / "root/mine").write_text("mine")
    tools.run(["mke2fs", "-q", "-t", "ext4", "-d", tmp_path / "root", tmp_path / "0", "8M"])
    before = (tmp_path / "0").read_bytes()
    for step in (1, 2):
        rootfs.build(Recipe(str(tmp_path / str(step - 1))), disk := tmp_path / str(step))
        tools.run([programs.find("e2fsck"), "-fn", disk])
        assert ext4.query(disk, "cat /mine") == b"mine"
        assert ext4.query(disk, "cat /usr/sbin/keelvm-init").startswith(b"#!/keelvm/")
    assert (tmp_path / "0").read_bytes() == before
    with pytest.raises(BuildError, match="never changed"):
        rootfs.build(Recipe(str(disk)), disk)
    os.truncate(disk, 1 << 20)
    with pytest.raises(BuildError, match="truncated"):
        rootfs.build(Recipe(str(disk)), tmp_path / "3")


def test_a_users_own_keelvm_folder_is_not_replaced(tmp_path):
    source = write_tar(tmp_path / "tar", [entry("keelvm/README.md", b"a checkout")])
    with pytest.raises(BuildError, match="/keelvm of its own"):
        rootfs.build(Recipe(str(source)), tmp_path / "root")


def test_what_a_kernel_lacks_is_named_at_build(tmp_path):
    elf = kernel.debian_kernel().file.read_bytes()
    for content, reason in [
        (elf + b"changed", b"must be built in: CONFIG_VIRTIO_BLK=y, CONFIG_VIRTIO_VSOCKETS=y"),
        (elf.replace(b"Linux version 6.12", b"Linux version 5.10"), b"is Linux 5.10, and 5.19"),
        (elf[: 1 << 20], b"is truncated"),
        (b"hello", f"not {HOST.kernel_formats} for {HOST.name}".encode()),
    ]:
        (tmp_path / "kernel").write_bytes(content)
        command = [KEELVM, "build", "initramfs", "--kernel", "kernel", "-o", "out"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True)
        assert (done.returncode, reason in done.stderr) == (1, True), done.stderr
    assert os.listdir(tmp_path) == ["kernel"]


def test_debians_packed_kernel_is_known_and_gets_its_modules(tmp_path):
    kernel.debian.unpack(kernel.debian.files(kernel.debian.KERNEL), tmp_path)
    assert kernel.find(next(tmp_path.glob("boot/vmlinuz-*"))) == kernel.debian_kernel()
