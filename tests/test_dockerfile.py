"""The host's part of a Dockerfile's build, and named images. No VM is booted."""

import contextlib
import json
import os
import tarfile
from pathlib import Path

import pytest

from keelvm import SandboxError, build_image
from keelvm.cli.commands import building
from keelvm.dockerfile import planning, secrets, texts
from keelvm.dockerfile.bases import Bases
from keelvm.home import images, prune
from keelvm.start import entrypoint
from keelvm.start.resolve import resolve
from keelvm_build import disks, store
from keelvm_build.architectures import ARM64, HOST
from keelvm_build.images import making
from keelvm_build.images.settings import Check, Settings
from tests.images import entry, make_layered
from tests.support import keelvm

MANY = """# syntax=docker/dockerfile:1
ARG VERSION="3.13" REGISTRY
ARG BASE=python:${VERSION}-slim
from --platform=$BUILDPLATFORM ${REGISTRY:+$REGISTRY/}$BASE as Build
RUN <<-'END' python3 && cat <<MORE
from os import path
\tEND
FROM in-a-heredoc
MORE
RUN echo "a <<not" $((1<<n)) \\
  # FROM in-a-comment
  FROM in-a-continued-line
RUN --mount=type=bind,from=tools:1,target=/t echo --from=an-argument
FROM unused AS other
FROM node AS node
FROM build
COPY --from=node / /
COPY --chown=1 --from=example.com/uv:1 /uv /
COPY --from=0 / /
"""


@pytest.fixture(autouse=True)
def empty_folders(tmp_path, monkeypatch, reader):
    monkeypatch.setenv("KEELVM_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("KEELVM_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "context").mkdir()
    (tmp_path / "context/Dockerfile").write_text("FROM scratch\n")
    return tmp_path / "context"


def plan(folder, text=None, *, arch=HOST, secrets=(), on_build=None, **fields):
    """With one and the same image for each base. Only one named `triggers` has `on_build`."""

    class Anything(Bases):
        def get(self, name):
            triggers = on_build if name == "triggers" else None
            return make_layered(folder.parent, [[entry("a")]], OnBuild=triggers)

    text = text or texts.read_text(folder / "Dockerfile")
    ignored = texts.read_ignored(folder, folder / "Dockerfile")
    (scratch := folder.parent / "scratch").mkdir(exist_ok=True)
    file = planning.Dockerfile(Path("Dockerfile"), text, folder, ignored, **fields)
    return planning.make(file, Anything(arch), secrets, scratch)


def packed(folder, source="."):
    """The digest and the entries of what a COPY gets of the context."""
    [given] = plan(folder, f"FROM scratch\nCOPY {source} /to/").steps[0].inputs
    with tarfile.open(folder.parent / "scratch" / given.context) as tar:
        return given.context, {info.name: info for info in tar}


def make_image(tmp_path, version):
    (root := tmp_path / f"root{version}/bin").mkdir(parents=True)
    (root / "sh").write_text(version)
    making.build(making.Recipe(str(root.parent)), image := tmp_path / f"{version}.sqfs")
    return store.add(image)


@pytest.mark.parametrize(
    ("given", "target", "expected"),
    [
        ({}, None, {"python:3.13-slim", "tools:1", "node", "example.com/uv:1"}),
        ({"VERSION": "3", "REGISTRY": "r.test"}, "build", {"r.test/python:3-slim", "tools:1"}),
        ({}, "other", {"unused"}),
    ],
)
def test_only_the_images_that_the_target_needs_are_found(folder, given, target, expected):
    assert set(plan(folder, MANY, arguments=given, target=target).images) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ARG B=a\nARG B=${B}:1\nFROM $B\nARG V=3\nFROM b:${V:-2}\nCOPY --from=0 / /", "a:1 b:2"),
        ("FROM a\nRUN cat >/a.py << 'EOF'\nfrom pathlib import Path\nEOF", "a"),
        ("FROM a\nRUN cat >/a.py <<\\EOF\nfrom pathlib import Path\nEOF", "a"),
        ("FROM a AS Builder\nFROM b\nCOPY --from=builder / /", "a b"),
        ("FROM python:\\\n3", "python:3"),
        ("ARG V=3.13.1\nFROM python:${V%.*}", "python:3.13"),
        ("ARG A=3 B\nFROM ${B:-py:${A}}", "py:3"),
        ("FROM triggers", "tools:1 triggers"),
        ("# escape=`\nFROM `\n a", "a"),
    ],
)
def test_the_bases_are_those_that_docker_would_pull(folder, text, expected):
    found = plan(folder, text, on_build=["COPY --from=tools:1 /a /a"]).images
    assert sorted(found) == expected.split()


def test_a_step_is_the_same_in_another_file_and_has_only_the_files_that_it_reads(folder):
    def last(text):
        step = plan(folder, text).steps[-1]
        return step.ops, step.inputs

    for name in ("wanted", "other"):
        (folder / name).write_text(name)
    first = last("FROM a\nCOPY wanted /")
    (folder / "other").write_text("changed")
    assert last("# A comment\nFROM a AS named\nCOPY wanted /\nCMD b") == first
    assert list(packed(folder, "want*")[1]) == ["wanted"]
    (folder / "a/b/c").mkdir(parents=True)
    assert list(packed(folder, "--parents a/**/c wanted")[1]) == ["a", "a/b", "a/b/c", "wanted"]
    (folder / "!odd").touch()
    assert "!odd" in packed(folder, "!odd")[1]


def test_a_stages_steps_come_in_a_row(folder):
    text = "FROM a AS b\nRUN b1\nFROM a\nRUN c1\nCOPY --link --from=b /b /b\nRUN c3"
    steps = plan(folder, text).steps
    assert [(step.line, [i.step for i in step.inputs]) for step in steps] == [
        *((2, [None]), (4, [None]), (5, [0, 1]), (6, [2]))
    ]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("FROM a\n\nRUNN x", "line 3: .*unknown instruction: RUNN"),
        ("FROM a\nCOPY a", "line 2: .*COPY requires at least two"),
        ("FROM a\nRUN <<END\nx", "line 2: unterminated heredoc"),
        ("RUN x", "line 1: .*no build stage"),
        ("# syntax=example/frontend\nFROM a", "line 1: .*not example/frontend"),
        ("FROM a\nRUN --mount=type=ssh x", "line 2: .*no ssh agent"),
        ("FROM a\nADD git@example.com:a/b.git /b", "line 2: .*no ssh agent"),
        ("FROM a\nRUN --device=example.com/gpu x", "line 2: .*no devices"),
        ("FROM a\nRUN --mount=type=secret,id=key,required x", "line 2: .*the secret 'key'"),
        ("ARG A0=x\n" + "".join(f"ARG A{n + 1}=$A{n}$A{n}\n" for n in range(99)) + "FROM a", "."),
    ],
    ids=range(10),
)
def test_what_cannot_be_built_is_refused_with_its_line(folder, text, reason):
    with pytest.raises(SandboxError, match=f"Dockerfile[,:] {reason}"):
        plan(folder, text)


@pytest.mark.parametrize("size", [1, 3, 1000])
def test_a_secret_is_masked_however_the_output_is_cut(size):
    said, text = [], b"a s3cret, s3cret:longer {first line}\nand second line s3c"
    masker = secrets.Masker(
        [b"s3cret\n", b"s3cret:longer", b"{\nfirst line\nsecond line\n}"], said.append
    )
    for at in range(0, len(text), size):
        masker.write(text[at : at + size])
    masker.finish()
    assert b"".join(said) == b"a ****, **** {****}\nand **** s3c"


def test_the_secret_flag_is_read_as_docker_reads_it(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "variable")
    (tmp_path / "a,b").write_text("file")
    specs = ["id=TOKEN", "id=a,env=TOKEN", "type=env,id=a,src=TOKEN", f'id=a,"src={tmp_path}/a,b"']
    assert [building._secret(spec)[1] for spec in specs] == [b"variable"] * 3 + [b"file"]
    said = keelvm("build", "dockerfile", "-t", "a", "--secret", "TOKEN=the-value").stderr
    assert (b"id=ID" in said, b"the-value" in said) == (True, False)


@pytest.mark.parametrize("platform", ["linux/arm64", "linux/arm64/v8", '"Linux/aarch64"', "arm64"])
def test_a_base_is_refused_if_its_platform_is_another(folder, platform):
    text = f"ARG P={platform}\nFROM --platform=linux/s390x unused\nFROM --platform=$P base\n"
    assert list(plan(folder, text, arch=ARM64).images) == ["base"]
    (folder / "Dockerfile").write_text(text)
    refused = (
        "the base base in .*Dockerfile is for arm64, and the guest is amd64: give --arch arm64"
    )
    with pytest.raises(SandboxError, match=refused):
        build_image(folder, name="app", arch="amd64")


def test_a_file_saved_on_windows_reads_the_same(folder):
    (folder / "Dockerfile").write_text(MANY, "utf-8-sig", newline="\r\n")
    assert texts.read_text(folder / "Dockerfile") == MANY


def test_the_context_leaves_out_what_dockerignore_lists(folder):
    kept = ["#note", "a/x.log", "docs/README.md", "keep.log", "src/temp", "vendor/deep/wanted.txt"]
    left = [".env", "x.log", "a/b/c.pyc", "d.pyc", "docs/a.md", "src/x/tmp1/f", "vendor/other"]
    for name in (*kept, *left):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    lines = "#note\n /.env \n*.log\n!keep.log\n**/*.pyc\ndocs/*.md\n!docs/README*\n*/*/tmp?/\n"
    lines += "vendor\n!**/wanted.txt\nDockerfile\n.docker[^x]gnore"
    (folder / ".dockerignore").write_text(lines, "utf-8-sig", newline="\r\n")
    assert sorted(name for name, info in packed(folder)[1].items() if info.isreg()) == kept


def test_dockerignores_rarer_patterns_are_as_in_docker(folder, monkeypatch):
    monkeypatch.setenv("LC_ALL", "POSIX")
    for name in ("logs/a", "src/deep/a.pyc", "données/a"):
        (folder / name).parent.mkdir(parents=True)
        (folder / name).touch()
    (folder / ".dockerignore").write_text("logs/**\nsrc/**a.pyc\ndonnées\n.*\nDocker*", "utf-8")
    assert sorted(packed(folder)[1]) == ["logs", "src", "src/deep"]


def test_the_digest_follows_content_and_modes_and_no_link_is_followed(folder, tmp_path):
    (tmp_path / "secret").write_text("secret")
    (folder / "link").symlink_to(tmp_path / "secret")
    (folder / "up").symlink_to("..")
    os.mkfifo(folder / "pipe")
    first, files = packed(folder)
    assert {name: info.issym() for name, info in files.items()} == {
        "Dockerfile": False,
        "link": True,
        "up": True,
    }
    os.utime(folder / "Dockerfile", (1, 1))
    (tmp_path / "secret").write_text("changed")
    assert packed(folder)[0] == first
    (folder / "Dockerfile").chmod(0o755)
    assert packed(folder)[0] != first


@pytest.mark.parametrize(
    ("text", "options", "reason"),
    [
        (b"FROM scratch", {"name": None}, "a name, or a file"),
        (b"FROM scratch", {"name": "App"}, "lower case"),
        (b"FROM scratch", {"name": "minimal:latest"}, "built-in"),
        (b"FROM scratch", {"name": "app.tar"}, "end as a file's"),
        (b"FROM scratch", {"dockerfile": "missing"}, "no file missing"),
        (b"FROM scratch", {"output": "/no/such/folder"}, "no such folder"),
        (b"FROM scratch", {"build_args": {"A=B": ""}}, "plain name"),
        (b"FROM scratch", {"allow": ["not a rule"]}, "not a rule"),
        ("FROM scratch".encode("utf-16"), {}, "save it as UTF-8"),
        (b"FROM /etc/passwd", {}, "line 1: .*invalid reference"),
        (b"FROM 127.0.0.1:9/app", {"pull": "never"}, "not in the cache"),
    ],
)
def test_a_mistake_is_named_before_any_vm_is_built(folder, text, options, reason):
    (folder / "Dockerfile").write_bytes(text)
    with pytest.raises(SandboxError, match=reason):
        build_image(folder, **{"name": "app"} | options)


@pytest.mark.parametrize("name", ["Dockerfile", ".dockerignore"])
def test_a_link_cannot_bring_in_a_file_from_outside(folder, tmp_path, name):
    (tmp_path / "secret").write_text("FROM scratch")
    (folder / name).unlink(missing_ok=True)
    (folder / name).symlink_to("../secret")
    with pytest.raises(SandboxError, match="leads out"):
        build_image(folder, name="app")


def test_build_image_points_a_dockerfiles_folder_to_the_right_command(folder, tmp_path):
    assert (
        b"keelvm build dockerfile" in keelvm("build", "image", folder, "-o", tmp_path / "x").stderr
    )


def test_a_name_wins_over_a_registry_and_keeps_its_image_from_a_prune(tmp_path):
    old, new = make_image(tmp_path, "1"), make_image(tmp_path, "2")
    images.add("team/app:latest", old)
    images.add("team/app", new)
    prune.remove_unused()
    assert (store.path(old).exists(), resolve({"image": "team/app:latest"}, None).image) == (
        False,
        new,
    )
    (tmp_path / "team/app").mkdir(parents=True)
    with contextlib.chdir(tmp_path):  # As after `build dockerfile team/app -t team/app`.
        assert resolve({"image": "team/app"}, None).image == new
    [listed] = json.loads(keelvm("images", "ls", "--json").stdout)
    assert (listed["name"], listed["size"]) == ("team/app", store.path(new).stat().st_size)
    assert b"no named or pulled image 'typo'" in keelvm("images", "rm", "team/app", "typo").stderr
    store.link(new, tmp_path / "as a sandbox has it")
    assert keelvm("images", "rm", "team/app").returncode == 0
    prune.remove_unused()
    assert (images.every(), disks.read_file(tmp_path / "as a sandbox has it", "bin/sh")) == (
        {},
        b"2",
    )


def test_an_images_command_becomes_a_service(tmp_path):
    check = Check(["CMD-SHELL", "test -e /up"], Interval=100 * 10**9, Retries=2)
    command = ["sh", "-c", 'echo "é\\\n']
    settings = Settings(command[:2], command[2:], check, WorkingDir="/app")
    spec = disks.read_manifest(disks.made_up_harness(entrypoint.manifest(settings)))
    assert (spec.command, spec.workdir) == (command, "/app")
    assert (spec.ready.command, spec.ready.timeout) == (["/bin/sh", "-c", "test -e /up"], 260)
    assert "ready.command" not in entrypoint.manifest(Settings(command, None, Check(["NONE"])))
    images.add("app", make_image(tmp_path, "1"))
    with pytest.raises(SandboxError, match="no ENTRYPOINT or CMD"):
        resolve({"image": "app", "run_entrypoint": True}, None)
